"""§4.2: effective samples a sweep, with and without parameter expansion, on `musk1`.

    python -m experiments.paper.expansion [--quick]

As in the paper's Fig. 6, a sweep here draws each variable once, and there is no intercept.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax import BayesianKernelMachine, Constraints, Prior
from bkm_jax.chains.gibbs_run import GibbsRun
from bkm_jax.chains.schedule import Schedule
from bkm_jax.posterior.diagnostics import diagnose
from experiments.bag_tasks import read_bag_set
from experiments.runner import Runner, make_parser, start

PRIORS = {"paper's": BayesianKernelMachine.paper().prior, "default": Prior()}


def mixing(runner: Runner, prior: str, expand: bool) -> dict[str, Any]:
    """Return the effective samples a sweep, over four chains."""
    data = read_bag_set("musk1")
    model = BayesianKernelMachine.paper(
        supervision=Constraints(), prior=PRIORS[prior], num_active=30, parameter_expansion=expand
    )
    model.set_params(kernel_width=data.bags[0].shape[1], pool_size=96, progress_bar=False)
    problem = replace(model.make_problem(data.bags, data.labels), num_cycles=np.int32(1))
    schedule = Schedule(4, 20) if runner.quick else Schedule(1000, 12_000)
    seeds = np.random.default_rng(0).integers(2**32, size=(4, 2), dtype=np.uint32)
    run = GibbsRun(seeds, [problem], grow=False)
    for _ in run.advance(schedule):
        pass
    summary = diagnose({name: trace for name, trace in run.record().items() if trace.ndim == 2})
    rates = summary["ess_bulk"] / run.record()["num_active"].size
    return rates.to_dict() | {"largest_r_hat": summary["r_hat"].max()}


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    rows = {
        (prior, expand): runner.step(
            f"expansion/{number}-{expand}", partial(mixing, runner, prior, expand)
        )
        for number, prior in enumerate(PRIORS)
        for expand in (False, True)
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    runner.table("expansion", table.rename_axis(["prior", "expansion"]))


if __name__ == "__main__":
    main()
