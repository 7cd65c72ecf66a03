"""A unit normal cut at zero, which stays right however far the mean is on the wrong side."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, Normal, constraints

_TAIL = 5.0


def standard_normal(key: Array, size: int, dtype: Any) -> Array:
    """Return so many draws from N(0, 1)."""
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
        precision = jnp.finfo(dtype)
        uniform = jax.random.uniform(key, shape, dtype, minval=precision.eps / 2)
        sign = jnp.broadcast_to(jnp.where(self.positive, 1, -1).astype(dtype), shape)
        cut = -sign * jnp.broadcast_to(self.loc, shape)
        near = jnp.minimum(cut, _TAIL)
        body = -ndtri(uniform * ndtr(-near)) - near
        tail = _tail_excess(jnp.maximum(cut, _TAIL), -jnp.log(uniform))
        # The sign is the label, so rounding must never bring a draw to zero.
        return sign * jnp.maximum(jnp.where(cut > _TAIL, tail, body), 1e-20)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        mass = log_ndtr(jnp.where(self.positive, self.loc, -self.loc))
        density = Normal(self.loc, 1.0).log_prob(value) - mass
        return jnp.where((jnp.asarray(value) > 0) == self.positive, density, -jnp.inf)


def _hazard(x: Array) -> Array:
    """Return φ(x) / (1 − Φ(x)) for x ≥ 5, by Laplace's continued fraction."""
    value = x
    for term in range(8, 0, -1):
        value = x + term / value
    return optimization_barrier(value)


def _tail_excess(cut: Array, exponential: Array) -> Array:
    """Solve P(X > cut + e | X > cut) = exp(−exponential) for e, by Newton's method.

    Solving for the excess itself avoids subtracting two large numbers.
    """
    at_cut = _hazard(cut)
    excess = 2 * exponential / (at_cut + jnp.sqrt(at_cut**2 + 2 * exponential))
    for _ in range(2):
        slope = _hazard(cut + (excess := optimization_barrier(excess)))
        excess -= (excess * (cut + excess / 2) + jnp.log(slope / at_cut) - exponential) / slope
    return excess
