"""The distribution of each bag's count of positives, by convolving up a tree.

A bag's log odds are first *tilted* by a constant θ, and its weights by −θ a count. That changes
no conditional probability, but brings the likely counts to those that the weights favour. So
nothing that matters underflows, and a node of n cells needs only the 6√n counts around its
mean: by Hoeffding's bound the rest have less than 10⁻⁷ of the probability. Time is then N log N
for bags of any size.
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
from bkm_jax.sampler.layout import TWIG, TWIG_DEPTH, Layout
from bkm_jax.sampler.platforms import by_platform

# Log odds are cut off here, which an f of 280 reaches.
_SURE = 4e4
_TILT_BITS = 16
# Longer sums of products are made by FFT, whose rounding is about so large.
_NOISE = 3e-7


class Level(NamedTuple):
    """The tilted distributions of the counts under one level's nodes."""

    chances: Array
    """(width, nodes)"""
    lowest: Array | None
    """(nodes,) the count of the first row, where the rows leave some counts out."""


class Tree(NamedTuple):
    """All levels, from the cells up, and what the bags' weights make of their roots."""

    levels: list[Level]
    log_evidence: Array
    """(bags,) log Σ_c w(c) P(c), or 0 for a bag with no tree."""
    places: Array
    """(TWIG + 1, twigs) where each weighted count is among the levels above the cells."""
    pull: Array
    """(TWIG + 1, twigs) its tilted weight over the bag's evidence."""
    posterior: Array
    """(TWIG + 1, twigs) its probability under the weights."""


def grow(log_on: Array, log_off: Array, layout: Layout, gpu_forms: bool) -> Tree:
    """Build the tree from each row's log-probability of either label."""
    rows, bag, bags = layout.cell_row.reshape(TWIG, -1), layout.twig_bag, layout.bag_start
    log_on = jnp.maximum(log_on, -_SURE).at[rows].get(mode="fill", fill_value=-10 * _SURE)
    log_off = jnp.maximum(log_off, -_SURE).at[rows].get(mode="fill", fill_value=0)
    # A GPU would sooner try many tilts at once than launch many small operations.
    by_halves, by_sixteenths = (partial(_tilt, bits=bits) for bits in (1, 4))
    find = by_sixteenths if gpu_forms else by_platform(by_halves, by_sixteenths)
    tilt, mean = find(log_on - log_off, layout)
    tilt, middle = tilt[bag][None, :], jnp.round(mean).astype(jnp.int32)[bag][None, :]
    odds = log_on - log_off + tilt
    lesser = jnp.where(jnp.abs(odds) < 30, jnp.exp(-jnp.minimum(jnp.abs(odds), 30)), 0)
    on, off = (jnp.where(side, 1, lesser) / (1 + lesser) for side in (odds > 0, odds <= 0))

    levels, means = [Level(jnp.stack([off.ravel(), on.ravel()]), None)], on.ravel()
    while len(means) > layout.cell_row.shape[1]:
        means = means.reshape(2, -1).sum(axis=0)
        levels.append(optimization_barrier(_join(levels[-1], means, 2 ** len(levels))))

    counts = layout.twig_count[None, :] + np.arange(TWIG + 1, dtype=np.int32)[:, None]
    places = _places(levels[TWIG_DEPTH:], counts, layout)
    flat = jnp.concatenate([level.chances.ravel() for level in levels[TWIG_DEPTH:]])
    weights = layout.log_weights - tilt * (counts - middle)
    peak = jnp.full(bags.shape, -1e30, odds.dtype).at[bag].max(weights.max(axis=0))
    weights = jnp.exp(jnp.maximum(weights - peak[bag][None, :], -40)) * (weights > -jnp.inf)
    joint = weights * (flat.at[places].get(mode="fill", fill_value=0) + 1e-18)
    evidence = jnp.full(bags.shape, 1e-30, odds.dtype).at[bag].add(joint.sum(axis=0))

    # Undoing the tilt takes θ for each likely positive and −θ for each of `middle`. Large bags
    # would lose the difference in float32.
    untilted = (jnp.where(odds > 0, log_on, log_off) + jnp.log(1 + lesser)).sum(axis=0, dtype=float)
    surplus = jnp.sum(odds > 0, axis=0) - middle[0] * (layout.twig_count == 0)
    undone = jnp.zeros(bags.shape).at[bag].add(untilted + tilt[0].astype(float) * surplus)
    log_evidence = jnp.where(layout.bag_level > 0, undone + peak + jnp.log(evidence), 0)
    evidence = evidence[bag][None, :]
    return Tree(levels, log_evidence, places, weights / evidence, joint / evidence)


