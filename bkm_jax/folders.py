"""The folder and limits of the cache of compiled code."""

import os
from pathlib import Path

# Bytes on disk. Beyond this, JAX removes the compiled programs that have gone unused for longest.
_MAX_CACHE_BYTES = 2**28
# Seconds. A program that compiles faster than this is not worth a file.
_MIN_COMPILE_SECONDS = 0.1


def cache_settings() -> dict[str, object]:
    """Return JAX's settings for a cache of compiled code, or none if BKM_NO_CACHE is set."""
    if os.environ.get("BKM_NO_CACHE", "0") not in ("", "0"):
        return {}
    folder = Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bkm_jax", "jax"
    )
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": _MAX_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": _MIN_COMPILE_SECONDS,
    }
