"""The CRF's settings and potentials (eqs 29 to 31)."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np


class Field(NamedTuple):
    """What the potentials need to know of one image."""

    evidence: np.ndarray  # (segments, 2) eq. 29's sum, for background and for object
    edges: np.ndarray  # (edges, 2) neighbouring segments, each pair once
    shared_border: np.ndarray  # (edges,) b_kl (1/b_k + 1/b_l) / 2
    contrast: np.ndarray  # (edges,) squared colour distance, over its mean in the image


@dataclass(frozen=True, kw_only=True)
class CRF:
    """A binary random field over an image's superpixels, given its regions' probabilities.

    Segment k has the potential of eq. 29, and each pair of neighbours, once, that of eq. 30::

        φ_k(y) = (floor · prior(y) + Σ_i a_ik / a_i · p_i(y)) ^ region_weight
        μ_kl(y, y') = eta + b_kl (1/b_k + 1/b_l) / 2 · exp(-edge_sensitivity · c_kl) · [y = y']

    Here a_ik / a_i is the share of region i that lies in segment k, b_kl is the length of the
    common border, b_k that of a contour, and c_kl is the squared distance between the two mean
    colours, relative to its average over the image.

    Parameters
    ----------
    num_segments : int
        The number of superpixels.
    superpixels : {"normalized_cuts", "slic"}
        How they are found. SLIC is quicker, and its count is approximate.
    eta : float
        The smaller it is, the more strongly neighbours agree.
    edge_sensitivity : float
        How quickly agreement fades across a change of colour; 0 gives the paper's potential.
    region_weight : float
        How much the regions count against the neighbours.
    prior : float
        What a segment that no region touches believes by itself; 0.5 is neutral.
    floor : float
        How many regions that belief is worth.
    num_sweeps : int
        Sweeps of the tree sampler, in each of its 16 chains. The first quarter is discarded.
    random_state : int
        The sampler's seed.
    """

    num_segments: int = 150
    superpixels: Literal["normalized_cuts", "slic"] = "normalized_cuts"
    eta: float = 0.2
    edge_sensitivity: float = 0.5
    region_weight: float = 1.0
    prior: float = 0.3
    floor: float = 0.3
    num_sweeps: int = 40
    random_state: int = 0

    def __post_init__(self) -> None:
        if self.superpixels not in ("normalized_cuts", "slic"):
            raise ValueError(
                f"superpixels must be 'normalized_cuts' or 'slic', got {self.superpixels!r}."
            )
        rules: list[tuple[str, type, Any, str]] = [
            ("num_segments", Integral, lambda v: v > 0, "a positive integer"),
            ("num_sweeps", Integral, lambda v: v > 0, "a positive integer"),
            ("random_state", Integral, lambda v: 0 <= v < 2**32, "an integer from 0 to 2**32 - 1"),
            ("eta", Real, lambda v: 0 < v < math.inf, "a positive number"),
            ("floor", Real, lambda v: 0 < v < math.inf, "a positive number"),
            ("region_weight", Real, lambda v: 0 < v < math.inf, "a positive number"),
            ("edge_sensitivity", Real, lambda v: 0 <= v < math.inf, "a number of at least 0"),
            ("prior", Real, lambda v: 0 < v < 1, "strictly between 0 and 1"),
        ]
        for name, kind, allows, expected in rules:
            value = getattr(self, name)
            if not (isinstance(value, kind) and allows(value)):
                raise ValueError(f"{name} must be {expected}, got {value!r}.")

    @classmethod
    def paper(cls, **changes: Any) -> "CRF":
        """Return the paper's field: η = 0.1, blind to colour, neutral where no region falls."""
        paper = cls(eta=0.1, edge_sensitivity=0.0, region_weight=1.0, prior=0.5, floor=0.01)
        return replace(paper, **changes)


class Weights(NamedTuple):
    """The settings of `CRF` that enter its potentials, as numbers or as traced arrays."""

    eta: Any
    edge_sensitivity: Any
    region_weight: Any
    prior: Any
    floor: Any

    @classmethod
    def of(cls, crf: CRF) -> "Weights":
        return cls(*(float(getattr(crf, name)) for name in cls._fields))


def log_potentials(weights: Weights, field: Field, xp: ModuleType = np) -> tuple[Any, Any]:
    """Return log φ_k(1)/φ_k(0) for each segment and log μ_kl(same)/μ_kl(different) for each edge.

    `xp` is `jax.numpy` for learning. Inference uses NumPy, which compiles nothing for a new shape.
    """
    for_object = weights.floor * weights.prior + field.evidence[:, 1]
    against = weights.floor * (1 - weights.prior) + field.evidence[:, 0]
    agreement = field.shared_border * xp.exp(-weights.edge_sensitivity * field.contrast)
    return weights.region_weight * xp.log(for_object / against), xp.log1p(agreement / weights.eta)
