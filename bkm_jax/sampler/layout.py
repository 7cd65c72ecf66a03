"""Packs the bags' unknown labels into the fixed shapes that `counts.py` works on.

The unknown instances of a bag are the *cells* at the foot of a binary tree. Small trees lie side
by side within larger ones, so no bag is padded to more than twice its size. A level's first half
is joined to its second, so cell i is under node i mod n of a level with n nodes.

Where no bag asks for more than one positive, no tree is built above the twigs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.model.shapes import pad, padded_rows, round_up
from bkm_jax.model.supervision import UNKNOWN, Evidence

PADDING = -2
# The smallest tree has this depth. Its cells are a *twig*, and belong to one bag.
TWIG_DEPTH = 2
TWIG = 2**TWIG_DEPTH
_LEAST_DEPTH = 4


class Layout(NamedTuple):
    """The supervision as arrays. The last bag is a dummy, to which padding belongs."""

    known: Any
    """(rows,) int8: 1, 0, UNKNOWN or PADDING."""
    row_bag: Any
    """(rows,)"""
    row_cell: Any
    """(rows,) past the last cell for a row whose label is known, or free of any weight."""
    cell_row: Any
    """(2^depth, trees) past the last row for an empty cell."""
    twig_bag: Any
    """(twigs,)"""
    twig_count: Any
    """(twigs,) the first count that each has a weight for."""
    log_weights: Any
    """(TWIG + 1, twigs) the bag's weights on that count and the next ones."""
    slopes: Any
    """(rows + bags,) from `bag_start`: log w(c + 1) − log w(c), or ±inf towards a possible c."""
    bag_start: Any
    """(bags,)"""
    bag_level: Any
    """(bags,) the level of the bag's root; 0 if it has no tree."""
    bag_node: Any
    """(bags,) which node of that level it is."""

    @property
    def has_trees(self) -> bool:
        """Whether counts matter. Otherwise each bag with cells holds at least one positive."""
        return len(self.cell_row) > TWIG


class Sizes(NamedTuple):
    """The lengths of a layout's axes. The defaults are the least that are used."""

    rows: int = 1
    bags: int = 128
    depth: int = TWIG_DEPTH
    cells: int = 512

    @classmethod
    def of(cls, layout: Layout) -> "Sizes":
        depth = len(layout.cell_row).bit_length() - 1
        return cls(len(layout.known), len(layout.bag_start), depth, layout.cell_row.size)


