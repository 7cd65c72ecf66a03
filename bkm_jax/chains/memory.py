"""Estimates the chains' memory before anything large is allocated."""

import multiprocessing
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jax.errors import JaxRuntimeError

from bkm_jax.data.memory import host_memory, require_memory
from bkm_jax.model.shapes import padded_rows
from bkm_jax.model.xla import default_device, has_accelerator
from bkm_jax.sampler.problem import SweepPlan


class Need(NamedTuple):
    """The memory that chains take on one device, in bytes."""

    shared: int
    per_chain: int
    task: str
    """With `remedy`, the text of the error if not even one chain fits."""
    remedy: str


def device_memory() -> int:
    """Return the bytes free on the default device."""
    statistics = default_device().memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    return host_memory()


@contextmanager
def device_memory_guard() -> Iterator[None]:
    """Warn if a worker process reserves most of a GPU, and explain an out-of-memory error."""
    is_limited = "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ or (
        os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() in ("false", "0")
    )
    if has_accelerator() and multiprocessing.parent_process() and not is_limited:
        warnings.warn(
            "This fit runs in a worker process, as under n_jobs, and each of those reserves 75% "
            "of the GPU's memory. Use n_jobs=1, or set XLA_PYTHON_CLIENT_PREALLOCATE=false before "
            "Python starts.",
            stacklevel=2,
        )
    try:
        yield
    except JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            "The device ran out of memory. Lower num_chains, or set max_memory to run fewer at a "
            "time; and see whether another process holds the GPU."
        ) from error


def gibbs_need(shape: tuple[int, ...], sweep_plan: SweepPlan, num_draws: int) -> Need:
    """Estimate the memory of Gibbs chains that keep `num_draws` draws in all.

    `shape` is (instances, numbers stored for each, features). The last may be left out if it equals
    the second.
    """
    rows = padded_rows(shape[0])
    pool_size = min(sweep_plan.pool_size, rows)
    # Scaled features on the host and on the device, the layout, and the draws with a copy.
    shared = rows * (8 * shape[1] + 150) + 32 * num_draws * pool_size
    # Kernel columns, the tree of counts, vectors, and P × P matrices.
    # On an accelerator the new columns of all rows exist at once, beside those they replace, and a
    # quarter of both in float64.
    per_chain = rows * ((15 if has_accelerator() else 5) * pool_size + 400) + 100 * pool_size**2
    return Need(
        shared,
        # Centres are dense even if the features are sparse.
        per_chain + 8 * pool_size * shape[-1],
        f"One chain on {shape[0]:,} instances of {shape[-1]:,} features, with a pool of "
        f"{sweep_plan.pool_size:,} centres and {num_draws:,} draws kept,",
        "Use inference='laplace', which needs far less; lower num_active, pool_size or "
        "num_samples; or split the data over machines with distribute='bags'.",
    )


def pooled_need(num_instances: int, num_functions: int, num_outputs: int) -> Need:
    """Estimate the memory of pooled chains: the basis, and a few float32 arrays for each chain."""
    return Need(
        num_instances * (5 * num_functions + 32),
        num_instances * 24 * num_outputs,
        f"One chain on {num_instances:,} instances",
        "Use inference='laplace', which needs less; lower num_active; or split the data over "
        "machines with distribute='bags'.",
    )


def chains_at_a_time(need: Need, num_chains: int, limit: float | None) -> int:
    """Return the most chains that fit side by side, among the divisors of `num_chains`."""
    free = device_memory() if limit is None else limit
    require_memory(need.shared + need.per_chain, need.task, need.remedy, free)
    max_chains = min(num_chains, int((free - need.shared) // need.per_chain))
    return max(count for count in range(1, max_chains + 1) if num_chains % count == 0)
