"""The sampler's speed and memory at the paper's largest size, beside its peers.

    python -m experiments.benchmarks.sampler [PART ...] [--authors PATH_TO_SSMCMC]

Every measurement of memory is the peak of a process of its own.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bkm_jax import BayesianKernelMachine, Constraints, Prior
from bkm_jax.chains.gibbs_run import GibbsRun
from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.shapes import grown_pool
from bkm_jax.sampler import Problem
from experiments.benchmarks.measure import Result, alone, peak_gb, report, seconds
from experiments.benchmarks.workload import BAG_SIZE, paper_sized_bags, synthetic_bags
from experiments.peers import authors_program
from experiments.runner import parse_with_parts


def make_model(**changes: Any) -> BayesianKernelMachine:
    """Return the paper's kernel and n₊ = 15% under the default prior, with nothing to choose."""
    supervision = Constraints(min_positive_fraction=0.15)
    settings: dict[str, Any] = {
        "kernel_width": 100.0,
        "standardize": True,
        "pooling": "mean",
        "num_active": 200,
    }
    return BayesianKernelMachine(supervision, progress_bar=False, **settings | changes)


def sweeps(problem: Problem, num_chains: int) -> tuple[GibbsRun, Iterator[float]]:
    """Start and warm up chains. The iterator runs a chunk and gives its seconds a chain-sweep."""
    seeds = np.random.default_rng(0).integers(2**32, size=(num_chains, 2), dtype=np.uint32)
    run = GibbsRun(seeds, [problem], grow=False)
    chunks = run.advance(Schedule(0, 10**6))
    while not run.record():
        next(chunks)

    def timed() -> Iterator[float]:
        while True:
            start = time.perf_counter()
            count = next(chunks)
            yield (time.perf_counter() - start) / count / num_chains

    return run, timed()


def sweep(authors: Path | None) -> Result:
    """Time the paper's five kernels, the default sweep and the bare products of 200 births."""
    bags, labels, _, source = paper_sized_bags()

    def problem(centres: int, pool_size: int, hamiltonian: bool = False) -> Problem:
        # The data takes K well below the prior's mean, so aim above and cap it.
        prior = Prior(a=2000, b=2000 * (sum(map(len, bags)) / (2 * centres) - 1), ceiling=centres)
        model = make_model(num_active=None, prior=prior, pool_size=320, hamiltonian=hamiltonian)
        return replace(model.make_problem(bags, labels), pool_size=pool_size)

    (run, one), (_, four) = sweeps(problem(200, 320), 1), sweeps(problem(200, 320), 4)
    grown_run, grown = sweeps(problem(260, grown_pool(320)), 1)
    _, default = sweeps(problem(200, 320, hamiltonian=True), 1)
    features = np.concatenate(bags)
    new, old = np.split(np.random.default_rng(0).random((460, len(features)), np.float32), [200])
    centres = features[:200].copy()

    def products(centres: Any, features: Any, new: Any, old: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return centres @ features.T, new @ old.T

    def quickest(function: Callable[[], object]) -> float:
        # After another library has run, the first product can take twice as long.
        return min(seconds(function) for _ in range(3))

    timers: dict[str, Callable[[], float]] = {
        "one_chain": lambda: next(one),
        "four_chains_each": lambda: next(four),
        "grown_pool": lambda: next(grown),
        "with_hamiltonian": lambda: next(default),
    }
    for count in 200, 260:
        arrays = centres, features, new, old[:count]
        timers[f"products_jax_{count}"] = partial(
            quickest, partial(jax.jit(products), *jax.device_put(arrays))
        )
        timers[f"products_numpy_{count}"] = partial(quickest, partial(products, *arrays))
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(9)][1:]
    result: Result = {name: np.median([times[name] for times in rounds]) for name in timers}
    record = run.record()
    result |= {key: record[key].mean() for key in ("num_active", "num_proposed", "num_flips")}
    result["grown_num_active"] = grown_run.record()["num_active"].mean()
    for name, count in ("one_chain", 200), ("grown_pool", 260):
        for library in "jax", "numpy":
            result[f"{name}_to_{library}"] = result[name] / result[f"products_{library}_{count}"]
    if authors:
        result["authors"] = authors_program.time_sweep(authors, bags, labels)
        result["speed_up"] = result["authors"]["seconds"] / result["one_chain"]
    return {"data": source, "instances": len(features)} | result


def at_size(num_bags: int) -> Result:
    """Time one chain on synthetic bags."""
    _, timed = sweeps(make_model().make_problem(*synthetic_bags(num_bags)), 1)
    return {"seconds": np.median([next(timed) for _ in range(5)]), "peak_gb": peak_gb()}


def scaling() -> Result:
    return {str(BAG_SIZE * count): alone(at_size, count) for count in (85, 850, 8500)}


def main() -> None:
    parts: dict[str, Callable[[], Result]] = {
        "sweep": lambda: sweep(options.authors),
        "scaling": scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--authors", type=Path, help="the authors' compiled ssmcmc program")
    options = parse_with_parts(parser, parts)
    for name in options.parts:
        report(f"sampler_{name}", parts[name]())


if __name__ == "__main__":
    main()
