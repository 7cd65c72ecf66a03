"""The paper's model given a fixed set of centres, which all chains share.

The coefficients are written in a basis where their prior is δ² I and the likelihood's curvature is
about diagonal. Each is then scaled by its spread given δ², so that the posterior is nearly standard
normal. A move needs two products with the one matrix of columns, and no other algebra.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.model.leapfrog import Point, hamiltonian_move
from bkm_jax.pooled.moves import PooledInfo
from bkm_jax.pooled.products import product
from bkm_jax.sampler.labels import sum_out
from bkm_jax.sampler.layout import Layout

PATH_LENGTH = 2.5
"""The mean length of a path, in standard deviations of the posterior."""


class Coordinates(NamedTuple):
    """The prior, and the map from a position to the parameters. All are float32.

    A position has an entry for each basis function, one for the intercept and one for log δ².
    """

    curvatures: Any
    """(functions,) of the log-likelihood along each."""
    following: Any
    """(functions,) how far the intercept falls with each weight, in units of its prior spread."""
    intercept_spread: Any
    """Given the weights, and in the same units."""
    intercept_scale: Any
    """That unit; 0 for a model with no intercept."""
    log_delta2: Any
    """Its value at the origin, and its spread."""
    mu: Any
    nu: Any

    def parameters(self, position: Any) -> tuple[Any, Any, Any]:
        """Return the weights, the intercept over its prior spread, and log δ²."""
        xp = position.__array_namespace__()
        log_delta2 = self.log_delta2[0] + self.log_delta2[1] * position[-1]
        weights = position[:-2] / xp.sqrt(self.curvatures + xp.exp(-log_delta2))
        return weights, self.intercept_spread * position[-2] - self.following @ weights, log_delta2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenProblem:
    """All that these chains condition on."""

    functions: Any
    """(rows, functions) float32, each less the intercept that follows it."""
    layout: Layout
    coordinates: Coordinates
    step_size: Any
    num_leaps: Any
    gpu_forms: bool = field(default=False, metadata={"static": True})
    axis_name: str | None = field(default=None, metadata={"static": True})


class FrozenState(NamedTuple):
    """One chain."""

    position: Array
    log_likelihood: Array
    """Of the supervision, with the instances' labels summed out."""


def step(key: Array, state: FrozenState, problem: FrozenProblem) -> tuple[FrozenState, PooledInfo]:
    """Move the coefficients, the intercept and δ² together."""
    point, acceptance = hamiltonian_move(key, Point(*state), log_density, problem)
    return FrozenState(*point), PooledInfo(acceptance, point.evaluation)


def log_density(position: Array, problem: FrozenProblem) -> tuple[Array, Array]:
    """Return the log posterior density up to a constant, and the log-likelihood."""
    own = problem.coordinates
    weights, intercept, log_delta2 = own.parameters(position)
    level = own.intercept_scale * own.intercept_spread * position[-2]
    response = product(problem.functions, weights[None])[:, 0] + level
    log_likelihood = _log_likelihood(problem.gpu_forms, response, problem.layout)
    if problem.axis_name is not None:
        log_likelihood = lax.psum(log_likelihood, problem.axis_name)
    # The second term joins the weights' normaliser to the Jacobian of their scaling.
    of_weights = weights**2 * jnp.exp(-log_delta2) + jnp.log1p(own.curvatures * jnp.exp(log_delta2))
    of_delta2 = own.mu * log_delta2 + own.nu * jnp.exp(-log_delta2)
    energy = jnp.sum(of_weights, dtype=float) + intercept**2 + of_delta2
    return log_likelihood - energy / 2, log_likelihood


def _forward(gpu_forms: bool, response: Array, layout: Layout) -> tuple[Array, Array]:
    marginal = sum_out(response, layout, gpu_forms)
    return marginal.of_counts.sum() + marginal.of_known.sum(dtype=float), marginal.gradient


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_likelihood(gpu_forms: bool, response: Array, layout: Layout) -> Array:
    return _forward(gpu_forms, response, layout)[0]


_log_likelihood.defvjp(_forward, lambda _, gradient, slope: (jnp.float32(slope) * gradient, None))
