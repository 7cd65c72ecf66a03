"""The distribution of each bag's count of positives, by convolving up a tree.

A bag's likelihood is Σ_c w(c) P(c), where P(c) is the probability of c positives given f and w(c)
is the supervision's weight on that count. `layout.py` explains cells, leaves and levels.

Each bag is first *tilted*: a constant θ is added to its log odds, and θc is taken from log w(c).
That changes no conditional probability, but moves the likely counts to where the weights are large.
So nothing that matters underflows, and a node of n cells needs only the 6√n counts around its
mean: by Hoeffding's bound the rest have less than 10⁻⁷ of the probability. Time is then N log N
for bags of any size. Exponents are clipped to stay within float32's range.
"""

from functools import partial
from math import isqrt
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import optimization_barrier
from scipy.fft import next_fast_len

from bkm_jax.model.thresholds import FFT_ABOVE_TERMS
from bkm_jax.model.types import AnyArray
from bkm_jax.sampler.layout import LEAF_DEPTH, LEAF_SIZE, Layout
from bkm_jax.sampler.platforms import by_platform

# Log odds are clipped here, which bounds the search for θ. It takes an f of about 280 to reach.
_MAX_LOG_ODDS = 4e4
# The bits to which arcsinh θ is found. It need not be exact, since any θ is undone afterwards.
_TILT_BITS = 16
# A probability. An FFT's rounding error is about this large, so smaller results are set to zero.
_FFT_NOISE = 3e-7


class Level(NamedTuple):
    """For each node of one level, the tilted distribution of the count of positives under it."""

    probabilities: Array
    """(width, nodes) with a row for each count."""
    first_count: Array | None
    """(nodes,) the count in the first row; None where the rows hold every count from 0."""


class Tree(NamedTuple):
    """The distributions at all levels, and their combination with the weights at the bags' roots.

    The last three fields are (LEAF_SIZE + 1, leaves), with the counts of `Layout.log_weights`.
    """

    levels: list[Level]
    """From the cells up."""
    log_likelihood: Array
    """(bags,) log Σ_c w(c) P(c), or 0 for a bag with no tree."""
    root_indices: Array
    """The index of each count's probability in the flattened levels, from the leaves up."""
    root_gradient: Array
    """The derivative of the bag's log-likelihood in that tilted probability."""
    posterior: Array
    """The probability of each count given the supervision."""


def build_tree(log_on: Array, log_off: Array, layout: Layout, gpu_forms: bool) -> Tree:
    """Return the tree of counts, given log Φ(f) and log Φ(−f) for each row."""
    rows = layout.cell_row.reshape(LEAF_SIZE, -1)
    bag, by_bag = layout.leaf_bag, layout.bag_start.shape
    # An empty cell is negative under any tilt.
    log_on = jnp.maximum(log_on, -_MAX_LOG_ODDS)
    log_on = log_on.at[rows].get(mode="fill", fill_value=-10 * _MAX_LOG_ODDS)
    log_off = jnp.maximum(log_off, -_MAX_LOG_ODDS).at[rows].get(mode="fill", fill_value=0)
    # On a GPU, trying many tilts at once costs less than launching many small operations.
    by_halves, by_sixteenths = (partial(_find_tilt, bits=bits) for bits in (1, 4))
    find_tilt = by_sixteenths if gpu_forms else by_platform(by_halves, by_sixteenths)
    tilt, mean = find_tilt(log_on - log_off, layout)
    tilt, mean_count = tilt[bag][None, :], jnp.round(mean).astype(jnp.int32)[bag][None, :]
    log_odds = log_on - log_off + tilt
    # The tilted odds of each cell's less likely label.
    odds = jnp.where(jnp.abs(log_odds) < 30, jnp.exp(-jnp.minimum(jnp.abs(log_odds), 30)), 0)
    on, off = (jnp.where(side, 1, odds) / (1 + odds) for side in (log_odds > 0, log_odds <= 0))

    levels, means = [Level(jnp.stack([off.ravel(), on.ravel()]), None)], on.ravel()
    while len(means) > layout.cell_row.shape[1]:
        means = means.reshape(2, -1).sum(axis=0)
        levels.append(optimization_barrier(_parent_level(levels[-1], means, 2 ** len(levels))))

    counts = layout.leaf_offset[None, :] + np.arange(LEAF_SIZE + 1, dtype=np.int32)[:, None]
    indices = _root_indices(levels[LEAF_DEPTH:], counts, layout)
    flat = jnp.concatenate([level.probabilities.ravel() for level in levels[LEAF_DEPTH:]])
    log_weights = layout.log_weights - tilt * (counts - mean_count)
    peak = jnp.full(by_bag, -1e30, log_odds.dtype).at[bag].max(log_weights.max(axis=0))
    weights = jnp.exp(jnp.maximum(log_weights - peak[bag][None, :], -40)) * (log_weights > -jnp.inf)
    joint = weights * (flat.at[indices].get(mode="fill", fill_value=0) + 1e-18)
    total = jnp.full(by_bag, 1e-30, log_odds.dtype).at[bag].add(joint.sum(axis=0))

    # Undoing the tilt adds θ for each cell that is likely positive, and takes off θ · `mean_count`.
    # The counts are subtracted first, since float32 would lose the difference in a large bag.
    untilted = jnp.where(log_odds > 0, log_on, log_off) + jnp.log(1 + odds)
    untilted = untilted.sum(axis=0, dtype=float)
    surplus = jnp.sum(log_odds > 0, axis=0) - mean_count[0] * (layout.leaf_offset == 0)
    correction = jnp.zeros(by_bag).at[bag].add(untilted + tilt[0].astype(float) * surplus)
    log_likelihood = jnp.where(layout.bag_level > 0, correction + peak + jnp.log(total), 0)
    total = total[bag][None, :]
    return Tree(levels, log_likelihood, indices, weights / total, joint / total)


