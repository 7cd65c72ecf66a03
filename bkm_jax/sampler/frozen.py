"""The paper's model given a fixed set of centres, which all chains share.

The coefficients are written in a basis where their prior is δ² I and the likelihood's curvature is
about diagonal. Each is then divided by its standard deviation given δ², so that the posterior is
nearly standard normal. A leapfrog step needs two products with one shared matrix, and no solve.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.model.leapfrog import Point, hamiltonian_move
from bkm_jax.model.types import AnyArray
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

    curvatures: AnyArray
    """(functions,) the log-likelihood's curvature along each basis function."""
    intercept_slopes: AnyArray
    """(functions,) the intercept's fall for a unit of each weight, over `intercept_scale`."""
    intercept_spread: AnyArray
    """The intercept's standard deviation given the weights, over `intercept_scale`."""
    intercept_scale: AnyArray
    """The intercept's prior standard deviation; 0 for a model with no intercept."""
    log_delta2: AnyArray
    """(2,) the offset and the scale that turn a position's last entry into log δ²."""
    mu: AnyArray
    nu: AnyArray
    """δ² ~ InverseGamma(μ/2, ν/2)."""

    def parameters(self, position: Any) -> tuple[Any, Any, Any]:
        """Return the weights, the intercept over `intercept_scale`, and log δ²."""
        xp = position.__array_namespace__()
        log_delta2 = self.log_delta2[0] + self.log_delta2[1] * position[-1]
        weights = position[:-2] / xp.sqrt(self.curvatures + xp.exp(-log_delta2))
        return (
            weights,
            self.intercept_spread * position[-2] - self.intercept_slopes @ weights,
            log_delta2,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenProblem:
    """Everything that a chain with frozen centres conditions on."""

    functions: AnyArray
    """(rows, functions) float32: each basis function, less the intercept's fall with its weight."""
    layout: Layout
    coordinates: Coordinates
    step_size: Any
    num_leaps: Any
    gpu_forms: bool = field(default=False, metadata={"static": True})
    axis_name: str | None = field(default=None, metadata={"static": True})


class FrozenState(NamedTuple):
    """The state of one chain with frozen centres."""

    position: Array
    """(functions + 2,) as `Coordinates` reads it."""
    log_likelihood: Array
    """The supervision's log-likelihood, with the instances' labels summed out."""


def step(key: Array, state: FrozenState, problem: FrozenProblem) -> tuple[FrozenState, PooledInfo]:
    """Move the coefficients, the intercept and δ² together."""
    point, acceptance = hamiltonian_move(key, Point(*state), log_density, problem)
    return FrozenState(*point), PooledInfo(acceptance, point.evaluation)


def log_density(position: Array, problem: FrozenProblem) -> tuple[Array, Array]:
    """Return the log posterior density up to a constant, and the log-likelihood."""
    coordinates = problem.coordinates
    weights, intercept, log_delta2 = coordinates.parameters(position)
    offset = coordinates.intercept_scale * coordinates.intercept_spread * position[-2]
    response = product(problem.functions, weights[None])[:, 0] + offset
    log_likelihood = _log_likelihood(problem.gpu_forms, response, problem.layout)
    if problem.axis_name is not None:
        log_likelihood = lax.psum(log_likelihood, problem.axis_name)
    weight_terms = weights**2 * jnp.exp(-log_delta2)
    # This joins the normaliser of the weights' prior to the Jacobian of their scaling.
    weight_terms += jnp.log1p(coordinates.curvatures * jnp.exp(log_delta2))
    delta2_term = coordinates.mu * log_delta2 + coordinates.nu * jnp.exp(-log_delta2)
    prior_terms = jnp.sum(weight_terms, dtype=float) + intercept**2 + delta2_term
    return log_likelihood - prior_terms / 2, log_likelihood


def _forward(gpu_forms: bool, response: Array, layout: Layout) -> tuple[Array, Array]:
    """Return the log-likelihood, and the gradient in f that `sum_out` finds along with it."""
    marginal = sum_out(response, layout, gpu_forms)
    return marginal.count_log_likelihood.sum() + marginal.known_log_likelihood.sum(
        dtype=float
    ), marginal.gradient


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_likelihood(gpu_forms: bool, response: Array, layout: Layout) -> Array:
    return _forward(gpu_forms, response, layout)[0]


_log_likelihood.defvjp(_forward, lambda _, gradient, slope: (jnp.float32(slope) * gradient, None))
