"""Reads a folder with one file for each bag, with labels from tables or from its subfolders."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import labels, patients
from bkm_jax.io.annotations import ReadOptions
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.errors import MAX_LISTED_SLIDES, DataFileError, listing, quote, warn
from bkm_jax.io.fields import TableLink
from bkm_jax.io.join import join
from bkm_jax.io.keys import slide_name
from bkm_jax.io.slide import (
    CENTRES_ENDING,
    SUFFIXES,
    TABLE_SUFFIXES,
    EmptySlideError,
    Slide,
    SlideFiles,
    inspect_slide,
    torchmil_array,
    torchmil_root,
)
from bkm_jax.io.source import readable
from bkm_jax.io.table import Table, column_of
from bkm_jax.io.tabular import FLOW_CYTOMETRY
from bkm_jax.io.words import SPLITS

FEATURE_FOLDER = re.compile(r"h5_files|pt_files|features(_.+)?")
_TABLE_NAME = re.compile(r"(?i).*(labels?|splits?(_\d+)?(_\w+)?|process_list\w*)\.([ct]sv|parquet)")


def list_slides(folder: Path) -> list[Path]:
    """Return the files under a folder, at any depth, that each hold one bag."""
    files = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    files = [p for p in files if not any(part.startswith((".", "__MACOSX")) for part in p.parts)]
    paths = [
        path
        for path in files
        if path.suffix.lower() in SUFFIXES
        and not (_TABLE_NAME.fullmatch(path.name) or path.name.endswith(CENTRES_ENDING))
    ]
    if subfolders := {p.parent.name for p in paths if FEATURE_FOLDER.fullmatch(p.parent.name)}:
        # CLAM writes both h5_files and pt_files, and only the second needs PyTorch.
        if len(subfolders) > 1:
            subfolders.discard("pt_files")
        if len(subfolders) > 1:
            problem = (
                f"any of {listing(sorted(subfolders))} could hold the slides. Give that folder."
            )
            raise DataFileError(folder, problem)
        paths = [path for path in paths if path.parent.name in subfolders]
    # If there are other slides, a table at the top of the folder describes them and is no slide.
    paths = [p for p in paths if p.parts[1:] or p.suffix.lower() not in TABLE_SUFFIXES] or paths
    if len(paths) < (count := sum(path.suffix.lower() == ".fcs" for path in files)) / 2:
        raise DataFileError(folder, f"these {count} files are {FLOW_CYTOMETRY}.")
    return [folder / path for path in paths]


def read_cohort(
    folder: Path,
    label_paths: list[Path],
    split_paths: list[Path],
    options: ReadOptions,
    read_table: Callable[[Path], Table],
    max_bytes: int,
) -> BagFile:
    """Read a folder of slides, leaving out any with no patches or no label in the tables."""
    if options.features is not None or options.categorical or "instance_label" in options.roles:
        raise DataFileError(folder, "a folder's files are read whole. Name no columns of theirs.")
    paths = [
        path
        for path in list_slides(folder)
        if path.suffix.lower() not in TABLE_SUFFIXES
        or not any(map(path.samefile, label_paths + split_paths))
    ]
    if not paths:
        raise DataFileError(folder, f"this folder has no files of slides ({', '.join(SUFFIXES)}).")
    annotations: dict[str, Any] = {}
    if options.read_labels and not label_paths:
        if set(options.roles) - ({"bag", "group", "split"} if split_paths else set()):
            raise DataFileError(folder, "columns were named, but no table. Set `labels` to it.")
        annotations = _labels_from_folders(folder, paths, max_bytes)
        split_paths = split_paths or _torchmil_splits(paths[0])
    if options.covariates and not label_paths:
        raise DataFileError(folder, "covariates come from a table. Set `labels` to it.")
    if (options.read_labels or options.covariates) and (label_paths or split_paths):
        tables = [list(map(read_table, files)) for files in (label_paths, split_paths)]
        kept, joined = join(_names(paths), tables[0], tables[1], options)
        sources = annotations.get("sources", {}) | joined["sources"]
        paths = [paths[bag] for bag in kept]
        annotations = annotations | joined | {"sources": sources}
    elif options.read_labels:
        unused = _parent_folders(folder, paths).fields
        annotations |= patients.infer_groups(
            folder, _ids(paths), unused, annotations.get("labels"), annotations["sources"]
        )

    slides = _nonempty_slides(paths, max_bytes)
    rows = [index for index, path in enumerate(paths) if path in slides]
    for name, values in annotations.items():
        if name != "sources" and values is not None:
            by_position = values.iloc if isinstance(values, pd.DataFrame) else values
            annotations[name] = by_position[rows]
    bags = _as_bag_file([*slides.values()], options.read_labels)
    if "covariates" in annotations:
        annotations["covariates"].index = bags.ids
    return replace(bags, **annotations)


def _nonempty_slides(paths: list[Path], max_bytes: int) -> dict[Path, Slide]:
    """Return a checked `Slide` for each file, leaving out and warning of any with no patches."""
    slides, errors = {}, []
    for path in paths:
        try:
            slides[path] = inspect_slide(path, max_bytes)
        except EmptySlideError as error:
            errors.append(error)
    if not slides:
        raise errors[0]
    if errors:
        names = [readable(slide_name(error.path)) for error in errors]
        warn(
            Path(errors[0].path).parent,
            f"left out slides with no patches: {listing(names, MAX_LISTED_SLIDES)}.",
        )
    return slides


def read_slide(path: Path, max_bytes: int) -> BagFile:
    """Check the file of one slide, and return it as a single unlabelled bag."""
    return _as_bag_file([inspect_slide(path, max_bytes)], read_labels=False)


def _as_bag_file(slides: list[Slide], read_labels: bool) -> BagFile:
    """Make a `BagFile` of slides that have the same features, with only their patches' labels."""
    signatures = [(slide.shape[1], tuple(slide.feature_names or ())) for slide in slides]
    usual = slides[signatures.index(Counter(signatures).most_common(1)[0][0])]
    for slide in slides:
        if (slide.shape[1], slide.feature_names) != (usual.shape[1], usual.feature_names):
            width = slide.shape[1] if slide.shape[1] != usual.shape[1] else "other"
            problem = (
                f"this has {width} features, but {quote(usual.path.name)} has {usual.shape[1]}. "
            )
            raise DataFileError(slide.path, problem + "Extract all slides in the same way.")
    patch_labels = [_patch_labels(slide) if read_labels else None for slide in slides]
    # Every slide's `rows` and `lines` are views of this array, so they take no memory per patch.
    numbers = np.arange(max(slide.shape[0] for slide in slides) + 1)
    numbers.flags.writeable = False
    rows = [numbers[: slide.shape[0]] for slide in slides]
    instance_labels = None
    if any(known is not None for known in patch_labels):
        instance_labels = [
            np.full(slide.shape[0], np.nan) if known is None else known
            for known, slide in zip(patch_labels, slides, strict=True)
        ]
    has_coords = any(slide.has_coords for slide in slides)
    return BagFile(
        bags=SlideFiles(slides),
        ids=_ids([slide.path for slide in slides]),
        feature_names=usual.feature_names,
        instance_labels=instance_labels,
        rows=rows,
        lines=[numbers[1 : len(slide_rows) + 1] for slide_rows in rows],
        coords=SlideFiles(slides, Slide.coords) if has_coords else None,
        patch_sizes=[slide.placement.patch_size for slide in slides] if has_coords else None,
    )


