"""Memory and time on large data: a million instances, two processes, and very large bags.

python -m experiments.benchmarks.scale [million] [two_processes] [large_bags]
"""

import argparse
import socket
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import jax
import numpy as np

from bkm_jax import Constraints, GroupStatistics
from experiments.benchmarks.measure import Result, alone, peak_gb, report, seconds
from experiments.benchmarks.sampler import make_model, sweeps
from experiments.benchmarks.workload import BAG_SIZE, synthetic_bags
from experiments.runner import parse_with_parts


def fit(num_bags: int, port: int | None = None, process: int = 0) -> Result:
    """Fit one short chain, alone or as one of two processes that each have `num_bags`."""
    if port is not None:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    bags, labels = synthetic_bags(num_bags, seed=process)
    model = make_model(num_chains=1, num_warmup=2, num_samples=3)
    model.set_params(distribute=None if port is None else "bags")
    elapsed = seconds(lambda: model.fit(bags, labels))
    return {"instances": num_bags * BAG_SIZE, "seconds": elapsed, "peak_gb": peak_gb()}


def two_processes(num_bags: int = 4000, few_bags: int = 200) -> Result:
    """Compare peaks, less those of a small fit, which stand for the libraries and the compiler."""

    def pair(count: int) -> list[float]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as pool:
            return [one["peak_gb"] for one in pool.map(fit, [count // 2] * 2, [port] * 2, range(2))]

    one = [alone(fit, count)["peak_gb"] for count in (few_bags, num_bags)]
    two = np.array([pair(count) for count in (few_bags, num_bags)])
    return {
        "instances": [few_bags * BAG_SIZE, num_bags * BAG_SIZE],
        "one_process_gb": one,
        "two_processes_gb": two.tolist(),
        "share_of_data_dependent_memory": ((two[1] - two[0]) / (one[1] - one[0])).tolist(),
    }


def large_bags() -> Result:
    """Time a sweep on one positive bag, with a negative one a tenth of its size."""
    features, result = np.concatenate(synthetic_bags(550)[0]), {}
    for supervision in Constraints(min_positive_fraction=0.15), GroupStatistics(0.15):
        for size in 12_500, 50_000:
            bags = [features[:size], features[size : size + size // 10]]
            model = make_model().set_params(supervision=supervision)
            _, timed = sweeps(model.make_problem(bags, [1, 0]), 1)
            result[f"{type(supervision).__name__}, {size}"] = min(next(timed) for _ in range(2))
    return result


def main() -> None:
    parts = {
        "million": lambda: alone(fit, 10_000),
        "two_processes": two_processes,
        "large_bags": large_bags,
    }
    for name in parse_with_parts(argparse.ArgumentParser(description=__doc__), parts).parts:
        report(f"scale_{name}", parts[name]())  # type: ignore[operator]


if __name__ == "__main__":
    main()
