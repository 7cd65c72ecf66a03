"""The grid of candidates that the search tries."""

from itertools import product
from typing import NamedTuple

from bkm_jax.data.training import Training
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.supervision import (
    UNKNOWN,
    Constraints,
    GroupStatistics,
    NoisyThreshold,
    Supervision,
)

WIDTHS = (0.15, 0.5, 2.0, 8.0)
"""Kernel widths, in units of the mean squared distance. Wide steps keep the kernels few."""

# Priors to try, as pairs of a ridge and an amplitude (see `Candidate`). The first pair of a list
# screens the kernels. This list is for labels on bags.
_PRIORS_FOR_BAGS: list[tuple[float, float]] = list(product((5, 0.1, 200), (3, 1)))
# Labels on instances can determine a far rougher f, so they add a much smaller ridge.
_PRIORS_FOR_INSTANCES = [*_PRIORS_FOR_BAGS, (0.003, 1), (0.003, 3)]
# A share is met only by instances that are sure of their labels, so it adds a larger amplitude.
_PRIORS_FOR_PROPORTIONS: list[tuple[float, float]] = list(product((5, 0.1, 200), (3, 1, 8)))
# The noisy thresholds to try, each with its priors. Like "at least one", they give the bags' labels
# a probability, so the evidence can compare them. It cannot compare one least share with another.
_THRESHOLDS: dict[Supervision, list[tuple[float, float]]] = {
    NoisyThreshold(0.15): list(product((5, 200), (1, 3))),
    NoisyThreshold(0.5): list(product((5, 200), (1.5, 4))),
}


class Candidate(NamedTuple):
    """One kernel, supervision and prior that the search may choose."""

    standardize: bool | str
    width: float
    """σ, as a multiple of `FeatureMap.base_width`."""
    supervision: Supervision
    ridge: float
    """Sets ε, if that is open, in units of `Basis.column_scatter`. See `priors.fill_in`."""
    amplitude: float
    """The prior standard deviation of f over the instances. It sets ν, if that is open."""

    @property
    def kernel(self) -> tuple[bool | str, float]:
        """The standardisation and width. Candidates that agree in these share a `Basis`."""
        return self.standardize, self.width


def first_supervision(spec: ModelSpec, training: Training) -> Supervision:
    """Return the user's supervision, or else the one that assumes least."""
    if not spec.is_open("supervision"):
        return spec.supervision
    return GroupStatistics() if training.has_proportions else Constraints()


def widths(spec: ModelSpec) -> tuple[float, ...]:
    """Return the widths to try first."""
    return WIDTHS if spec.fixed_width is None and spec.kernel.has_width else (1.0,)


def kernel_candidates(
    spec: ModelSpec, training: Training, standardize: bool | str, width: float
) -> list[Candidate]:
    """Return the candidates of one kernel. The supervision that assumes least comes first."""
    first, sizes = first_supervision(spec, training), training.bags.sizes
    has_unknown = (training.count(UNKNOWN) > 0) & (sizes > 1)
    is_ambiguous = has_unknown[training.label == 1].any()
    is_at_least_one = isinstance(first, Constraints) and first.required_positives(sizes.max()) == 1
    is_weak = is_ambiguous and (is_at_least_one or isinstance(first, NoisyThreshold))
    usual_priors = _PRIORS_FOR_BAGS if is_weak else _PRIORS_FOR_INSTANCES
    priors_by_rule = {first: _PRIORS_FOR_PROPORTIONS if training.has_proportions else usual_priors}
    has_counts = training.has_constraints or training.has_proportions
    may_choose = spec.is_open("supervision") and not has_counts
    # If negative bags are known to hold no positives, a threshold has nothing to add.
    if may_choose and is_ambiguous and has_unknown[training.label == 0].any():
        priors_by_rule |= _THRESHOLDS
    prior = spec.prior
    candidates = (
        Candidate(
            standardize, width, rule, 1 if prior.epsilon else ridge, 1 if prior.nu else amplitude
        )
        for rule, pairs in priors_by_rule.items()
        for ridge, amplitude in pairs
    )
    return list(dict.fromkeys(candidates))
