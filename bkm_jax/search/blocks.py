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

# Instances in a part of large data. Larger parts take more memory, and smaller ones more reads.
_PART_INSTANCES = 2**15


def partition(training: Training) -> list[np.ndarray]:
    """Return a mask of the bags in each part. A group of bags stays whole."""
    groups = np.unique(training.groups, return_inverse=True)[1]
    if len(training.known) <= SCRATCH_ABOVE_INSTANCES:
        return [groups >= 0]
    sizes = np.bincount(groups, training.bags.sizes)
    part = ((np.cumsum(sizes) - sizes) // _PART_INSTANCES)[groups]
    return [part == number for number in np.unique(part)]


class Blocks:
    """A matrix with a row per instance, held as a block per part. Iterating yields the blocks."""

    def __init__(self, read: Callable[[int], np.ndarray], count: int) -> None:
        self._read, self._num_blocks = read, count

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray], count: int = 1) -> "Blocks":
        """Store `count` blocks: in memory if there is only one, and otherwise on disk."""
        return cls([*blocks].__getitem__ if count == 1 else _ScratchFile(blocks).read, count)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._read, range(self._num_blocks))

    def map(self, function: Callable[[np.ndarray], np.ndarray], store: bool = False) -> "Blocks":
        """Apply a function to each block.

        With several blocks it is applied again at every read, unless `store` is set.
        """
        if store or self._num_blocks == 1:
            return Blocks.of(map(function, self), self._num_blocks)
        return Blocks(lambda index: function(self._read(index)), self._num_blocks)


def scratch_room() -> int:
    """Return the bytes free in the temporary folder."""
    return shutil.disk_usage(tempfile.gettempdir()).free


def merge_in_order(values: Sequence[np.ndarray], numbers: Iterable[np.ndarray]) -> np.ndarray:
    """Join the parts' values, sorted by the `numbers` of their instances or bags."""
    if len(values) == 1:
        return values[0]
    return np.concatenate(values)[np.argsort(np.concatenate([*numbers]), kind="stable")]


class _ScratchFile:
    """Arrays in a file with no name, which not even a killed process leaves behind."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self._locations = []
        for block in blocks:
            self._locations.append((block.dtype, self._file.seek(0, os.SEEK_END), block.shape))
            block.tofile(self._file)

    def read(self, index: int) -> np.ndarray:
        """Memory-map a block, which is far quicker than a copy. Writes never reach the file."""
        dtype, start, shape = self._locations[index]
        with self._lock:
            return np.asarray(np.memmap(self._file, dtype, "c", start, shape))
