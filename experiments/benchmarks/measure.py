"""Clocks, memory gauges and result files for the benchmarks."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax

from experiments.data import RESULTS

Result = dict[str, Any]


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def peak_gb() -> float:
    """Return this process's peak resident memory. Linux only."""
    # `getrusage` would start from the peak of the parent process.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024 / 1e9


def alone(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(name: str, result: Result) -> None:
    """Print a result and keep it in `results/`."""
    setting = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    text = json.dumps(setting | result, indent=1, default=float)
    print(name, text, flush=True)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
