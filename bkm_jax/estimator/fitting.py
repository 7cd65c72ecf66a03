"""The stages of a fit: check the labels, search at the modes, run the leading model's chains."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from bkm_jax.chains.checkpoint import Checkpoint, Plan, claim
from bkm_jax.chains.replay import replay
from bkm_jax.chains.sampling import Record, count_parallel, run_chains
from bkm_jax.chains.schedule import is_hopeless, stages
from bkm_jax.chains.sites import SITES
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.memory import host_memory, require_memory
from bkm_jax.data.training import Training, select_all
from bkm_jax.estimator.intake import Intake
from bkm_jax.estimator.own_chains import Origin, read_draws
from bkm_jax.model.kernels import Kernel
from bkm_jax.posterior.diagnostics import Rows, diagnose, posterior_from, share_of_goal, watch
from bkm_jax.posterior.draws import Draws, collect
from bkm_jax.posterior.export import BagDraws
from bkm_jax.posterior.mixture import Component, Posterior
from bkm_jax.posterior.pooling import Pooling
from bkm_jax.sampler.problem import Effort, Problem
from bkm_jax.search import laplace
from bkm_jax.search.bench import needs
from bkm_jax.search.blocks import scratch_room
from bkm_jax.search.choose import choose
from bkm_jax.search.several import choose_each

# Draws around a mode, for each chain, unless "laplace" is given `num_samples`.
_MODE_DRAWS = 50
# A mode that only starts and calibrates chains is found on at most about so many instances.
_ENOUGH_TO_START = 2**18
# The bags whose probabilities are diagnosed are among those of about so many instances.
_WATCHED_INSTANCES = 2**13


class Result(NamedTuple):
    """What a fit found."""

    mixture: Posterior
    traces: dict[str, np.ndarray]
    instance_proba: np.ndarray | None = None
    inclusion_proba: np.ndarray | None = None
    predictions: Rows | None = None
    bag_draws: BagDraws | None = None


class Fit:
    """One model's fit to `y` and the other `labels`. Making it checks them, and allocates little.

    Attributes
    ----------
    found
        What the search found, once it has run here or together with other fits.
    """

    _choose = staticmethod(choose)

    def __init__(
        self, intake: Intake, y: Any, labels: dict[str, Any], class_weight: Any = None
    ) -> None:
        self.intake, self.request, self.seed = intake, intake.request, intake.seed
        self.given = given = intake.given
        self.site = site = SITES[given["distribute"]]()
        self._load(y, labels, class_weight)
        site.mine(lambda: self.request.check(site.training))
        total = site.training.num_instances
        num_active = self.request.expected_active(total)
        moves = given["parameter_expansion"], given["hamiltonian"]
        self.effort = Effort.of(num_active, given["pool_size"], *moves)
        self.stages = stages(total, given["num_warmup"], given["num_samples"], given["thinning"])
        self.found: Posterior | None = None
        self._watched: dict[tuple[int, ...], Rows] = {}

    @classmethod
    def of(cls, intake: Intake) -> "Fit":
        """Return the fit to the labels as they were given."""
        return cls(intake, intake.inputs.y, intake.inputs.labels, intake.given["class_weight"])

    def run(self, folder: str | os.PathLike[str] | None) -> tuple[Result | None, bool]:
        """Return the result, unless Ctrl-C came before any draw, and whether Ctrl-C came."""
        site, given = self.site, self.given
        if folder is not None and given["distribute"]:
            raise ValueError("A distributed fit cannot be checkpointed. Drop one of the two.")
        if given["inference"] == "laplace":
            return self.at_modes(), False
        with claim(folder):
            return self._sample(
                None if folder is None else Checkpoint(folder, site.training, given)
            )

    def _sample(self, checkpoint: Checkpoint | None) -> tuple[Result | None, bool]:
        site, given = self.site, self.given
        plan = self._plan(checkpoint)
        mixture = plan.posterior or self._as_fixed(plan.fixed or {})
        lead, rng = mixture.components[0], np.random.default_rng([self.seed, 1])
        seeds = rng.integers(2**32, size=(given["num_chains"], 2), dtype=np.uint32)
        with self._progress("Sampling", " sweeps", self.stages[0].num_sweeps * len(seeds)) as bar:

            def show(done: int, planned: int) -> None:
                bar.total = planned
                bar.update(done - bar.n)

            record, interrupted = run_chains(
                site,
                self._problems(lead),
                seeds.reshape(-1, plan.num_parallel, 2),
                self.stages,
                partial(self._is_enough, mixture),
                given["pool_size"] is None,
                show,
                checkpoint,
            )
        # The other processes are not stopping, so nothing can be exchanged with them.
        if record is None or (interrupted and given["distribute"]):
            return None, interrupted
        pooling = plan.fixed and plan.fixed["pooling"]
        return self._sampled(mixture, record, interrupted, pooling or None), interrupted

    def at_modes(self) -> Result:
        """Return the result of a fit with no chains."""
        mixture = self.search()
        traces = laplace.traces(mixture.components[0], self.site.sample, self.given["num_chains"])
        return self._result(mixture, traces)

    def problem(self) -> Problem:
        """Return the sampler's input, for a user's own chains."""
        lead = self.search().components[0]
        origin = Origin.of(self.seed, self.site.training, lead.settings)
        return replace(self._problems(lead)[0], origin=origin.packed())

    def adopt(self, draws: Any, folder: Any) -> tuple[Result, bool]:
        """Return what `run` would, from a user's own chains on `problem`."""
        if folder is not None or self.given["distribute"] or self.given["inference"] == "laplace":
            raise ValueError(
                "With draws no chains are run, so checkpoint, distribute and inference='laplace' "
                "do not apply. Drop them."
            )
        record, origin = read_draws(draws, self.site.training)
        # The search is repeated, so it must have the seed that it had.
        self.seed = self.seed if self.seed % 2**64 == origin.seed else origin.seed
        mixture = self.search()
        if Origin.of(origin.seed, self.site.training, mixture.components[0].settings) != origin:
            raise ValueError(
                "The draws were made under other settings. Fit the model whose make_problem they "
                "came from, with its arguments unchanged."
            )
        return self._sampled(mixture, record), False

    def search(self) -> Posterior:
        """Choose the settings left open, and return the best few models at their modes."""
        if self.found is None:
            search_together([self])
        assert self.found
        return self.found

    def _load(self, y: Any, labels: dict[str, Any], class_weight: Any) -> None:
        site = self.site
        site.load(self.intake.bags, y, self.given["pos_label"], **labels)
        site.training, site.sample = (t.weighed(class_weight) for t in (site.training, site.sample))

    def _problems(self, lead: Component) -> list[Problem]:
        return self.site.problems(lead, self.effort)

    def _plan(self, checkpoint: Checkpoint | None) -> Plan:
        if checkpoint and (plan := checkpoint.read_plan()):
            self.seed = plan.seed
            return plan
        counts = self.given["num_chains"], self.stages[-1].num_samples, self.given["max_memory"]
        num_parallel = count_parallel(self.site, self.effort, *counts)
        plan = Plan(
            checkpoint.identity if checkpoint else {}, self.seed, num_parallel, self.search()
        )
        if checkpoint:
            checkpoint.write_plan(plan)
        return plan

    def _as_fixed(self, fixed: dict[str, Any]) -> Posterior:
        """Return the mode under the settings that a checkpoint of format 1 chose."""
        pooling = fixed["pooling"].method if fixed["pooling"] else self.request.pooling
        request = replace(replace(self.request, **fixed), pooling=pooling)
        return choose(
            request, self.site.sample.sample(_ENOUGH_TO_START, 24, self.seed), 1, self.seed
        )

    def _is_enough(self, mixture: Posterior, record: Record) -> bool:
        """Whether the first batch of chains may stop, and with it the others."""
        num_chains, num_draws = record["intercept"].shape
        summary = diagnose(record, self._watch(mixture, record))
        reached = share_of_goal(summary, self.given["num_chains"] / num_chains)
        spent, total = num_draws / self.stages[-1].num_samples, self.site.training.num_instances
        may_stop = reached >= 1 or is_hopeless(total, reached, spent)
        return self.site.everyone(lambda: may_stop)[0]

    def _watch(self, mixture: Posterior, record: Record) -> Rows:
        """Diagnose the predictions for a sample of the training bags, once for each record."""
        if (shape := record["intercept"].shape) not in self._watched:
            draws = collect(record, self.site.features_of, mixture.components[0].settings)
            bags = self.site.sample.sample(_WATCHED_INSTANCES, 8, self.seed).bags
            self._watched[shape] = self._diagnose(mixture, draws, shape[0], bags)
        return self._watched[shape]

    def _diagnose(self, modes: Posterior, draws: Draws, chains: int, bags: BagArray) -> Rows:
        return watch(modes.with_chains(draws, bags).components[0], chains, bags)

    def _sampled(
        self, modes: Posterior, record: Record, hurry: bool = False, pooling: Pooling | None = None
    ) -> Result:
        """Put the chains' draws in the leading model. After Ctrl-C the user is in a `hurry`."""
        site, lead = self.site, modes.components[0]
        draws = collect(record, site.features_of, lead.settings)
        some = site.sample.sample(_WATCHED_INSTANCES if hurry else 2**16, 8, self.seed)
        mixture = modes.with_chains(draws, some.bags)
        if pooling:
            mixture = replace(mixture, components=(lead._replace(draws=draws, pooling=pooling),))
        replayed = replay(mixture.components[0], len(record["intercept"]), site.training, hurry)
        return self._result(mixture, record, replayed.positive)._replace(
            predictions=self._watch(modes, record), bag_draws=replayed.bags
        )

    def _result(
        self, mixture: Posterior, record: Record, sampled: np.ndarray | None = None
    ) -> Result:
        """Add what the model says of its own training instances. `sampled` is the chains' word."""
        training, (lead, *others) = self.site.training, mixture.components
        labels = laplace.label_probabilities(
            others if sampled is not None else [lead, *others], training
        )
        labels += 0 if sampled is None else lead.instance_weight * sampled
        inclusion = lead.draws.inclusion(training.num_instances)[training.numbers()]
        return Result(mixture, posterior_from(record), labels.clip(0, 1), inclusion)

    def _progress(self, stage: str, unit: str, total: int | None) -> tqdm:
        hidden = not self.given["progress_bar"]
        return tqdm(desc=stage, total=total, unit=unit, leave=bool(total), disable=hidden)


