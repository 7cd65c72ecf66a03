"""The labels of bags that need only hold one positive, which takes no tree of counts.

Give each instance a clock that rings at the rate −log Φ(−f). It is positive if that rings before
time 1, and so is a bag, whose rate is the sum of its instances'.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from bkm_jax.sampler.layout import Layout

# Below this log of x, series stand in for log(1 − x) and 1 − exp(−x), which float32 would lose.
_SMALL = -4.0


class Clocks(NamedTuple):
    """The rates of the cells and the bags, in logs."""

    log_on: Array
    """(TWIG, twigs) log Φ(f)."""
    of_cells: Array
    """(TWIG, twigs)"""
    of_bags: Array
    """(bags,)"""
    log_evidence: Array
    """(bags,) the log-probability of a positive, or 0 for a bag with no cells."""


def wind(log_on: Array, log_off: Array, layout: Layout) -> Clocks:
    """Find the rates from each row's log-probability of either label."""
    rows, bag = layout.cell_row, layout.twig_bag
    log_on = log_on.at[rows].get(mode="fill", fill_value=-1e30)
    log_off = log_off.at[rows].get(mode="fill", fill_value=0)
    on = jnp.exp(jnp.clip(log_on, -30, 0))
    cells = jnp.where(log_on < _SMALL, log_on + on * (1 / 2 + on * 5 / 24), jnp.log(-log_off))
    peak = _largest(cells := optimization_barrier(cells), layout)
    shares = jnp.exp(jnp.maximum(cells - peak[bag][None, :], -40)).sum(axis=0)
    bags = peak + jnp.log(jnp.full_like(peak, 1e-30).at[bag].add(shares))
    rate = jnp.exp(jnp.clip(bags, -30, 4))
    evidence = jnp.where(
        bags < _SMALL, bags - rate * (1 / 2 - rate / 24), jnp.log(-jnp.expm1(-rate))
    )
    return Clocks(
        log_on, cells, bags, optimization_barrier(jnp.where(layout.bag_level > 0, evidence, 0))
    )


def marginals(clocks: Clocks, layout: Layout) -> Array:
    """Return each cell's probability of being positive, given that some cell of its bag is."""
    ratio = clocks.log_on - clocks.log_evidence[layout.twig_bag][None, :]
    return jnp.exp(jnp.clip(ratio, -60, 0)).ravel()


def deal(uniform: Array, clocks: Clocks, layout: Layout) -> Array:
    """Draw the first clock of each bag to ring, and the rest after it. Takes 3 numbers a cell."""
    bag, (race, later, when) = layout.twig_bag, uniform.reshape(3, *clocks.of_cells.shape)
    speed = optimization_barrier(
        clocks.of_cells - clocks.of_bags[bag][None, :] - jnp.log(-jnp.log(race))
    )
    is_first = speed >= _largest(speed, layout)[bag][None, :] - 1e-6
    # Each bag takes one of its twigs' numbers, for the time of the first ring given that it is < 1.
    point = jnp.zeros_like(clocks.of_bags).at[bag].add(when[0] * (layout.twig_count == 0))
    rate = jnp.exp(jnp.clip(clocks.of_bags, -30, 60))
    left = 1 + jnp.log1p(point * jnp.expm1(-rate)) / rate
    rings = -jnp.log(later) < jnp.exp(jnp.maximum(clocks.of_cells, -60)) * left[bag][None, :]
    return (is_first | rings).ravel()


def _largest(of_cells: Array, layout: Layout) -> Array:
    lowest = jnp.full(layout.bag_level.shape, -1e30, of_cells.dtype)
    return lowest.at[layout.twig_bag].max(of_cells.max(axis=0))
