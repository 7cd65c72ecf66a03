"""Array sizes rounded up to a few values, so that similar problems share compiled code."""

import math

import numpy as np

NUM_SETTLING = 5
"""Sweeps before warm-up. They leave γ alone: until z and β agree, most centres would die."""

_MAX_TILE = 2048
# Every slot of a pool costs a sweep time, used or not, so a large pool grows in small steps.
_MOST_ADDED = 64


def round_up(size: int, minimum: int = 1, steps: int = 1) -> int:
    """Round up to one of `steps` evenly spaced sizes in each doubling."""
    size = max(int(size), minimum)
    spacing = max(2 ** (size - 1).bit_length() // (2 * steps), 1)
    return -(-size // spacing) * spacing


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
