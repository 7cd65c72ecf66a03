"""What compiled code needs to know of XLA and of the device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def default_device() -> jax.Device:
    """Return the device on which JAX puts a new array, as `jax.default_device` may have set it."""
    device = jax.default_device.value
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def has_accelerator() -> bool:
    """Whether JAX's default device is other than the CPU."""
    return default_device().platform != "cpu"


def problem_repr(problem: Any, stacked: Sequence[int], **facts: Callable[[], Any]) -> str:
    """Describe a problem in a line for each fact, after the shape of any `stacked` axes.

    The facts are functions, because they cannot be computed while the problem is being traced.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(problem)):
        return f"{type(problem).__name__}(traced)"
    lines = [f"stacked: {' x '.join(map(str, stacked))}"] if stacked else []
    for name, fact in facts.items():
        text = np.array2string(np.asarray(fact()), precision=3, threshold=8).strip("'")
        lines.append(f"{name.replace('_', ' ')}: {text}")
    return "\n    ".join([f"{type(problem).__name__}(", *lines]) + "\n)"
