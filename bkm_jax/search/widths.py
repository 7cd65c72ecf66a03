"""Learns a kernel width for each feature, by gradient ascent on the collapsed likelihood."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bkm_jax.model.kernels import Kernel

# Steps of Adam. More let the widths move further, and take longer.
_NUM_STEPS = 120
# Adam's learning rate, in log width a step. A larger one moves faster and ends noisier.
_LEARNING_RATE = 0.1
# The prior standard deviation of a feature's log width around the common one. A smaller one
# overfits less, and is slower to discount a useless feature.
_LOG_WIDTH_SCALE = 1.5
# The size of the latent z on the probit scale. Its sign is a drawn label. A drawn z would be f
# plus noise, and would favour the widths that made f.
_LATENT_SIZE = 2.0
# Draws of the labels that the steps cycle through, so that no single draw is fitted closely.
_NUM_LABELLINGS = 8


def learn_widths(
    kernel: Kernel,
    centres: np.ndarray,
    points: np.ndarray,
    chances: np.ndarray,
    prior: tuple[float, ...],
    seed: int,
) -> np.ndarray:
    """Return a factor on the common width for each feature.

    `chances` are the points' probabilities of being positive, shaped (points,) or
    (classes, points). `prior` is as in `collapsed_log_likelihood`.
    """
    rows = np.resize(chances, (max(_NUM_LABELLINGS, chances.size // len(points)), len(points)))
    uniform = np.random.default_rng([seed, 3]).random(rows.shape)
    latents = np.where(uniform < rows, _LATENT_SIZE, -_LATENT_SIZE)
    with jax.enable_x64():
        return np.exp(np.asarray(_ascend(kernel, centres, points, latents, prior)))


def collapsed_log_likelihood(columns: Array, latent: Array, prior: tuple[float, ...]) -> Array:
    """Return log p(z | γ, δ²) (eq. 25) up to a constant.

    `columns` is Ψᵀ, and `prior` holds ε, δ² and the intercept's variance.
    """
    epsilon, delta2, variance = prior
    gram, sums = jnp.matmul(columns, columns.T, precision="highest"), columns.sum(axis=1)
    variance = variance / (1 + len(latent) * variance)
    prior_precision = (gram + epsilon * jnp.eye(len(gram))) / delta2
    precision = gram + prior_precision - variance * jnp.outer(sums, sums)
    prior_factor, posterior_factor = map(jnp.linalg.cholesky, (prior_precision, precision))
    projection = jnp.sum(columns * latent[None, :], axis=1) - variance * latent.sum() * sums
    whitened = solve_triangular(posterior_factor, projection, lower=True)
    return jnp.sum(jnp.log(jnp.diag(prior_factor) / jnp.diag(posterior_factor)) + whitened**2 / 2)


@partial(jax.jit, static_argnums=0)
def _ascend(
    kernel: Kernel, centres: Array, points: Array, latents: Array, prior: tuple[float, ...]
) -> Array:
    """Return the log of each feature's factor on the width, after the steps of Adam."""
    optimizer = optax.chain(optax.zero_nans(), optax.adam(_LEARNING_RATE))

    def loss(log_factors: Array, latent: Array) -> Array:
        scale = jnp.exp(-log_factors / 2)[None, :]
        columns = kernel(centres * scale, points * scale)
        penalty = jnp.sum(log_factors**2) / (2 * _LOG_WIDTH_SCALE**2)
        return penalty - collapsed_log_likelihood(columns, latent, prior)

    def update(number: Array, carry: tuple) -> tuple:
        log_factors, optimizer_state = carry
        gradient = jax.grad(loss)(log_factors, latents[number % len(latents)])
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(log_factors, updates), optimizer_state

    start = jnp.zeros(points.shape[1])
    return lax.fori_loop(0, _NUM_STEPS, update, (start, optimizer.init(start)))[0]
