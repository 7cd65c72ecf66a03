"""The training bags as the pooled model sees them: in its basis, with their labels."""

import mmap
import tempfile
from dataclasses import dataclass, replace
from typing import NamedTuple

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

# About this many instances make one task for a thread, which bounds the memory that it needs.
_BATCH_INSTANCES = 2048
# The lengths that a tile may have, in rows. Longer tiles need fewer scatters, but more padding.
_TILE_LENGTHS = (1, 2, 4, 8, 16, 32)
# The longest tile is chosen whose padding adds no more than this share to the rows.
_MAX_PADDING = 0.08
# With fewer instances, the rows are rounded up coarsely: padding is then cheaper than compiling.
_COARSE_BELOW_INSTANCES = 2048
# The most directions of the bag kernel, over all outputs. A leapfrog step takes time in proportion
# to their square.
_MAX_DIRECTIONS = 2048
# The most directions times bags. A leapfrog step takes time in proportion to this product too.
_MAX_BAG_CELLS = 2**23
# Neither limit cuts the bag kernel below this number of directions.
_MIN_DIRECTIONS = 32
# The shift keeps directions down to this share of the bag kernel's smallest eigenvalue, since its
# amplitude is often several times as large.
_SHIFT_MARGIN = 0.2
# `sum_by_bag` skips an instance whose weight is below this share of 1 / (its bag's size). Under a
# sharp pooling, that spares most instances of a large bag.
_MIN_RELATIVE_WEIGHT = 1e-3


