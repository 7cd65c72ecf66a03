"""The stages of a fit of the pooled model, to any outcome.

The modules that need JAX are imported only where chains run, so Laplace's approximation is spared.
"""

import hashlib
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from bkm_jax.chains.schedule import Record, hamiltonian_stages
from bkm_jax.data.memory import require_memory
from bkm_jax.data.training import Training
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.path import Fit, Result
from bkm_jax.model.products import one_blas_thread
from bkm_jax.model.supervision import Constraints
from bkm_jax.model.thresholds import MASS_SAMPLE_INSTANCES
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.outcome import Outcome
from bkm_jax.outcomes.survival import Survival
from bkm_jax.pooled import assembly, training_bags
from bkm_jax.pooled.basis import MOST_FUNCTIONS
from bkm_jax.pooled.design import Tiling, describe
from bkm_jax.pooled.expansion import Target
from bkm_jax.pooled.mass import inverse_mass_root, standing_for
from bkm_jax.pooled.mode import Mode
from bkm_jax.pooled.regressor import PooledValues
from bkm_jax.pooled.start import BagLabels, PooledModes, find_modes
from bkm_jax.posterior.diagnostics import Rows, diagnose, share_of_goal, watch

if TYPE_CHECKING:
    from bkm_jax.chains.checkpoint import Checkpoint
    from bkm_jax.chains.memory import Need
    from bkm_jax.chains.run import Progress
    from bkm_jax.pooled.problem import PooledProblem

# A run of automatic length keeps so many evenly spaced draws of each chain, however long it is.
# That bounds a model's size and the time of a prediction.
_KEPT_DRAWS = 128


