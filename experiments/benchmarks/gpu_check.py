"""Times the sweep on JAX's default device, on synthetic bags. `make gpu-check` ends with this.

python -m experiments.benchmarks.gpu_check [--bags 850] [--draws 250]
"""

import argparse

import jax
import pandas as pd

from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.xla import has_accelerator
from experiments.benchmarks.mixing import Bench
from experiments.benchmarks.workload import BAG_SIZE, synthetic


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    if not has_accelerator():
        print("JAX sees no GPU, so this times the CPU. For a card: pip install 'jax[cuda13]'.")
    bags = 850 if has_accelerator() else 40
    parser.add_argument("--bags", type=int, default=bags, help=f"of {BAG_SIZE} instances each")
    parser.add_argument("--draws", type=int, default=250, help="for each of four chains")
    options = parser.parse_args(arguments)
    bench, schedule = Bench(synthetic(options.bags)), Schedule(40, options.draws)
    rows = {f"hamiltonian={on}": bench.chains(schedule, on) for on in (True, False)}
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {options.bags} bags")
    print(pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