def marginals(tree: Tree, layout: Layout) -> Array:
    """Return each cell's probability of being positive under its bag's weights."""
    pulls = _at_roots(tree, tree.pull)
    # The derivative of the evidence in each node's chances, from the top down.
    message = pulls.pop()
    for parent, child in zip(tree.levels[:0:-1], tree.levels[-2::-1], strict=True):
        width = len(child.chances)
        if parent.lowest is not None:
            rows = jnp.arange(2 * width - 1)[:, None] - _shift(parent.lowest, child)[None, :]
            message = _rows(message, rows)
        siblings = child.chances.reshape(width, 2, -1)[::-1, ::-1]
        message = _slide(siblings, message[:, None]).reshape(width, -1)
        message += pulls.pop() if pulls else 0
    off, on = jnp.maximum(message, 0) * tree.levels[0].chances
    return on / (off + on + 1e-30)


def deal(uniform: Array, tree: Tree, layout: Layout) -> Array:
    """Draw each bag's count, and deal it down to the cells. Takes 3 numbers for each cell."""
    bag, shape = layout.twig_bag, tree.posterior.shape
    # Of exponential waits at rates in proportion to the posterior, the shortest is a draw from it.
    rate = tree.posterior / -jnp.log(uniform[: np.prod(shape)].reshape(shape))
    best = jnp.zeros(layout.bag_start.shape, rate.dtype).at[bag].max(rate.max(axis=0))
    counts = layout.twig_count[None, :] + np.arange(TWIG + 1, dtype=np.int32)[:, None]
    counts = jnp.where(rate >= best[bag][None, :] * (1 - 1e-6), counts, 0).max(axis=0)
    totals = jnp.zeros_like(layout.bag_start).at[bag].max(counts)

    count, used = jnp.zeros(layout.cell_row.shape[1], jnp.int32), rate.size
    for level in range(len(tree.levels) - 1, 0, -1):
        if level >= TWIG_DEPTH:
            owner = bag[: len(count)]
            count = jnp.where(layout.bag_level[owner] == level, totals[owner], count)
        chances, lowest = tree.levels[level - 1]
        left, right = jnp.split(chances, 2, axis=1)
        low, other = (0, 0) if lowest is None else jnp.split(lowest, 2)
        joint = left * _rows(right, (count - low - other)[None, :] - jnp.arange(len(left))[:, None])
        sums = lax.cumsum(joint, axis=0)
        point = uniform[used : used + len(count)] * sums[-1]
        own = jnp.argmax((sums >= point[None, :]) & (joint > 0), axis=0).astype(jnp.int32) + low
        count, used = jnp.concatenate([own, count - own]), used + len(count)
    return count > 0


