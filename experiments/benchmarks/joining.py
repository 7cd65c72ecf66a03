"""Times the join of a cohort to a wide table: python -m experiments.benchmarks.joining"""

import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd

from bkm_jax import read_bags
from experiments.benchmarks.measure import Result, seconds

_COLUMNS = 400


def write_cohort(folder: Path, num_slides: int) -> None:
    """Write small slides, and a table of them whose other columns are numbers, codes and words."""
    rng, names = np.random.default_rng(0), [f"slide_{number}" for number in range(num_slides)]
    for name in names:
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = np.zeros((4, 8), "f4"), np.zeros((4, 2), int)
    kinds = (
        lambda: rng.normal(size=num_slides).round(4),
        lambda: rng.integers(100, size=num_slides),
        lambda: rng.choice(["yes", "no", "[Not Available]"], num_slides),
    )
    table = {f"v{number}": kinds[number % 3]() for number in range(_COLUMNS - 3)}
    keys = {"case_id": np.arange(num_slides) // 2, "slide_id": [f"{name}.svs" for name in names]}
    frame = pd.DataFrame(table | keys | {"label": rng.integers(2, size=num_slides)})
    frame.to_csv(folder / "labels.csv", index=False)
    frame.drop(columns="case_id").to_csv(folder / "no_patient_labels.csv", index=False)


def measure(num_slides: int) -> Result:
    """With no column of patients, every other column is searched for ids that repeat."""
    tables = {"files alone": None, "joined": "labels.csv", "no patients": "no_patient_labels.csv"}
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        write_cohort(Path(folder), num_slides)
        return {
            name: seconds(partial(read_bags, folder, labels=table))
            for name, table in tables.items()
        }


if __name__ == "__main__":
    print(pd.DataFrame({count: measure(count) for count in (1000, 10_000)}).round(2))
