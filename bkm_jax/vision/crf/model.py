"""The CRF's settings and potentials (eqs 29 to 31)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

_SUPERPIXELS = ("normalized_cuts", "slic")
_EVIDENCE = ("max", "mean", "density", "overlap")


class Field(NamedTuple):
    """One image's graph of segments, with the measurements that the potentials are made from."""

    evidence: np.ndarray  # (segments, 2) the regions' support for background and for object
    edges: np.ndarray  # (edges, 2) neighbouring segments, each pair once
    shared_border: np.ndarray  # (edges,) b_kl (1/b_k + 1/b_l) / 2
    contrast: np.ndarray  # (edges,) squared colour distance, over its mean in the image


@dataclass(frozen=True, kw_only=True)
class CRF:
    """A binary random field over an image's superpixels, given its regions' probabilities.

    Each segment k has a potential (eq. 29), as does each unordered pair of neighbours (eq. 30)::

        φ_k(y) = (floor + e_k(y)) ^ region_weight · exp(bias · y)
        μ_kl(y, y') = eta + b_kl (1/b_k + 1/b_l) / 2 · exp(-edge_sensitivity · c_kl) · [y = y']

    Here e_k(y) is the regions' evidence for label y, b_kl is the length of the common border, b_k
    is the length of segment k's contour, and c_kl is the squared distance between the two mean
    colours, relative to its average over the image. `CRF.paper()` gives the paper's settings.

    Parameters
    ----------
    num_segments : int
        The number of superpixels.
    superpixels : {"normalized_cuts", "slic"}
        How they are found. SLIC is quicker, and its count is approximate.
    evidence : {"max", "mean", "density", "overlap"}
        With "max", e_k(1) is the segment's mean of the map without a CRF, and e_k(0) the rest,
        so an uncovered pixel counts as background. "mean" blends overlapping regions instead,
        which suits a grid, and "density" adds a background region to that blend, so that it takes
        several to be sure. "overlap" is eq. 29: each region adds its probability of y times the
        share of it in the segment.
    untouched : float
        With "overlap", e_k(1) of a segment that no region touches, whose e_k(0) is 1. At 1 such
        a segment follows its neighbours; the paper's 0.01 makes it background.
    eta : float
        The smaller it is, the more strongly neighbours agree.
    edge_sensitivity : float
        How quickly agreement fades across a change of colour; 0 gives the paper's potential.
    region_weight : float
        How much the regions count against the neighbours.
    bias : float
        Log-odds added to every segment; above 0 favours the object.
    floor : float
        Evidence granted to both labels, so that neither is impossible.
    num_sweeps : int
        Sweeps of the tree sampler, in each of its 16 chains. The first quarter is discarded.
    random_state : int
        The sampler's seed.
    """

    num_segments: int = 150
    superpixels: Literal["normalized_cuts", "slic"] = "normalized_cuts"
    evidence: Literal["max", "mean", "density", "overlap"] = "max"
    untouched: float = 1.0
    eta: float = 0.8
    edge_sensitivity: float = 1.0
    region_weight: float = 0.5
    bias: float = 0.0
    floor: float = 0.001
    num_sweeps: int = 40
    random_state: int = 0

    def __post_init__(self) -> None:
        rules: list[tuple[str, type, Callable[[Any], bool], str]] = [
            ("superpixels", str, lambda v: v in _SUPERPIXELS, f"one of {_SUPERPIXELS}"),
            ("evidence", str, lambda v: v in _EVIDENCE, f"one of {_EVIDENCE}"),
            ("num_segments", Integral, lambda v: v > 0, "a positive integer"),
            ("num_sweeps", Integral, lambda v: v > 0, "a positive integer"),
            ("random_state", Integral, lambda v: 0 <= v < 2**32, "an integer from 0 to 2**32 - 1"),
            ("untouched", Real, lambda v: 0 <= v < math.inf, "a number of at least 0"),
            ("eta", Real, lambda v: 0 < v < math.inf, "a positive number"),
            ("floor", Real, lambda v: 0 < v < math.inf, "a positive number"),
            ("region_weight", Real, lambda v: 0 < v < math.inf, "a positive number"),
            ("edge_sensitivity", Real, lambda v: 0 <= v < math.inf, "a number of at least 0"),
            ("bias", Real, math.isfinite, "a finite number"),
        ]
        for name, kind, allows, expected in rules:
            value = getattr(self, name)
            if not (isinstance(value, kind) and allows(value)):
                raise ValueError(f"{name} must be {expected}, got {value!r}.")

    @classmethod
    def paper(cls, **changes: Any) -> "CRF":
        """Return the paper's field: η = 0.1, blind to colour, background where no region falls."""
        paper = cls(
            evidence="overlap", untouched=0.01, eta=0.1, edge_sensitivity=0.0, region_weight=1.0
        )
        return replace(paper, **changes)


class Weights(NamedTuple):
    """The settings of `CRF` that enter its potentials, as numbers or as traced arrays."""

    eta: float | Array
    edge_sensitivity: float | Array
    region_weight: float | Array
    bias: float | Array
    floor: float | Array

    @classmethod
    def of(cls, crf: CRF) -> "Weights":
        return cls(*(float(getattr(crf, name)) for name in cls._fields))


def log_potentials(weights: Weights, field: Field, xp: ModuleType = np) -> tuple[Any, Any]:
    """Return log φ_k(1)/φ_k(0) for each segment and log μ_kl(same)/μ_kl(different) for each edge.

    `xp` is `jax.numpy` for learning. Inference uses NumPy, which compiles nothing for a new shape.
    """
    for_background, for_object = xp.log(weights.floor + field.evidence).T
    log_odds = weights.region_weight * (for_object - for_background) + weights.bias
    agreement = field.shared_border * xp.exp(-weights.edge_sensitivity * field.contrast)
    return log_odds, xp.log1p(agreement / weights.eta)
