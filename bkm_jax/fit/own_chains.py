"""Ties the draws of a user's own chains to the data and the settings that they were made for."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.chains.schedule import Record
from bkm_jax.fit.parameters import PAPER
from bkm_jax.model.kernels import Kernel


class Origin(NamedTuple):
    """A problem's seed, and 32-bit hashes of the data and the settings that it was made from."""

    seed: int
    data: int
    settings: int

    @classmethod
    def of(cls, seed: int, digest: str, kernel: Kernel, settings: tuple[Any, ...]) -> "Origin":
        """Hash the data's `digest`, the kernel and the `settings`, which end with its width."""
        *named, width = settings
        # Rounded, since a search does not repeat to the last bit on other hardware.
        width = width if isinstance(width, str) else [f"{value:.3g}" for value in np.ravel(width)]
        named += ["own" if callable(kernel.function) else kernel.function, width]
        return cls(seed, _short_digest(digest), zlib.crc32(repr(named).encode()))

    def packed(self) -> np.ndarray:
        """Return the four uint32 that a problem and each of its draws carry."""
        return np.array([*divmod(self.seed % 2**64, 2**32), self.data, self.settings], np.uint32)


def read_origin(draws: Any, model_name: str, digest: str) -> tuple[Record, Origin]:
    """Check the `draws` given to `fit`. Return them as the chains' record, and their origin."""
    from bkm_jax.sampler import Draw, PooledDraw

    if not isinstance(draws, Draw | PooledDraw):
        raise ValueError(
            "draws must be the records that sampler.draw(state, problem) returns, stacked by "
            f"scan and vmap; got a {type(draws).__name__}."
        )
    if isinstance(draws, Draw) != (model_name == PAPER):
        raise ValueError(
            "The draws were made for the other model. Fit the model whose make_problem they came "
            "from, with its arguments unchanged."
        )
    record = {name: np.asarray(values) for name, values in draws._asdict().items()}
    shape = record["log_likelihood"].shape
    if len(shape) != 2 or 0 in shape or any(field.shape[:2] != shape for field in record.values()):
        raise ValueError(
            f"Every field of draws must be stacked as (chain, draw, ...), with at least one draw; "
            f"the log-likelihoods have shape {shape}. For one chain, add an axis with "
            "jax.tree.map(lambda x: x[None], draws)."
        )
    origins = np.unique(record.pop("origin").reshape(-1, 4), axis=0)
    high, low, data, settings = origins[0]
    if len(origins) > 1 or data != _short_digest(digest):
        raise ValueError(
            "The draws were made for other bags or labels, or for several problems. Give fit the "
            "data that make_problem was given, in the same order."
        )
    if not all(np.isfinite(values).all() for values in record.values()):
        raise ValueError(
            "The draws hold values that are not finite. Check Info.factorization_failed in your "
            "chains, and run them under jax.enable_x64()."
        )
    return record, Origin(int(high) << 32 | int(low), int(data), int(settings))


def _short_digest(digest: str) -> int:
    return int(digest[:8], 16)
