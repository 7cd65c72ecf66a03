"""Array sizes rounded up to a few values, so that similar problems share compiled code."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

NUM_SETTLING = 5
"""Sweeps before warm-up. They leave γ alone: until z and β agree, most centres would die."""

_MAX_TILE = 2048
# Every slot of a pool costs a sweep time, used or not, so a large pool grows in small steps.
_MOST_ADDED = 64
# The first of some fits that share their sizes leaves so much room for the others.
_ROOM = 1.06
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
    """Do as `round_up` does; but within `shared_sizes`, keep an earlier size that is enough."""
    if (earlier := _SHARED.get()) is None:
        return round_up(size, minimum, steps)
    if not max(size, minimum) <= earlier.get(name, 0) <= 2 * max(size, minimum):
        earlier[name] = round_up(int(_ROOM * size), minimum, steps)
    return earlier[name]


def shared_choice(name: str, choice: int) -> int:
    """Return a choice, or within `shared_sizes` the first that was made."""
    return choice if (earlier := _SHARED.get()) is None else earlier.setdefault(name, choice)


def grown_pool(size: int) -> int:
    """Return the size to which warm-up enlarges a pool that is nearly full."""
    return round_up(size + min(size // 2, _MOST_ADDED), steps=2)


def tiling(num_rows: int) -> tuple[int, int]:
    """Return the number of tiles and the rows in each. A tile's columns fit in a CPU's cache."""
    if num_rows <= _MAX_TILE * 3 // 2:
        return 1, round_up(num_rows, minimum=32, steps=1 if num_rows <= 512 else 2)
    num_tiles = -(-num_rows // _MAX_TILE)
    return round_up(num_tiles, steps=8), _MAX_TILE


def padded_rows(num_rows: int) -> int:
    """Return the rows in all tiles."""
    return math.prod(tiling(num_rows))


def pad(array: np.ndarray, length: int, value: float = 0) -> np.ndarray:
    """Extend the first axis to `length`."""
    padded = np.full((length, *array.shape[1:]), value, array.dtype)
    padded[: len(array)] = array
    return padded
