"""Features that stay in the files of their slides, and are read whenever they are needed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bkm_jax.data.memory import require_memory
from bkm_jax.io.errors import DataFileError
from bkm_jax.io.slide import SlideFiles
from bkm_jax.model.types import Matrix

# Rows in a block. It bounds the temporary arrays, at the cost of a turn of Python for each block.
_BLOCK = 8192


@dataclass(frozen=True)
class Streamed:
    """Stands in for the (instances, features) array of some slides. Indexing it reads rows."""

    files: SlideFiles
    width: int
    dtype: np.dtype
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Applied to rows as they are read. An `Encoding` sets it, to fill in missing values."""

    @classmethod
    def of(cls, files: SlideFiles) -> "Streamed":
        return cls(files, files.shapes[0][1], float_type(*(slide.dtype for slide in files.slides)))

    @property
    def sizes(self) -> np.ndarray:
        return np.array([rows for rows, _ in self.files.shapes], int)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def __getitem__(self, key: np.ndarray | slice) -> np.ndarray:
        rows, starts = np.arange(len(self))[key], np.cumsum(self.sizes) - self.sizes
        owners = np.searchsorted(starts, rows, "right") - 1
        features = np.empty((len(rows), self.width), self.dtype)
        for index in np.unique(owners):
            in_slide = owners == index
            stored = self.files[index][rows[in_slide] - starts[index]]
            features[in_slide] = self._prepared(index, stored)
        return features

    def __iter__(self) -> Iterator[np.ndarray]:
        for block in self.blocks():
            yield from block

    def select(self, chosen: np.ndarray) -> "Streamed":
        """Keep the slides marked in a boolean array."""
        return replace(self, files=self.files.take(np.flatnonzero(chosen)))

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the rows in order, with one slide in memory at a time."""
        for index, stored in enumerate(self.files):
            for block in in_blocks(stored):
                yield self._prepared(index, block)

    def load(self) -> np.ndarray:
        """Read all the rows into one array."""
        require_memory(
            math.prod(self.shape) * self.dtype.itemsize,
            f"Holding all {len(self):,} patches of {len(self.files):,} slides",
            "The pooled model and inference='laplace' read them as they go. Or take fewer slides.",
        )
        features = np.empty(self.shape, self.dtype)
        start = 0
        for block in self.blocks():
            features[start : start + len(block)] = block
            start += len(block)
        return features

    def _prepared(self, index: int, rows: np.ndarray) -> np.ndarray:
        """Cast, check and encode some rows of the slide `index`."""
        rows = rows.astype(self.dtype, copy=False)
        if np.isinf(rows).any():
            problem = "some features are infinite. Make them finite, or NaN for missing."
            raise DataFileError(self.files.slides[index].path, problem)
        return self.encode(rows)


def float_type(*stored: np.dtype) -> np.dtype:
    """Return the type in which features are held: single precision if that loses nothing."""
    is_single = all(dtype in (np.float16, np.float32) for dtype in stored)
    return np.dtype(np.float32 if is_single else np.float64)


def in_blocks(features: Matrix | Streamed) -> Iterator[Matrix]:
    """Yield a few thousand rows at a time of dense, sparse or `Streamed` features."""
    if isinstance(features, Streamed):
        return features.blocks()
    return (features[at : at + _BLOCK] for at in range(0, features.shape[0], _BLOCK))
