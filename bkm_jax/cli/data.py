"""DATA on the command line, whether bags or images, in one form."""

import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.cli.options import ReadOptions
from bkm_jax.data.bags import slide_files
from bkm_jax.data.follow_up import is_follow_up
from bkm_jax.estimator.in_parts import part_indices
from bkm_jax.io import BagFile, DataFileError, read_bags, read_image_table
from bkm_jax.io.cohort import FEATURE_FOLDER, list_slides, read_slide
from bkm_jax.io.errors import quote
from bkm_jax.io.images import IMAGE_SUFFIXES
from bkm_jax.io.slide import ONE_BAG_SUFFIXES
from bkm_jax.io.source import MAX_BYTES, readable

# The fields of `ReadOptions` that are refused for images.
_BAG_ONLY_OPTIONS = (
    *("label_columns", "target_column", "weight_column", "categorical_columns"),
    *("labels", "splits", "split_column", "coord_columns", "keep_columns"),
    *("time_column", "event_column", "order", "covariate_columns", "site_column"),
)
# The fields that go to `read_bags` as lists, and are written with commas on the command line.
_LIST_OPTIONS = (
    *("feature_columns", "ignore_columns", "label_columns", "categorical_columns"),
    *("coord_columns", "keep_columns", "covariate_columns", "order"),
)
# The fields that go to `read_bags` as they are, if they are set.
_PLAIN_OPTIONS = (
    *("bag_column", "instance_label_column", "proportion_column", "target_column"),
    *("weight_column", "split_column", "time_column", "event_column", "site_column"),
    *("decimal", "max_bytes", "labels", "splits", "event_value"),
)
_IMAGE_NAME = re.compile(rf"(?i)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b".encode())
# Classes or splits whose counts are printed, which keeps the line short.
_MAX_COUNTED = 12
# Bytes. A larger file is taken for bags, since a trial reading as a list of images would be slow.
_MAX_IMAGE_TABLE_BYTES = 64 * 2**20
# Bytes at the start of a file that are searched for names of images: many lines, but a quick read.
_SNIFF_BYTES = 2**16


@dataclass(frozen=True)
class Dataset:
    """Bags or images, and what the file says of each."""

    path: Path
    is_images: bool
    items: Any
    """The images' paths, or a `BagFile`."""
    ids: list[str]
    image_columns: dict[str, Any] = field(default_factory=dict)
    """One value an image: any of labels, groups, splits, masks and all_object."""

    def get(self, name: str) -> Any:
        """Return a field of the `BagFile` or a column of the images, or None if there is none."""
        return self.image_columns.get(name) if self.is_images else getattr(self.items, name, None)

    def take(self, rows: np.ndarray) -> "Dataset":
        """Keep the items at the indices `rows`."""

        def pick(values: Any) -> Any:
            return [values[row] for row in rows] if isinstance(values, list) else values[rows]

        columns = {
            name: pick(values) for name, values in self.image_columns.items() if values is not None
        }
        return replace(self, items=pick(self.items), ids=pick(self.ids), image_columns=columns)

    def parts(self) -> Iterator["Dataset"]:
        """Yield a few slides at a time. Other data stays whole."""
        indices = part_indices(self.items)
        return iter([self]) if indices is None else map(self.take, indices)

    @property
    def files(self) -> list[Path]:
        """The path of DATA, and every image, mask or slide that it lists or holds."""
        if self.is_images:
            return [self.path, *self.items, *filter(None, self.get("masks") or ())]
        files = slide_files(self.items)
        return [self.path, *(slide.path for slide in (files.slides if files else ()))]

    @property
    def has_numbers(self) -> bool:
        """Whether the labels are for a regressor."""
        return getattr(self.get("labels"), "dtype", None) == np.float64

    @property
    def has_times(self) -> bool:
        """Whether the labels are for survival."""
        return is_follow_up(self.get("labels"))

    def split(self, name: str) -> "Dataset":
        """Return the train or test rows, or all of them if there are no splits.

        Where no bags are for testing, the validation bags stand in.
        """
        if self.get("splits") is None:
            return self
        if name == "test" and not self.is_images and name not in self.get("splits"):
            name = "validation" if "validation" in self.get("splits") else name
        rows = np.flatnonzero(self.get("splits") == name)
        if not len(rows):
            raise ValueError(
                f"{self.path} has no {name} rows. Mark some, or drop the split column."
            )
        return self.take(rows)

    def require_labels(self) -> np.ndarray:
        """Return the labels, or raise an error that says how to give them."""
        if self.get("labels") is None:
            remedy = "Name their column with label_column."
            if self.path.is_dir():
                remedy = "Put every image in a subfolder named for its class, such as car/."
            if self.path.is_dir() and not self.is_images:
                remedy = "Give their table as --labels, or put the slides in a subfolder a class."
            raise ValueError(f"{self.path} has no labels. {remedy}")
        return self.get("labels")