def _ids(paths: list[Path]) -> list[str]:
    """Return each slide's name, or its relative path if another slide has the same name."""
    keys = [slide_name(path.name) for path in paths]
    counts = Counter(keys)
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [
        readable(key if counts[key] == 1 else path.absolute().relative_to(root).as_posix())
        for key, path in zip(keys, paths, strict=True)
    ]


def _names(paths: list[Path]) -> list[str]:
    """Return the names by which tables refer to the slides, which must be distinct."""
    by_name: dict[str, Path] = {}
    for path in paths:
        if (first := by_name.setdefault(readable(slide_name(path.name)), path)) != path:
            raise DataFileError(path, f"a table cannot tell this from {first}. Rename one.")
    return list(by_name)


def _torchmil_splits(path: Path) -> list[Path]:
    """Return the table of splits that a data set of torchmil's comes with, if there is one."""
    if not (root := torchmil_root(path)) or not (root / "labels").is_dir():
        return []
    return [file for folder in (root, root.parent) if (file := folder / "splits.csv").is_file()][:1]


def _parent_folders(folder: Path, paths: list[Path]) -> TableLink:
    """Return a table of each file's parent folder, whose name may be a patient's id."""
    names, rows = [readable(path.parent.name) for path in paths], np.arange(len(paths))
    table = Table(folder, ["subfolder"], [column_of(names)], rows + 1, "file")
    return TableLink(table, 0, pd.DataFrame({"row": rows, "bag": rows}))


def _labels_from_folders(folder: Path, paths: list[Path], max_bytes: int) -> dict[str, Any]:
    """Take the labels from torchmil's `labels/`, or the labels and splits from the subfolders."""
    stored = [torchmil_array(path, "labels", max_bytes) for path in paths]
    sources = {"bag": "the files' names"}
    annotations: dict[str, Any] = {"sources": sources}
    parents = [
        [
            part
            for part in path.relative_to(folder).parent.parts
            if not FEATURE_FOLDER.fullmatch(part)
        ]
        for path in paths
    ]
    if all(parts and parts[0].casefold() in SPLITS for parts in parents):
        annotations["splits"] = np.array([SPLITS[parts.pop(0).casefold()] for parts in parents])
        sources["split"] = "the subfolders' names"
    if any(label is not None for label in stored):
        for path, label in zip(paths, stored, strict=True):
            if label is None or label.size != 1:
                raise DataFileError(path, "labels/ has no single label for this. Add it.")
        names = [str(label.item()) for label in stored if label is not None]
        sources["label"] = "the files in labels/"
    elif all(parents) and (
        len({parts[0] for parts in parents}) > 1
        or all(not FEATURE_FOLDER.fullmatch(p.parent.name) for p in paths)
    ):
        names = [readable(parts[0]) for parts in parents]
        sources["label"] = "the subfolders' names"
    else:
        return annotations
    table = Table(folder, ["label"], [column_of(names)], np.arange(1, len(names) + 1), "file")
    return annotations | {"labels": labels.bag_labels(table, 0, np.arange(len(names)), _ids(paths))}


def _patch_labels(slide: Slide) -> np.ndarray | None:
    """Return 1, 0 or NaN for each patch from torchmil's `patch_labels/`, if there is a file."""
    path, size = slide.path, slide.shape[0]
    if (known := torchmil_array(path, "patch_labels", slide.max_bytes)) is None:
        return None
    if known.size != size or known.dtype.kind not in "biuf":
        problem = (
            f"patch_labels/ must have a number for each of its {size} patches. Write it again."
        )
        raise DataFileError(path, problem)
    return np.where(known >= 0, known > 0, np.nan).ravel()
