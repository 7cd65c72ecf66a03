"""A folder from which an interrupted fit goes on exactly as it would have."""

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
from bkm_jax.pooled.moves import PooledState
from bkm_jax.sampler.frozen import FrozenState
from bkm_jax.sampler.state import Pool, State
from bkm_jax.storage.archive import read_archive, write_archive
from bkm_jax.storage.records import POSTERIOR_TYPES

# These change how a fit runs or how far, but not its draws.
_FREE = ("num_samples", "freeze_centres", "progress_bar", "max_memory", "inference")
_MIN_SECONDS = 1.0
# At most about this share of the time goes to writing.
_WRITING_SHARE = 0.1


class Plan(NamedTuple):
    """All that is decided before the chains start."""

    identity: dict[str, str]
    """The data and the arguments that it was made for."""
    seed: int
    num_parallel: int
    modes: Any
    """The model at its mode."""
    fixed: dict[str, Any] | None = None
    """In place of that, in a plan from format 1: the settings that it chose."""


_TYPES = POSTERIOR_TYPES | {
    kind.__name__: kind for kind in (FrozenState, Plan, Pool, PooledState, Progress, State)
}


@contextmanager
def claim(folder: str | os.PathLike[str] | None) -> Iterator[None]:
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


def stored_arguments(folder: str | os.PathLike[str] | None) -> dict[str, str]:
    """Return, as text, the arguments that a checkpoint was made with; or none if there is none."""
    plans = [] if folder is None else sorted(Path(folder).glob("class-*/plan.bkm"))
    plan = None if folder is None else _read(plans[0].parent if plans else Path(folder), "plan")
    return plan.identity if plan else {}


def stored_model(folder: str | os.PathLike[str] | None) -> str | None:
    """Return the name of the model that a checkpoint holds. Before format 3 it was the paper's."""
    stored = stored_arguments(folder)
    return stored.get("model", "paper").strip("'") if stored else None


class Checkpoint:
    """The plan in `plan.bkm`, and each batch of chains in a `chains-N.bkm` of its own.

    The folder must be under a `claim`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        training: Training,
        digest: str,
        parameters: dict[str, Any],
    ) -> None:
        self.folder = Path(folder)
        for unfinished in ".plan.bkm.*.tmp", ".chains-*.bkm.*.tmp":
            for path in self.folder.glob(unfinished):
                path.unlink(missing_ok=True)
        self.identity = {"data": digest} | {
            name: _describe(value, training)
            for name, value in parameters.items()
            if name not in _FREE
        }
        self._due, self._stage = time.monotonic() + _MIN_SECONDS, "chains"

    def for_frozen_centres(self) -> "Checkpoint":
        """Return the same folder, for the chains that follow the moving ones."""
        other = copy(self)
        other._stage = "chains-frozen"
        return other

    def read_plan(self) -> Plan | None:
        """Return the plan of an earlier start, if it was on the same data and settings."""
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
        progress: Progress | None = _read(self.folder, f"{self._stage}-{batch}")
        if progress is not None and progress.num_done > schedule.num_sweeps:
            least = (
                schedule.num_samples
                - (schedule.num_sweeps - progress.num_done) // schedule.thinning
            )
            raise ValueError(
                f"The checkpoint in {self.folder} is past num_samples={schedule.num_samples}. "
                f"Ask for at least {least}, or use an empty folder."
            )
        return progress

    def read_record(self) -> Record:
        """Return the draws of the first batch of chains, if it has any."""
        progress: Progress | None = _read(self.folder, "chains-0")
        return progress.record if progress else {}

    def write_chains(self, batch: int, run: Run, force: bool) -> None:
        """Save the chains if it is time to."""
        start = time.monotonic()
        if force or start >= self._due:
            self._write(f"{self._stage}-{batch}", run.progress())
            now = time.monotonic()
            self._due = now + max(_MIN_SECONDS, (now - start) / _WRITING_SHARE)

    def _write(self, name: str, content: Any) -> None:
        write_archive(self.folder / f"{name}.bkm", "checkpoint", content, _TYPES)


def _read(folder: Path, name: str) -> Any:
    path = folder / f"{name}.bkm"
    return read_archive(path, {"checkpoint": lambda: _TYPES}) if path.exists() else None


def _describe(value: Any, training: Training) -> str:
    """Describe a setting in a way that is the same in another process."""
    if isinstance(value, Prior) and value == Prior():
        return "None"
    if callable(value):
        # A kernel function is known by what it does.
        rows = training.bags.features[:8].astype(np.float32)
        points = jnp.asarray(rows / max(np.abs(rows).max(), 1e-30))
        value = np.asarray(Kernel(value)(points, points))
    if np.ndim(value):
        return f"<values {hashlib.sha256(np.asarray(value, float).tobytes()).hexdigest()[:12]}>"
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return "None"
    value = value.item() if isinstance(value, np.generic) else value
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