def marginals(tree: Tree, layout: Layout) -> Array:
    """Return each cell's probability of being positive under its bag's weights."""
    root_gradients = _scatter_to_roots(tree, tree.root_gradient)
    # The message is the log-likelihood's derivative in each node's probabilities, passed downwards.
    message = root_gradients.pop()
    for parent, child in zip(tree.levels[:0:-1], tree.levels[-2::-1], strict=True):
        width = len(child.probabilities)
        if parent.first_count is not None:
            rows = jnp.arange(2 * width - 1)[:, None]
            message = _take_rows(message, rows - _first_row(parent.first_count, child)[None, :])
        siblings = child.probabilities.reshape(width, 2, -1)[::-1, ::-1]
        message = _convolve(siblings, message[:, None]).reshape(width, -1)
        message += root_gradients.pop() if root_gradients else 0
    off, on = jnp.maximum(message, 0) * tree.levels[0].probabilities
    return on / (off + on + 1e-30)


def draw_cells(uniform: Array, tree: Tree, layout: Layout) -> Array:
    """Draw each bag's count and split it down the tree, from three `uniform` numbers a cell."""
    bag, shape = layout.leaf_bag, tree.posterior.shape
    # The count with the largest posterior / Exponential(1) is a draw from the posterior.
    score = tree.posterior / -jnp.log(uniform[: np.prod(shape)].reshape(shape))
    best = jnp.zeros(layout.bag_start.shape, score.dtype).at[bag].max(score.max(axis=0))
    counts = layout.leaf_offset[None, :] + np.arange(LEAF_SIZE + 1, dtype=np.int32)[:, None]
    counts = jnp.where(score >= best[bag][None, :] * (1 - 1e-6), counts, 0).max(axis=0)
    bag_counts = jnp.zeros_like(layout.bag_start).at[bag].max(counts)

    count, num_used = jnp.zeros(layout.cell_row.shape[1], jnp.int32), score.size
    for level in range(len(tree.levels) - 1, 0, -1):
        if level >= LEAF_DEPTH:
            node_bag = bag[: len(count)]
            count = jnp.where(layout.bag_level[node_bag] == level, bag_counts[node_bag], count)
        # Given a node's count c, its left child has k with probability ∝ left(k) · right(c − k).
        probabilities, first_count = tree.levels[level - 1]
        left, right = jnp.split(probabilities, 2, axis=1)
        first_left, first_right = (0, 0) if first_count is None else jnp.split(first_count, 2)
        right_rows = (count - first_left - first_right)[None, :] - jnp.arange(len(left))[:, None]
        joint = left * _take_rows(right, right_rows)
        cumulative = lax.cumsum(joint, axis=0)
        threshold = uniform[num_used : num_used + len(count)] * cumulative[-1]
        row = jnp.argmax((cumulative >= threshold[None, :]) & (joint > 0), axis=0)
        left_count = row.astype(jnp.int32) + first_left
        num_used += len(count)
        count = jnp.concatenate([left_count, count - left_count])
    return count > 0


