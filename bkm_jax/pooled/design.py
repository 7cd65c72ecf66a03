"""The training bags as the pooled model sees them: in its basis, with their labels."""

import mmap
import tempfile
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.bags import stack_rows
from bkm_jax.data.memory import host_memory
from bkm_jax.model.products import in_threads
from bkm_jax.model.shapes import shared_choice, shared_size
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.outcomes.outcome import ScorePrior
from bkm_jax.pooled.bag_terms import BagKernel, BagTerms, Shift, Summaries, sample_rows
from bkm_jax.pooled.basis import Basis, Spectrum, make_basis

# Each thread reads about so many instances at a time.
_STRETCH = 2048
# Tiles are as long as they can be while their padding adds no more than this share to the rows.
_PADDING, _TILE_LENGTHS = 0.08, (1, 2, 4, 8, 16, 32)
# The most directions of the bags' kernel: over all outputs, and times the number of bags. A
# leapfrog step takes time in proportion to the square of the first, and to the second.
_MOST_DIRECTIONS, _MOST_CELLS = 2048, 2**23
# A direction of the shift is kept at this share of the bag kernel's least variance, since its
# amplitude is often several times as large.
_SHIFT_MARGIN = 0.2


class Tiling(NamedTuple):
    """Rows cut into tiles, each within one bag: a sum by bag then needs few scatters."""

    length: int
    num_tiles: int

    @classmethod
    def of(cls, sizes: np.ndarray, length: int | None = None) -> "Tiling":
        """Choose the length, unless it is given. The count is rounded, to share compiled code."""
        tiles = {length: int(np.sum(-(-sizes // length))) for length in _TILE_LENGTHS}
        most = (1 + _PADDING) * sizes.sum()
        longest = max(one for one, count in tiles.items() if one * count <= most)
        length = length or shared_choice("tile length", longest)
        rows = shared_size("rows", length * tiles[length], 256, 2 if sizes.sum() < 2048 else 16)
        return cls(length, -(-rows // length))

    def rows(self, sizes: np.ndarray) -> np.ndarray:
        """Return each instance's row."""
        padding = -sizes % self.length
        return np.arange(sizes.sum()) + np.repeat(np.cumsum(padding) - padding, sizes)


@dataclass(frozen=True)
class Design:
    """Bags, none of them empty. Arrays go by bag, unless they say otherwise."""

    functions: np.ndarray
    """(tiles, tile length, functions) float32, with zeros for padding. Selections share it."""
    rows: np.ndarray
    """(instances,) each one's row among all the tiles'."""
    sizes: np.ndarray
    bag_features: np.ndarray
    linear: np.ndarray
    """The columns of `SizeScale`."""
    targets: np.ndarray
    """Those of the outcome."""
    weights: np.ndarray
    """(bags, outputs), or (bags, 1) for classes; 0 where a bag has no label."""
    known: np.ndarray
    """(instances, outputs) int8: 1, 0 or UNKNOWN."""
    known_weights: np.ndarray
    """(bags, 1): how much a bag's known instance labels count."""

    @property
    def num_outputs(self) -> int:
        return self.known.shape[1]

    @property
    def matrix(self) -> np.ndarray:
        """(rows, functions)"""
        return self.functions.reshape(-1, self.functions.shape[2])

    @property
    def labelled(self) -> np.ndarray:
        """The instances that have a known label."""
        return np.flatnonzero(np.any(self.known != UNKNOWN, axis=1))

    def label_weights(self, instances: np.ndarray) -> np.ndarray:
        """Return (instances, outputs): how much each label counts, or 0 if it is unknown."""
        owners = np.searchsorted(np.cumsum(self.sizes), instances, "right")
        return self.known_weights[owners] * (self.known[instances] != UNKNOWN)

    def values(self, coefficients: np.ndarray) -> np.ndarray:
        """Return (instances, n) float32: the values under n rows of coefficients."""
        by_column = coefficients.T.astype(np.float32)
        if 4 * len(self.rows) < len(self.matrix):
            return self.matrix[self.rows] @ by_column
        return (self.matrix @ by_column)[self.rows]

    def sum_by_bag(self, weights: np.ndarray) -> np.ndarray:
        """Return (bags, functions): sums of the functions, with one weight an instance."""
        # Under a sharp pooling most instances of a large bag have next to no weight.
        kept = np.flatnonzero(np.abs(weights) * np.repeat(self.sizes, self.sizes) > 1e-3)
        ends = np.searchsorted(kept, np.r_[0, np.cumsum(self.sizes)])
        parts = weights[kept].astype(np.float32), self.rows[kept], ends
        return sparse.csr_array(parts, shape=(len(self.sizes), len(self.matrix))) @ self.matrix

    def select(self, chosen: np.ndarray) -> "Design":
        """Keep the bags marked in a boolean array."""
        instances = np.repeat(chosen, self.sizes)
        by_bag = "sizes", "bag_features", "linear", "targets", "weights", "known_weights"
        kept = {name: getattr(self, name)[chosen] for name in by_bag}
        return replace(self, rows=self.rows[instances], known=self.known[instances], **kept)


class Described(NamedTuple):
    """Bags in a basis, before any label or size has been looked at."""

    functions: np.ndarray
    rows: np.ndarray
    summaries: Summaries


def describe(basis: Basis, bags: BagArray, tiling: Tiling | None = None) -> Described:
    """Work out the functions and summaries of bags that are not empty, in one pass over them."""
    tiling = tiling or Tiling.of(bags.sizes)
    rows, starts = tiling.rows(bags.sizes), np.r_[bags.starts, bags.num_instances]
    functions = _allocate(tiling.num_tiles * tiling.length, basis.projection.shape[1])

    def fill(members: np.ndarray) -> Summaries:
        instances = slice(starts[members[0]], starts[members[-1] + 1])
        points = basis.points(bags.features[instances])
        functions[rows[instances]] = own = basis(points)
        return Summaries.of(basis, points, own, bags.sizes[members])

    cuts = np.flatnonzero(np.diff(bags.starts // _STRETCH)) + 1
    of_features, means = zip(*in_threads(fill, np.split(np.arange(len(bags)), cuts)), strict=True)
    joined = [stack_rows(list(parts)) for parts in zip(*of_features, strict=True)]
    if not np.isfinite(means := np.vstack(means)).all():
        raise basis.kernel.overflow()
    return Described(functions.reshape(*tiling[::-1], -1), rows, Summaries(joined, means))


def describe_afresh(
    spec: ModelSpec, bags: BagArray, scores: ScorePrior, num_outputs: int, seed: int
) -> tuple[Basis, Spectrum, BagTerms, Described]:
    """Choose a basis and the bag terms for some training bags, and describe them in it."""
    basis, spectrum = make_basis(spec, bags, seed)
    described, kernel = describe(basis, bags), None
    summaries, means = described.summaries
    if bags.sizes.max() == 1:
        # Terms for the whole bag would only repeat f, and take a part of what it should learn.
        return basis, spectrum, BagTerms.of(None, None), described
    if summaries:
        most = max(min(_MOST_DIRECTIONS // num_outputs, _MOST_CELLS // len(bags)), 32)
        has_width = spec.fixed_width is not None
        kernel = BagKernel.of(basis.kernel, summaries, has_width, scores.least_bag_variance, most)
    some = sample_rows(bags.num_instances)
    functions = described.functions.reshape(-1, means.shape[1])[described.rows[some]]
    least = _SHIFT_MARGIN * scores.least_bag_variance
    shift = Shift.of(functions - means[bags.owners()[some]], means, spectrum.variances, least)
    return basis, spectrum, BagTerms.of(kernel, shift), described


def _allocate(num_rows: int, width: int) -> np.ndarray:
    """Return zeros that begin on a page, so that JAX on a CPU can use them without a copy.

    If they would take most of the free memory, a temporary file holds them.
    """
    size = 4 * num_rows * width
    if size < host_memory() // 2:
        buffer: Any = mmap.mmap(-1, size)
    else:
        with tempfile.TemporaryFile() as file:
            buffer = np.memmap(file, np.uint8, "w+", shape=size)
    return np.frombuffer(buffer, np.float32).reshape(num_rows, width)
