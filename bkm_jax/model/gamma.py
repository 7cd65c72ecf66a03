"""Gamma variates from a fixed number of operations.

JAX's own sampler has nested loops, which take seconds to compile and make a GPU wait for its host.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.scipy.special import erfinv

# Proposals for each draw. Each is accepted at least 19 times in 20, so all are rejected less often
# than once in 10²⁰.
_NUM_PROPOSALS = 16


def log_gamma(key: Array, shape: Array) -> Array:
    """Return the log of a draw from Gamma(shape, 1) for each of a vector of shapes.

    Marsaglia and Tsang's method draws from Gamma(s + 1), and a factor U^(1/s) turns that into
    Gamma(s). The log stays finite where a tiny shape would make the draw itself zero.
    """
    tiny = jnp.finfo(shape.dtype).eps
    uniform = jax.random.uniform(key, (3, _NUM_PROPOSALS, len(shape)), shape.dtype, tiny, 1 - tiny)
    normal = optimization_barrier(2**0.5 * erfinv(2 * uniform[0] - 1))
    d = shape[None, :] + 2 / 3
    x = normal / jnp.sqrt(9 * d)
    log_cube = 3 * jnp.log1p(jnp.maximum(x, tiny - 1))
    bound = normal**2 / 2 + d * (log_cube - x * (3 + x * (3 + x)))
    first_accepted = jnp.argmax((x > -1) & (jnp.log(uniform[1]) < bound), axis=0)
    chosen = jnp.sum(
        log_cube, axis=0, where=jnp.arange(_NUM_PROPOSALS)[:, None] == first_accepted[None, :]
    )
    return optimization_barrier(jnp.log(d[0]) + chosen + jnp.log(uniform[2, 0]) / shape)
