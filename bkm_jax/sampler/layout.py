"""Packs the bags' unknown labels into the fixed shapes of `counts.py` and `at_least_one.py`.

Each unknown instance of a bag is a *cell* at level 0 of a binary tree. Cells are allotted a *leaf*
at a time: LEAF_SIZE cells of one bag, which form the smallest tree. Small trees lie side by side
within larger ones, so a bag is padded only to the next power of two. A level's first half is joined
to its second, so cell i is under node i mod n of a level with n nodes.

Where every bag with cells asks only for at least one positive, nothing is built above the leaves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bkm_jax.model.shapes import pad, padded_rows, round_up
from bkm_jax.model.supervision import UNKNOWN, LabelFactor
from bkm_jax.model.types import AnyArray

# The value of `Layout.known` in a row that holds no instance.
PADDING = -2
# The levels within a leaf. Deeper leaves would be fewer to gather by bag, but pad small bags more.
LEAF_DEPTH = 2
LEAF_SIZE = 2**LEAF_DEPTH
# The fewest levels of any tree of counts, so that problems with small bags share compiled code.
_MIN_DEPTH = 4
# Cells. Up to this many are padded to a power of two; more have two sizes in each doubling.
_MAX_COARSE_CELLS = 2048


class Layout(NamedTuple):
    """The supervision as arrays. The last bag is a dummy, to which padding belongs."""

    known: AnyArray
    """(rows,) int8: each row's label, as 1, 0, UNKNOWN or PADDING."""
    row_bag: AnyArray
    """(rows,) each row's bag."""
    row_cell: AnyArray
    """(rows,) each row's cell; past the last if its label is known or its bag has no weights."""
    cell_row: AnyArray
    """(2^depth, trees) each cell's row; past the last for an empty cell."""
    leaf_bag: AnyArray
    """(leaves,) each leaf's bag."""
    leaf_offset: AnyArray
    """(leaves,) how many cells of the same bag come before each leaf."""
    log_weights: AnyArray
    """(LEAF_SIZE + 1, leaves) the bag's log w(c) for c = `leaf_offset` + 0, 1, …

    Each of a bag's counts is stored in one leaf only, and all other entries are -inf."""
    slopes: AnyArray
    """(rows + bags,) log w(c + 1) − log w(c), or ±inf towards the counts that are possible."""
    bag_start: AnyArray
    """(bags,) the index in `slopes` of each bag's c = 0."""
    bag_level: AnyArray
    """(bags,) the level of each bag's root; 0 if it has no cells."""
    bag_node: AnyArray
    """(bags,) the root's index among the nodes of that level."""

    @property
    def has_trees(self) -> bool:
        """Whether counts matter. Otherwise each bag with cells holds at least one positive."""
        return len(self.cell_row) > LEAF_SIZE


class LayoutSizes(NamedTuple):
    """The lengths of a layout's axes. The defaults are minimums, which small problems share."""

    rows: int = 1
    bags: int = 128
    depth: int = LEAF_DEPTH
    cells: int = 512

    @classmethod
    def of(cls, layout: Layout) -> "LayoutSizes":
        depth = len(layout.cell_row).bit_length() - 1
        return cls(len(layout.known), len(layout.bag_start), depth, layout.cell_row.size)