class Tiling(NamedTuple):
    """Rows cut into tiles, each within one bag: a sum by bag then needs few scatters."""

    length: int
    num_tiles: int

    @classmethod
    def of(cls, sizes: np.ndarray, length: int | None = None) -> "Tiling":
        """Choose the length, unless it is given. The count is rounded, to share compiled code."""
        tiles = {length: int(np.sum(-(-sizes // length))) for length in _TILE_LENGTHS}
        max_rows = (1 + _MAX_PADDING) * sizes.sum()
        longest = max(
            candidate for candidate, count in tiles.items() if candidate * count <= max_rows
        )
        length = length or shared_choice("tile length", longest)
        steps = 2 if sizes.sum() < _COARSE_BELOW_INSTANCES else 16
        rows = shared_size("rows", length * tiles[length], 256, steps)
        return cls(length, -(-rows // length))

    def rows(self, sizes: np.ndarray) -> np.ndarray:
        """Return each instance's row among the rows of all tiles, padding included."""
        padding = -sizes % self.length
        return np.arange(sizes.sum()) + np.repeat(np.cumsum(padding) - padding, sizes)


@dataclass(frozen=True)
class Design:
    """Labelled bags, none of them empty. Arrays have a row for each bag, unless stated."""

    functions: np.ndarray
    """(tiles, tile length, functions) float32, with zeros for padding. Selections share it."""
    rows: np.ndarray
    """(instances,) each instance's row in `matrix`."""
    sizes: np.ndarray
    bag_features: np.ndarray
    """(bags, features), from `BagTerms`."""
    linear: np.ndarray
    """(bags, 2 + covariates), from `SizeScale`."""
    targets: np.ndarray
    """The labels, from `Outcome.targets`."""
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
        """(rows, functions): the tiles, end to end."""
        return self.functions.reshape(-1, self.functions.shape[2])

    @property
    def labelled(self) -> np.ndarray:
        """The indices of the instances that have a known label."""
        return np.flatnonzero(np.any(self.known != UNKNOWN, axis=1))

    def label_weights(self, instances: np.ndarray) -> np.ndarray:
        """Return (instances, outputs): how much each label counts, or 0 if it is unknown."""
        owners = np.searchsorted(np.cumsum(self.sizes), instances, "right")
        return self.known_weights[owners] * (self.known[instances] != UNKNOWN)

    def values(self, coefficients: np.ndarray) -> np.ndarray:
        """Return (instances, n) float32: the instances' values under n rows of coefficients."""
        by_column = coefficients.T.astype(np.float32)
        # Copying the rows out first pays only for a small selection of the bags.
        if 4 * len(self.rows) < len(self.matrix):
            return self.matrix[self.rows] @ by_column
        return (self.matrix @ by_column)[self.rows]

    def sum_by_bag(self, weights: np.ndarray) -> np.ndarray:
        """Return (bags, functions): weighted sums of the functions, given (instances,) weights."""
        relative_weights = np.abs(weights) * np.repeat(self.sizes, self.sizes)
        kept = np.flatnonzero(relative_weights > _MIN_RELATIVE_WEIGHT)
        ends = np.searchsorted(kept, np.r_[0, np.cumsum(self.sizes)])
        parts = weights[kept].astype(np.float32), self.rows[kept], ends
        return sparse.csr_array(parts, shape=(len(self.sizes), len(self.matrix))) @ self.matrix

    def select(self, chosen: np.ndarray) -> "Design":
        """Keep the bags marked in a boolean array."""
        instances = np.repeat(chosen, self.sizes)
        by_bag = "sizes", "bag_features", "linear", "targets", "weights", "known_weights"
        kept = {name: getattr(self, name)[chosen] for name in by_bag}
        return replace(self, rows=self.rows[instances], known=self.known[instances], **kept)


class BasisValues(NamedTuple):
    """The part of a `Design` that needs no labels: its tiles and rows, and the bags' summaries."""

    functions: np.ndarray
    rows: np.ndarray
    summaries: Summaries


def evaluate_basis(basis: Basis, bags: BagArray, tiling: Tiling | None = None) -> BasisValues:
    """Evaluate the basis functions and summaries of bags that are not empty, in one pass."""
    tiling = tiling or Tiling.of(bags.sizes)
    rows, starts = tiling.rows(bags.sizes), np.r_[bags.starts, bags.num_instances]
    functions = _allocate(tiling.num_tiles * tiling.length, basis.projection.shape[1])

    def fill(members: np.ndarray) -> Summaries:
        instances = slice(starts[members[0]], starts[members[-1] + 1])
        points = basis.points(bags.features[instances])
        functions[rows[instances]] = batch_functions = basis(points)
        return Summaries.of(basis, points, batch_functions, bags.sizes[members])

    cuts = np.flatnonzero(np.diff(bags.starts // _BATCH_INSTANCES)) + 1
    of_features, means = zip(*in_threads(fill, np.split(np.arange(len(bags)), cuts)), strict=True)
    joined = [stack_rows(list(parts)) for parts in zip(*of_features, strict=True)]
    means = np.vstack(means)
    if not np.isfinite(means).all():
        raise basis.kernel.overflow()
    tiles = functions.reshape(tiling.num_tiles, tiling.length, -1)
    return BasisValues(tiles, rows, Summaries(joined, means))


def make_basis_and_terms(
    spec: ModelSpec, bags: BagArray, score_prior: ScorePrior, num_outputs: int, seed: int
) -> tuple[Basis, Spectrum, BagTerms, BasisValues]:
    """Choose a basis and the bag terms for the training bags, and evaluate the basis on them."""
    basis, spectrum = make_basis(spec, bags, seed)
    spectrum = spectrum.steepened(score_prior.max_effective_functions)
    basis_values = evaluate_basis(basis, bags)
    summaries, means = basis_values.summaries
    if bags.sizes.max() == 1:
        # Terms for the whole bag would only repeat f, and take a part of what it should learn.
        return basis, spectrum, BagTerms.of(None, None), basis_values
    kernel = None
    if summaries:
        affordable = min(_MAX_DIRECTIONS // num_outputs, _MAX_BAG_CELLS // len(bags))
        max_directions = max(affordable, _MIN_DIRECTIONS)
        is_width_fixed = spec.fixed_width is not None
        kernel = BagKernel.of(
            basis.kernel, summaries, is_width_fixed, score_prior.min_bag_eigenvalue, max_directions
        )
    sample = sample_rows(bags.num_instances)
    functions = basis_values.functions.reshape(-1, means.shape[1])[basis_values.rows[sample]]
    min_eigenvalue = _SHIFT_MARGIN * score_prior.min_bag_eigenvalue
    residuals = functions - means[bags.owners()[sample]]
    shift = Shift.of(residuals, means, spectrum.variances, min_eigenvalue)
    return basis, spectrum, BagTerms.of(kernel, shift), basis_values


def _allocate(num_rows: int, width: int) -> np.ndarray:
    """Return zeros that begin on a page, so that JAX on a CPU can use them without a copy.

    If they would take most of the free memory, a temporary file holds them.
    """
    size = 4 * num_rows * width
    if size < host_memory() // 2:
        buffer: mmap.mmap | np.memmap = mmap.mmap(-1, size)
    else:
        with tempfile.TemporaryFile() as file:
            buffer = np.memmap(file, np.uint8, "w+", shape=size)
    return np.frombuffer(buffer, np.float32).reshape(num_rows, width)
