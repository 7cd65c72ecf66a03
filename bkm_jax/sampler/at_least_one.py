"""The labels of bags that need only hold one positive, in closed form and with no tree of counts.

Give each instance an exponential waiting time of rate λ = −log Φ(−f), and call it positive if
that time is below 1, which has probability Φ(f). A bag is positive if its shortest time is below 1,
and that time is exponential too, with the sum Λ of the instances' rates.

`layout.py` explains cells and leaves. Exponents are clipped to stay within float32's range.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from bkm_jax.sampler.layout import Layout

# A value of log x. Below it, series replace log(1 − x) and 1 − exp(−x), which float32 would lose.
_SERIES_BELOW = -4.0


class LogRates(NamedTuple):
    """The logs of the waiting times' rates, and of the probabilities that go with them."""

    log_on: Array
    """(LEAF_SIZE, leaves) log Φ(f) for each cell."""
    cells: Array
    """(LEAF_SIZE, leaves) log λ."""
    bags: Array
    """(bags,) log Λ."""
    log_likelihood: Array
    """(bags,) log(1 − exp(−Λ)), the log-probability of a positive; 0 for a bag with no cells."""


def log_rates(log_on: Array, log_off: Array, layout: Layout) -> LogRates:
    """Return the cells' and the bags' rates, given log Φ(f) and log Φ(−f) for each row."""
    rows, bag = layout.cell_row, layout.leaf_bag
    log_on = log_on.at[rows].get(mode="fill", fill_value=-1e30)
    log_off = log_off.at[rows].get(mode="fill", fill_value=0)
    on = jnp.exp(jnp.clip(log_on, -30, 0))
    cells = optimization_barrier(
        jnp.where(log_on < _SERIES_BELOW, log_on + on * (1 / 2 + on * 5 / 24), jnp.log(-log_off))
    )
    # A log-sum-exp over each bag's cells.
    peak = _max_by_bag(cells, layout)
    leaf_sums = jnp.exp(jnp.maximum(cells - peak[bag][None, :], -40)).sum(axis=0)
    bags = peak + jnp.log(jnp.full_like(peak, 1e-30).at[bag].add(leaf_sums))
    rate = jnp.exp(jnp.clip(bags, -30, 4))
    log_likelihood = jnp.where(
        bags < _SERIES_BELOW, bags - rate * (1 / 2 - rate / 24), jnp.log(-jnp.expm1(-rate))
    )
    log_likelihood = optimization_barrier(jnp.where(layout.bag_level > 0, log_likelihood, 0))
    return LogRates(log_on, cells, bags, log_likelihood)


def marginals(rates: LogRates, layout: Layout) -> Array:
    """Return each cell's probability of being positive, given that its bag holds a positive."""
    log_ratio = rates.log_on - rates.log_likelihood[layout.leaf_bag][None, :]
    return jnp.exp(jnp.clip(log_ratio, -60, 0)).ravel()


def draw_cells(uniform: Array, rates: LogRates, layout: Layout) -> Array:
    """Draw the cells' labels given a positive in each bag, from three `uniform` numbers a cell."""
    bag = layout.leaf_bag
    for_first, for_waits, for_time = uniform.reshape(3, *rates.cells.shape)
    # The Gumbel-max trick picks the cell with the shortest time, with probability λ / Λ.
    score = optimization_barrier(
        rates.cells - rates.bags[bag][None, :] - jnp.log(-jnp.log(for_first))
    )
    is_first = score >= _max_by_bag(score, layout)[bag][None, :] - 1e-6
    # That time, given that it is below 1, comes from one number in the bag's first leaf.
    quantile = jnp.zeros_like(rates.bags).at[bag].add(for_time[0] * (layout.leaf_offset == 0))
    rate = jnp.exp(jnp.clip(rates.bags, -30, 60))
    time_left = 1 + jnp.log1p(quantile * jnp.expm1(-rate)) / rate
    # Exponential times have no memory, so the other cells start afresh from there.
    is_in_time = (
        -jnp.log(for_waits) < jnp.exp(jnp.maximum(rates.cells, -60)) * time_left[bag][None, :]
    )
    return (is_first | is_in_time).ravel()


def _max_by_bag(cell_values: Array, layout: Layout) -> Array:
    lowest = jnp.full(layout.bag_level.shape, -1e30, cell_values.dtype)
    return lowest.at[layout.leaf_bag].max(cell_values.max(axis=0))
