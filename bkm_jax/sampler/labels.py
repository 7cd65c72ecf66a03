"""The instance labels given f: drawn, or summed out.

The paper draws one label at a time (§4.1), which cannot move when n₊ + n₋ fills the bag. Here all
of a bag's labels are drawn at once, independently of their previous values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from bkm_jax.model.probit import probit
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.sampler import at_least_one, counts
from bkm_jax.sampler.layout import Layout


class Marginal(NamedTuple):
    """The supervision's likelihood with the labels summed out."""

    count_log_likelihood: Array
    """(bags,) log Σ_c w(c) P(c), over the count c of positives among the unknown labels."""
    known_log_likelihood: Array
    """(rows,) the log-likelihood of each known label, and 0 in the other rows."""
    positive: Array
    """(rows,) the probability that the label is 1, given f and the supervision."""
    gradient: Array
    """(rows,) the gradient of the whole log-likelihood in f."""


def draw_labels(key: Array, response: Array, layout: Layout, gpu_forms: bool = False) -> Array:
    """Return labels, (rows,) bool, from their distribution given f and the supervision."""
    # One call makes all the random numbers, since each call is slow to compile.
    shape = (len(response) + 3 * layout.cell_row.size,)
    uniform = optimization_barrier(jax.random.uniform(key, shape, response.dtype, minval=1e-10))
    log_on, log_off, *_ = probit(response)
    cell_uniform = uniform[len(response) :]
    if layout.has_trees:
        tree = counts.build_tree(log_on, log_off, layout, gpu_forms)
        cell_labels = counts.draw_cells(cell_uniform, tree, layout)
    else:
        rates = at_least_one.log_rates(log_on, log_off, layout)
        cell_labels = at_least_one.draw_cells(cell_uniform, rates, layout)
    return _by_row(cell_labels, jnp.log(uniform[: len(response)]) < log_on, layout)


def sum_out(response: Array, layout: Layout, gpu_forms: bool = False) -> Marginal:
    """Return the log-likelihood of f, its gradient, and each label's probability."""
    log_on, log_off, slope_on, slope_off = probit(response)
    if layout.has_trees:
        tree = counts.build_tree(log_on, log_off, layout, gpu_forms)
        count_log_likelihood = tree.log_likelihood
        cell_probabilities = counts.marginals(tree, layout)
    else:
        rates = at_least_one.log_rates(log_on, log_off, layout)
        count_log_likelihood = rates.log_likelihood.astype(float)
        cell_probabilities = at_least_one.marginals(rates, layout)
    positive = _by_row(cell_probabilities, jnp.exp(jnp.maximum(log_on, -60)), layout)
    is_supervised = (layout.known >= 0) | (layout.row_cell < layout.cell_row.size)
    return Marginal(
        count_log_likelihood=count_log_likelihood,
        known_log_likelihood=jnp.where(
            layout.known == 1, log_on, jnp.where(layout.known == 0, log_off, 0)
        ),
        positive=positive,
        gradient=jnp.where(is_supervised, positive * slope_on - (1 - positive) * slope_off, 0),
    )


def _by_row(cell_values: Array, free_values: Array, layout: Layout) -> Array:
    """Give each row its cell's value, or its known label, or else its value in `free_values`."""
    outside_cell = jnp.where(layout.known == UNKNOWN, free_values, layout.known == 1)
    in_cell = optimization_barrier(cell_values).at[layout.row_cell].get(mode="clip")
    return jnp.where(layout.row_cell < len(cell_values), in_cell, outside_cell)
