"""Compiles a step of each model for an H100, with no card, and counts its launches.

make .venv/cuda
JAX_PLATFORMS=cpu PYTHONPATH=.venv/cuda python -m experiments.benchmarks.launches
"""

import json
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc

from bkm_jax import BayesianKernelMachine, Constraints, Pooled, init, step

_H100 = """
platform_name: "CUDA"
device_description_str: "H100"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""
# These only name values, or wait for an operation that has been counted.
_NO_WORK = ("bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple")
_COUNTS = "num_refills", "num_cycles", "num_leaps"


def compile_step(pooled: bool = False, **changes: Any) -> str:
    """Return the HLO of a step of the usual number of chains, on 850 bags of 100 × 128."""
    bags = np.random.default_rng(0).random((850, 100, 128), np.float32)
    model = BayesianKernelMachine(
        Constraints(15), kernel_width=100.0, standardize=True, pooling="mean", num_active=200
    )
    model, count = (BayesianKernelMachine(Pooled()), 16) if pooled else (model, 4)
    card = get_topology_desc("", "cuda", target_config=_H100, topology="1x1x1").devices[0]
    with jax.enable_x64():
        model.set_params(progress_bar=False, **changes)
        problem = model.make_problem(bags, np.arange(850) < 400)
        # As constants, these let XLA say how often each loop turns.
        counts = {name: int(getattr(problem, name)) for name in _COUNTS if hasattr(problem, name)}
        keys = jax.random.split(jax.random.key(0, impl="philox4x32"), count)
        states = jax.eval_shape(jax.vmap(init, (0, None)), keys, problem)
        sweep = jax.jit(
            jax.vmap(lambda k, s, p: step(k, s, replace(p, **counts)), (0, 0, None)),
            in_shardings=jax.sharding.SingleDeviceSharding(card),
            donate_argnums=1,
        )
        shapes = jax.eval_shape(lambda *arguments: arguments, keys, states, problem)
        return sweep.lower(*shapes).compile().as_text() or ""


def count(hlo: str) -> Counter[str]:
    """Return a program's launches by kind, with each loop's multiplied by its turns.

    A loop whose length the data decides counts for one turn, and for one of "waits".
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    @cache
    def within(name: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for kind, rest in re.findall(r" = .*? ([a-z][\w-]*)\((.*)", bodies[name]):
            if kind in ("while", "call", "conditional"):
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                found["waits"] += kind != "call" and not known
                # XLA does not run the test of a loop of known length.
                called = re.findall(r"body=%([\w.-]+)" if known else r"%([\w.-]+)", rest)
                for inner in filter(bodies.__contains__, called):
                    turns = int(known[1]) if known else 1
                    found += {key: turns * value for key, value in within(inner).items()}
            elif kind not in _NO_WORK and not kind.endswith("-done"):
                found[kind] += 1
        return found

    return within(re.findall(r"^ENTRY %(\S+)", hlo, re.M)[0])


def launches(**changes: Any) -> dict[str, int]:
    found = count(compile_step(**changes))
    return {"launches": found.total() - found["waits"], "waits": found["waits"]}


def main() -> None:
    result = {"default": launches(), "hamiltonian=False": launches(hamiltonian=False)}
    result["pooled"] = launches(pooled=True)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
