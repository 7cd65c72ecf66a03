"""The image tasks: tables of photographs with labels and a fixed split."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bkm_jax.io import read_image_table
from bkm_jax.vision.boxes import boxes_of_mask
from bkm_jax.vision.images import load_mask
from experiments.data import data_dir

CALTECH_UIUC = ("airplanes", "motorbikes", "wildcats", "cars_rear", "cars_side", "faces")
GRAZ = ("graz_bikes", "graz_people", "graz_cars")
TASKS = (*CALTECH_UIUC, *GRAZ)


class Split(NamedTuple):
    """The train or test rows of a task. An image without a mask is unannotated, not empty."""

    images: list[Path]
    labels: NDArray[np.int_]
    masks: list[Path | None]
    all_object: NDArray[np.bool_]

    def annotated(self) -> tuple[list[Path], list[Path]]:
        """Return the images that have a mask, and those masks."""
        images = [image for image, mask in zip(self.images, self.masks, strict=True) if mask]
        return images, [mask for mask in self.masks if mask]


def read_split(task: str, split: str, per_class: int | None = None) -> Split:
    """Read the "train" or "test" rows of `<task>.task.csv`, or the first few of each class."""
    table = read_image_table(data_dir() / "images" / f"{task}.task.csv").select(split)
    labels = np.asarray(table.labels)
    rows = np.sort(np.concatenate([np.flatnonzero(labels == c)[:per_class] for c in (0, 1)]))
    images, masks = [table.images[row] for row in rows], [table.masks[row] for row in rows]
    return Split(images, labels[rows], masks, table.all_object[rows])


def true_boxes(task: str, split: Split) -> dict[Path, NDArray]:
    """Return the boxes of the images that have any: one a part of a mask, or from the table."""
    if any(split.masks):
        masked = zip(*split.annotated(), strict=True)
        return {image: boxes_of_mask(load_mask(mask)) for image, mask in masked}
    if not (path := data_dir() / "images" / f"{task}_boxes.csv").exists():
        return {}
    table = pd.read_csv(path, index_col="image").rename(lambda name: Path(name).name)
    scenes = np.flatnonzero((split.labels == 1) & ~split.all_object)
    images = [split.images[row] for row in scenes if split.images[row].name in table.index]
    return {image: table.loc[[image.name]].to_numpy(float) for image in images}
