"""Large data is fitted a part at a time, with its kernel columns in a temporary file."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from bkm_jax.data.training import Training
from bkm_jax.model.thresholds import SCRATCH_ABOVE_INSTANCES

_PART = 2**15


def cut(training: Training) -> list[np.ndarray]:
    """Return a mask of the bags in each part. A group of bags stays whole."""
    groups = np.unique(training.groups, return_inverse=True)[1]
    if len(training.known) <= SCRATCH_ABOVE_INSTANCES:
        return [groups >= 0]
    sizes = np.bincount(groups, training.bags.sizes)
    part = ((np.cumsum(sizes) - sizes) // _PART)[groups]
    return [part == number for number in np.unique(part)]


class Blocks:
    """A matrix with a row an instance, as one block for each part. Iterating gives the blocks."""

    def __init__(self, read: Callable[[int], np.ndarray], count: int) -> None:
        self._read, self._count = read, count

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray], count: int = 1) -> "Blocks":
        """Keep `count` blocks: one in memory, or several on disk."""
        return cls([*blocks].__getitem__ if count == 1 else _Scratch(blocks).read, count)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._read, range(self._count))

    def map(self, function: Callable[[np.ndarray], np.ndarray], keep: bool = False) -> "Blocks":
        """Apply a function to each block. Several are worked out at every use, unless `keep`."""
        if keep or self._count == 1:
            return Blocks.of(map(function, self), self._count)
        return Blocks(lambda index: function(self._read(index)), self._count)


def scratch_room() -> int:
    """Return the bytes free in the temporary folder."""
    return shutil.disk_usage(tempfile.gettempdir()).free


def in_order(values: Sequence[np.ndarray], numbers: Iterable[np.ndarray]) -> np.ndarray:
    """Join the parts' values, sorted by the `numbers` of their instances or bags."""
    if len(values) == 1:
        return values[0]
    return np.concatenate(values)[np.argsort(np.concatenate([*numbers]), kind="stable")]


class _Scratch:
    """Arrays in a file with no name, which not even a killed process leaves behind."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._file, self._lock = tempfile.TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places = []
        for block in blocks:
            self._places.append((block.dtype, self._file.seek(0, os.SEEK_END), block.shape))
            block.tofile(self._file)

    def read(self, index: int) -> np.ndarray:
        """Map a block, which is far quicker than to copy it. Changes to it stay in memory."""
        dtype, start, shape = self._places[index]
        with self._lock:
            return np.asarray(np.memmap(self._file, dtype, "c", start, shape))
