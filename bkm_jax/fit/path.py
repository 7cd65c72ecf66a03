"""The stages that every fit goes through: find the mode, run the chains, and keep the draws.

The modules that need JAX are imported only once chains are to run.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from bkm_jax.chains.schedule import Record, Schedule, chain_seeds
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.training import Training
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.own_chains import Origin, read_origin
from bkm_jax.model.kernels import Kernel
from bkm_jax.posterior.diagnostics import Rows
from bkm_jax.posterior.export import BagDraws

if TYPE_CHECKING:
    from bkm_jax.chains.checkpoint import Checkpoint, Plan
    from bkm_jax.chains.memory import Need
    from bkm_jax.chains.run import Progress, Run

Folder = str | os.PathLike[str] | None

WATCHED_INSTANCES = 2**13
"""The bags whose predictions are diagnosed are among those of about so many instances."""
# Draws around a mode, for each chain, unless "laplace" is given `num_samples`.
_MODE_DRAWS = 50


class Result(NamedTuple):
    """What a fit found for one output: two classes, one of several, or a number."""

    posterior: Any
    traces: dict[str, np.ndarray]
    instance_proba: np.ndarray | None = None
    inclusion_proba: np.ndarray | None = None
    predictions: Rows | None = None
    bag_draws: BagDraws | None = None


class Fit(ABC):
    """One model's fit to some labels. A subclass supplies each stage for its own model.

    Attributes
    ----------
    training, sample
        This process's bags, and those on which every process finds the mode. Unless the bags are
        split between processes, they are the same.
    """

    stages: list[Schedule]
    default_chains = 4

    def __init__(self, data: BagData, training: Training, sample: Training) -> None:
        self.spec, self.given, self.processes = data.spec, data.given, data.processes
        self.model_name, self.seed = data.model_name, data.seed
        self.training, self.sample = training, sample
        self.runs_chains = self.given["inference"] != "laplace"
        self.processes.run_local(lambda: self.spec.check_width(training.bags.features.shape[1]))

    @property
    def num_chains(self) -> int:
        return self.given["num_chains"] or (self.default_chains if self.runs_chains else 4)

    @property
    def num_mode_draws(self) -> int:
        asked = None if self.runs_chains else self.given["num_samples"]
        return self.num_chains * (asked or _MODE_DRAWS)

    def run(self, folder: Folder) -> tuple[list[Result], bool]:
        """Return a result for each output, and whether Ctrl-C came; none if it came too soon."""
        if folder is not None and self.given.get("distribute"):
            raise ValueError("A distributed fit cannot be checkpointed. Drop one of the two.")
        if not self.runs_chains:
            return self.at_mode(self.modes()), False
        from bkm_jax.chains.checkpoint import claim
        from bkm_jax.chains.code_cache import code_cache
        from bkm_jax.chains.memory import device_watched

        with claim(folder), code_cache(), device_watched():
            checkpoint = None if folder is None else self.open_checkpoint(folder)
            plan = self._plan(checkpoint)
            modes = self.resume(plan)
            seeds = chain_seeds(self.num_chains, np.random.default_rng([self.seed, 1]))
            batches = seeds.reshape(-1, plan.num_parallel, 2)
            record, interrupted = self.sample_posterior(modes, batches, checkpoint)
            # The other processes are not stopping, so nothing can be exchanged with them.
            if record is None or (interrupted and self.given.get("distribute")):
                return [], interrupted
            return self.from_chains(modes, record, interrupted), interrupted

    def problem(self) -> Any:
        """Return the sampler's input, for a user's own chains."""
        modes = self.modes()
        return replace(self.problems(modes)[0], origin=self._origin(modes).packed())

    def adopt(self, draws: Any, folder: Folder) -> list[Result]:
        """Return what `run` would, from a user's own chains on `problem`."""
        if folder is not None or self.given.get("distribute") or not self.runs_chains:
            raise ValueError(
                "With draws no chains are run, so checkpoint, distribute and inference='laplace' "
                "do not apply. Drop them."
            )
        record, origin = read_origin(draws, self.model_name, self.digest())
        # The mode is found again, so it must have the seed that it had.
        self.seed = self.seed if self.seed % 2**64 == origin.seed else origin.seed
        if self._origin(modes := self.modes()).settings != origin.settings:
            raise ValueError(
                "The draws were made under other settings. Fit the model whose make_problem they "
                "came from, with its arguments unchanged."
            )
        return self.from_chains(modes, self.complete(modes, record), False)

    def modes(self) -> Any:
        """Return the model, with any open settings chosen, at its mode."""
        with self._progress("Finding the mode", None):
            # Unlike hardware might round its way to another choice, so one process's holds. The
            # user's kernel function is not sent along, since it may not pickle.
            found = self.processes.all_gather(
                lambda: self.find_modes().with_kernel(Kernel("linear"))
            )
        return found[0].with_kernel(self.spec.kernel)

    def open_checkpoint(self, folder: str | os.PathLike[str]) -> "Checkpoint":
        from bkm_jax.chains.checkpoint import Checkpoint

        arguments = {"model": self.model_name} | self.given | {"num_chains": self.num_chains}
        return Checkpoint(folder, self.training, self.digest(), arguments)

    def digest(self) -> str:
        """Return a hash of the features and of all that is known about them."""
        return self.training.digest()

    def watched_bags(self) -> BagArray:
        return self.sample.sample(WATCHED_INSTANCES, 8, self.seed).bags

    def resume(self, plan: "Plan") -> Any:
        """Return the modes that a plan holds."""
        return plan.modes

    def complete(self, modes: Any, record: Record) -> Record:
        """Add to a user's own draws what a fit's record has besides."""
        return record

    @abstractmethod
    def find_modes(self) -> Any:
        """Do the work of `modes`, in this process."""

    @abstractmethod
    def settings_of(self, modes: Any) -> tuple[Any, ...]:
        """Return what tells one model of these data from another, beside the kernel."""

    @abstractmethod
    def memory_need(self, num_instances: int) -> "Need":
        """Return what chains take on a device that has so many instances."""

    @abstractmethod
    def problems(self, modes: Any) -> list[Any]:
        """Return the chains' input for each of `Processes.device_masks`."""

    @abstractmethod
    def sample_posterior(
        self, modes: Any, seeds: np.ndarray, checkpoint: "Checkpoint | None"
    ) -> tuple[Record | None, bool]:
        """Run the chains whose `seeds` are (batches, chains, 2).

        Return their draws, if there are any, and whether Ctrl-C came.
        """

    @abstractmethod
    def at_mode(self, modes: Any) -> list[Result]:
        """Return the results under Laplace's approximation."""

    @abstractmethod
    def from_chains(self, modes: Any, record: Record, interrupted: bool) -> list[Result]:
        """Return the results from the chains' draws. After Ctrl-C, spend little time on them."""

    def _plan(self, checkpoint: "Checkpoint | None") -> "Plan":
        from bkm_jax.chains.checkpoint import Plan

        if checkpoint and (plan := checkpoint.read_plan()):
            self.seed = plan.seed
            return plan
        identity = checkpoint.identity if checkpoint else {}
        plan = Plan(identity, self.seed, self._count_parallel(), self.modes())
        if checkpoint:
            checkpoint.write_plan(plan)
        return plan

    def _count_parallel(self) -> int:
        """Return how many chains to run at a time, over all devices."""
        from bkm_jax.chains.memory import chains_at_a_time

        devices, rows = self.processes.devices, self.training.bags.num_instances
        if self.num_chains % (num_groups := devices.num_chain_groups):
            raise ValueError(
                f"{self.num_chains} chains cannot be split evenly over {num_groups} devices. Make "
                "num_chains a multiple of that."
            )
        need = self.memory_need(rows if num_groups > 1 else -(-rows // devices.num_local))
        counts = self.num_chains // num_groups, self.given["max_memory"]
        return num_groups * min(self.processes.all_gather(lambda: chains_at_a_time(need, *counts)))

    def _run_chains(
        self,
        title: str,
        new_run: Callable[[np.ndarray, "Progress | None"], "Run"],
        seeds: np.ndarray,
        stages: list[Schedule],
        is_enough: Callable[[Record], bool],
        checkpoint: "Checkpoint | None",
    ) -> tuple[Record | None, bool]:
        """Run the chains whose `seeds` are (batches, chains, 2), with a progress bar."""
        from bkm_jax.chains.sampling import run_chains

        with self._progress(title, stages[0].num_sweeps * seeds[..., 0].size) as bar:

            def show(done: int, planned: int) -> None:
                bar.total = planned
                bar.update(done - bar.n)

            def all_agree(record: Record) -> bool:
                return self._first_says(is_enough(record))

            return run_chains(new_run, seeds, stages, all_agree, show, checkpoint)

    def _on_each_device(self, problems: list[Any]) -> list[Any]:
        return problems * (self.processes.devices.num_local // len(problems))

    def _first_says(self, verdict: bool) -> bool:
        return self.processes.all_gather(lambda: verdict)[0]

    def _origin(self, modes: Any) -> Origin:
        return Origin.of(self.seed, self.digest(), self.spec.kernel, self.settings_of(modes))

    def _progress(self, stage: str, total: int | None) -> tqdm:
        style: dict[str, Any] = {"unit": " sweeps"} if total else {"bar_format": "{desc}"}
        hidden = not self.given["progress_bar"]
        return tqdm(desc=stage, total=total, leave=bool(total), disable=hidden, **style)
