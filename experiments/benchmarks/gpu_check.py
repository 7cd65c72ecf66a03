"""Times both models on JAX's default device, on synthetic bags. `make gpu-check` ends with this.

python -m experiments.benchmarks.gpu_check [--bags 200] [--chains 4 256]
"""

import argparse
import warnings

import jax
import pandas as pd

from bkm_jax import BayesianKernelMachine
from bkm_jax.model.xla import default_device, has_accelerator
from experiments.benchmarks.measure import Result, seconds
from experiments.benchmarks.workload import BAG_SIZE, Workload, synthetic
from experiments.cross_validation import agreement


def fit_twice(data: Workload, inference: str, num_chains: int) -> Result:
    """Time a fit that must compile, and then the same fit again."""
    model = BayesianKernelMachine(inference=inference, num_chains=num_chains, progress_bar=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        first, again = (seconds(lambda: model.fit(data.bags, data.labels)) for _ in range(2))
    found = agreement(model, data.held_out, caught)
    lengths = {"first": first, "again": again, "draws": model.posterior_["intercept"].shape[1]}
    return lengths | found | {"ess_a_second": found["ess"] / again}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    if not has_accelerator():
        print("JAX sees no GPU, so this times the CPU. For a card: pip install 'jax[cuda13]'.")
    bags = 200 if has_accelerator() else 12
    parser.add_argument("--bags", type=int, default=bags, help=f"of {BAG_SIZE} instances each")
    parser.add_argument("--chains", type=int, nargs="+", default=[4, 256])
    options = parser.parse_args(arguments)
    rows = {
        f"{name}/{count}": fit_twice(synthetic(options.bags), inference, count)
        for name, inference in (("pooled", "auto"), ("paper", "gibbs"))
        for count in options.chains
    }
    print(f"{default_device().device_kind}, JAX {jax.__version__}, {options.bags} bags")
    print(pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
