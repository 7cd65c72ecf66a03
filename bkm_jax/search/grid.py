"""Which candidates are tried."""

from itertools import product

from scipy import sparse

from bkm_jax.data.training import Training
from bkm_jax.model.supervision import UNKNOWN, Constraints, NoisyThreshold, Supervision
from bkm_jax.search.candidates import Candidate, can_leave_out
from bkm_jax.search.request import Request

Scales = list[tuple[float, float]]

# In units of the mean squared distance.
WIDTHS = (0.15, 0.5, 2.0, 8.0)
# Pairs of a ridge and an amplitude. Labels on every instance can settle a far rougher f than
# labels on bags, and a share is met only by instances that are sure of their labels. Large data
# judges by the first pair of a list whether to try the others.
_FOR_BAGS: Scales = list(product((5, 0.1, 200), (1, 3)))
_FOR_INSTANCES: Scales = [*_FOR_BAGS, (0.003, 1), (0.003, 3)]
_FOR_PROPORTIONS: Scales = list(product((5, 0.1, 200), (1, 3, 8)))
_FURTHER: dict[Supervision, Scales] = {
    NoisyThreshold(0.15): list(product((5, 200), (1, 3))),
    NoisyThreshold(0.5): list(product((5, 200), (1.5, 4))),
    Constraints(min_positive_fraction=1.0): [(0.003, 0.3), (0.003, 1), (0.003, 3), (5, 1)],
}
# The paper's least shares cost several times as much, and are tried only at the best widths.
_LEAST_SHARES: dict[Supervision, Scales] = {
    Constraints(min_positive_fraction=share): [(5, 2)] for share in (0.15, 0.5)
}


def standardizations(request: Request, training: Training) -> list[bool | str]:
    """Return the values of `standardize` to try. Ranks would fill in sparse features."""
    if not request.is_open("standardize"):
        return [request.standardize]
    return [True, False] if sparse.issparse(training.bags.features) else [True, False, "rank"]


def widths(request: Request) -> tuple[float, ...]:
    """Return the widths to try first. That of a linear kernel changes nothing."""
    return WIDTHS if request.has_width and request.kernel.function != "linear" else (1.0,)


def at_width(
    request: Request,
    training: Training,
    standardize: bool | str,
    width: float,
    least_shares: bool = False,
) -> list[Candidate]:
    """Return the candidates of one width. The supervision that assumes least comes first."""
    first = request.first_supervision(training)
    sizes, is_open = training.bags.sizes, training.count(UNKNOWN) > 0
    is_open &= (sizes > 1) & (training.label == 1)
    few = isinstance(first, Constraints) and first.required_positives(sizes.max()) == 1
    by_bag = is_open.any() and (few or isinstance(first, NoisyThreshold))
    scales = _FOR_BAGS if by_bag else _FOR_INSTANCES
    families = (
        {} if least_shares else {first: _FOR_PROPORTIONS if training.has_proportions else scales}
    )
    is_given = training.has_constraints or training.has_proportions
    if (
        request.is_open("supervision")
        and is_open.any()
        and can_leave_out(training)
        and not is_given
    ):
        families |= _LEAST_SHARES if least_shares else _further(training)
    # The prior does the width's job of smoothing f, so it is searched only along with it.
    prior, is_searched = request.prior, request.is_open("kernel_width")
    candidates = (
        Candidate(
            standardize,
            width,
            supervision,
            (prior.epsilon or ridge) if is_searched else None,
            amplitude if is_searched and not prior.nu else 0,
        )
        for supervision, pairs in families.items()
        for ridge, amplitude in pairs
    )
    return list(dict.fromkeys(candidates))


def _further(training: Training) -> dict[Supervision, Scales]:
    """Leave out the noisy thresholds if negative bags are known to hold no positives.

    They would then be least shares in all but name, whose left-out scores flatter narrow kernels.
    """
    if training.count(UNKNOWN)[training.label == 0].any():
        return _FURTHER
    return {rule: pairs for rule, pairs in _FURTHER.items() if isinstance(rule, Constraints)}
