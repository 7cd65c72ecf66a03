"""Time `read_bags` on a large CSV against `pandas.read_csv`, which only parses it.

Run with `python -m experiments.benchmarks.reading`. Times are CPU seconds, the least of three runs.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bkm_jax.io import read_bags

INSTANCES, FEATURES, BAG_SIZE = 50_000, 128, 50


def cpu_seconds(read: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        read()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    bag = np.arange(INSTANCES) // BAG_SIZE
    values = np.random.default_rng(0).normal(size=(INSTANCES, FEATURES)).round(6)
    frame = pd.DataFrame(values).add_prefix("f").assign(bag=bag, label=bag % 2)
    clean = frame.to_csv(index=False)
    forms = {
        "clean": (clean, ",", "."),
        "an empty row": (clean.replace("\n", "\n\n", 100), ",", "."),
        "decimal commas": (clean.replace(",", ";").replace(".", ","), ";", ","),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bags.csv")
        for name, (text, separator, decimal) in forms.items():
            path.write_text(text)
            ours = cpu_seconds(partial(read_bags, path))
            peer = cpu_seconds(partial(pd.read_csv, path, sep=separator, decimal=decimal))
            print(f"{name}: read_bags {ours:.2f} s, pandas {peer:.2f} s, ratio {ours / peer:.1f}")


if __name__ == "__main__":
    main()