def search_together(fits: list[Fit]) -> tuple[list[Training], np.ndarray | None]:
    """Search for some fits of the same bags, and leave with each what is `found` for it.

    Return the bags that were searched on and, for several fits, their left-out log odds.
    """
    first, targets = fits[0], _within_means(fits)
    request, given, site, seed = first.request, first.given, first.site, first.seed
    is_laplace = given["inference"] == "laplace"
    count = given["num_chains"] * ((is_laplace and given["num_samples"]) or _MODE_DRAWS)

    def search() -> tuple[list[Posterior], np.ndarray | None]:
        if len(fits) > 1:
            found, left_out = choose_each(request, targets, count, seed, bar.update)
        else:
            found, left_out = [first._choose(request, targets[0], count, seed, bar.update)], None
        # The user's kernel function is not sent along, since it may not pickle.
        return [_with_kernel(one, Kernel("linear")) for one in found], left_out

    with first._progress("Searching", " candidates", None) as bar:
        # Unlike hardware might round its way to another choice, so one process's holds.
        found, left_out = site.everyone(search)[0]
    for fit, one in zip(fits, found, strict=True):
        if not is_laplace and 2 * len(targets[0].known) < targets[0].num_instances:
            # Modes on a small part of the data would only dilute chains on all of it.
            alone = one.components[0]._replace(weight=1.0, instance_weight=1.0)
            one = replace(one, components=(alone,))
        fit.found = _with_kernel(one, request.kernel)
    return targets, left_out


