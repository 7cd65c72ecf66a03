"""The stages of a fit of the paper's model, to two classes."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from bkm_jax.chains import memory
from bkm_jax.chains.checkpoint import Checkpoint, Plan
from bkm_jax.chains.devices import AXIS
from bkm_jax.chains.frozen_centres import FrozenCentres, chosen_states
from bkm_jax.chains.gibbs_run import GibbsRun
from bkm_jax.chains.hamiltonian_run import HamiltonianRun
from bkm_jax.chains.replay import replay
from bkm_jax.chains.run import Progress
from bkm_jax.chains.schedule import (
    Record,
    chain_seeds,
    gibbs_stages,
    hamiltonian_stages,
    is_hopeless,
)
from bkm_jax.data.memory import host_memory, require_memory
from bkm_jax.data.training import Training
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.path import DIAGNOSTIC_INSTANCES, MIN_SAMPLE_BAGS, Fit, Result
from bkm_jax.model.products import one_blas_thread
from bkm_jax.model.thresholds import START_SAMPLE_INSTANCES
from bkm_jax.posterior.diagnostics import (
    Summary,
    SummaryRows,
    diagnose,
    diagnose_predictions,
    disagreeing,
    share_of_goal,
    traces_of,
)
from bkm_jax.posterior.draws import Draws, collect
from bkm_jax.posterior.mixing import superchains
from bkm_jax.posterior.paper import Moving, PaperPosterior
from bkm_jax.posterior.pooling import Pooling
from bkm_jax.sampler.curvature import RowCurvature
from bkm_jax.sampler.frozen import PATH_LENGTH, FrozenState
from bkm_jax.sampler.frozen import step as frozen_step
from bkm_jax.sampler.layout import Layout, LayoutSizes, make_layout
from bkm_jax.sampler.problem import Problem, SweepPlan, build_problem
from bkm_jax.search import laplace
from bkm_jax.search.blocks import scratch_room
from bkm_jax.search.candidates import required_bytes
from bkm_jax.search.choose import choose
from bkm_jax.search.grid import first_supervision
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.storage.average import AverageOfClassifiers
from bkm_jax.storage.old_checkpoints import spec_of_format_1

# Instances on which the mean and spread of the chains' pooled values are matched to the mode's.
# More would match them better, and take longer.
_MATCHING_INSTANCES = 2**16
# Bags of each class in a sample for the search, at least, so that a few large bags do not fill it.
_MIN_SEARCH_BAGS = 24

Modes = PaperPosterior | AverageOfClassifiers
"""The model at its mode. Only a checkpoint of format 2 holds an `AverageOfClassifiers`."""


class PaperFit(Fit):
    """The fit of the paper's model: the search picks a candidate, and Gibbs chains sample it."""

    def __init__(self, data: BagData, training: Training, sample: Training) -> None:
        super().__init__(data, training, sample)
        self.processes.run_local(
            lambda: training.label_factors(first_supervision(self.spec, training))
        )
        params, total = self.params, training.num_instances
        moves = params["parameter_expansion"], params["hamiltonian"]
        self.sweep_plan = SweepPlan.of(
            self.spec.expected_active(total), params["pool_size"], *moves
        )
        lengths = params["num_warmup"], params["num_samples"], params["thinning"]
        self._may_freeze = params["freeze_centres"] and params["num_samples"] is None
        self.stages = gibbs_stages(total, self.num_chains, *lengths, self._may_freeze)
        self._moving_record: Record | None = None
        self._diagnosed: dict[tuple[int, ...], SummaryRows] = {}
        self._stored_pooling: Pooling | None = None

    def modes(self) -> PaperPosterior:
        self._searched = self._bags_for_search()
        return super().modes()

    def find_modes(self) -> PaperPosterior:
        return choose(self.spec, self._searched, self.num_mode_draws, self.seed, self.runs_chains)

    def resume(self, plan: Plan) -> Modes:
        if plan.fixed is None:
            return plan.modes
        # A plan of format 1 has no mode, and a pooling that is to stay as it is.
        self._stored_pooling = plan.fixed["pooling"]
        self.spec = spec_of_format_1(self.spec, plan.fixed, self.training)
        return self.modes()

    def settings_of(self, modes: PaperPosterior) -> tuple[Any, ...]:
        names = "supervision", "standardize", "fit_intercept", "kernel_width"
        return tuple(getattr(modes.settings, name) for name in names)

    def memory_need(self, num_instances: int) -> memory.Need:
        bags, num_draws = self.training.bags, self.num_chains * self.stages[-1].num_samples
        shape = num_instances, bags.stored_width, bags.features.shape[1]
        return memory.gibbs_need(shape, self.sweep_plan, num_draws)

    def problems(self, modes: Modes) -> list[Problem]:
        processes, start = self.processes, modes.sampled_model
        supervision = start.settings.supervision
        masks = processes.run_local(lambda: processes.device_masks(self.training.bags.sizes))
        parts = [self.training.select(mask) for mask in masks]

        def lay_out(min_sizes: LayoutSizes | None) -> list[Layout]:
            return processes.run_local(
                lambda: [make_layout(part.label_factors(supervision), min_sizes) for part in parts]
            )

        def all_sizes(layouts: list[Layout]) -> set[LayoutSizes]:
            return set().union(*processes.all_gather(lambda: set(map(LayoutSizes.of, layouts))))

        # Every device runs one program, so each axis is lengthened to the longest of its kind.
        layouts = lay_out(None)
        while len(sizes := all_sizes(layouts)) > 1:
            layouts = lay_out(LayoutSizes(*map(max, *sizes)))
        self._parts = list(zip(parts, layouts, strict=True))

        def build(part: Training, layout: Layout) -> Problem:
            features = part.bags.features
            whole = part.num_instances, self.sample.bags.features
            around = start.around_mode(features)
            gradient = Likelihood(part, supervision, by_instance=True).gradient(around[0])
            curvature = RowCurvature.sample(gradient, len(layout.known))
            problem = build_problem(
                features, layout, around, curvature, start.settings, self.sweep_plan, *whole
            )
            split = replace(problem, first=np.int32(part.first[0]), axis_name=AXIS)
            return split if processes.splits_bags else problem

        return processes.run_local(lambda: list(map(build, parts, layouts)))

    def complete(self, modes: Modes, record: Record) -> Record:
        counts = np.sum(record["centres"] >= 0, axis=2, dtype=np.int32)
        is_full = (counts == record["centres"].shape[2]) & (counts < self.training.num_instances)
        as_float64 = {name: record[name].astype(float) for name in ("intercept", "log_delta2")}
        return record | as_float64 | {"num_active": counts, "pool_full": is_full}

    def is_enough(self, modes: Modes, record: Record) -> bool:
        """Say whether to stop: the chains have converged, or are not going to within the budget."""
        num_chains, num_draws = record["intercept"].shape
        summary = self._diagnose(modes, record)
        reached = share_of_goal(summary, self.num_chains / num_chains)
        if disagreeing(summary).empty:
            return reached >= 1
        spent = num_draws / self.stages[-1].num_samples
        return is_hopeless(self.training.num_instances, reached, spent, self._may_freeze)

    def sample_posterior(
        self, modes: Modes, seeds: np.ndarray, checkpoint: Checkpoint | None
    ) -> tuple[Record | None, bool]:
        """Run the Gibbs chains. If they end in disagreement, go on with their centres frozen."""
        problems, devices = self._on_each_device(self.problems(modes)), self.processes.devices

        def new_run(seeds: np.ndarray, resume: Progress | None) -> GibbsRun:
            return GibbsRun(seeds, problems, devices, resume, self.params["pool_size"] is None)

        moving, interrupted = self._run_chains(
            "Sampling", new_run, seeds, self.stages, partial(self.is_enough, modes), checkpoint
        )
        if (
            moving is None
            or interrupted
            or not self._may_freeze
            or not isinstance(modes, PaperPosterior)
        ):
            return moving, interrupted
        chosen = chosen_states(moving, self.training.num_instances)
        states = self._draws(modes, moving).take(chosen)
        is_stuck = not disagreeing(self._diagnose(modes, moving)).empty
        if not self._verdict_of_first_process(is_stuck and len(states.instances) > 0):
            return moving, False
        with one_blas_thread():
            arguments = states, moving["log_delta2"].ravel()[chosen], modes.settings, self.sample
            frozen = self.processes.all_gather(lambda: FrozenCentres.of(*arguments))[0]
        record, interrupted = self._sample_frozen(modes, frozen, checkpoint)
        if record is None:
            return moving, interrupted
        self._moving_record = moving
        return frozen.as_gibbs_record(record), interrupted

    def _sample_frozen(
        self, modes: Modes, frozen: FrozenCentres, checkpoint: Checkpoint | None
    ) -> tuple[Record | None, bool]:
        """Run Hamiltonian chains on the frozen centres, starting from the Gibbs states."""
        # Reading the shared columns takes most of the time, so twice the chains cost little more.
        num_chains = self.params["num_chains"] or 2 * self.num_chains
        axis_name = AXIS if self.processes.splits_bags else None
        problems = [
            frozen.problem(modes.sampled_model.settings, part.bags.features, layout, axis_name)
            for part, layout in self._parts
        ]
        positions = frozen.starts[superchains(num_chains) % len(frozen.starts)]
        first: Any = positions, np.zeros(num_chains)
        starts = FrozenState(*first)

        def new_run(seeds: np.ndarray, resume: Progress | None) -> HamiltonianRun:
            shared = self._on_each_device(problems), self.processes.devices
            return HamiltonianRun(frozen_step, PATH_LENGTH, starts, seeds, *shared, resume)

        def is_enough(record: Record) -> bool:
            return share_of_goal(self._diagnose(modes, frozen.as_gibbs_record(record))) > 1

        return self._run_chains(
            "Sampling with frozen centres",
            new_run,
            chain_seeds(num_chains, np.random.default_rng([self.seed, 3]))[None],
            hamiltonian_stages(num_chains, None, None, self.params["thinning"]),
            is_enough,
            checkpoint and checkpoint.for_frozen_centres(),
        )

    def at_mode(self, modes: PaperPosterior) -> list[Result]:
        traces = traces_of(laplace.traces(modes, self.sample, self.num_chains))
        probabilities = laplace.label_probabilities(modes, self.training)
        posterior = self._with_share(modes, probabilities)
        return [Result(posterior, traces, probabilities, self._inclusion(modes))]

    def from_chains(self, modes: Modes, record: Record, interrupted: bool) -> list[Result]:
        num_instances = DIAGNOSTIC_INSTANCES if interrupted else _MATCHING_INSTANCES
        bags = self.sample.sample(num_instances, MIN_SAMPLE_BAGS, self.seed).bags
        posterior: Any = modes.with_chains(self._draws(modes, record), bags)
        if self._stored_pooling:
            posterior = replace(posterior, pooling=self._stored_pooling)
        sampled = with_moving_centres = posterior.sampled_model
        if self._moving_record:
            draws = self._draws(modes, self._moving_record)
            r_hat = self._diagnose(modes, self._moving_record)["r_hat"]
            num_draws = self._moving_record["intercept"].shape[1]
            moving = Moving(draws.without_draws(), num_draws, float(r_hat.max()))
            posterior = replace(posterior, moving=moving)
            with_moving_centres = replace(sampled, draws=draws)
        replayed, bag_draws = replay(sampled, len(record["intercept"]), self.training, interrupted)
        probabilities = sum(
            weight
            * (replayed if model.is_sampled else laplace.label_probabilities(model, self.training))
            for weight, model in posterior.instance_models()
        )
        of_instances = np.clip(probabilities, 0, 1), self._inclusion(with_moving_centres)
        predictions = self._diagnose_predictions(modes, record)
        posterior = self._with_share(posterior, probabilities)
        return [Result(posterior, traces_of(record), *of_instances, predictions, bag_draws)]

    def _with_share(self, posterior: Modes, probabilities: Any) -> Modes:
        """Note the share of positives among all processes' instances, given their probabilities."""
        total, count = np.sum(
            self.processes.all_gather(lambda: (probabilities.sum(), len(probabilities))), axis=0
        )
        if isinstance(posterior, PaperPosterior):
            return replace(posterior, share=float(total / count))
        return posterior

    def _draws(self, modes: Modes, record: Record) -> Draws:
        def features_of(instances: np.ndarray) -> np.ndarray:
            return self.processes.features_of(self.training, instances)

        return collect(record, features_of, modes.sampled_model.settings)

    def _inclusion(self, model: PaperPosterior) -> np.ndarray:
        return model.draws.inclusion(self.training.num_instances)[self.training.numbers()]

    def _diagnose(self, modes: Modes, record: Record) -> Summary:
        return diagnose(traces_of(record), self._diagnose_predictions(modes, record))

    def _diagnose_predictions(self, modes: Modes, record: Record) -> SummaryRows:
        """Diagnose the predictions for a sample of the training bags, once for each record."""
        # Only the frozen chains record an acceptance, which tells their record from a Gibbs one.
        key = (*record["centres"].shape, "acceptance" in record)
        if key not in self._diagnosed:
            bags = self.diagnostic_bags()
            model = modes.sampled_model.with_chains(self._draws(modes, record), bags)
            [self._diagnosed[key]] = diagnose_predictions(
                "probability",
                lambda part: expit(model.log_odds_draws(part)),
                model.instance_draws,
                (len(record["centres"]), 1),
                bags,
            )
        return self._diagnosed[key]

    def _bags_for_search(self) -> Training:
        """Return the bags to search on, and refuse a search that lacks the memory or the disk.

        If chains follow, a sample serves when there is nothing to choose or all bags would not fit.
        """
        processes, sample = self.processes, self.sample
        needed, scratch = required_bytes(sample)
        task = f"Finding modes on {len(sample.known):,} instances"
        free = self.params["max_memory"] or min(processes.all_gather(host_memory))
        room = min(processes.all_gather(scratch_room)) if scratch else 0
        if not self.runs_chains:
            require_memory(
                needed, task, "Use fewer instances or features, or smaller groups.", free
            )
        elif needed > free or scratch > room or not self.spec.has_choices:
            sample = sample.sample(START_SAMPLE_INSTANCES, _MIN_SEARCH_BAGS, self.seed)
            scratch = required_bytes(sample)[1]
        if scratch > room:
            raise ValueError(
                f"{task} needs about {scratch / 1e9:.3g} GB of temporary files but there is room "
                f"for {room / 1e9:.3g} GB. Set TMPDIR to a folder on a larger disk."
            )
        return sample
