"""Checkpoints: a folder from which an interrupted fit goes on exactly as it would have."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from filelock import FileLock, Timeout

from bkm_jax.chains.run import Progress, Run
from bkm_jax.chains.schedule import Record, Schedule
from bkm_jax.data.training import Training
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.types import FilePath
from bkm_jax.pooled.moves import PooledState
from bkm_jax.sampler.frozen import FrozenState
from bkm_jax.sampler.state import Pool, State
from bkm_jax.storage.archive import read_archive, write_archive
from bkm_jax.storage.records import POSTERIOR_TYPES

# A resumed fit may change these arguments: they say how it runs or how far, not what it draws.
_UNCHECKED_ARGUMENTS = ("num_samples", "freeze_centres", "progress_bar", "max_memory", "inference")
# Seconds between writes, at least. It trades the work lost in a crash against time spent writing.
_MIN_SECONDS = 1.0
# The largest share of a run's time that goes to writing. Slow writes are spaced out to keep to it.
_WRITING_SHARE = 0.1
# Instances. A user's kernel function is recognised by its values on this many, which is cheap.
_KERNEL_PROBE_ROWS = 8


class Plan(NamedTuple):
    """All that is decided before the chains start."""

    identity: dict[str, str]
    """A hash of the data, and the arguments as text. A resumed fit must have the same."""
    seed: int
    num_parallel: int
    """How many chains run at a time."""
    modes: Any
    """The model at its mode."""
    fixed: dict[str, Any] | None = None
    """The chosen settings, which a plan of format 1 has in place of `modes`."""


_TYPES = POSTERIOR_TYPES | {
    kind.__name__: kind for kind in (FrozenState, Plan, Pool, PooledState, Progress, State)
}


@contextmanager
def claim(folder: FilePath | None) -> Iterator[None]:
    """Make the folder, if one is named, and keep other fits out of it for the length of a block.

    The operating system holds the lock, so it ends with the process, however that ends.
    """
    with ExitStack() as stack:
        if folder is not None:
            if os.path.exists(folder) and not os.path.isdir(folder):
                raise ValueError(f"The checkpoint {folder} is a file. Name a folder.")
            os.makedirs(folder, exist_ok=True)
            try:
                stack.enter_context(FileLock(Path(folder, ".lock"), timeout=0))
            except Timeout:
                raise ValueError(
                    f"Another fit is using the checkpoint {folder}. Wait for it to end, or name "
                    "another folder."
                ) from None
        yield


def stored_arguments(folder: FilePath | None) -> dict[str, str]:
    """Return, as text, the arguments that a checkpoint was made with; {} if there is none."""
    if folder is None:
        return {}
    class_plans = sorted(Path(folder).glob("class-*/plan.bkm"))
    plan = _read(class_plans[0].parent if class_plans else Path(folder), "plan")
    return plan.identity if plan else {}


def stored_model(folder: FilePath | None) -> str | None:
    """Return the name of the model that a checkpoint holds. Before format 3 it was the paper's."""
    stored = stored_arguments(folder)
    return stored.get("model", "paper").strip("'") if stored else None


class Checkpoint:
    """A folder with the plan in `plan.bkm`, and batch N of the chains in `chains-N.bkm`.

    The caller must hold the folder's lock, from `claim`.
    """

    def __init__(
        self, folder: FilePath, training: Training, digest: str, parameters: dict[str, Any]
    ) -> None:
        self.folder = Path(folder)
        for unfinished in ".plan.bkm.*.tmp", ".chains-*.bkm.*.tmp":
            for path in self.folder.glob(unfinished):
                path.unlink(missing_ok=True)
        self.identity = {"data": digest} | {
            name: _describe(value, training)
            for name, value in parameters.items()
            if name not in _UNCHECKED_ARGUMENTS
        }
        self._next_write = time.monotonic() + _MIN_SECONDS
        self._file_prefix = "chains"

    def for_frozen_centres(self) -> "Checkpoint":
        """Return a checkpoint in the same folder, with separate files for the frozen chains."""
        frozen = copy(self)
        frozen._file_prefix = "chains-frozen"
        return frozen

    def read_plan(self) -> Plan | None:
        """Return the stored plan, or None. Refuse one made for other data or other settings."""
        stored: Plan | None = _read(self.folder, "plan")
        if stored is None:
            if any(self.folder.glob("chains-*.bkm")):
                raise ValueError(f"{self.folder} has chains but no plan.bkm. Use an empty folder.")
            return None
        for name, old in ({"model": self.identity["model"]} | stored.identity).items():
            if (new := self.identity.get(name, old)) != old:
                change = "other bags or labels" if name == "data" else f"{name}={old}, not {new}"
                raise ValueError(
                    f"The checkpoint in {self.folder} was made with {change}. Use the same data "
                    "and settings to go on, or an empty folder to start afresh."
                )
        return stored

    def write_plan(self, plan: Plan) -> None:
        self._write("plan", plan)

    def read_chains(self, batch: int, schedule: Schedule) -> Progress | None:
        """Return a batch's stored progress, or None. Refuse chains longer than `schedule`."""
        progress: Progress | None = _read(self.folder, f"{self._file_prefix}-{batch}")
        if progress is not None and progress.num_done > schedule.num_sweeps:
            sweeps_left = schedule.num_sweeps - progress.num_done
            min_samples = schedule.num_samples - sweeps_left // schedule.thinning
            raise ValueError(
                f"The checkpoint in {self.folder} is past num_samples={schedule.num_samples}. "
                f"Ask for at least {min_samples}, or use an empty folder."
            )
        return progress

    def read_record(self) -> Record:
        """Return the draws of the first batch of chains, if it has any."""
        progress: Progress | None = _read(self.folder, "chains-0")
        return progress.record if progress else {}

    def write_chains(self, batch: int, run: Run, force: bool) -> None:
        """Save a batch's chains if the next write is due, or with `force` in any case."""
        start = time.monotonic()
        if force or start >= self._next_write:
            self._write(f"{self._file_prefix}-{batch}", run.progress())
            now = time.monotonic()
            self._next_write = now + max(_MIN_SECONDS, (now - start) / _WRITING_SHARE)

    def _write(self, name: str, content: Plan | Progress) -> None:
        write_archive(self.folder / f"{name}.bkm", "checkpoint", content, _TYPES)


def _read(folder: Path, name: str) -> Any:
    path = folder / f"{name}.bkm"
    return read_archive(path, {"checkpoint": lambda: _TYPES}) if path.exists() else None


def _describe(value: Any, training: Training) -> str:
    """Describe a setting in a way that is the same in another process."""
    if isinstance(value, Prior) and value == Prior():
        return "None"
    if callable(value):
        # A function's repr differs between processes, so it is described by its values.
        rows = training.bags.features[:_KERNEL_PROBE_ROWS].astype(np.float32)
        points = jnp.asarray(rows / max(np.abs(rows).max(), 1e-30))
        value = np.asarray(Kernel(value)(points, points))
    if np.ndim(value):
        return f"<values {hashlib.sha256(np.asarray(value, float).tobytes()).hexdigest()[:12]}>"
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return "None"
    value = value.item() if isinstance(value, np.generic) else value
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
