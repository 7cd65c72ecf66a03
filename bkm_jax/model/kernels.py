"""Kernel functions ψ, evaluated a block at a time.

Features reach these already divided by the root of the kernel width σ, so all have unit width.
JAX is imported only where it is used, since a prediction with a named kernel needs none of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from bkm_jax.model.products import matmul, squared_norms

if TYPE_CHECKING:
    from jax import Array

PairFunction = Callable[["Array", "Array"], "Array"]

# The rows that a user's function is compiled for.
_BLOCK = 256


# `xp` is `numpy` or `jax.numpy`. A stationary kernel takes squared distances, and the others
# inner products.
def _gaussian(xp: Any, squared_distance: Any) -> Any:
    return xp.exp(-squared_distance)


def _laplacian(xp: Any, squared_distance: Any) -> Any:
    # The root has no gradient at zero.
    return xp.exp(-xp.sqrt(xp.maximum(squared_distance, 1e-20)))


def _cauchy(xp: Any, squared_distance: Any) -> Any:
    return 1 / (1 + squared_distance)


def _polynomial(xp: Any, inner: Any) -> Any:
    return (1 + inner) ** 2 * (1 + inner)


def _linear(xp: Any, inner: Any) -> Any:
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

    @property
    def has_width(self) -> bool:
        """Whether a factor on σ changes its shape. That on a user's function is never tried."""
        return not callable(self.function) and self.function != "linear"

    @staticmethod
    def overflow() -> ValueError:
        """Return the error for values that are not finite."""
        return ValueError(
            "The kernel gives NaN or inf on these features. Set standardize=True, or use a larger "
            "kernel_width or a bounded kernel."
        )

    def __call__(self, centres: "Array", points: Any, norms: "Array | None" = None) -> "Array":
        """Return ψ(point, centre), shaped (centres, points). `norms` are the points', squared."""
        import jax
        import jax.numpy as jnp

        from bkm_jax.model.sparse_rows import SparseRows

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
        if norms is None:
            norms = jnp.sum(getattr(points, "values", points) ** 2, axis=1)
        if isinstance(points, SparseRows):
            inner = points.inner(centres)
        else:
            # GPUs would otherwise round the factors to ten bits.
            inner = jnp.einsum("cd,pd->cp", centres, points, precision="highest")
        distance = jnp.sum(centres**2, axis=1)[:, None] + norms[None, :] - 2 * inner
        return _NAMED[self.function](jnp, jnp.maximum(distance, 0) if self.stationary else inner)

    def pairs(self, centres: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return what `profile` takes, shaped (points, centres), in NumPy. It serves all widths."""
        if callable(self.function):
            padded = np.resize(points, (-(-len(points) // _BLOCK), _BLOCK, points.shape[1]))
            blocks = [np.asarray(_compiled()(self, centres, block)).T for block in padded]
            return np.concatenate(blocks)[: len(points)]
        pairs = matmul(points, centres.T)
        if self.stationary:
            pairs *= -2
            pairs += squared_norms(points)[:, None]
            pairs += squared_norms(centres)
            np.maximum(pairs, 0, out=pairs)
        return pairs

    def profile(self, pairs: np.ndarray, factor: float = 1.0) -> np.ndarray:
        """Return ψ with a factor on σ. A user's function has only the width that it was given."""
        if callable(self.function):
            return pairs.copy()
        return _NAMED[self.function](np, pairs * np.float32(1 / factor))


@cache
def _compiled() -> Callable[..., Any]:
    import jax

    return jax.jit(Kernel.__call__, static_argnums=0)