class PooledFit(Fit):
    """All outputs are fitted together. `trainings` and `samples` have the labels of one each."""

    def __init__(
        self, data: BagData, outcome: Outcome, trainings: list[Training], samples: list[Training]
    ) -> None:
        super().__init__(data, trainings[0], samples[0])
        self.outcome, self.trainings, self.samples = outcome, trainings, samples
        if not self.training.has_values:
            # A negative bag with a known positive, or an empty positive one, is a mistake.
            self.processes.run_local(
                lambda: [training.evidence(Constraints()) for training in trainings]
            )
        # Sixteen columns cost a matrix product little more than one. Several outputs fill them.
        self.default_chains = 16 if len(trainings) <= 2 else 8
        given = self.given
        lengths = given["num_warmup"], given["num_samples"], given["thinning"]
        self.stages = hamiltonian_stages(self.num_chains, *lengths)
        self._thins = given["num_samples"] is None
        self._shared: Target | None = None
        self._mode: Mode | None = None
        self._watched: dict[tuple[int, ...], list[Rows]] = {}

    def digest(self) -> str:
        others = b"".join(one.label.tobytes() + one.known.tobytes() for one in self.trainings[1:])
        return (
            hashlib.sha256(self.training.digest().encode() + others).hexdigest()
            if others
            else self.training.digest()
        )

    def find_modes(self) -> PooledModes:
        bags, labels = self._labelled(self.samples)
        if self.given["max_memory"] and not self.runs_chains:
            task = f"Finding modes on {bags.num_instances:,} instances"
            needed = 4 * MOST_FUNCTIONS * bags.num_instances
            require_memory(needed, task, "Use fewer instances.", self.given["max_memory"])
        spec: Any = self.spec
        if spec.learns_widths:
            from bkm_jax.search.pooled_widths import with_learned_widths

            spec = partial(with_learned_widths, spec, bags, labels, self.seed)
        with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
            modes, shared, self._mode = find_modes(spec, bags, labels, self.seed)
        # Another process's model may be the one that holds.
        self._shared = None if self.given.get("distribute") else shared
        numbers = self.sample.numbers()[modes.basis.instances]
        return modes._replace(basis=modes.basis._replace(instances=numbers))

    def settings_of(self, modes: PooledModes) -> tuple[Any, ...]:
        names = "standardize", "pooling", "kernel_width"
        return self.spec.num_active, *(modes.settings[name] for name in names)

    def memory_need(self, num_instances: int) -> "Need":
        from bkm_jax.chains.memory import pooled_need

        return pooled_need(num_instances, MOST_FUNCTIONS, len(self.trainings))

    def problems(self, modes: PooledModes) -> list["PooledProblem"]:
        from bkm_jax.chains.devices import AXIS
        from bkm_jax.pooled.problem import build_problem, padded_bags

        root, processes = self._mass(modes, modes.position[None]), self.processes
        if not processes.splits_bags:
            return [build_problem(self._shared_target(modes), modes.position, root)]
        bags, labels = self._labelled(self.trainings)
        masks = processes.run_local(lambda: processes.device_masks(bags.sizes))
        # Every device runs one program, so each axis is lengthened to the longest of its kind.
        length = self._shared_target(modes).design.functions.shape[1]
        own = [(Tiling.of(bags.sizes[mask], length).num_tiles, mask.sum()) for mask in masks]
        num_tiles, num_bags = np.max(np.vstack(processes.all_gather(lambda: own)), axis=0).tolist()
        num_labelled = max(
            processes.all_gather(lambda: int(np.any(labels.known >= 0, axis=1).sum()))
        )
        problems = []
        for mask in masks:
            described = describe(modes.basis, part := bags.select(mask), Tiling(length, num_tiles))
            target = modes.target(described, part, labels.select(mask, bags.sizes))
            problem = build_problem(
                target, modes.position, root, padded_bags(num_bags), num_labelled
            )
            problems.append(replace(problem, axis_name=AXIS))
        return problems

    def sample_posterior(
        self, modes: PooledModes, seeds: np.ndarray, checkpoint: "Checkpoint | None"
    ) -> tuple[Record | None, bool]:
        from bkm_jax.chains.hamiltonian_run import PooledRun

        problems, devices = self._on_each_device(self.problems(modes)), self.processes.devices

        def new_run(seeds: np.ndarray, resume: "Progress | None") -> PooledRun:
            return PooledRun(partial(self._mass, modes), seeds, problems, devices, resume)

        is_enough = partial(self.is_enough, modes)
        return self._run_chains("Sampling", new_run, seeds, self.stages, is_enough, checkpoint)

    def complete(self, modes: PooledModes, record: Record) -> Record:
        self._thins = False
        # A problem that was stacked with larger ones has their padding after its own entries.
        return record | {"position": record["position"][..., : modes.prior.size]}

    def is_enough(self, modes: PooledModes, record: Record) -> bool:
        traces = self._traces(modes, kept := self._kept(record))
        num_batches = self.num_chains / len(kept["centre"])
        # The traces are far quicker to judge than the predictions, and often the last to agree.
        if any(share_of_goal(diagnose(own)) <= 1 for own in traces):
            return False
        pairs = zip(traces, self._watch(modes, record), strict=True)
        return all(share_of_goal(diagnose(*pair), num_batches) > 1 for pair in pairs)

    def at_mode(self, modes: PooledModes) -> list[Result]:
        assert self._mode
        drawn = self._mode.draw(self.num_mode_draws, np.random.default_rng([self.seed, 2]))
        [positions, *_] = self.processes.all_gather(lambda: drawn)
        target, design = self._estimating(modes), self._shared_target(modes).design
        with one_blas_thread():
            centres, log_likelihood = training_bags.around_mode(
                target, design, modes.position, positions
            )
            posterior = assembly.assemble(modes, positions, centres, design, at_mode=True)
        record = {"position": positions, "log_likelihood": log_likelihood}
        chains = {key: np.array(np.split(value, self.num_chains)) for key, value in record.items()}
        return self._results(modes, posterior, self._traces(modes, chains))

    def from_chains(self, modes: PooledModes, record: Record, interrupted: bool) -> list[Result]:
        posterior, kept = self._posterior(modes, record), self._kept(record)
        results = self._results(modes, posterior, self._traces(modes, kept), len(kept["centre"]))
        pairs = zip(results, self._watch(modes, record), strict=True)
        return [result._replace(predictions=rows) for result, rows in pairs]

    def _results(
        self, modes: PooledModes, posterior: Any, traces: list[dict], num_chains: int = 0
    ) -> list[Result]:
        """Add what the posterior says of this process's own bags; with chains, under each draw."""
        bags, labels = self._labelled(self.trainings)
        target = self._shared_target(modes)
        if self.processes.splits_bags:
            target = modes.target(describe(modes.basis, bags), bags, labels)
        results = [Result(posterior, own) for own in traces]
        with one_blas_thread():
            # The terms of a partial likelihood are not the bags' own.
            if num_chains and not isinstance(self.outcome, Survival):
                is_filled = self.training.bags.sizes > 0
                each = training_bags.bag_draws(
                    posterior, target, labels.truth, is_filled, num_chains
                )
                results = [r._replace(bag_draws=own) for r, own in zip(results, each, strict=True)]
            if (positives := labels.positives) is None:
                return results
            chances, prototypes = training_bags.given_labels(
                posterior, target.design, positives, bags.coords
            )
        return [
            result._replace(
                posterior=replace(posterior, shown=output),
                instance_proba=chances[:, output],
                inclusion_proba=prototypes[:, output],
            )
            for output, result in enumerate(results)
        ]

    def _labelled(self, trainings: list[Training]) -> tuple[Any, BagLabels]:
        """Return the bags that are not empty, and the labels of all outputs side by side."""
        first = trainings[0]
        truth = [one.values if one.has_values else one.label for one in trainings]
        # A sample of split data has more of the rare class than the whole.
        balance = 1 if first is self.training else first.stands_for() / first.stands_for().mean()
        weighted = trainings[:1] if isinstance(self.outcome, Classes) else trainings
        weights = np.column_stack([one.weights * balance for one in weighted])
        known = np.column_stack([one.known for one in trainings])
        labels = BagLabels(self.outcome, np.column_stack(truth), weights, known, first.groups)
        bags, is_filled = first.bags, first.bags.sizes > 0
        return bags if is_filled.all() else bags.select(is_filled), labels.select(
            is_filled, bags.sizes
        )

    def _shared_target(self, modes: PooledModes) -> Target:
        """Return the posterior on the bags that every process has."""
        if self._shared is None:
            bags, labels = self._labelled(self.samples)
            self._shared = modes.target(describe(modes.basis, bags), bags, labels)
        return self._shared

    def _estimating(self, modes: PooledModes) -> Target:
        """Return a posterior on a bounded number of instances, which stand for all of them."""
        target = self._shared_target(modes)
        sizes = target.design.sizes
        count = max(round(len(sizes) * MASS_SAMPLE_INSTANCES / sizes.sum()), 128)
        some = target.select(np.random.default_rng(0).permutation(len(sizes)) < count)
        total = self.training.class_counts.sum() if self.processes.splits_bags else len(sizes)
        return standing_for(some, total / len(some.design.sizes))

    def _mass(self, modes: PooledModes, positions: np.ndarray) -> np.ndarray:
        with one_blas_thread():
            return self.processes.all_gather(
                lambda: inverse_mass_root(self._estimating(modes), positions)
            )[0]

    def _kept(self, record: Record) -> Record:
        if not self._thins or (length := record["centre"].shape[1]) <= _KEPT_DRAWS:
            return record
        kept = np.linspace(0, length - 1, _KEPT_DRAWS).round().astype(int)
        return {key: values[:, kept] for key, values in record.items()}

    def _posterior(self, modes: PooledModes, record: Record) -> Any:
        positions, centres = (
            np.concatenate(self._kept(record)[key]) for key in ("position", "centre")
        )
        with one_blas_thread():
            return assembly.assemble(
                modes, positions, centres, self._shared_target(modes).design, False
            )

    def _traces(self, modes: PooledModes, record: Record) -> list[dict[str, np.ndarray]]:
        """Return each output's (chains, draws) arrays."""
        total_weight = self.training.weights.sum()
        traces = assembly.traces(modes, record["position"], record["log_likelihood"], total_weight)
        statistics = {key: record[key] for key in ("acceptance", "num_leaps") if key in record}
        return [
            {name: values[..., output].copy() for name, values in traces.items()} | statistics
            for output in range(len(self.trainings))
        ]

    def _watch(self, modes: PooledModes, record: Record) -> list[Rows]:
        """Diagnose the predictions for a sample of the training bags, once for each record."""
        if (shape := record["centre"].shape) not in self._watched:
            model, arguments = self._posterior(modes, record), (shape[::2], self.watched_bags())
            if isinstance(model, PooledValues):
                of_bags = lambda bags: model.number_draws(bags)[..., None]  # noqa: E731
                self._watched[shape] = watch("value", of_bags, model.value_draws, *arguments)
            else:
                # The link's own doubt is drawn afresh, and would hide that chains disagree.
                model = replace(model, link=model.link._replace(spreads=0 * model.link.spreads))
                of_bags = lambda bags: expit(model.log_odds_draws(bags))  # noqa: E731
                self._watched[shape] = watch(
                    "probability", of_bags, model.instance_draws, *arguments
                )
        return self._watched[shape]
