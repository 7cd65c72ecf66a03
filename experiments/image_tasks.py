"""The image tasks: tables of photographs with labels and a fixed split."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from experiments.data import data_dir

CALTECH_UIUC = ("airplanes", "motorbikes", "wildcats", "cars_rear", "cars_side", "faces")
GRAZ = ("graz_bikes", "graz_people", "graz_cars")


class Split(NamedTuple):
    """The train or test rows of a task. An image without a mask is unannotated, not empty."""

    images: list[Path]
    labels: NDArray[np.int_]
    masks: list[Path | None]
    all_object: NDArray[np.bool_]


def read_split(task: str, split: str, per_class: int | None = None) -> Split:
    """Read the "train" or "test" rows of `<task>.task.csv`, or the first few of each class."""
    folder = data_dir() / "images"
    table = pd.read_csv(folder / f"{task}.task.csv", keep_default_na=False)
    rows = table[table["split"] == split]
    if per_class is not None:
        rows = rows.groupby("label").head(per_class)
    return Split(
        [folder / name for name in rows["image"]],
        rows["label"].to_numpy(int),
        [folder / name if name else None for name in rows["mask"]],
        rows["all_object"].to_numpy(bool),
    )
