"""The stages of a fit of the pooled model, to any outcome.

The modules that need JAX are imported only where chains run, so "laplace" does not load it.
"""

import hashlib
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from bkm_jax.chains.schedule import Record, hamiltonian_stages
from bkm_jax.data.bag_array import BagArray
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
from bkm_jax.pooled.basis import MAX_FUNCTIONS
from bkm_jax.pooled.design import Tiling, evaluate_basis
from bkm_jax.pooled.expansion import Target
from bkm_jax.pooled.mass import inverse_mass_root, reweighted
from bkm_jax.pooled.mode import Mode
from bkm_jax.pooled.regressor import PooledValues
from bkm_jax.pooled.start import BagLabels, PooledModes, find_modes
from bkm_jax.posterior.diagnostics import SummaryRows, diagnose, diagnose_predictions, share_of_goal

if TYPE_CHECKING:
    from bkm_jax.chains.checkpoint import Checkpoint
    from bkm_jax.chains.memory import Need
    from bkm_jax.chains.run import Progress
    from bkm_jax.pooled.problem import PooledProblem

# Draws. A run of automatic length is thinned evenly to at most this many for each chain. That
# bounds a model's size and the time of a prediction.
_KEPT_DRAWS = 128
# Chains, by default. Sixteen columns cost a matrix product little more than one.
_DEFAULT_CHAINS = 16
# Chains, by default, for over two outputs, each of which adds a column to every chain.
_DEFAULT_CHAINS_FOR_SEVERAL = 8
# Bags in the sample for the mass matrix, at least, so that a few large bags do not fill it.
_MIN_MASS_BAGS = 128


