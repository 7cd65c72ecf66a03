"""The stages that every fit goes through: find the mode, run the chains, and keep the draws.

The modules that need JAX are imported only once chains are to run.
"""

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
from bkm_jax.model.types import FilePath
from bkm_jax.posterior.diagnostics import SummaryRows
from bkm_jax.posterior.export import BagDraws

if TYPE_CHECKING:
    from bkm_jax.chains.checkpoint import Checkpoint, Plan
    from bkm_jax.chains.memory import Need
    from bkm_jax.chains.run import Progress, Run

Folder = FilePath | None
"""A checkpoint's folder, or None for a fit without a checkpoint."""

# Instances in the sample of bags whose predictions are diagnosed. It bounds the cost of a check.
DIAGNOSTIC_INSTANCES = 2**13
# Bags of each class in such a sample, at least, so that a few large bags do not fill it.
MIN_SAMPLE_BAGS = 8
# Draws around a mode for each chain, unless "laplace" is given `num_samples`. More would give
# steadier intervals, and slower predictions.
_MODE_DRAWS = 50
# Chains into which the draws of "laplace" are split by default. Each has `_MODE_DRAWS` draws.
_LAPLACE_CHAINS = 4


class Result(NamedTuple):
    """What a fit found for one output: two classes, one of several, or a number."""

    posterior: Any
    traces: dict[str, np.ndarray]
    """(chains, draws) arrays, which become the estimator's `posterior_`."""
    instance_proba: np.ndarray | None = None
    """(instances,) each training instance's probability of being positive, given the labels."""
    inclusion_proba: np.ndarray | None = None
    """(instances,) how much each training instance serves as a prototype."""
    predictions: SummaryRows | None = None
    """R-hat and effective sample sizes of the predictions for a sample of the training bags."""
    bag_draws: BagDraws | None = None


