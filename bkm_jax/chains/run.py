"""Runs several chains under `vmap`, in compiled chunks driven from Python.

A sweep's random key depends only on its chain's seed and its number, so the draws do not depend
on where a run is interrupted. Python regains control between chunks, for progress and Ctrl-C.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from bkm_jax.chains.devices import OneDevice
from bkm_jax.chains.schedule import Record, Schedule
from bkm_jax.model.products import one_blas_thread

# How many times faster than a CPU an accelerator is assumed to be. It only sets chunks' lengths.
ACCELERATOR_SPEEDUP = 64


def start_key(seed: Array) -> Array:
    """Return a chain's starting key. Chains whose seeds share their first word start together."""
    return sweep_key(seed.at[1].set(0), 0)


def sweep_key(seed: Array, number: Array | int) -> Array:
    """Return the key of one sweep of the chain whose seed is two uint32."""
    # Philox compiles far more quickly than JAX's default generator. But XLA cannot split its
    # multiplications over several devices, so the default serves within `shard_map`.
    generator = "threefry2x32" if jax.sharding.get_abstract_mesh().manual_axes else "philox4x32"
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl=generator), number)


class Progress(NamedTuple):
    """All that a run needs to go on after a restart, as host arrays."""

    carry: tuple[Any, ...]
    """The chains' states, and then what warm-up has tuned."""
    num_done: int
    """The number of sweeps so far, including warm-up."""
    record: Record


@contextmanager
def numerics() -> Iterator[None]:
    """Allow float64, and keep LAPACK to one thread, for the length of a block."""
    with jax.enable_x64(), one_blas_thread():
        yield


class Run(ABC):
    """Chains of either model, part of the way through a schedule.

    Parameters
    ----------
    seeds
        (chains, 2) uint32.
    resume
        The progress of an earlier run on one device, from which to go on.
    """

    _carry: tuple[Any, ...]

    def __init__(self, seeds: np.ndarray, devices: OneDevice, resume: Progress | None) -> None:
        self.seeds, self.devices = seeds, devices
        self._seeds = devices.shard(seeds)
        self.num_done = resume.num_done if resume else 0
        self._records = [resume.record] if resume and resume.record else []

    def advance(self, schedule: Schedule) -> Iterator[int]:
        """Go on to the end of the schedule, yielding the number of sweeps in each chunk."""
        while self.num_done < schedule.num_sweeps:
            sweeps = self.num_done + np.arange(self._chunk_length(), dtype=np.int32)
            is_warmed_up = self.num_done >= schedule.num_discarded
            end = schedule.num_sweeps if is_warmed_up else self._next_review(schedule)
            is_run = sweeps < end
            with numerics():
                record = self.devices.unshard(self._run_chunk(sweeps, is_run, schedule))
                self.num_done += int(is_run.sum())
                if (is_kept := is_run & schedule.keeps(sweeps)).any():
                    self._records.append({key: value[:, is_kept] for key, value in record.items()})
                if not is_warmed_up and self.num_done == end:
                    self._review(schedule)
            yield int(is_run.sum())

    def record(self) -> Record:
        """Return the kept sweeps as (chains, draws, ...) arrays; nothing if there are none yet."""
        if len(self._records) > 1:
            self._records = [jax.tree.map(lambda *parts: np.concatenate(parts, 1), *self._records)]
        return self._records[0] if self._records else {}

    def progress(self) -> Progress:
        """Return what `resume` takes. Its arrays may share memory with the run: save them now."""
        return Progress(self.devices.get(self._carry)[0], self.num_done, self.record())

    def _on_each_device(self, tree: Any) -> Any:
        return self.devices.put([tree] * self.devices.num_local)

    @abstractmethod
    def _chunk_length(self) -> int:
        """Return the number of sweeps in a compiled chunk."""

    @abstractmethod
    def _run_chunk(
        self, sweeps: np.ndarray, is_run: np.ndarray, schedule: Schedule
    ) -> dict[str, Array]:
        """Run the numbered `sweeps` that are marked in `is_run`. Return a record of all of them."""

    @abstractmethod
    def _next_review(self, schedule: Schedule) -> int:
        """Return the sweep count at which warm-up next pauses for `_review`, or else ends."""

    @abstractmethod
    def _review(self, schedule: Schedule) -> None:
        """Make the changes, in a pause of warm-up, that compiled code cannot make."""
