"""Reads tables that list images, such as `*.task.csv`."""

import os
import unicodedata
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from bkm_jax.io import labels
from bkm_jax.io.errors import listing, quote
from bkm_jax.io.grammar import is_missing
from bkm_jax.io.source import open_source
from bkm_jax.io.splits import read_splits
from bkm_jax.io.table import Table, name_key
from bkm_jax.io.tabular import read_table
from bkm_jax.io.words import SPLITS

_NAMES = {
    "image": ("image", "imagepath", "imagefile", "path", "filepath", "file", "filename", "img"),
    "label": ("label", "class", "target"),
    "split": ("split", "subset"),
    "mask": ("mask", "maskpath", "maskfile"),
    "all_object": ("allobject",),
}
IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".webp", ".avif", ".heic", ".heif"}


@dataclass(frozen=True, eq=False)
class ImageTable:
    """The rows of a table of images. Every attribute has one entry a row.

    Attributes
    ----------
    images : list of Path
        Absolute paths of files that exist.
    ids : list of str
        The same paths as the table writes them.
    labels : ndarray or None
        The integers 0 and 1 if the labels are plainly binary, else strings.
    splits : ndarray of str or None
        'train', 'validation' or 'test'.
    masks : list of Path or None
        None for an image that is not annotated.
    all_object : ndarray of bool
        Whether the image shows the object and nothing else.
    groups : ndarray of str or None
        The values of `group_column`.
    lines : ndarray
        The row's line in the file, counted from 1.
    """

    images: list[Path]
    ids: list[str]
    labels: np.ndarray | None
    splits: np.ndarray | None
    masks: list[Path | None]
    all_object: np.ndarray
    groups: np.ndarray | None
    lines: np.ndarray

    def select(self, split: str) -> "ImageTable":
        """Return the rows of one split, or every row if the table has no splits."""
        if split not in SPLITS.values():
            raise ValueError(f"split must be 'train', 'validation' or 'test', not {split!r}.")
        if self.splits is None:
            return self
        rows = np.flatnonzero(self.splits == split)
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, part in parts.items():
            if part is not None:
                parts[name] = [part[i] for i in rows] if isinstance(part, list) else part[rows]
        return ImageTable(**parts)

    def __len__(self) -> int:
        return len(self.images)


def read_image_table(
    path: str | os.PathLike[str],
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    read_labels: bool = True,
    encoding: str | None = None,
    sheet: str | None = None,
) -> ImageTable:
    """Read a table with the column `image` and any of `label`, `split`, `mask`, `all_object`.

    Parameters
    ----------
    path : str or path
        A CSV, xlsx or Parquet file. Paths in it are relative to its folder, and may be
        written with backslashes.
    image_column, label_column : str, optional
        The columns of the images and of the labels, if they have unusual names.
    group_column : str, optional
        A column to return as `groups`.
    read_labels, encoding, sheet : optional
        As for `read_bags`.

    Returns
    -------
    ImageTable

    Raises
    ------
    DataFileError
        If a cell is missing or unclear, a listed file does not exist, or one image has two
        labels or is in two splits.
    """
    given = {"image": image_column, "label": label_column, "group": group_column}
    named = {role: name for role, name in given.items() if name is not None}
    keys = {key for names in _NAMES.values() for key in names} | set(map(name_key, named.values()))
    table = read_table(open_source(path, encoding), lambda name: name_key(name) in keys, sheet)
    roles = _find_roles(table, named)
    if not read_labels:
        roles.pop("label", None)

    codes, ids = labels.identifiers(table, roles["image"], "image")
    ids = [ids[code] for code in codes]
    images = [_locate(table, row, roles["image"], name) for row, name in enumerate(ids)]
    rows = np.arange(len(ids))
    classes = labels.bag_labels(table, roles["label"], rows, ids) if "label" in roles else None
    splits = _splits(table, roles["split"]) if "split" in roles else None
    for role, values in (("label", classes), ("split", splits)):
        if values is not None:
            _check_repeats(table, roles[role], images, values)
    masks: list[Path | None] = [None] * len(ids)
    if "mask" in roles:
        for row, name in enumerate(table.text(roles["mask"]).to_pylist()):
            if not is_missing(name):
                masks[row] = _locate(table, row, roles["mask"], name)
    all_object = np.zeros(len(ids), bool)
    if "all_object" in roles:
        all_object = _all_object(table, roles["all_object"], classes)
    groups = None
    if "group" in roles:
        codes, names = labels.identifiers(table, roles["group"], "group")
        groups = np.array(names)[codes]
    return ImageTable(images, ids, classes, splits, masks, all_object, groups, table.lines)


def _find_roles(table: Table, named: dict[str, str]) -> dict[str, int]:
    roles = {role: table.find(name) for role, name in named.items()}
    present = {name_key(name): name for name in table.names}
    for role, keys in _NAMES.items():
        if role not in roles and (key := next((key for key in keys if key in present), None)):
            roles[role] = table.find(present[key])
    if "image" not in roles:
        raise table.error(
            f"none of the columns {listing(table.names)} is plainly the image. "
            "Begin the table with a header such as 'image,label'."
        )
    return roles


def _locate(table: Table, row: int, column: int, name: str) -> Path:
    """Return the absolute path of the file that a cell names, which must exist."""
    written = name.replace("\\", "/")
    # macOS may have stored the name's accents as separate characters.
    for form in (written, *(unicodedata.normalize(kind, written) for kind in ("NFC", "NFD"))):
        file = table.path.absolute().parent / form
        if os.path.isfile(file):
            return file
    problem = f"there is no file {quote(name)}. Give a local path, relative to the table's folder."
    raise table.error(problem, row, column)


def _splits(table: Table, column: int) -> np.ndarray | None:
    if table.factorize(column)[1] == [""]:
        return None
    return read_splits(table, [column], allow_missing=False)


def _check_repeats(table: Table, column: int, images: list[Path], values: np.ndarray) -> None:
    """Refuse an image that is listed twice with different `values`."""
    firsts: dict[Path, int] = {}
    for row, image in enumerate(images):
        first = firsts.setdefault(image, row)
        if values[first] != values[row]:
            raise table.error(
                f"the same image is on {table.unit} {table.lines[first]}, with "
                f"{quote(str(values[first]))} in this column. Delete one of the two rows.",
                row,
                column,
            )


def _all_object(table: Table, column: int, classes: np.ndarray | None) -> np.ndarray:
    """Return whether each image shows only the object, which a negative image cannot."""
    marks = labels.instance_labels(table, column, "a value of all_object")
    whole = np.zeros(len(table.lines), bool) if marks is None else marks == 1
    if (
        classes is not None
        and classes.dtype.kind == "i"
        and (conflicts := whole & (classes == 0)).any()
    ):
        problem = "a negative image cannot be all object. Change its label or this cell."
        raise table.error(problem, int(conflicts.argmax()), column)
    return whole
