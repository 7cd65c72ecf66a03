"""The stages of a fit: check the data, make a plan, run the chains."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from bkm_jax.estimator import defaults, memory
from bkm_jax.estimator.bags import as_bags
from bkm_jax.estimator.checkpoint import Checkpoint, Plan
from bkm_jax.estimator.design import Design
from bkm_jax.estimator.draws import Draws, collect
from bkm_jax.estimator.parameters import check_parameters, seed_of
from bkm_jax.estimator.sampling import sample
from bkm_jax.estimator.sites import SITES
from bkm_jax.estimator.trials import sample_bags, score
from bkm_jax.estimator.tuning import Request, tune
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.sampler.chains import Run


@dataclass
class Result:
    """What a fit found."""

    plan: Plan
    prior: Prior
    draws: Draws
    record: dict[str, np.ndarray]
    instance_proba: np.ndarray
    inclusion_proba: np.ndarray


class Fit:
    """One fit of one estimator. Making it checks all the input, and allocates little."""

    def __init__(self, parameters: dict[str, Any], bags: Any, y: Any, **labels: Any) -> None:
        self.parameters = given = parameters
        check_parameters(given)
        self.request = Request(*(given[name] for name in Request._fields))
        self.site = site = SITES[given["distribute"]]()
        if given["num_chains"] % site.devices.num_teams:
            raise ValueError(
                f"{given['num_chains']} chains cannot be split evenly over "
                f"{site.devices.num_teams} devices. Make num_chains a multiple of that."
            )
        bag_ids = labels.pop("bag_ids", None)
        checked = site.mine(lambda: as_bags(bags, bag_ids))
        self.request.check_width(checked.features.shape[1])
        site.load(checked, y, given["pos_label"], **labels)
        prior, total = given["prior"] or Prior(), site.num_instances
        num_active = defaults.expected_active(total, prior, given["num_active"])
        is_open = any(site.everyone(lambda: site.training.leaves_share_open))
        self.design = Design(
            training=site.sample,
            kernel=Kernel(given["kernel"]),
            prior=defaults.with_ceiling(prior, given["num_active"]),
            num_active=num_active,
            effort=defaults.choose_effort(total, num_active, given["pool_size"]),
            fit_intercept=given["fit_intercept"],
            parameter_expansion=given["parameter_expansion"],
            free_share=self.request.is_open("supervision") and is_open,
        )
        counts = given["num_warmup"], given["num_samples"], given["thinning"]
        self.schedule = defaults.choose_schedule(total, *counts)
        supervision = self.request.first_supervision(site.sample)
        site.mine(lambda: site.training.evidence(supervision, self.design.free_share))

    def plan(self, calibrate: bool = True) -> Plan:
        """Decide how many chains fit in memory, and choose the settings left open."""
        site, given = self.site, self.parameters
        seed = site.everyone(lambda: seed_of(given["random_state"]))[0]
        each = min(site.everyone(self._chains_a_device))
        with self._progress("Tuning", None) as bar:
            effort = self.schedule.num_warmup, given["num_chains"], each
            tuned = tune(self.design, self.request, *effort, seed, bar.update, calibrate)
        # Unlike hardware might round its way to another choice.
        return Plan(seed, each * site.devices.num_teams, *site.everyone(lambda: tuned)[0])

    def run(self, folder: str | os.PathLike[str] | None) -> tuple[Result | None, bool]:
        """Return the result, unless Ctrl-C came before any draw, and whether Ctrl-C came."""
        site, given = self.site, self.parameters
        if folder is not None and given["distribute"]:
            raise ValueError("A distributed fit cannot be checkpointed. Drop one of the two.")
        checkpoint = None if folder is None else Checkpoint(folder, site.training, given)
        plan = checkpoint.read_plan() if checkpoint else None
        if plan is None:
            plan = self.plan(calibrate=len(site.sample.bags.features) == site.num_instances)
            if checkpoint:
                checkpoint.write_plan(plan)
        settings = self.design.settings(plan.choice, site.num_instances)
        problems = site.problems(self.design, plan.choice, settings)
        rng = np.random.default_rng([plan.seed, 1])
        seeds = rng.integers(2**32, size=(given["num_chains"], 2), dtype=np.uint32)
        batches = seeds.reshape(-1, plan.num_parallel, 2)

        def begin(batch: int) -> Run:
            resume = checkpoint.read_chains(batch, self.schedule) if checkpoint else None
            return Run(batches[batch], problems, site.devices, resume=resume)

        with self._progress("Sampling", self.schedule.num_sweeps * len(seeds)) as bar:
            kept, interrupted = sample(
                begin,
                len(batches),
                self.schedule,
                given["pool_size"] is None,
                bar.update,
                checkpoint,
            )
        # The other processes are not stopping, so nothing can be exchanged with them.
        if kept is None or (interrupted and given["distribute"]):
            return None, interrupted
        draws = collect(kept.record, site.features_of, settings.kernel, settings.scaling)
        if plan.pooling is None:
            # After Ctrl-C the user is waiting, so fewer bags are scored.
            some = sample_bags(site.sample, 2**13 if interrupted else 2**18, 48, plan.seed)
            fitted = draws.moments(some.bags.features)[0]
            methods = self.request.methods(plan.choice.supervision)
            plan = plan._replace(pooling=score(some, fitted, methods).pooling)
        own = site.own_rows(kept.label_means)
        inclusion = draws.inclusion(site.num_instances)[site.first : site.first + len(own)]
        return Result(plan, settings.prior, draws, kept.record, own, inclusion), interrupted

    def _chains_a_device(self) -> int:
        devices, given = self.site.devices, self.parameters
        rows, width = self.site.training.bags.features.shape
        rows = rows if devices.num_teams > 1 else -(-rows // devices.num_local)
        counts = given["num_chains"] // devices.num_teams, self.schedule.num_samples
        return memory.chains_at_a_time(
            (rows, width), self.design.effort, *counts, given["max_memory"]
        )

    def _progress(self, stage: str, total: int | None) -> tqdm:
        hidden = not self.parameters["progress_bar"]
        return tqdm(desc=stage, total=total, unit=" sweeps", leave=bool(total), disable=hidden)
