"""Which candidates are tried."""

from itertools import product
from typing import Any, NamedTuple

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
"""In units of the mean squared distance."""

# Pairs of a ridge and an amplitude of f, with the one that screens the kernels first. Labels on
# every instance can settle a far rougher f than labels on bags, and a share is met only by
# instances that are sure of their labels.
_FOR_BAGS = list(product((5, 0.1, 200), (3, 1)))
_FOR_INSTANCES = [*_FOR_BAGS, (0.003, 1), (0.003, 3)]
_FOR_PROPORTIONS = list(product((5, 0.1, 200), (3, 1, 8)))
# These give the bags' labels a probability, as "at least one" does, so the evidence can compare
# them. It cannot compare one least share with another.
_THRESHOLDS: dict[Supervision, list[Any]] = {
    NoisyThreshold(0.15): list(product((5, 200), (1, 3))),
    NoisyThreshold(0.5): list(product((5, 200), (1.5, 4))),
}


class Candidate(NamedTuple):
    """A point of the search."""

    standardize: bool | str
    width: float
    """In units of `FeatureMap.unit`."""
    supervision: Supervision
    ridge: float
    """With `amplitude`, sets the prior's ε and ν where those are open."""
    amplitude: float


def first_supervision(spec: ModelSpec, training: Training) -> Supervision:
    """Return the user's supervision, or else the one that assumes least."""
    if not spec.is_open("supervision"):
        return spec.supervision
    return GroupStatistics() if training.has_proportions else Constraints()


def widths(spec: ModelSpec) -> tuple[float, ...]:
    """Return the widths to try first."""
    return WIDTHS if spec.fixed_width is None and spec.kernel.has_width else (1.0,)


def at_width(
    spec: ModelSpec, training: Training, standardize: bool | str, width: float
) -> list[Candidate]:
    """Return the candidates of one kernel. The supervision that assumes least comes first."""
    first, sizes = first_supervision(spec, training), training.bags.sizes
    is_open = (training.count(UNKNOWN) > 0) & (sizes > 1)
    has_doubt = is_open[training.label == 1].any()
    few = isinstance(first, Constraints) and first.required_positives(sizes.max()) == 1
    scales = (
        _FOR_BAGS if has_doubt and (few or isinstance(first, NoisyThreshold)) else _FOR_INSTANCES
    )
    families = {first: _FOR_PROPORTIONS if training.has_proportions else scales}
    is_given = training.has_constraints or training.has_proportions
    # If negative bags are known to hold no positives, a threshold has nothing to add.
    if spec.is_open("supervision") and has_doubt and not is_given:
        families |= _THRESHOLDS if is_open[training.label == 0].any() else {}
    prior = spec.prior
    candidates = (
        Candidate(standardize, width, rule, 1 if prior.epsilon else ridge, 1 if prior.nu else size)
        for rule, pairs in families.items()
        for ridge, size in pairs
    )
    return list(dict.fromkeys(candidates))