def read_dataset(
    path: Path, options: ReadOptions, is_images: bool | None = None, read_labels: bool = True
) -> Dataset:
    """Read DATA. `is_images` is what a fitted model expects, if there is one."""
    if path.is_dir():
        holds_images = is_images or (not options.labels and _is_image_folder(path))
    else:
        holds_images = _is_image_file(path) or _is_image_table(path, options)
    if holds_images and is_images is False:
        raise ValueError(f"The model was fitted on bags, but {path} holds images. Give a bag file.")
    for name in _BAG_ONLY_OPTIONS:
        if (holds_images or is_images) and getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} needs a bag file or slides; {path} has images. Drop it.")
    if (holds_images and path.is_dir()) or _is_image_file(path):
        if options.group_column:
            raise ValueError(f"{path} has no columns. List the images in a table to use --group.")
        if path.is_dir():
            return _read_folder(path)
        return Dataset(path, True, [path], [readable(path.name)])
    arguments: dict[str, Any] = _table_arguments(options) | {"read_labels": read_labels}
    if holds_images or is_images:
        table = read_image_table(path, image_column=options.image_column, **arguments)
        names = "labels", "groups", "splits", "masks", "all_object"
        columns = {name: getattr(table, name) for name in names}
        return Dataset(path, True, table.images, table.ids, columns)
    for name in _LIST_OPTIONS:
        if text := getattr(options, name):
            arguments[name] = [column.strip() for column in text.split(",")]
    for name in _PLAIN_OPTIONS:
        if getattr(options, name) is not None:
            arguments[name] = getattr(options, name)
    if not read_labels and path.suffix.lower() in ONE_BAG_SUFFIXES and path.is_file():
        file = read_slide(path, options.max_bytes or MAX_BYTES)
    else:
        file = read_bags(path, keep_sparse=True, **arguments)
    if read_labels:
        print(_describe_sources(file), file=sys.stderr)
    return Dataset(path, False, file, file.ids)


def _describe_sources(file: BagFile) -> str:
    """Say what was taken for the bag, the patient, the label and the split, with counts."""
    unit = "slide" if slide_files(file) else "bag"
    counts = {
        "bag": f"{len(file):,} {unit}s",
        "label": _tally(file.labels),
        "split": _tally(file.splits),
    }
    counts["group"] = "" if file.groups is None else f"{len(set(file.groups)):,} groups"
    titles = {"bag": unit, "group": "patient or group", "label": "label", "split": "split"}
    return "\n".join(
        f"Took {file.sources[role]} for the {title}: {counts[role]}."
        if role in file.sources and counts[role]
        else f"Found no {title}."
        for role, title in titles.items()
    )


def _tally(values: Any) -> str:
    """Summarise labels or splits: the count of each value, or the range of numbers or times."""
    if values is None:
        return ""
    if is_follow_up(values):
        return f"{values['event'].sum():,} events, and times of up to {values['time'].max():g}"
    if values.ndim == 1 and values.dtype.kind == "f":
        return f"numbers from {values.min():g} to {values.max():g}"
    counts = values.sum() if values.ndim == 2 else pd.Series(values).value_counts().sort_index()
    listed = [
        f"{count:,} {quote(str(name)) if name != '' else 'in none'}"
        for name, count in counts.items()
    ]
    return ", ".join(listed[:_MAX_COUNTED]) + (", ..." if len(listed) > _MAX_COUNTED else "")


def _table_arguments(options: ReadOptions) -> dict[str, Any]:
    """Return the arguments that the readers of bags and of image tables both take."""
    names = "label_column", "group_column", "encoding", "sheet"
    return {name: getattr(options, name) for name in names}


def _is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _is_image_folder(folder: Path) -> bool:
    """Tell a folder of photographs from one of slides.

    Either may hold both kinds of file: slides may have thumbnails beside them, and photographs a
    table or cached features.
    """
    if not (slides := list_slides(folder)):
        return True
    is_extracted = slides[0].suffix != ".npz" and FEATURE_FOLDER.fullmatch(slides[0].parent.name)
    return not is_extracted and any(map(_is_image_file, folder.rglob("*")))


def _is_image_table(path: Path, options: ReadOptions) -> bool:
    """Tell a list of images from bags whose ids happen to be file names, which then repeat."""
    if options.image_column or path.name.lower().endswith(".task.csv"):
        return True
    if options.bag_column or not path.is_file() or path.stat().st_size > _MAX_IMAGE_TABLE_BYTES:
        return False
    with open(path, "rb") as file:
        start = file.read(_SNIFF_BYTES).replace(b"\0", b"")
    # Each line of a list names an image. Packed formats do not show their text.
    names = _IMAGE_NAME.findall(start)
    if not names and path.suffix.lower() not in (".xlsx", ".parquet", ".gz"):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            table = read_image_table(path, **_table_arguments(options))
    except DataFileError:
        # A list with a fault in it must not get the bag reader's advice. Two decimal numbers in a
        # row are the sign of features.
        return bool(names) and not re.search(rb"\d[.,]\d+\W+\d+[.,]\d", start)
    return len(set(table.images)) > len(table) / 2


def _read_folder(folder: Path) -> Dataset:
    """Read a folder of images. If all are in subfolders, the subfolders' names are the labels."""
    from bkm_jax.vision import list_images

    images = list_images(folder)
    relative = [image.relative_to(folder) for image in images]
    has_classes = all(len(path.parts) > 1 for path in relative)
    labels = np.array([readable(path.parts[0]) for path in relative]) if has_classes else None
    ids = [readable(path.as_posix()) for path in relative]
    return Dataset(folder, True, images, ids, {"labels": labels})
