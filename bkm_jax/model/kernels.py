"""Kernel functions ψ, evaluated a block at a time.

Features reach these already divided by the root of the kernel width σ, so all have unit width.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

PairFunction = Callable[[Array, Array], Array]


def _gaussian(inner: Array, squared_distance: Array) -> Array:
    return jnp.exp(-squared_distance)


def _laplacian(inner: Array, squared_distance: Array) -> Array:
    # The root has no gradient at zero.
    return jnp.exp(-jnp.sqrt(jnp.maximum(squared_distance, 1e-20)))


def _cauchy(inner: Array, squared_distance: Array) -> Array:
    return 1 / (1 + squared_distance)


def _polynomial(inner: Array, squared_distance: Array) -> Array:
    return (1 + inner) ** 3


def _linear(inner: Array, squared_distance: Array) -> Array:
    return inner


_STATIONARY = {"gaussian": _gaussian, "laplacian": _laplacian, "cauchy": _cauchy}
_NAMED = _STATIONARY | {"polynomial": _polynomial, "linear": _linear}


@dataclass(frozen=True)
class Kernel:
    """A kernel by name, or a JAX function of two feature vectors that returns a scalar."""

    function: str | PairFunction

    def __post_init__(self) -> None:
        if not callable(self.function) and self.function not in list(_NAMED):
            raise ValueError(
                f"kernel must be one of {', '.join(map(repr, _NAMED))}, or a JAX function of "
                f"two feature vectors; got {self.function!r}."
            )

    @property
    def stationary(self) -> bool:
        """Whether moving all features by the same amount is known to change nothing."""
        return self.function in list(_STATIONARY)

    def __call__(self, centres: Array, points: Array, squared_norms: Array | None = None) -> Array:
        """Return ψ(point, centre), shaped (centres, points)."""
        if callable(self.function):
            over_points = jax.vmap(self.function, in_axes=(0, None))
            with jax.default_matmul_precision("highest"):
                block = jax.vmap(over_points, in_axes=(None, 0))(points, centres)
            if block.ndim != 2:
                raise ValueError(
                    "A kernel function takes two feature vectors and must return a scalar; "
                    f"this one returns shape {block.shape[2:]}. Sum over the features."
                )
            return block.astype(points.dtype)
        if squared_norms is None:
            squared_norms = jnp.sum(points**2, axis=1)
        # GPUs would otherwise round the factors to ten bits.
        inner = jnp.einsum("cd,pd->cp", centres, points, precision="highest")
        distance = jnp.sum(centres**2, axis=1)[:, None] + squared_norms[None, :] - 2 * inner
        return _NAMED[self.function](inner, jnp.maximum(distance, 0))
