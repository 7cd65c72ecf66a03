"""The time to a trustworthy answer: effective samples a second, and default fits of large data.

    python -m experiments.benchmarks.mixing [rates] [effort] [convergence] [--sets NAME ...]

Effective sample sizes are medians over the probabilities of up to 500 held-out instances. Rows
that a run does not measure stay as they are.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from bkm_jax import BayesianKernelMachine
from bkm_jax.chains.gibbs_run import GibbsRun
from bkm_jax.chains.run import numerics
from bkm_jax.chains.schedule import Schedule
from bkm_jax.data.bag_array import BagArray
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.paper import PaperFit
from bkm_jax.posterior.draws import collect
from bkm_jax.posterior.mixing import r_hat_and_ess
from bkm_jax.sampler.problem import SweepPlan
from experiments.benchmarks.measure import Result, seconds
from experiments.benchmarks.workload import (
    Workload,
    all_folds_but_one,
    paper_sized_bags,
    synthetic,
    with_large_bag,
)
from experiments.cross_validation import agreement
from experiments.peers import nuts
from experiments.runner import Runner, make_parser, parse_with_parts, start

EFFORTS: dict[str, dict[str, Any]] = {
    "default": {},
    "6 leaps": {"num_leaps": np.int32(6)},
    "16 leaps": {"num_leaps": np.int32(16)},
    "2 refills": {"num_refills": np.int32(2)},
    "2 cycles": {"num_cycles": np.int32(2)},
}


class Comparison:
    """The model that `inference="gibbs"` would sample, under one sampler after another."""

    def __init__(self, data: Workload) -> None:
        given = BayesianKernelMachine(inference="gibbs", progress_bar=False).get_params(deep=False)
        checked = BagData(given, data.bags, data.labels)
        self.fit = PaperFit(checked, *checked.labelled(data.labels, {}))
        self.model = self.fit.modes()
        self.points = np.random.default_rng(0).permutation(np.concatenate(data.held_out))[:500]

    def chains(self, schedule: Schedule, hamiltonian: bool = True, **changes: Any) -> Result:
        """Run four chains, and time them from the end of warm-up."""
        run = self._warmed_up(schedule, hamiltonian, **changes)
        elapsed = seconds(lambda: list(run.advance(schedule)))
        return self._score(run.record(), elapsed)

    def nuts(self, schedule: Schedule) -> Result:
        """Run one chain of NUTS, on the centres at which one of ours ends its warm-up."""
        states = self._warmed_up(schedule._replace(num_warmup=40), True).progress().carry[0]
        [problem] = self.fit.problems(self.model)
        with numerics():
            state = jax.tree.map(lambda values: values[0], states)
            return self._score(*nuts.sample(state, problem, *schedule[:2]))

    def _warmed_up(self, schedule: Schedule, hamiltonian: bool, **changes: Any) -> GibbsRun:
        num_active = self.fit.spec.expected_active(self.fit.training.num_instances)
        self.fit.sweep_plan = SweepPlan.of(num_active, None, True, hamiltonian)
        [problem] = self.fit.problems(self.model)
        seeds = np.random.default_rng(0).integers(2**32, size=(4, 2), dtype=np.uint32)
        run = GibbsRun(seeds, [replace(problem, **changes)])
        list(run.advance(schedule._replace(num_samples=0)))
        return run

    def _score(self, record: dict[str, np.ndarray], elapsed: float) -> Result:
        draws = collect(record, self.fit.training.bags.features.__getitem__, self.model.settings)
        points = BagArray(self.points, np.array([len(self.points)]))
        blocks = replace(self.model, draws=draws).instance_draws(points)
        values = np.hstack([block for _, block in blocks])
        r_hat, ess = r_hat_and_ess(values.reshape(*record["intercept"].shape, -1))
        return {
            "draws": len(draws),
            "seconds_a_draw": elapsed / len(draws),
            "ess_a_second": np.median(ess) / elapsed,
            "median_r_hat": np.nanmedian(r_hat),
            "worst_r_hat": np.nanmax(r_hat),
        }


def _chosen(sets: dict[str, Any], only: list[str] | None) -> dict[str, Any]:
    if unknown := set(only or ()) - set(sets):
        raise SystemExit(f"Unknown sets {sorted(unknown)} for this part; choose from {list(sets)}.")
    return {name: sets[name] for name in only or sets}


def rates(runner: Runner, only: list[str] | None) -> pd.DataFrame:
    """Compare the default sweep with the paper's five kernels, and with NUTS."""

    bench = cache(lambda make: Comparison(make()))

    def measure(sampler: str, make: Callable[[], Workload], length: int) -> Result:
        if sampler == "NUTS":
            return bench(make).nuts(Schedule(length // 2, length // 2))
        hamiltonian = sampler == "default"
        num_warmup = 40 if hamiltonian else max(length // 4, 40)
        return bench(make).chains(Schedule(num_warmup, length), hamiltonian)

    sets: dict[str, tuple[Callable[[], Workload], int]] = (
        {"synthetic": (partial(synthetic, 4), 16)}
        if runner.quick
        else {
            "birds": (partial(all_folds_but_one, "birds", 10), 1000),
            "SIFT": (paper_sized_bags, 200),
        }
    )
    rows = {
        (name, sampler): runner.step(f"mixing/{name}/{sampler}", partial(measure, sampler, *job))
        for name, job in _chosen(sets, only).items()
        for sampler in ("default", "hamiltonian=False", "NUTS")
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "sampler"])


def effort(runner: Runner, only: list[str] | None) -> pd.DataFrame:
    """Give the effective samples a second of some changes to the default sweep."""

    def measure(name: str) -> dict[str, float]:
        bench = Comparison(all_folds_but_one(name, 10))
        pool, refill, *_ = bench.fit.sweep_plan
        larger = {"twice the refill": {"pool_size": pool + refill, "refill_size": 2 * refill}}
        schedule = Schedule(4, 16) if runner.quick else Schedule(40, 500)
        return {
            label: bench.chains(schedule, **changes)["ess_a_second"]
            for label, changes in (EFFORTS | ({} if runner.quick else larger)).items()
        }

    names = only or (["musk1"] if runner.quick else ["musk1", "elephant", "rsna_ich", "birds"])
    rows = {name: runner.step(f"effort/{name}", partial(measure, name)) for name in names}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("set")


def default_fit(make: Callable[[], Workload]) -> Result:
    """Fit with no arguments. The time includes any compiling."""
    model, data = BayesianKernelMachine(progress_bar=False), make()
    with warnings.catch_warnings(record=True, action="always") as caught:
        elapsed = seconds(lambda: model.fit(data.bags, data.labels))
    size = {"instances": sum(map(len, data.bags)), "seconds": elapsed}
    return size | agreement(model, data.held_out, caught)


def convergence(runner: Runner, only: list[str] | None) -> pd.DataFrame:
    """Fit the paper's largest size, and sets with one very large bag."""
    sets: dict[str, Callable[[], Workload]] = {
        f"bag_of_{size}": partial(with_large_bag, size)
        for size in ([200] if runner.quick else [12_500, 50_000])
    }
    sets |= {} if runner.quick else {"SIFT": paper_sized_bags}
    rows = {
        name: runner.step(f"convergence/{name}", partial(default_fit, make))
        for name, make in _chosen(sets, only).items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("set")


def main(arguments: list[str] | None = None) -> None:
    parts = {"rates": rates, "effort": effort, "convergence": convergence}
    parser = make_parser(__doc__)
    parser.add_argument("--sets", nargs="+", help="only these rows, as birds or SIFT")
    options = parse_with_parts(parser, parts, arguments)
    runner = start(options)
    for name in options.parts:
        table = parts[name](runner, options.sets)
        runner.table(f"mixing_{name}", runner.with_earlier(f"mixing_{name}", table))


if __name__ == "__main__":
    main()
