"""Kernel functions ψ, evaluated a block at a time.

The features are already divided by the root of the kernel width σ, so every kernel has unit width.
JAX is imported only where it is used, since a prediction with a named kernel does not need it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from bkm_jax.model.products import matmul, squared_norms

if TYPE_CHECKING:
    from jax import Array

PairFunction = Callable[["Array", "Array"], "Array"]

# Rows. A user's function is run on blocks of this size, so that a new length compiles nothing.
_BLOCK_ROWS = 256


# `xp` is `numpy` or `jax.numpy`. A stationary kernel takes squared distances, and any other kernel
# takes inner products.
def _gaussian(xp: ModuleType, squared_distance: Any) -> Any:
    return xp.exp(-squared_distance)


def _laplacian(xp: ModuleType, squared_distance: Any) -> Any:
    # The root has no gradient at zero.
    return xp.exp(-xp.sqrt(xp.maximum(squared_distance, 1e-20)))


def _cauchy(xp: ModuleType, squared_distance: Any) -> Any:
    return 1 / (1 + squared_distance)


def _polynomial(xp: ModuleType, inner: Any) -> Any:
    return (1 + inner) ** 2 * (1 + inner)


def _linear(xp: ModuleType, inner: Any) -> Any:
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
        """Whether σ is worth searching: not for the linear kernel, nor for a user's function."""
        return not callable(self.function) and self.function != "linear"

    @staticmethod
    def overflow() -> ValueError:
        """Return the error to raise when kernel values are not finite."""
        return ValueError(
            "The kernel gives NaN or inf on these features. Set standardize=True, or use a larger "
            "kernel_width or a bounded kernel."
        )

    def __call__(self, centres: "Array", points: Any, norms: "Array | None" = None) -> "Array":
        """Return ψ(point, centre), shaped (centres, points), in JAX.

        `points` is an array or `SparseRows`, and `norms` holds the points' squared norms.
        """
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
        squared_distance = jnp.sum(centres**2, axis=1)[:, None] + norms[None, :] - 2 * inner
        return _NAMED[self.function](
            jnp, jnp.maximum(squared_distance, 0) if self.stationary else inner
        )

    def pairs(self, centres: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the input of `profile`, shaped (points, centres), in NumPy.

        That is the squared distances for a stationary kernel and the inner products for another
        named kernel, which serve every width. For a user's function it is ψ itself.
        """
        if callable(self.function):
            padded = np.resize(
                points, (-(-len(points) // _BLOCK_ROWS), _BLOCK_ROWS, points.shape[1])
            )
            blocks = [np.asarray(_jitted_call()(self, centres, block)).T for block in padded]
            return np.concatenate(blocks)[: len(points)]
        pairs = matmul(points, centres.T)
        if self.stationary:
            pairs *= -2
            pairs += squared_norms(points)[:, None]
            pairs += squared_norms(centres)
            np.maximum(pairs, 0, out=pairs)
        return pairs

    def profile(self, pairs: np.ndarray, factor: float = 1.0) -> np.ndarray:
        """Return ψ from `pairs`, with σ multiplied by `factor`. A user's function ignores that."""
        if callable(self.function):
            return pairs.copy()
        return _NAMED[self.function](np, pairs * np.float32(1 / factor))


@cache
def _jitted_call() -> Callable[..., "Array"]:
    import jax

    return jax.jit(Kernel.__call__, static_argnums=0)
