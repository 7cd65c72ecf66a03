"""Draws all the labels of a bag at once, given f.

The paper draws one label at a time (§4.1), which cannot move when n₊ + n₋ fills the bag. Here a
forward pass gives each block's distribution of counts, the counts are drawn under the bags'
weights, and a backward pass deals them out to instances. A bag of one block is drawn exactly;
the blocks of a larger one are drawn in turn, each given the count of the rest.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import log_ndtr, ndtr

from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.sampler.layout import Layout

# Blocks whose counts are drawn in one step.
_BATCH = 128


def draw_labels(key: Array, response: Array, labels: Array, layout: Layout) -> Array:
    """Return new labels, (rows,) bool, given f and the present ones."""
    free_key, turn_key, count_key, deal_key = jax.random.split(key, 4)
    free = jax.random.uniform(free_key, response.shape, response.dtype) < ndtr(response)
    independent = jnp.where(layout.known == UNKNOWN, free, layout.known == 1)

    rows = _rotate_members(turn_key, layout)
    real = rows < len(response)
    margin = response.at[rows].get(mode="fill", fill_value=0)
    log_on = jnp.where(real, log_ndtr(margin), -jnp.inf)
    log_off = jnp.where(real, log_ndtr(-margin), 0)
    changes = layout.cell_block[1:] != layout.cell_block[:-1]
    edge = jnp.ones_like(changes[:1])
    is_first, is_last = jnp.concatenate([edge, changes]), jnp.concatenate([changes, edge])

    before = _forward(log_on, log_off, is_first, layout.counts)
    end = layout.block_end[:, 0], layout.block_end[:, 1]
    log_counts = _advance(before[end], log_on[end], log_off[end])
    present = labels.at[rows].get(mode="fill", fill_value=False).astype(jnp.int32)
    present = jnp.zeros_like(layout.block_bag).at[layout.cell_block].add(present)
    counts = _draw_counts(count_key, log_counts, present, layout)
    dealt = _backward(deal_key, before, log_on, log_off, is_last, counts[layout.cell_block])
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


def _rotate_members(key: Array, layout: Layout) -> Array:
    """Return the row at each place in the lanes. A random turn moves the blocks' borders."""
    size = jnp.maximum(layout.bag_size, 1)
    turn = jax.random.randint(key, size.shape, 0, size, jnp.int32)
    bag = layout.block_bag[layout.cell_block]
    rows = layout.members[layout.bag_start[bag] + (layout.cell_offset + turn[bag]) % size[bag]]
    return jnp.where(layout.bag_size[bag] > 0, rows, len(layout.known))


def _advance(log_counts: Array, log_on: Array, log_off: Array) -> Array:
    """Add one instance to each row's distribution of counts. The top count absorbs."""
    lower = jnp.pad(log_counts[:, :-1], ((0, 0), (1, 0)), constant_values=-jnp.inf)
    is_top = jnp.arange(log_counts.shape[1]) == log_counts.shape[1] - 1
    stay = log_counts + jnp.where(is_top[None, :], 0, log_off[:, None])
    return jnp.logaddexp(stay, lower + log_on[:, None])


def _forward(log_on: Array, log_off: Array, is_first: Array, counts: Array) -> Array:
    """Return the log-probability of each count before each place: (length, lanes, states)."""
    nothing = jnp.where(counts == 0, 0, -jnp.inf).astype(log_on.dtype)[None, :]

    def step(log_counts: Array, place: tuple[Array, ...]) -> tuple[Array, Array]:
        on, off, first = place
        log_counts = jnp.where(first[:, None], nothing, log_counts)
        return _advance(log_counts, on, off), log_counts

    start = jnp.repeat(nothing, log_on.shape[1], axis=0)
    return lax.scan(step, start, (log_on, log_off, is_first))[1]


def _draw_counts(key: Array, log_counts: Array, present: Array, layout: Layout) -> Array:
    """Draw each block's count given the rest of its bag."""
    # A bag's blocks are neighbours, so blocks this far apart are never of the same bag.
    stride = jnp.maximum(layout.num_rounds, -(-layout.num_blocks // _BATCH))
    uniform = jax.random.uniform(key, present.shape, log_counts.dtype)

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
    key: Array, before: Array, log_on: Array, log_off: Array, is_last: Array, totals: Array
) -> Array:
    """Draw each place's label given its block's count, from the last place to the first."""
    lanes, top = jnp.arange(before.shape[1]), before.shape[2] - 1
    uniform = jax.random.uniform(key, log_on.shape, log_on.dtype)

    def step(count: Array, place: tuple[Array, ...]) -> tuple[Array, Array]:
        index, on, off, last, total, chance = place
        count = jnp.where(last, total, count)
        same = before[index, lanes, count]
        # Three ways to reach this count: from one fewer, by overflowing the top, or unchanged.
        rise = jnp.where(count > 0, before[index, lanes, jnp.maximum(count - 1, 0)] + on, -jnp.inf)
        overflow = jnp.where(count == top, same + on, -jnp.inf)
        best = jnp.maximum(jnp.maximum(rise, overflow), same + off)
        rise, overflow, stay = (jnp.exp(way - best) for way in (rise, overflow, same + off))
        point = chance * (rise + overflow + stay)
        return count - (point < rise), point < rise + overflow

    places = (jnp.arange(len(before)), log_on, log_off, is_last, totals, uniform)
    return lax.scan(step, totals[-1], places, reverse=True)[1]