def _within_means(fits: list[Fit]) -> list[Training]:
    """Return each fit's bags to search on: all, or a sample if that is enough to start chains."""
    first, targets = fits[0], [fit.site.sample for fit in fits]
    size, (memory, scratch) = len(targets[0].known), needs(targets[0])
    task = f"Finding modes on {size:,} instances"
    free = first.given["max_memory"] or min(first.site.everyone(host_memory))
    room = min(first.site.everyone(scratch_room)) if scratch else 0
    if first.given["inference"] == "laplace":
        require_memory(memory, task, "Use fewer instances or features, or smaller groups.", free)
    elif size > _ENOUGH_TO_START and (
        memory > free or scratch > room or not first.request.has_choices
    ):
        samples = [one.sample(_ENOUGH_TO_START // len(fits), 24, first.seed) for one in targets]
        chosen = np.isin(targets[0].first, np.concatenate([one.first for one in samples]))
        scratch = needs((targets := select_all(targets, chosen))[0])[1]
    if scratch > room:
        raise ValueError(
            f"{task} needs about {scratch / 1e9:.3g} GB of temporary files but there is room for "
            f"{room / 1e9:.3g} GB. Set TMPDIR to a folder on a larger disk."
        )
    return targets


def _with_kernel(mixture: Posterior, kernel: Kernel) -> Posterior:
    parts = (
        one._replace(settings=replace(one.settings, kernel=kernel)) for one in mixture.components
    )
    return replace(mixture, components=tuple(parts))
