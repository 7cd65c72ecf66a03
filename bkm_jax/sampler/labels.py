"""The instance labels given f: drawn, or summed out.

The paper draws one label at a time (§4.1), which cannot move when n₊ + n₋ fills the bag. Here all
of a bag's labels are drawn at once, whatever they were before.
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

    of_counts: Array
    """(bags,) the log-likelihood of the weights on the unknown labels."""
    of_known: Array
    """(rows,) that of each known label."""
    positive: Array
    """(rows,) the probability that the label is 1."""
    gradient: Array
    """(rows,) of the whole log-likelihood, in f."""


def draw_labels(key: Array, response: Array, layout: Layout, gpu_forms: bool = False) -> Array:
    """Return labels, (rows,) bool, from their distribution given f and the supervision."""
    # One call for all the random numbers: each call takes long to compile.
    shape = (len(response) + 3 * layout.cell_row.size,)
    uniform = optimization_barrier(jax.random.uniform(key, shape, response.dtype, minval=1e-10))
    log_on, log_off, *_ = probit(response)
    spare = uniform[len(response) :]
    if layout.has_trees:
        dealt = counts.deal(spare, counts.grow(log_on, log_off, layout, gpu_forms), layout)
    else:
        dealt = at_least_one.deal(spare, at_least_one.wind(log_on, log_off, layout), layout)
    return _by_row(dealt, jnp.log(uniform[: len(response)]) < log_on, layout)


def sum_out(response: Array, layout: Layout, gpu_forms: bool = False) -> Marginal:
    """Return the likelihood of f, and what it implies of each label."""
    log_on, log_off, rise, fall = probit(response)
    if layout.has_trees:
        tree = counts.grow(log_on, log_off, layout, gpu_forms)
        of_counts, of_cells = tree.log_evidence, counts.marginals(tree, layout)
    else:
        clocks = at_least_one.wind(log_on, log_off, layout)
        of_counts, of_cells = (
            clocks.log_evidence.astype(float),
            at_least_one.marginals(clocks, layout),
        )
    positive = _by_row(of_cells, jnp.exp(jnp.maximum(log_on, -60)), layout)
    matters = (layout.known >= 0) | (layout.row_cell < layout.cell_row.size)
    return Marginal(
        of_counts=of_counts,
        of_known=jnp.where(layout.known == 1, log_on, jnp.where(layout.known == 0, log_off, 0)),
        positive=positive,
        gradient=jnp.where(matters, positive * rise - (1 - positive) * fall, 0),
    )


def _by_row(of_cells: Array, of_free: Array, layout: Layout) -> Array:
    """Give each row its cell's value, or its known label, or else its value in `of_free`."""
    other = jnp.where(layout.known == UNKNOWN, of_free, layout.known == 1)
    in_cell = optimization_barrier(of_cells).at[layout.row_cell].get(mode="clip")
    return jnp.where(layout.row_cell < len(of_cells), in_cell, other)
