"""Lets JAX keep a fit's compiled programs on disk, so that the next process need not wait."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from bkm_jax.folders import cache_settings

# The settings are global, so one thread at a time sets them and puts them back.
_SETTINGS_LOCK = threading.Lock()


@contextmanager
def code_cache() -> Iterator[None]:
    """Point JAX's cache at our folder for the length of a block, unless it has one already."""
    if jax.config.values["jax_compilation_cache_dir"] or not _SETTINGS_LOCK.acquire(blocking=False):
        yield
        return
    settings = cache_settings()
    earlier = {name: getattr(jax.config, name) for name in settings}
    try:
        _apply(settings)
        with warnings.catch_warnings():
            # A folder that is damaged or cannot be written costs only a compilation.
            warnings.filterwarnings(
                "ignore", "Error (reading|writing) persistent compilation cache"
            )
            yield
    finally:
        _apply(earlier)
        _SETTINGS_LOCK.release()


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
