"""Learns a kernel width for each feature, by gradient ascent on the collapsed likelihood."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bkm_jax.model.kernels import Kernel

_STEPS, _LEARNING_RATE = 120, 0.1
# The prior spread of a feature's log width around the common one.
_SPREAD = 1.5
# z is set to this, with the sign of a drawn label. A drawn z would be f plus noise, and would
# favour the widths that made f.
_MARGIN = 2.0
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

    `chances` are the points' probabilities of being positive, perhaps with a row for each of
    several classes. `prior` is as in `collapsed_log_likelihood`.
    """
    rows = np.resize(chances, (max(_NUM_LABELLINGS, chances.size // len(points)), len(points)))
    uniform = np.random.default_rng([seed, 3]).random(rows.shape)
    latents = np.where(uniform < rows, _MARGIN, -_MARGIN)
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
    before, after = map(jnp.linalg.cholesky, (prior_precision, precision))
    projection = jnp.sum(columns * latent[None, :], axis=1) - variance * latent.sum() * sums
    whitened = solve_triangular(after, projection, lower=True)
    return jnp.sum(jnp.log(jnp.diag(before) / jnp.diag(after)) + whitened**2 / 2)


@partial(jax.jit, static_argnums=0)
def _ascend(
    kernel: Kernel, centres: Array, points: Array, latents: Array, prior: tuple[float, ...]
) -> Array:
    optimizer = optax.chain(optax.zero_nans(), optax.adam(_LEARNING_RATE))

    def loss(offsets: Array, latent: Array) -> Array:
        factor = jnp.exp(-offsets / 2)[None, :]
        columns = kernel(centres * factor, points * factor)
        penalty = jnp.sum(offsets**2) / (2 * _SPREAD**2)
        return penalty - collapsed_log_likelihood(columns, latent, prior)

    def update(number: Array, carry: tuple) -> tuple:
        offsets, memory = carry
        # Each step takes the next labelling, so that no one draw is fitted closely.
        gradient = jax.grad(loss)(offsets, latents[number % len(latents)])
        updates, memory = optimizer.update(gradient, memory)
        return optax.apply_updates(offsets, updates), memory

    start = jnp.zeros(points.shape[1])
    return lax.fori_loop(0, _STEPS, update, (start, optimizer.init(start)))[0]
