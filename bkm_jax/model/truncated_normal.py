"""A unit normal truncated at zero, accurate however far the mean is on the wrong side."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jax.typing import ArrayLike, DTypeLike
from numpyro.distributions import Distribution, Normal, constraints

# In standard deviations. A cut beyond this is sampled by Newton's method, since inverting the
# normal CDF loses the small excess over the cut.
_TAIL_START = 5.0
# The terms of the continued fraction for the hazard, which converges quickly in that tail.
_HAZARD_TERMS = 8


def standard_normal(key: Array, size: int, dtype: DTypeLike) -> Array:
    """Return `size` draws from N(0, 1)."""
    return optimization_barrier(jnp.asarray(Normal(0.0, 1.0).sample(key, (size,)), dtype))


class SignedNormal(Distribution):
    """N(loc, 1) given that it is above zero where `positive`, and below elsewhere (eq. 15)."""

    arg_constraints: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "loc": constraints.real,
        "positive": constraints.boolean,
    }
    support = constraints.real

    def __init__(
        self, loc: ArrayLike, positive: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        self.loc, self.positive = jnp.broadcast_arrays(loc, positive)
        super().__init__(batch_shape=self.loc.shape, validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape, dtype = sample_shape + self.batch_shape, jnp.result_type(self.loc, 1.0)
        limits = jnp.finfo(dtype)
        uniform = jax.random.uniform(key, shape, dtype, minval=limits.eps / 2)
        sign = jnp.broadcast_to(jnp.where(self.positive, 1, -1).astype(dtype), shape)
        cut = -sign * jnp.broadcast_to(self.loc, shape)
        body_cut = jnp.minimum(cut, _TAIL_START)
        body = -ndtri(uniform * ndtr(-body_cut)) - body_cut
        tail = _tail_excess(jnp.maximum(cut, _TAIL_START), -jnp.log(uniform))
        # The sign is the label, so rounding must never bring a draw to zero.
        return sign * jnp.maximum(jnp.where(cut > _TAIL_START, tail, body), 1e-20)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        log_mass = log_ndtr(jnp.where(self.positive, self.loc, -self.loc))
        log_density = Normal(self.loc, 1.0).log_prob(value) - log_mass
        return jnp.where((jnp.asarray(value) > 0) == self.positive, log_density, -jnp.inf)


def _hazard(x: Array) -> Array:
    """Return φ(x) / (1 − Φ(x)) for x ≥ 5, by Laplace's continued fraction."""
    value = x
    for term in range(_HAZARD_TERMS, 0, -1):
        value = x + term / value
    return optimization_barrier(value)


def _tail_excess(cut: Array, exponential: Array) -> Array:
    """Solve P(X > cut + e | X > cut) = exp(−exponential) for e, by Newton's method.

    Solving for the excess itself avoids subtracting two large numbers.
    """
    at_cut = _hazard(cut)
    excess = 2 * exponential / (at_cut + jnp.sqrt(at_cut**2 + 2 * exponential))
    for _ in range(2):
        excess = optimization_barrier(excess)
        slope = _hazard(cut + excess)
        excess -= (excess * (cut + excess / 2) + jnp.log(slope / at_cut) - exponential) / slope
    return excess
