"""Array sizes rounded up to a few values, so that similar problems share compiled code."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

NUM_SETTLING_SWEEPS = 5
"""Sweeps before warm-up. They leave γ alone: until z and β agree, most centres would die."""

# The rows in a tile, few enough that its kernel columns fit in a CPU's cache.
_TILE_ROWS = 2048
# Rows. Up to this many stay in a single tile, since a second would be half padding or more.
_MAX_UNTILED_ROWS = _TILE_ROWS * 3 // 2
# Rows. Up to this many are padded to a power of two, which costs little and shares more programs.
_MAX_COARSE_ROWS = 512
# Rows. All smaller data is padded to this, and shares one program.
_MIN_ROWS = 32
# The most slots that are added to a pool before rounding. Each costs time, whether used or not.
_MAX_ADDED_SLOTS = 64
# The factor by which a fit enlarges a size that it shares, so that slightly larger folds fit in it.
_HEADROOM = 1.06
_SHARED: ContextVar[dict[str, int] | None] = ContextVar("shared_sizes", default=None)


def round_up(size: int, minimum: int = 1, steps: int = 1) -> int:
    """Round up to one of `steps` evenly spaced sizes in each doubling."""
    size = max(int(size), minimum)
    spacing = max(2 ** (size - 1).bit_length() // (2 * steps), 1)
    return -(-size // spacing) * spacing


@contextmanager
def shared_sizes() -> Iterator[None]:
    """Let the fits in a block, such as those of a cross-validation, share one compiled program."""
    token = _SHARED.set({})
    try:
        yield
    finally:
        _SHARED.reset(token)


def shared_size(name: str, size: int, minimum: int, steps: int) -> int:
    """Round a size up. Within `shared_sizes`, reuse the named size if it is 1 to 2 times this."""
    if (shared := _SHARED.get()) is None:
        return round_up(size, minimum, steps)
    if not max(size, minimum) <= shared.get(name, 0) <= 2 * max(size, minimum):
        shared[name] = round_up(int(_HEADROOM * size), minimum, steps)
    return shared[name]


def shared_choice(name: str, choice: int) -> int:
    """Return `choice`, or within `shared_sizes` the first choice made under this name."""
    return choice if (shared := _SHARED.get()) is None else shared.setdefault(name, choice)


def grown_pool(size: int) -> int:
    """Return the size to which warm-up enlarges a pool that is nearly full."""
    return round_up(size + min(size // 2, _MAX_ADDED_SLOTS), steps=2)


def tiling(num_rows: int) -> tuple[int, int]:
    """Return the number of tiles and the rows in each tile."""
    if num_rows <= _MAX_UNTILED_ROWS:
        return 1, round_up(
            num_rows, minimum=_MIN_ROWS, steps=1 if num_rows <= _MAX_COARSE_ROWS else 2
        )
    num_tiles = -(-num_rows // _TILE_ROWS)
    return round_up(num_tiles, steps=8), _TILE_ROWS


def padded_rows(num_rows: int) -> int:
    """Return the number of rows in all tiles, padding included."""
    return math.prod(tiling(num_rows))


def pad(array: np.ndarray, length: int, value: float = 0) -> np.ndarray:
    """Extend the first axis to `length`, with `value` at the end."""
    padded = np.full((length, *array.shape[1:]), value, array.dtype)
    padded[: len(array)] = array
    return padded
