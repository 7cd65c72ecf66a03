"""Estimates the chains' memory before anything large is allocated."""

import jax

from bkm_jax.data.memory import host_memory, require_memory
from bkm_jax.model.products import has_accelerator
from bkm_jax.sampler.problem import Effort
from bkm_jax.sampler.shapes import padded_rows


def device_memory() -> int:
    """Return the bytes free on the default device."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    return host_memory()


def estimate(shape: tuple[int, ...], effort: Effort, num_draws: int) -> tuple[int, int]:
    """Return the bytes that all chains share, and those that each running chain adds.

    `shape` has the instances, the numbers stored for each and, if it is another, their width.
    """
    rows = padded_rows(shape[0])
    pool = min(effort.pool_size, rows)
    # Scaled features on the host and on the device, the layout, and the draws with a copy.
    shared = rows * (8 * shape[1] + 150) + 32 * num_draws * pool
    # Kernel columns, the tree of counts, vectors, and P × P matrices.
    # Outside a CPU the new columns of all rows exist at once, beside those they replace, and a
    # quarter of both in float64.
    each = rows * ((15 if has_accelerator() else 5) * pool + 400) + 100 * pool**2
    # Centres are dense even if the features are sparse.
    return shared, each + 8 * pool * shape[-1]


def chains_at_a_time(
    shape: tuple[int, ...], effort: Effort, num_chains: int, num_samples: int, limit: float | None
) -> int:
    """Return the most chains that fit side by side, among the divisors of `num_chains`."""
    free = device_memory() if limit is None else limit
    shared, each = estimate(shape, effort, num_chains * num_samples)
    require_memory(
        shared + each,
        f"One chain on {shape[0]:,} instances of {shape[-1]:,} features, with a pool of "
        f"{effort.pool_size:,} centres and {num_chains * num_samples:,} draws kept,",
        "Use inference='laplace', which needs far less; lower num_active, pool_size or "
        "num_samples; or split the data over machines with distribute='bags'.",
        free,
    )
    most = min(num_chains, int((free - shared) // each))
    return max(count for count in range(1, most + 1) if num_chains % count == 0)