class PooledFit(Fit):
    """The pooled model's fit to all outputs together.

    `trainings` and `samples` have an entry for each output, with the same bags and that output's
    labels.
    """

    def __init__(
        self, data: BagData, outcome: Outcome, trainings: list[Training], samples: list[Training]
    ) -> None:
        super().__init__(data, trainings[0], samples[0])
        self.outcome, self.trainings, self.samples = outcome, trainings, samples
        if not self.training.has_values:
            # This refuses a negative bag with a known positive instance, and an empty positive bag.
            self.processes.run_local(
                lambda: [training.label_factors(Constraints()) for training in trainings]
            )
        self.default_chains = (
            _DEFAULT_CHAINS if len(trainings) <= 2 else _DEFAULT_CHAINS_FOR_SEVERAL
        )
        params = self.params
        lengths = params["num_warmup"], params["num_samples"], params["thinning"]
        self.stages = hamiltonian_stages(self.num_chains, *lengths)
        self._thins = params["num_samples"] is None
        self._target: Target | None = None
        self._mode: Mode | None = None
        self._diagnosed: dict[tuple[int, ...], list[SummaryRows]] = {}

    def digest(self) -> str:
        digest = self.training.digest()
        labels = b"".join(
            training.label.tobytes() + training.known.tobytes() for training in self.trainings[1:]
        )
        return hashlib.sha256(digest.encode() + labels).hexdigest() if labels else digest

    def find_modes(self) -> PooledModes:
        bags, labels = self._bags_and_labels(self.samples)
        if self.params["max_memory"] and not self.runs_chains:
            task = f"Finding modes on {bags.num_instances:,} instances"
            needed = 4 * MAX_FUNCTIONS * bags.num_instances
            require_memory(needed, task, "Use fewer instances.", self.params["max_memory"])
        spec: Any = self.spec
        if spec.learns_widths:
            from bkm_jax.search.pooled_widths import with_learned_widths

            spec = partial(with_learned_widths, spec, bags, labels, self.seed)
        with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
            modes, target, self._mode = find_modes(spec, bags, labels, self.seed)
        # All processes will take the first one's model, which this target may not match.
        self._target = None if self.params.get("distribute") else target
        instances = self.sample.numbers()[modes.basis.instances]
        return modes._replace(basis=modes.basis._replace(instances=instances))

    def settings_of(self, modes: PooledModes) -> tuple[Any, ...]:
        names = "standardize", "pooling", "kernel_width"
        return self.spec.num_active, *(modes.settings[name] for name in names)

    def memory_need(self, num_instances: int) -> "Need":
        from bkm_jax.chains.memory import pooled_need

        return pooled_need(num_instances, MAX_FUNCTIONS, len(self.trainings))

    def problems(self, modes: PooledModes) -> list["PooledProblem"]:
        from bkm_jax.chains.devices import AXIS
        from bkm_jax.pooled.problem import build_problem, padded_bags

        processes = self.processes
        root = self._inverse_mass_root(modes, modes.position[None])
        if not processes.splits_bags:
            return [build_problem(self._shared_target(modes), modes.position, root)]
        bags, labels = self._bags_and_labels(self.trainings)
        masks = processes.run_local(lambda: processes.device_masks(bags.sizes))
        # Every device runs one program, so each axis is lengthened to the longest of its kind.
        length = self._shared_target(modes).design.functions.shape[1]
        sizes = [(Tiling.of(bags.sizes[mask], length).num_tiles, mask.sum()) for mask in masks]
        all_sizes = np.vstack(processes.all_gather(lambda: sizes))
        num_tiles, num_bags = np.max(all_sizes, axis=0).tolist()
        num_labelled = max(
            processes.all_gather(lambda: int(np.any(labels.known >= 0, axis=1).sum()))
        )
        problems = []
        for mask in masks:
            part = bags.select(mask)
            described = evaluate_basis(modes.basis, part, Tiling(length, num_tiles))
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
            return PooledRun(
                partial(self._inverse_mass_root, modes), seeds, problems, devices, resume
            )

        is_enough = partial(self.is_enough, modes)
        return self._run_chains("Sampling", new_run, seeds, self.stages, is_enough, checkpoint)

    def complete(self, modes: PooledModes, record: Record) -> Record:
        self._thins = False
        # A problem that was stacked with larger ones has padding at the end of each position.
        return record | {"position": record["position"][..., : modes.prior.size]}

    def is_enough(self, modes: PooledModes, record: Record) -> bool:
        """Say whether the traces and the predictions of every output have converged."""
        kept = self._thinned(record)
        traces = self._traces(modes, kept)
        num_batches = self.num_chains / len(kept["centre"])
        # The traces are far quicker to judge than the predictions, and often the last to agree.
        if any(share_of_goal(diagnose(output_traces)) <= 1 for output_traces in traces):
            return False
        pairs = zip(traces, self._diagnose_predictions(modes, record), strict=True)
        return all(share_of_goal(diagnose(*pair), num_batches) > 1 for pair in pairs)

    def at_mode(self, modes: PooledModes) -> list[Result]:
        assert self._mode
        drawn = self._mode.draw(self.num_mode_draws, np.random.default_rng([self.seed, 2]))
        positions = self.processes.all_gather(lambda: drawn)[0]
        target, design = self._subsampled_target(modes), self._shared_target(modes).design
        with one_blas_thread():
            centres, log_likelihood = training_bags.around_mode(
                target, design, modes.position, positions
            )
            posterior = assembly.assemble(modes, positions, centres, design, at_mode=True)
        record = {"position": positions, "log_likelihood": log_likelihood}
        chains = {key: np.array(np.split(value, self.num_chains)) for key, value in record.items()}
        return self._results(modes, posterior, self._traces(modes, chains))

    def from_chains(self, modes: PooledModes, record: Record, interrupted: bool) -> list[Result]:
        posterior, kept = self._posterior(modes, record), self._thinned(record)
        results = self._results(modes, posterior, self._traces(modes, kept), len(kept["centre"]))
        pairs = zip(results, self._diagnose_predictions(modes, record), strict=True)
        return [result._replace(predictions=rows) for result, rows in pairs]

    def _results(
        self, modes: PooledModes, posterior: Any, traces: list[Record], num_chains: int = 0
    ) -> list[Result]:
        """Return each output's result, with what the posterior says of this process's bags.

        With `num_chains`, that includes each bag's log-likelihood and simulated label under the
        draws.
        """
        bags, labels = self._bags_and_labels(self.trainings)
        target = self._shared_target(modes)
        if self.processes.splits_bags:
            target = modes.target(evaluate_basis(modes.basis, bags), bags, labels)
        results = [Result(posterior, output_traces) for output_traces in traces]
        with one_blas_thread():
            # A partial likelihood does not split into a term for each bag.
            if num_chains and not isinstance(self.outcome, Survival):
                is_filled = self.training.bags.sizes > 0
                bag_draws = training_bags.bag_draws(
                    posterior, target, labels.truth, is_filled, num_chains
                )
                pairs = zip(results, bag_draws, strict=True)
                results = [result._replace(bag_draws=draws) for result, draws in pairs]
            if (positives := labels.positives) is None:
                return results
            probabilities, prototypes = training_bags.given_labels(
                posterior, target.design, positives, bags.coords
            )
        return [
            result._replace(
                posterior=replace(posterior, shown=output),
                instance_proba=probabilities[:, output],
                inclusion_proba=prototypes[:, output],
            )
            for output, result in enumerate(results)
        ]

    def _bags_and_labels(self, trainings: list[Training]) -> tuple[BagArray, BagLabels]:
        """Return the bags that are not empty, and the labels of all outputs side by side."""
        first = trainings[0]
        truth = [
            training.values if training.has_values else training.label for training in trainings
        ]
        # A sample of split data over-represents the rare class, which these weights undo.
        balance = (
            1
            if first is self.training
            else first.sampling_weights() / first.sampling_weights().mean()
        )
        weighted = trainings[:1] if isinstance(self.outcome, Classes) else trainings
        weights = np.column_stack([training.weights * balance for training in weighted])
        known = np.column_stack([training.known for training in trainings])
        labels = BagLabels(self.outcome, np.column_stack(truth), weights, known, first.groups)
        bags, is_filled = first.bags, first.bags.sizes > 0
        filled = bags if is_filled.all() else bags.select(is_filled)
        return filled, labels.select(is_filled, bags.sizes)

    def _shared_target(self, modes: PooledModes) -> Target:
        """Return the posterior density on the bags that every process has, computed once."""
        if self._target is None:
            bags, labels = self._bags_and_labels(self.samples)
            self._target = modes.target(evaluate_basis(modes.basis, bags), bags, labels)
        return self._target

    def _subsampled_target(self, modes: PooledModes) -> Target:
        """Return the posterior density on a sample of the bags, weighted to stand for them all."""
        target = self._shared_target(modes)
        sizes = target.design.sizes
        count = max(round(len(sizes) * MASS_SAMPLE_INSTANCES / sizes.sum()), _MIN_MASS_BAGS)
        subsample = target.select(np.random.default_rng(0).permutation(len(sizes)) < count)
        total = self.training.class_counts.sum() if self.processes.splits_bags else len(sizes)
        return reweighted(subsample, total / len(subsample.design.sizes))

    def _inverse_mass_root(self, modes: PooledModes, positions: np.ndarray) -> np.ndarray:
        with one_blas_thread():
            return self.processes.all_gather(
                lambda: inverse_mass_root(self._subsampled_target(modes), positions)
            )[0]

    def _thinned(self, record: Record) -> Record:
        """Thin a record of automatic length to at most `_KEPT_DRAWS` draws of each chain."""
        if not self._thins or (length := record["centre"].shape[1]) <= _KEPT_DRAWS:
            return record
        kept = np.linspace(0, length - 1, _KEPT_DRAWS).round().astype(int)
        return {key: values[:, kept] for key, values in record.items()}

    def _posterior(self, modes: PooledModes, record: Record) -> Any:
        kept = self._thinned(record)
        positions, centres = np.concatenate(kept["position"]), np.concatenate(kept["centre"])
        with one_blas_thread():
            design = self._shared_target(modes).design
            return assembly.assemble(modes, positions, centres, design, at_mode=False)

    def _traces(self, modes: PooledModes, record: Record) -> list[dict[str, np.ndarray]]:
        """Return each output's (chains, draws) arrays."""
        total_weight = self.training.weights.sum()
        traces = assembly.traces(modes, record["position"], record["log_likelihood"], total_weight)
        statistics = {key: record[key] for key in ("acceptance", "num_leaps") if key in record}
        return [
            {name: values[..., output].copy() for name, values in traces.items()} | statistics
            for output in range(len(self.trainings))
        ]

    def _diagnose_predictions(self, modes: PooledModes, record: Record) -> list[SummaryRows]:
        """Diagnose the predictions for a sample of the training bags, once for each record."""
        shape = num_chains, _, num_outputs = record["centre"].shape
        if shape not in self._diagnosed:
            model = self._posterior(modes, record)
            arguments = (num_chains, num_outputs), self.diagnostic_bags()
            if isinstance(model, PooledValues):
                of_bags = lambda bags: model.number_draws(bags)[..., None]  # noqa: E731
                self._diagnosed[shape] = diagnose_predictions(
                    "value", of_bags, model.value_draws, *arguments
                )
            else:
                # The link's noise is independent between draws, and would hide a disagreement.
                model = replace(model, link=model.link._replace(spreads=0 * model.link.spreads))
                of_bags = lambda bags: expit(model.log_odds_draws(bags))  # noqa: E731
                self._diagnosed[shape] = diagnose_predictions(
                    "probability", of_bags, model.instance_draws, *arguments
                )
        return self._diagnosed[shape]
