"""What compiled code needs to know of XLA and of the device."""

from typing import TypeVar

import jax

Value = TypeVar("Value")


def has_accelerator() -> bool:
    """Whether JAX's default device is other than the CPU."""
    return jax.default_backend() != "cpu"


def once(values: Value) -> Value:
    """Have XLA work out some arrays once. It would compile their formula into each of its uses."""
    return jax.lax.optimization_barrier(values)
