"""Draws all the labels of a bag at once, given f.

The paper draws one label at a time (§4.1), which cannot move when n₊ + n₋ fills the bag. Here a
forward pass gives each block's distribution of counts, the counts are drawn under the bags'
weights, and a backward pass deals them out to instances. A bag of one block is drawn exactly;
the blocks of a larger one are drawn in turn, each given the count of the rest.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import log_ndtr, ndtr

from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.sampler.layout import Layout

# Blocks whose counts are drawn in one step.
_BATCH = 128
# The log of zero, kept finite so that differences are never NaN.
_NEVER = -1e30


def draw_labels(key: Array, response: Array, labels: Array, layout: Layout) -> Array:
    """Return new labels, (rows,) bool, given f and the present ones."""
    # One call for all the random numbers: each call takes long to compile.
    sizes = [len(response), len(layout.bag_size), len(layout.block_bag), layout.cell_block.size]
    uniform = jax.random.uniform(key, (sum(sizes),), response.dtype)
    for_free, for_turns, for_counts, for_cells = jnp.split(uniform, np.cumsum(sizes[:-1]))
    independent = jnp.where(layout.known == UNKNOWN, for_free < ndtr(response), layout.known == 1)

    rows = _rotate_members(for_turns, layout)
    real = rows < len(response)
    margin = response.at[rows].get(mode="fill", fill_value=0)
    log_on = jnp.where(real, log_ndtr(margin), _NEVER)
    log_off = jnp.where(real, log_ndtr(-margin), 0)
    changes = layout.cell_block[1:] != layout.cell_block[:-1]
    is_last = jnp.concatenate([changes, jnp.ones_like(changes[:1])])

    before = _forward(log_on, log_off, is_last, layout.counts)
    end = layout.block_end[:, 0], layout.block_end[:, 1]
    log_counts = _advance(before[end[0], :, end[1]].T, log_on[end], log_off[end]).T
    present = labels.at[rows].get(mode="fill", fill_value=False).astype(jnp.int32)
    present = jnp.zeros_like(layout.block_bag).at[layout.cell_block].add(present)
    counts = _draw_counts(for_counts, log_counts, present, layout)
    for_cells = for_cells.reshape(rows.shape)
    dealt = _backward(for_cells, before, log_on, log_off, is_last, counts[layout.cell_block])
    return independent.at[rows].set(dealt, mode="drop")


def label_probabilities(response: Array, labels: Array, layout: Layout) -> Array:
    """Return P(y_i = 1) given f and all other labels, whose mean over draws is the posterior's."""
    bag = layout.row_bag
    positives = labels.astype(jnp.int32)
    others = jnp.zeros_like(layout.bag_size).at[bag].add(positives)[bag] - positives
    gain = _log_weight(layout, bag, others + 1) - _log_weight(layout, bag, others)
    log_odds = log_ndtr(response) - log_ndtr(-response) + gain
    return jnp.where(layout.known == UNKNOWN, jax.nn.sigmoid(log_odds), layout.known == 1)


def _log_weight(layout: Layout, bag: Array, count: Array) -> Array:
    position = layout.bag_start[bag] + bag + jnp.minimum(count, layout.bag_size[bag])
    return layout.log_weights[position]


def _rotate_members(uniform: Array, layout: Layout) -> Array:
    """Return the row at each place in the lanes. A random turn moves the blocks' borders."""
    size = jnp.maximum(layout.bag_size, 1)
    turn = (uniform * size).astype(jnp.int32)
    bag = layout.block_bag[layout.cell_block]
    rows = layout.members[layout.bag_start[bag] + (layout.cell_offset + turn[bag]) % size[bag]]
    return jnp.where(layout.bag_size[bag] > 0, rows, len(layout.known))


def _advance(log_counts: Array, log_on: Array, log_off: Array) -> Array:
    """Add one instance to each column's distribution of counts. The top count absorbs."""
    counts = jnp.arange(len(log_counts))[:, None]
    rise = jnp.where(counts > 0, log_counts[jnp.maximum(counts[:, 0] - 1, 0)], _NEVER)
    rise += log_on[None, :]
    stay = log_counts + jnp.where(counts < len(counts) - 1, log_off[None, :], 0)
    # `logaddexp` calls log1p, which XLA does not vectorise on CPUs.
    gap = jnp.minimum(jnp.abs(rise - stay), 30)
    return jnp.maximum(rise, stay) + jnp.log(1 + jnp.exp(-gap))


def _forward(log_on: Array, log_off: Array, is_last: Array, counts: Array) -> Array:
    """Return the log-probability of each count before each place: (length, states, lanes)."""
    nothing = jnp.where(counts == 0, 0, _NEVER).astype(log_on.dtype)[:, None]

    def step(log_counts: Array, place: tuple[Array, ...]) -> tuple[Array, Array]:
        on, off, restart = place
        return jnp.where(restart[None, :], nothing, _advance(log_counts, on, off)), log_counts

    start = jnp.repeat(nothing, log_on.shape[1], axis=1)
    return lax.scan(step, start, (log_on, log_off, is_last))[1]


def _draw_counts(uniform: Array, log_counts: Array, present: Array, layout: Layout) -> Array:
    """Draw each block's count given the rest of its bag."""
    # A bag's blocks are neighbours, so blocks this far apart are never of the same bag.
    stride = jnp.maximum(layout.num_rounds, -(-layout.num_blocks // _BATCH))

    def draw_batch(first: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        counts, totals = carry
        block = jnp.minimum(first + stride * jnp.arange(_BATCH, dtype=jnp.int32), len(counts) - 1)
        bag = layout.block_bag[block]
        rest = totals[bag] - counts[block]
        weights = _log_weight(layout, bag[:, None], rest[:, None] + layout.counts[None, :])
        cumulative = jnp.cumsum(jax.nn.softmax(log_counts[block] + weights), axis=1)
        drawn = jnp.argmax(cumulative > uniform[block, None] * cumulative[:, -1:], axis=1)
        drawn = jnp.where(block < layout.num_blocks, drawn, 0).astype(jnp.int32)
        return counts.at[block].set(drawn), totals.at[bag].set(rest + drawn)

    totals = jnp.zeros_like(layout.bag_size).at[layout.block_bag].add(present)
    return lax.fori_loop(jnp.int32(0), stride, draw_batch, (present, totals))[0]


def _backward(
    uniform: Array, before: Array, log_on: Array, log_off: Array, is_last: Array, totals: Array
) -> Array:
    """Draw each place's label given its block's count, from the last place to the first."""
    lanes, top = jnp.arange(before.shape[2]), before.shape[1] - 1

    def step(count: Array, place: tuple[Array, ...]) -> tuple[Array, Array]:
        index, on, off, last, total, chance = place
        count = jnp.where(last, total, count)
        same = before[index, count, lanes]
        # Three ways to reach this count: from one fewer, by overflowing the top, or unchanged.
        rise = jnp.where(count > 0, before[index, jnp.maximum(count - 1, 0), lanes] + on, -jnp.inf)
        overflow = jnp.where(count == top, same + on, -jnp.inf)
        best = jnp.maximum(jnp.maximum(rise, overflow), same + off)
        rise, overflow, stay = (jnp.exp(way - best) for way in (rise, overflow, same + off))
        point = chance * (rise + overflow + stay)
        return count - (point < rise), point < rise + overflow

    places = (jnp.arange(len(before)), log_on, log_off, is_last, totals, uniform)
    return lax.scan(step, totals[-1], places, reverse=True)[1]
