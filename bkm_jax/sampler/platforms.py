"""Chooses between the forms of a step that suit a CPU and a GPU, when it is compiled."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.custom_batching import sequential_vmap

Function = TypeVar("Function", bound=Callable[..., Any])


def wants_gpu_forms() -> bool:
    """Whether BKM_GPU_FORMS asks a CPU to run the steps as a GPU would."""
    return os.environ.get("BKM_GPU_FORMS", "0") not in ("", "0")


def by_platform(on_cpu: Function, elsewhere: Function) -> Function:
    """Return a function of arrays that is compiled as `on_cpu` or `elsewhere`, by device."""
    return cast(
        Function, lambda *args: lax.platform_dependent(*args, cpu=on_cpu, default=elsewhere)
    )


def unbatched_on_cpu(function: Function, elsewhere: Function | None = None) -> Function:
    """Under `vmap`, run a function of arrays one chain after another on CPUs.

    Two batched LAPACK calls can each hold one of XLA's CPU threads and wait for ever for the
    other. Other devices run `elsewhere`, or else the function itself, in batched form.
    """
    # Under `jit` it is traced once for both uses.
    traced = cast(Function, jax.jit(function))
    return by_platform(cast(Function, sequential_vmap(traced)), elsewhere or traced)