def _tilt(log_odds: Array, layout: Layout, *, bits: int) -> tuple[Array, Array]:
    """Find the θ that equals the weights' slope at the tilted mean count. Return both.

    Every kind of supervision has concave log weights, so there is one. Each round cuts the range
    of its arcsinh in 2^`bits` parts, and keeps one.
    """
    cuts = np.arange(1, 2**bits, dtype=np.float32)[None, :]

    def narrow(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        low, step, _, _ = carry
        places = low[:, None] + step * cuts
        tilts = (jnp.exp(places) - jnp.exp(-places)) / 2
        odds = jnp.clip(log_odds[:, :, None] + tilts[layout.twig_bag][None], -40, 40)
        means = (
            jnp.zeros_like(tilts)
            .at[layout.twig_bag]
            .add(optimization_barrier(sum(jax.nn.sigmoid(odds))))
        )
        rises = layout.slopes[layout.bag_start[:, None] + means.astype(jnp.int32)] > tilts
        count = rises.sum(axis=1, dtype=low.dtype)
        is_nearest = cuts == jnp.maximum(count, 1)[:, None]
        nearest = (jnp.sum(values, axis=1, where=is_nearest) for values in (tilts, means))
        return low + step * count, step / 2**bits, *nearest

    zeros, reach = jnp.zeros(layout.bag_start.shape, log_odds.dtype), float(np.arcsinh(1.1 * _SURE))
    start = zeros - reach, jnp.asarray(2 * reach / 2**bits, log_odds.dtype), zeros, zeros
    return lax.fori_loop(0, _TILT_BITS // bits, narrow, start)[2:]


def _join(child: Level, means: Array, size: int) -> Level:
    """Convolve the two halves of a level, for nodes of `size` cells with the given mean counts."""
    left, right = jnp.split(child.chances, 2, axis=1)
    chances = _slide(left, jnp.pad(right, ((len(left) - 1,) * 2, (0, 0))))
    if len(left) > FFT_ABOVE_TERMS:
        chances = jnp.where(chances > _NOISE, chances, 0)
    reach = isqrt(9 * size) + 1
    if len(chances) <= 2 * reach + 1:
        return Level(chances, None)
    lowest = jnp.maximum(jnp.round(means).astype(jnp.int32) - reach, 0)
    rows = jnp.arange(2 * reach + 1)[:, None] + _shift(lowest, child)[None, :]
    return Level(_rows(chances, rows), lowest)


def _slide(short: Array, long: Array) -> Array:
    """Convolve along the first axis, where `short` lies wholly within `long`."""
    width, count = len(short), len(long) - len(short) + 1
    if width <= FFT_ABOVE_TERMS:
        short, long = optimization_barrier((short[::-1], long))
        return sum(
            (short[at, None] * long[at : at + count] for at in range(1, width)),
            short[:1] * long[:count],
        )
    size = next_fast_len(len(long), real=True)
    product = jnp.fft.rfft(short, size, axis=0) * jnp.fft.rfft(long, size, axis=0)
    return jnp.fft.irfft(product, size, axis=0)[width - 1 : len(long)]


def _shift(lowest: Array, child: Level) -> Array:
    """Return the row of the children's convolution at which their parent's rows begin."""
    return lowest if child.lowest is None else lowest - child.lowest.reshape(2, -1).sum(axis=0)


def _rows(values: Array, rows: Array) -> Array:
    """Take some rows of each column, with zeros for those beyond its ends."""
    taken = jnp.take_along_axis(values, rows, axis=0, mode="clip", wrap_negative_indices=False)
    return jnp.where((rows >= 0) & (rows < len(values)), taken, 0)


def _places(levels: list[Level], counts: Array, layout: Layout) -> Array:
    """Find the bags' counts in the flattened levels. One that is left out is past their end."""
    widths, nodes = np.array([level.chances.shape for level in levels], np.int32).T
    lowest = jnp.concatenate(
        [
            jnp.zeros(n, jnp.int32) if one.lowest is None else one.lowest
            for one, n in zip(levels, nodes, strict=True)
        ]
    )
    table = np.stack(
        [widths, nodes, np.cumsum(nodes) - nodes, np.cumsum(widths * nodes) - widths * nodes]
    )
    level, node = layout.bag_level[layout.twig_bag], layout.bag_node[layout.twig_bag]
    width, stride, first_node, first = jnp.asarray(table, jnp.int32)[
        :, jnp.maximum(level - TWIG_DEPTH, 0), None
    ].swapaxes(1, 2)
    row = counts - lowest[first_node + node[None, :]]
    is_kept = (row >= 0) & (row < width) & (layout.log_weights > -jnp.inf)
    return jnp.where(is_kept, first + row * stride + node[None, :], widths @ nodes)


def _at_roots(tree: Tree, values: Array) -> list[Array]:
    """Spread a value for each weighted count over the levels above the cells."""
    shapes = [level.chances.shape for level in tree.levels[TWIG_DEPTH:]]
    ends = np.cumsum(np.prod(shapes, axis=1))
    flat = jnp.zeros(ends[-1], values.dtype).at[tree.places].set(values, mode="drop")
    return list(map(jnp.reshape, jnp.split(flat, ends[:-1]), shapes))
