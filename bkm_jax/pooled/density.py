"""The pooled model's log density for one chain. Under `vmap`, the chains share its products."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.pooled.parameters import unpack
from bkm_jax.pooled.problem import PooledProblem
from bkm_jax.pooled.products import Tiles, log_mean_exp, product
from bkm_jax.pooled.scores import bag_scores, label_scores, log_noise


class Evaluation(NamedTuple):
    """The by-products of evaluating the density at a position."""

    log_likelihood: Array
    centre: Array
    """(outputs,) the mean pooled value of the training bags. Subtracting it from every pooled value
    frees the intercept from the scale and the sharpness."""


def log_density(position: Array, problem: PooledProblem) -> tuple[Array, Evaluation]:
    """Return the log of the likelihood times the prior, up to a constant."""

    def sum_over_devices(partial: Array) -> Array:
        return partial if problem.axis_name is None else lax.psum(partial, problem.axis_name)

    hyper, coefficients = unpack(position, problem.prior)
    sharpness, is_bag = coefficients.sharpness, problem.sizes[:, None] > 0
    tiles = Tiles(problem.functions, problem.is_instance, problem.tile_bags, problem.sizes)
    sharpened = log_mean_exp(tiles, coefficients.of_functions * sharpness[:, None])
    pooled = jnp.where(is_bag, sharpened / sharpness[None], 0)
    pooled_total = sum_over_devices(pooled.sum(axis=0))
    centre = pooled_total / sum_over_devices(is_bag.sum(dtype=pooled.dtype))
    inner = pooled - centre[None] + product(problem.bag_features, coefficients.of_bags)
    terms = problem.outcome.log_likelihood(
        bag_scores(inner, problem.linear, coefficients),
        problem.targets,
        log_noise(problem.linear, coefficients),
    )
    log_likelihood = jnp.sum(problem.weights * terms, dtype=float)
    if (weights := problem.label_weights) is not None:
        values = product(problem.labelled_functions, coefficients.of_functions)
        scores = label_scores(values, hyper.label_slope, coefficients)
        terms = jnp.abs(weights) * jax.nn.log_sigmoid(jnp.sign(weights) * scores)
        log_likelihood += jnp.sum(terms, dtype=float)
    log_likelihood = sum_over_devices(log_likelihood)
    log_prior = -jnp.sum(position**2, dtype=float) / 2
    return log_likelihood + log_prior, Evaluation(log_likelihood, centre)