def make_layout(evidence: Sequence[Evidence], least: Sizes | None = None) -> Layout:
    """Lay out the evidence of all bags, on axes no shorter than `least`."""
    least = least or Sizes()
    evidence = [_fix_forced(bag) for bag in evidence]
    sizes = np.array([len(bag.known) for bag in evidence])
    num_rows = padded_rows(max(sizes.sum(), least.rows))
    num_bags = round_up(len(evidence) + 1, least.bags)
    known = pad(np.concatenate([bag.known for bag in evidence]), num_rows, PADDING)
    row_bag = pad(np.repeat(np.arange(len(sizes)), sizes), num_rows, num_bags - 1)

    # Where the weights are flat the labels are independent, and need no tree.
    weights = [bag.log_weights if bag.log_weights.any() else np.zeros(1) for bag in evidence]
    members = pad(np.array([len(one) - 1 for one in weights]), num_bags)
    level = np.where(members > 0, np.maximum(np.frexp(members - 1)[1], TWIG_DEPTH), 0)
    depth, spans = max(int(level.max()), least.depth, _LEAST_DEPTH), (members > 0) * 2**level
    if least.depth == TWIG_DEPTH and all(map(_needs_no_tree, weights)):
        depth, spans = TWIG_DEPTH, -(-members // TWIG) * TWIG
    # With the largest first, each tree starts at a multiple of its own size.
    order = np.argsort(-level, kind="stable")
    first = np.zeros(num_bags, int)
    first[order] = np.cumsum(spans[order]) - spans[order]
    total = round_up(spans.sum(), least.cells, steps=1 if spans.sum() <= 2048 else 2)
    num_trees = -(-total // 2**depth)
    cell_at = _interleave(depth, num_trees)

    rows = np.flatnonzero((known == UNKNOWN) & (members[row_bag] > 0))
    places = first[row_bag[rows]] + _ranks(members)
    row_cell, cell_row = np.full(num_rows, len(cell_at)), np.full(len(cell_at), num_rows)
    row_cell[rows], cell_row[cell_at[places]] = cell_at[places], rows

    num_twigs = len(cell_at) // TWIG
    twigs = cell_at[::TWIG][: spans.sum() // TWIG]
    twig_bag, twig_count = np.full(num_twigs, num_bags - 1), np.zeros(num_twigs, int)
    twig_bag[twigs] = np.repeat(order, spans[order] // TWIG)
    twig_count[twigs] = TWIG * _ranks(spans[order] // TWIG)

    start = np.cumsum(members + 1) - (members + 1)
    counts, size = twig_count + np.arange(TWIG + 1)[:, None], members[twig_bag]
    # A twig leaves its last count to the next twig, unless that is the bag's size.
    is_own = (counts <= size) & ((counts < twig_count + TWIG) | (counts == size))
    is_own &= (twig_count < size)[None, :]
    flat = pad(np.concatenate(weights), num_rows + num_bags)
    slopes = pad(np.concatenate([_slopes(one) for one in weights]), len(flat))
    log_weights = np.where(is_own, flat[start[twig_bag] + np.minimum(counts, size)], -np.inf)
    node = cell_at[np.where(members > 0, first, 0)]
    indices = row_bag, row_cell, cell_row.reshape(-1, num_trees), twig_bag, twig_count
    return Layout(
        known,
        *(one.astype(np.int32) for one in indices),
        *(one.astype(np.float32) for one in (log_weights, slopes)),
        *(one.astype(np.int32) for one in (start, level, node)),
    )


def evidence_of(layout: Layout) -> list[Evidence]:
    """Undo `make_layout`. Any empty bags at the end are lost, and say nothing."""
    is_instance = layout.known != PADDING
    ends = np.cumsum(np.bincount(layout.row_bag[is_instance]))
    places = layout.bag_start[layout.twig_bag] + layout.twig_count + np.arange(TWIG + 1)[:, None]
    flat, is_own = np.full(len(layout.slopes), -np.inf), layout.log_weights > -np.inf
    flat[places[is_own]] = layout.log_weights[is_own]
    weights = np.split(flat, layout.bag_start[1:])
    return [
        Evidence(known, own if layout.bag_level[bag] else np.zeros(1))
        for bag, (known, own) in enumerate(
            zip(np.split(layout.known, ends)[:-1], weights, strict=False)
        )
    ]


def _needs_no_tree(log_weights: np.ndarray) -> bool:
    return len(log_weights) == 1 or (log_weights[0] == -np.inf and not log_weights[1:].any())


def _interleave(depth: int, num_trees: int) -> np.ndarray:
    """Return the cell at each place, where the places under any one node are neighbours."""
    return np.arange(num_trees << depth).reshape((2,) * depth + (num_trees,)).T.ravel()


def _ranks(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of some runs."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _slopes(log_weights: np.ndarray) -> np.ndarray:
    low, high = np.flatnonzero(np.isfinite(log_weights))[[0, -1]]
    slopes = np.where(np.arange(len(log_weights)) < low, np.inf, -np.inf)
    slopes[low:high] = np.diff(log_weights[low : high + 1])
    return slopes


def _fix_forced(bag: Evidence) -> Evidence:
    """Mark a bag's labels as known if they must be all negative or all positive."""
    possible = np.isfinite(bag.log_weights)
    if possible.sum() > 1 or not (possible[0] or possible[-1]):
        return bag
    known = np.where(bag.known == UNKNOWN, not possible[0], bag.known)
    return Evidence(known.astype(np.int8), np.zeros(1))
