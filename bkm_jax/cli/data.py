"""DATA on the command line, whether bags or images, in one form."""

import os
import re
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bkm_jax.cli.options import ReadOptions
from bkm_jax.io import DataFileError, read_bags, read_image_table

_IMAGE_NAME = re.compile(rb"\.(jpe?g|png|tiff?|webp|bmp|p[gp]m)\b", re.IGNORECASE)
_MAX_IMAGE_TABLE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Dataset:
    """Bags or images, and what the file says of each."""

    path: Path
    is_images: bool
    items: Any
    """Paths, or `Bags`."""
    ids: list[str]
    columns: dict[str, Any] = field(default_factory=dict)
    """One value an item: any of labels, groups, splits, proportions, weights,
    instance_labels, lines, masks and all_object."""

    def get(self, name: str) -> Any:
        return self.columns.get(name)

    def take(self, rows: Any) -> "Dataset":
        def pick(values: Any) -> Any:
            if isinstance(values, list):
                return [values[row] for row in rows]
            return getattr(values, "iloc", values)[rows]

        columns = {name: pick(v) for name, v in self.columns.items() if v is not None}
        return replace(self, items=pick(self.items), ids=pick(self.ids), columns=columns)

    @property
    def has_numbers(self) -> bool:
        """Whether the labels are for a regressor."""
        return getattr(self.get("labels"), "dtype", None) == np.float64

    def split(self, name: str) -> "Dataset":
        """Return the train or test rows, or all of them if there are no splits."""
        if self.get("splits") is None:
            return self
        rows = np.flatnonzero(self.get("splits") == name)
        if not len(rows):
            raise ValueError(
                f"{self.path} has no {name} rows. Mark some, or drop the split column."
            )
        return self.take(rows)

    def require_labels(self) -> np.ndarray:
        if self.get("labels") is None:
            remedy = "Name their column with label_column."
            if self.path.is_dir():
                remedy = "Put every image in a subfolder named for its class, such as car/."
            raise ValueError(f"{self.path} has no labels. {remedy}")
        return self.get("labels")


def read_dataset(
    path: Path, options: ReadOptions, is_images: bool | None = None, read_labels: bool = True
) -> Dataset:
    """Read DATA. `is_images` is what a fitted model expects, if there is one."""
    looks_so = path.is_dir() or _is_image_file(path) or _is_image_table(path, options)
    if looks_so and is_images is False:
        raise ValueError(f"The model was fitted on bags, but {path} holds images. Give a bag file.")
    for name in "label_columns", "target_column", "weight_column", "categorical_columns":
        if (looks_so or is_images) and getattr(options, name):
            raise ValueError(f"{name} needs a bag file; {path} has images. Drop it.")
    if path.is_dir() or _is_image_file(path):
        if options.group_column:
            raise ValueError(f"{path} has no columns. List the images in a table to use --group.")
        return _read_folder(path) if path.is_dir() else Dataset(path, True, [path], [path.name])
    shared: dict[str, Any] = _table_arguments(options) | {"read_labels": read_labels}
    if looks_so or is_images:
        table = read_image_table(path, image_column=options.image_column, **shared)
        names: tuple[str, ...] = "labels", "groups", "splits", "masks", "all_object"
        return Dataset(path, True, table.images, table.ids, {n: getattr(table, n) for n in names})
    for name in "feature_columns", "ignore_columns", "label_columns", "categorical_columns":
        if text := getattr(options, name):
            shared[name] = [column.strip() for column in text.split(",")]
    roles = "bag", "instance_label", "proportion", "target", "weight"
    for name in *(f"{role}_column" for role in roles), "decimal", "max_bytes":
        if getattr(options, name) is not None:
            shared[name] = getattr(options, name)
    file = read_bags(path, keep_sparse=True, **shared)
    names = "labels", "groups", "proportions", "weights", "instance_labels", "lines"
    return Dataset(path, False, file, file.ids, {n: getattr(file, n) for n in names})


def check_output(output: Path, *inputs: Path) -> None:
    """Refuse, before any work is done, a file that cannot or must not be written."""
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Give -o the name of a file.")
    if output.exists() and any(output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is an input, and would be lost. Give -o another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    if not output.exists() and not os.access(output.parent, os.W_OK):
        raise ValueError(f"Cannot write in {output.parent}. Give -o another place.")


def _table_arguments(options: ReadOptions) -> dict[str, Any]:
    names = "label_column", "group_column", "encoding", "sheet"
    return {name: getattr(options, name) for name in names}


def _is_image_file(path: Path) -> bool:
    return bool(_IMAGE_NAME.fullmatch(os.fsencode(path.suffix)))


def _is_image_table(path: Path, options: ReadOptions) -> bool:
    """Tell a list of images from bags whose ids happen to be file names, which then repeat."""
    if options.image_column or path.name.lower().endswith(".task.csv"):
        return True
    if options.bag_column or not path.is_file() or path.stat().st_size > _MAX_IMAGE_TABLE_BYTES:
        return False
    with open(path, "rb") as file:
        start = file.read(2**16).replace(b"\0", b"")
    # Each line of a list names an image. Packed formats do not show their text.
    names = _IMAGE_NAME.findall(start)
    if not names and path.suffix.lower() not in (".xlsx", ".parquet", ".gz"):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            table = read_image_table(path, **_table_arguments(options))
    except DataFileError:
        # A list with a fault in it must not get the bag reader's advice. It has few columns.
        return bool(names) and not re.search(rb"\d[.,]\d+\W+\d+[.,]\d", start)
    return len(set(table.images)) > len(table) / 2


def _read_folder(folder: Path) -> Dataset:
    from bkm_jax.vision import list_images

    images = list_images(folder)
    relative = [image.relative_to(folder) for image in images]
    has_classes = all(len(path.parts) > 1 for path in relative)
    labels = np.array([path.parts[0] for path in relative]) if has_classes else None
    return Dataset(folder, True, images, [path.as_posix() for path in relative], {"labels": labels})