class Fit(ABC):
    """One model's fit to some labels. A subclass supplies each stage for its own model.

    Attributes
    ----------
    training, sample
        This process's bags, and the bags on which every process finds the mode. They are the same
        unless the bags are split between processes.
    params
        The estimator's arguments.
    stages
        The lengths, from the shortest up, at which the chains may stop.
    """

    stages: list[Schedule]
    default_chains = 4

    def __init__(self, data: BagData, training: Training, sample: Training) -> None:
        self.spec, self.params, self.processes = data.spec, data.params, data.processes
        self.model_name, self.seed = data.model_name, data.seed
        self.training, self.sample = training, sample
        self.runs_chains = self.params["inference"] != "laplace"
        self.processes.run_local(lambda: self.spec.check_width(training.bags.features.shape[1]))

    @property
    def num_chains(self) -> int:
        default = self.default_chains if self.runs_chains else _LAPLACE_CHAINS
        return self.params["num_chains"] or default

    @property
    def num_mode_draws(self) -> int:
        asked = None if self.runs_chains else self.params["num_samples"]
        return self.num_chains * (asked or _MODE_DRAWS)

    def run(self, folder: Folder) -> tuple[list[Result], bool]:
        """Return a result for each output, and whether Ctrl-C came.

        Ctrl-C leaves no results if it comes before the first draw, or if the fit is distributed.
        """
        if folder is not None and self.params.get("distribute"):
            raise ValueError("A distributed fit cannot be checkpointed. Drop one of the two.")
        if not self.runs_chains:
            return self.at_mode(self.modes()), False
        from bkm_jax.chains.checkpoint import claim
        from bkm_jax.chains.code_cache import code_cache
        from bkm_jax.chains.memory import device_memory_guard

        with claim(folder), code_cache(), device_memory_guard():
            checkpoint = None if folder is None else self.open_checkpoint(folder)
            plan = self._plan(checkpoint)
            modes = self.resume(plan)
            seeds = chain_seeds(self.num_chains, np.random.default_rng([self.seed, 1]))
            batches = seeds.reshape(-1, plan.num_parallel, 2)
            record, interrupted = self.sample_posterior(modes, batches, checkpoint)
            # The other processes are not stopping, so nothing can be exchanged with them.
            if record is None or (interrupted and self.params.get("distribute")):
                return [], interrupted
            return self.from_chains(modes, record, interrupted), interrupted

    def problem(self) -> Any:
        """Return the sampler's input, for a user's own chains."""
        modes = self.modes()
        return replace(self.problems(modes)[0], origin=self._origin(modes).packed())

    def from_user_draws(self, draws: Any, folder: Folder) -> list[Result]:
        """Return what `run` would, from a user's own chains on `problem`."""
        if folder is not None or self.params.get("distribute") or not self.runs_chains:
            raise ValueError(
                "With draws no chains are run, so checkpoint, distribute and inference='laplace' "
                "do not apply. Drop them."
            )
        record, origin = read_origin(draws, self.model_name, self.digest())
        # The mode is found again, so it must have the seed that it had.
        if self.seed % 2**64 != origin.seed:
            self.seed = origin.seed
        modes = self.modes()
        if self._origin(modes).settings != origin.settings:
            raise ValueError(
                "The draws were made under other settings. Fit the model whose make_problem they "
                "came from, with its arguments unchanged."
            )
        return self.from_chains(modes, self.complete(modes, record), False)

    def modes(self) -> Any:
        """Return the model, with any open settings chosen, at its mode."""
        with self._progress("Finding the mode", None):
            # Rounding on different hardware could change a choice, so all processes take the first
            # one's model. The user's kernel function is not sent along, since it may not pickle.
            models = self.processes.all_gather(
                lambda: self.find_modes().with_kernel(Kernel("linear"))
            )
        return models[0].with_kernel(self.spec.kernel)

    def open_checkpoint(self, folder: FilePath) -> "Checkpoint":
        from bkm_jax.chains.checkpoint import Checkpoint

        arguments = {"model": self.model_name} | self.params | {"num_chains": self.num_chains}
        return Checkpoint(folder, self.training, self.digest(), arguments)

    def digest(self) -> str:
        """Return a hash of the features and of all that is known about them."""
        return self.training.digest()

    def diagnostic_bags(self) -> BagArray:
        """Return the sample of training bags whose predictions are checked for convergence."""
        return self.sample.sample(DIAGNOSTIC_INSTANCES, MIN_SAMPLE_BAGS, self.seed).bags

    def resume(self, plan: "Plan") -> Any:
        """Return the modes that a plan holds."""
        return plan.modes

    def complete(self, modes: Any, record: Record) -> Record:
        """Give the record of a user's own draws the form of a record from `sample_posterior`."""
        return record

    @abstractmethod
    def find_modes(self) -> Any:
        """Choose any open settings and find the mode, in this process alone."""

    @abstractmethod
    def settings_of(self, modes: Any) -> tuple[Any, ...]:
        """Return the settings that `Origin` hashes, with the kernel width last."""

    @abstractmethod
    def memory_need(self, num_instances: int) -> "Need":
        """Estimate the memory that chains take on a device that holds `num_instances`."""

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
        """Return the checkpoint's plan if it has one. Otherwise find the mode, and store a plan."""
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
        per_group, limit = self.num_chains // num_groups, self.params["max_memory"]
        counts = self.processes.all_gather(lambda: chains_at_a_time(need, per_group, limit))
        return num_groups * min(counts)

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

            def show_progress(done: int, planned: int) -> None:
                bar.total = planned
                bar.update(done - bar.n)

            def is_enough_for_all(record: Record) -> bool:
                return self._verdict_of_first_process(is_enough(record))

            return run_chains(new_run, seeds, stages, is_enough_for_all, show_progress, checkpoint)

    def _on_each_device(self, problems: list[Any]) -> list[Any]:
        """Return a problem for each local device, repeating a single one that they all share."""
        return problems * (self.processes.devices.num_local // len(problems))

    def _verdict_of_first_process(self, verdict: bool) -> bool:
        return self.processes.all_gather(lambda: verdict)[0]

    def _origin(self, modes: Any) -> Origin:
        return Origin.of(self.seed, self.digest(), self.spec.kernel, self.settings_of(modes))

    def _progress(self, stage: str, total: int | None) -> tqdm:
        style: dict[str, Any] = {"unit": " sweeps"} if total else {"bar_format": "{desc}"}
        hidden = not self.params["progress_bar"]
        return tqdm(desc=stage, total=total, leave=bool(total), disable=hidden, **style)