def _find_tilt(log_odds: Array, layout: Layout, *, bits: int) -> tuple[Array, Array]:
    """Return each bag's θ and its tilted mean count, at which the slope of log w equals θ.

    Every kind of supervision has concave log weights, so such a θ exists. Each round cuts the range
    of arcsinh θ into 2^`bits` parts, and keeps the part that holds the solution.
    """
    cuts = np.arange(1, 2**bits, dtype=np.float32)[None, :]

    def narrow(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        low, spacing, _, _ = carry
        grid = low[:, None] + spacing * cuts
        tilts = (jnp.exp(grid) - jnp.exp(-grid)) / 2
        tilted = jnp.clip(log_odds[:, :, None] + tilts[layout.leaf_bag][None], -40, 40)
        means = (
            jnp.zeros_like(tilts)
            .at[layout.leaf_bag]
            .add(optimization_barrier(sum(jax.nn.sigmoid(tilted))))
        )
        is_too_low = layout.slopes[layout.bag_start[:, None] + means.astype(jnp.int32)] > tilts
        num_too_low = is_too_low.sum(axis=1, dtype=low.dtype)
        is_nearest = cuts == jnp.maximum(num_too_low, 1)[:, None]
        nearest = (jnp.sum(values, axis=1, where=is_nearest) for values in (tilts, means))
        return low + spacing * num_too_low, spacing / 2**bits, *nearest

    zeros = jnp.zeros(layout.bag_start.shape, log_odds.dtype)
    # The range has a margin, so that θ can outweigh any log odds.
    limit = float(np.arcsinh(1.1 * _MAX_LOG_ODDS))
    start = zeros - limit, jnp.asarray(2 * limit / 2**bits, log_odds.dtype), zeros, zeros
    return lax.fori_loop(0, _TILT_BITS // bits, narrow, start)[2:]


def _parent_level(child: Level, means: Array, size: int) -> Level:
    """Convolve the two halves of a level, for nodes of `size` cells with the given mean counts."""
    left, right = jnp.split(child.probabilities, 2, axis=1)
    probabilities = _convolve(left, jnp.pad(right, ((len(left) - 1,) * 2, (0, 0))))
    if len(left) > FFT_ABOVE_TERMS:
        probabilities = jnp.where(probabilities > _FFT_NOISE, probabilities, 0)
    # Only the counts within 3√n of the mean are kept.
    radius = isqrt(9 * size) + 1
    if len(probabilities) <= 2 * radius + 1:
        return Level(probabilities, None)
    first_count = jnp.maximum(jnp.round(means).astype(jnp.int32) - radius, 0)
    rows = jnp.arange(2 * radius + 1)[:, None] + _first_row(first_count, child)[None, :]
    return Level(_take_rows(probabilities, rows), first_count)


def _convolve(short: Array, long: Array) -> Array:
    """Convolve along the first axis, as `np.convolve` does with mode="valid"."""
    width, length = len(short), len(long) - len(short) + 1
    if width <= FFT_ABOVE_TERMS:
        short, long = optimization_barrier((short[::-1], long))
        return sum(
            (short[lag, None] * long[lag : lag + length] for lag in range(1, width)),
            short[:1] * long[:length],
        )
    size = next_fast_len(len(long), real=True)
    product = jnp.fft.rfft(short, size, axis=0) * jnp.fft.rfft(long, size, axis=0)
    return jnp.fft.irfft(product, size, axis=0)[width - 1 : len(long)]


def _first_row(first_count: Array, child: Level) -> Array:
    """Return the row of the children's convolution that holds their parent's `first_count`."""
    if child.first_count is None:
        return first_count
    return first_count - child.first_count.reshape(2, -1).sum(axis=0)


def _take_rows(values: Array, rows: Array) -> Array:
    """Take the given rows of each column, with zero for a row that is out of range."""
    taken = jnp.take_along_axis(values, rows, axis=0, mode="clip", wrap_negative_indices=False)
    return jnp.where((rows >= 0) & (rows < len(values)), taken, 0)


def _root_indices(levels: list[Level], counts: AnyArray, layout: Layout) -> Array:
    """Return where each of the bags' `counts` lies in the flattened levels, at the bag's root.

    A count that the root has dropped, or that has no weight, gets an index past the end.
    """
    widths, nodes = np.array([level.probabilities.shape for level in levels], np.int32).T
    first_counts = jnp.concatenate(
        [
            jnp.zeros(num_nodes, jnp.int32) if level.first_count is None else level.first_count
            for level, num_nodes in zip(levels, nodes, strict=True)
        ]
    )
    table = np.stack(
        [widths, nodes, np.cumsum(nodes) - nodes, np.cumsum(widths * nodes) - widths * nodes]
    )
    root_level, root_node = layout.bag_level[layout.leaf_bag], layout.bag_node[layout.leaf_bag]
    width, stride, first_node, first_index = jnp.asarray(table, jnp.int32)[
        :, jnp.maximum(root_level - LEAF_DEPTH, 0), None
    ].swapaxes(1, 2)
    row = counts - first_counts[first_node + root_node[None, :]]
    is_kept = (row >= 0) & (row < width) & (layout.log_weights > -jnp.inf)
    return jnp.where(is_kept, first_index + row * stride + root_node[None, :], widths @ nodes)


def _scatter_to_roots(tree: Tree, values: Array) -> list[Array]:
    """Return an array for each level from the leaves up, with `values` at the bags' roots."""
    shapes = [level.probabilities.shape for level in tree.levels[LEAF_DEPTH:]]
    ends = np.cumsum(np.prod(shapes, axis=1))
    flat = jnp.zeros(ends[-1], values.dtype).at[tree.root_indices].set(values, mode="drop")
    return list(map(jnp.reshape, jnp.split(flat, ends[:-1]), shapes))
