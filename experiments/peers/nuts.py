"""NumPyro's NUTS on fixed centres, with the instance labels summed out.

It is given a head start: centres, δ² and a first β from one of our chains, and our gradient.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.infer import MCMC, NUTS

from bkm_jax.sampler import Problem, State
from bkm_jax.sampler.labels import sum_out
from bkm_jax.sampler.layout import Layout

# At most 255 gradients a draw. NumPyro's own limit of 1,023 can take hours on 85,000 instances.
MAX_TREE_DEPTH = 8


@jax.custom_jvp
def _log_likelihood(response: Array, layout: Layout) -> Array:
    marginal = sum_out(response, layout)
    return marginal.count_log_likelihood.sum() + marginal.known_log_likelihood.sum(dtype=float)


@_log_likelihood.defjvp
def _(primals: tuple[Array, Layout], tangents: tuple[Array, Layout]) -> tuple[Array, Array]:
    slope = jnp.sum(sum_out(*primals).gradient * tangents[0], dtype=float)
    return _log_likelihood(*primals), slope


def sample(
    state: State, problem: Problem, num_warmup: int, num_samples: int
) -> tuple[dict[str, np.ndarray], float]:
    """Return one chain's record, and its seconds after warm-up. Needs JAX's 64-bit types."""
    pool, active = state.pool, np.asarray(state.pool.active)
    columns = np.hstack(list(pool.columns))[active] + pool.shift[active, None]
    ridged = pool.gram[np.ix_(active, active)] + problem.prior.epsilon * np.eye(active.sum())
    # In these coordinates the prior is standard normal.
    factor = np.linalg.cholesky(ridged * np.exp(-state.log_delta2))
    design, scale = jnp.float32(np.linalg.solve(factor, columns)), problem.prior.intercept_scale
    layout = jax.device_put(problem.layout)

    def energy(point: Array) -> Array:
        response = jnp.float32(point[:-1]) @ design + jnp.float32(scale * point[-1])
        return point @ point / 2 - _log_likelihood(response, layout)

    first = jnp.append(factor.T @ state.coefficients[active], state.intercept / scale)
    kernel = NUTS(potential_fn=energy, max_tree_depth=MAX_TREE_DEPTH)
    chain = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples, progress_bar=False)
    chain.warmup(jax.random.key(0), init_params=first)
    start = time.perf_counter()
    chain.run(jax.random.key(1))
    points = np.asarray(chain.get_samples())
    record = {
        "centres": np.tile(pool.instances[active], (1, num_samples, 1)),
        "coefficients": np.asarray(solve_triangular(factor.T, points[:, :-1].T).T[None]),
        "intercept": scale * points[None, :, -1],
    }
    return record, time.perf_counter() - start