def make_layout(factors: Sequence[LabelFactor], minimum: LayoutSizes | None = None) -> Layout:
    """Lay out the label factors of all bags, on axes no shorter than `minimum`."""
    minimum = minimum or LayoutSizes()
    factors = [_fix_forced_labels(bag) for bag in factors]
    sizes = np.array([len(bag.known) for bag in factors])
    num_rows = padded_rows(max(sizes.sum(), minimum.rows))
    num_bags = round_up(len(factors) + 1, minimum.bags)
    known = pad(np.concatenate([bag.known for bag in factors]), num_rows, PADDING)
    row_bag = pad(np.repeat(np.arange(len(sizes)), sizes), num_rows, num_bags - 1)

    # Where the weights are flat the labels are independent, and need no cells.
    weights = [bag.log_weights if bag.log_weights.any() else np.zeros(1) for bag in factors]
    num_unknown = pad(np.array([len(bag_weights) - 1 for bag_weights in weights]), num_bags)
    level = np.where(num_unknown > 0, np.maximum(np.frexp(num_unknown - 1)[1], LEAF_DEPTH), 0)
    depth = max(int(level.max()), minimum.depth, _MIN_DEPTH)
    # A bag's span is its number of cells, the empty ones included.
    spans = (num_unknown > 0) * 2**level
    if minimum.depth == LEAF_DEPTH and all(map(_needs_no_tree, weights)):
        depth, spans = LEAF_DEPTH, -(-num_unknown // LEAF_SIZE) * LEAF_SIZE
    # With the largest first, each tree starts at a multiple of its size.
    order = np.argsort(-level, kind="stable")
    first_place = np.zeros(num_bags, int)
    first_place[order] = np.cumsum(spans[order]) - spans[order]
    steps = 1 if spans.sum() <= _MAX_COARSE_CELLS else 2
    num_trees = -(-round_up(spans.sum(), minimum.cells, steps) // 2**depth)
    cell_at = _interleave(depth, num_trees)

    rows = np.flatnonzero((known == UNKNOWN) & (num_unknown[row_bag] > 0))
    places = first_place[row_bag[rows]] + _count_within_runs(num_unknown)
    row_cell, cell_row = np.full(num_rows, len(cell_at)), np.full(len(cell_at), num_rows)
    row_cell[rows], cell_row[cell_at[places]] = cell_at[places], rows

    num_leaves = len(cell_at) // LEAF_SIZE
    leaves = cell_at[::LEAF_SIZE][: spans.sum() // LEAF_SIZE]
    leaf_bag, leaf_offset = np.full(num_leaves, num_bags - 1), np.zeros(num_leaves, int)
    leaf_bag[leaves] = np.repeat(order, spans[order] // LEAF_SIZE)
    leaf_offset[leaves] = LEAF_SIZE * _count_within_runs(spans[order] // LEAF_SIZE)

    start = np.cumsum(num_unknown + 1) - (num_unknown + 1)
    counts, max_count = leaf_offset + np.arange(LEAF_SIZE + 1)[:, None], num_unknown[leaf_bag]
    # A leaf's last count is stored in the next leaf, unless it is the bag's largest.
    is_stored = (counts <= max_count) & ((counts < leaf_offset + LEAF_SIZE) | (counts == max_count))
    is_stored &= (leaf_offset < max_count)[None, :]
    flat = pad(np.concatenate(weights), num_rows + num_bags)
    slopes = pad(np.concatenate([_slopes(bag_weights) for bag_weights in weights]), len(flat))
    log_weights = flat[start[leaf_bag] + np.minimum(counts, max_count)]
    return Layout(
        known=known,
        row_bag=row_bag.astype(np.int32),
        row_cell=row_cell.astype(np.int32),
        cell_row=cell_row.reshape(-1, num_trees).astype(np.int32),
        leaf_bag=leaf_bag.astype(np.int32),
        leaf_offset=leaf_offset.astype(np.int32),
        log_weights=np.where(is_stored, log_weights, -np.inf).astype(np.float32),
        slopes=slopes.astype(np.float32),
        bag_start=start.astype(np.int32),
        bag_level=level.astype(np.int32),
        bag_node=cell_at[np.where(num_unknown > 0, first_place, 0)].astype(np.int32),
    )


def label_factors_of(layout: Layout) -> list[LabelFactor]:
    """Undo `make_layout`. Empty bags at the end are lost, but they carry no information."""
    is_instance = layout.known != PADDING
    ends = np.cumsum(np.bincount(layout.row_bag[is_instance]))
    starts = layout.bag_start[layout.leaf_bag] + layout.leaf_offset
    indices = starts + np.arange(LEAF_SIZE + 1)[:, None]
    flat, is_stored = np.full(len(layout.slopes), -np.inf), layout.log_weights > -np.inf
    flat[indices[is_stored]] = layout.log_weights[is_stored]
    weights = np.split(flat, layout.bag_start[1:])
    return [
        LabelFactor(known, log_weights if layout.bag_level[bag] else np.zeros(1))
        for bag, (known, log_weights) in enumerate(
            zip(np.split(layout.known, ends)[:-1], weights, strict=False)
        )
    ]


def _needs_no_tree(log_weights: np.ndarray) -> bool:
    """Whether a bag has no weights, or asks only for at least one positive."""
    return len(log_weights) == 1 or (log_weights[0] == -np.inf and not log_weights[1:].any())


def _interleave(depth: int, num_trees: int) -> np.ndarray:
    """Return the cell at each *place*: the order in which the cells under a node are adjacent."""
    return np.arange(num_trees << depth).reshape((2,) * depth + (num_trees,)).T.ravel()


def _count_within_runs(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each run of the given sizes: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _slopes(log_weights: np.ndarray) -> np.ndarray:
    """Return one bag's part of `Layout.slopes`."""
    low, high = np.flatnonzero(np.isfinite(log_weights))[[0, -1]]
    slopes = np.where(np.arange(len(log_weights)) < low, np.inf, -np.inf)
    slopes[low:high] = np.diff(log_weights[low : high + 1])
    return slopes


def _fix_forced_labels(bag: LabelFactor) -> LabelFactor:
    """Mark a bag's unknown labels as known if they must be all negative or all positive."""
    possible = np.isfinite(bag.log_weights)
    if possible.sum() > 1 or not (possible[0] or possible[-1]):
        return bag
    known = np.where(bag.known == UNKNOWN, not possible[0], bag.known)
    return LabelFactor(known.astype(np.int8), np.zeros(1))
