"""A folder with one file a bag: which files those are, and what their places say of them."""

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
from bkm_jax.io.annotations import Wanted
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.errors import DataFileError, listing, quote, warn
from bkm_jax.io.fields import Link
from bkm_jax.io.join import join
from bkm_jax.io.keys import slide_name
from bkm_jax.io.slide import (
    CENTRES_ENDING,
    SUFFIXES,
    TABLE_SUFFIXES,
    EmptySlideError,
    Slide,
    SlideFiles,
    beside,
    look_at,
    torchmil_root,
)
from bkm_jax.io.source import readable
from bkm_jax.io.table import Table, column_of
from bkm_jax.io.tabular import FLOW_CYTOMETRY
from bkm_jax.io.words import SPLITS

FEATURE_FOLDER = re.compile(r"h5_files|pt_files|features(_.+)?")
_TABLE_NAME = re.compile(r"(?i).*(labels?|splits?(_\d+)?(_\w+)?|process_list\w*)\.([ct]sv|parquet)")


def list_slides(folder: Path) -> list[Path]:
    """Return the files in a folder that hold a bag each."""
    found = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    found = [p for p in found if not any(part.startswith((".", "__MACOSX")) for part in p.parts)]
    paths = [
        path
        for path in found
        if path.suffix.lower() in SUFFIXES
        and not (_TABLE_NAME.fullmatch(path.name) or path.name.endswith(CENTRES_ENDING))
    ]
    if kinds := {p.parent.name for p in paths if FEATURE_FOLDER.fullmatch(p.parent.name)}:
        # CLAM writes both, and the first needs no PyTorch.
        if len(kinds := kinds - {"pt_files"} or kinds) > 1:
            problem = f"any of {listing(sorted(kinds))} could hold the slides. Give that folder."
            raise DataFileError(folder, problem)
        paths = [path for path in paths if path.parent.name in kinds]
    # Beside other slides, a table at the top is one about them.
    paths = [p for p in paths if p.parts[1:] or p.suffix.lower() not in TABLE_SUFFIXES] or paths
    if len(paths) < (count := sum(path.suffix.lower() == ".fcs" for path in found)) / 2:
        raise DataFileError(folder, f"these {count} files are {FLOW_CYTOMETRY}.")
    return [folder / path for path in paths]


def read_cohort(
    folder: Path,
    of_labels: list[Path],
    of_splits: list[Path],
    wanted: Wanted,
    read_table: Callable[[Path], Table],
    max_bytes: int,
) -> BagFile:
    """Read a folder of slides. Those with no patches, or no label in its tables, are left out."""
    if wanted.features is not None or wanted.categorical or "instance_label" in wanted.roles:
        raise DataFileError(folder, "a folder's files are read whole. Name no columns of theirs.")
    paths = [
        path
        for path in list_slides(folder)
        if path.suffix.lower() not in TABLE_SUFFIXES
        or not any(map(path.samefile, of_labels + of_splits))
    ]
    if not paths:
        raise DataFileError(folder, f"this folder has no files of slides ({', '.join(SUFFIXES)}).")
    found: dict[str, Any] = {}
    if wanted.read_labels and not of_labels:
        if set(wanted.roles) - ({"bag", "group", "split"} if of_splits else set()):
            raise DataFileError(folder, "columns were named, but no table. Set `labels` to it.")
        found, of_splits = (
            _from_folders(folder, paths, max_bytes),
            of_splits or _own_splits(paths[0]),
        )
    if wanted.covariates and not of_labels:
        raise DataFileError(folder, "covariates come from a table. Set `labels` to it.")
    if (wanted.read_labels or wanted.covariates) and (of_labels or of_splits):
        tables = [list(map(read_table, own)) for own in (of_labels, of_splits)]
        kept, joined = join(_names(paths), tables[0], tables[1], wanted)
        sources = found.get("sources", {}) | joined["sources"]
        paths, found = [paths[bag] for bag in kept], found | joined | {"sources": sources}
    elif wanted.read_labels:
        unused = _inner_folders(folder, paths).fields
        found |= patients.guess(folder, _ids(paths), unused, found.get("labels"), found["sources"])

    slides = with_patches(paths, max_bytes)
    rows = [at for at, path in enumerate(paths) if path in slides]
    for name in set(found) - {"sources"}:
        values = found[name]
        found[name] = values.iloc[rows] if isinstance(values, pd.DataFrame) else values[rows]
    bags = _gather([*slides.values()], wanted.read_labels)
    if "covariates" in found:
        found["covariates"].index = bags.ids
    return replace(bags, **found)


def with_patches(paths: list[Path], max_bytes: int) -> dict[Path, Slide]:
    """Check some files, and leave out the slides on which no tissue was found."""
    slides, errors = {}, []
    for path in paths:
        try:
            slides[path] = look_at(path, max_bytes)
        except EmptySlideError as error:
            errors.append(error)
    if not slides:
        raise errors[0]
    if errors:
        names = [readable(slide_name(error.path)) for error in errors]
        warn(
            Path(errors[0].path).parent, f"left out slides with no patches: {listing(names, 100)}."
        )
    return slides


def read_slide(path: Path, max_bytes: int) -> BagFile:
    """Check the file of one slide, and return it with no label."""
    return _gather([look_at(path, max_bytes)], read_labels=False)


def _gather(slides: list[Slide], read_labels: bool) -> BagFile:
    """Return slides of one width, with no labels but those of their patches."""
    forms = [(slide.shape[1], tuple(slide.feature_names or ())) for slide in slides]
    usual = slides[forms.index(Counter(forms).most_common(1)[0][0])]
    for slide in slides:
        if (slide.shape[1], slide.feature_names) != (usual.shape[1], usual.feature_names):
            own = slide.shape[1] if slide.shape[1] != usual.shape[1] else "other"
            problem = (
                f"this has {own} features, but {quote(usual.path.name)} has {usual.shape[1]}. "
            )
            raise DataFileError(slide.path, problem + "Extract all slides in the same way.")
    known = [_patch_labels(slide) if read_labels else None for slide in slides]
    # All slides share these, so that a cohort takes no memory for each patch.
    (numbers := np.arange(max(slide.shape[0] for slide in slides) + 1)).flags.writeable = False
    rows = [numbers[: slide.shape[0]] for slide in slides]
    has_coords = any(slide.has_coords for slide in slides)
    return BagFile(
        bags=SlideFiles(slides),
        ids=_ids([slide.path for slide in slides]),
        feature_names=usual.feature_names,
        instance_labels=None
        if all(one is None for one in known)
        else [
            np.full(len(r), np.nan) if k is None else k for k, r in zip(known, rows, strict=True)
        ],
        rows=rows,
        lines=[numbers[1 : len(own) + 1] for own in rows],
        coords=SlideFiles(slides, Slide.coords) if has_coords else None,
        patch_sizes=[slide.placement.patch_size for slide in slides] if has_coords else None,
    )


def _ids(paths: list[Path]) -> list[str]:
    counts = Counter(keys := [slide_name(path.name) for path in paths])
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [
        readable(key if counts[key] == 1 else path.absolute().relative_to(root).as_posix())
        for key, path in zip(keys, paths, strict=True)
    ]


def _names(paths: list[Path]) -> list[str]:
    """Return the names by which a table may know the slides."""
    found: dict[str, Path] = {}
    for path in paths:
        if (first := found.setdefault(readable(slide_name(path.name)), path)) != path:
            raise DataFileError(path, f"a table cannot tell this from {first}. Rename one.")
    return list(found)


def _own_splits(path: Path) -> list[Path]:
    """Return the table of splits that a data set of torchmil's comes with, if there is one."""
    if not (root := torchmil_root(path)) or not (root / "labels").is_dir():
        return []
    return [file for one in (root, root.parent) if (file := one / "splits.csv").is_file()][:1]


def _inner_folders(folder: Path, paths: list[Path]) -> Link:
    """Tabulate the folder that holds each file, since that may be its patient's."""
    names, rows = [readable(path.parent.name) for path in paths], np.arange(len(paths))
    table = Table(folder, ["subfolder"], [column_of(names)], rows + 1, "file")
    return Link(table, 0, pd.DataFrame({"row": rows, "bag": rows}))


def _from_folders(folder: Path, paths: list[Path], max_bytes: int) -> dict[str, Any]:
    """Take the labels from torchmil's `labels/`, or the labels and splits from the subfolders."""
    stored, sources = (
        [beside(path, "labels", max_bytes) for path in paths],
        {"bag": "the files' names"},
    )
    found: dict[str, Any] = {"sources": sources}
    parents = [
        [
            part
            for part in path.relative_to(folder).parent.parts
            if not FEATURE_FOLDER.fullmatch(part)
        ]
        for path in paths
    ]
    if all(parts and parts[0].casefold() in SPLITS for parts in parents):
        found["splits"] = np.array([SPLITS[parts.pop(0).casefold()] for parts in parents])
        sources["split"] = "the subfolders' names"
    if any(one is not None for one in stored):
        for path, one in zip(paths, stored, strict=True):
            if one is None or one.size != 1:
                raise DataFileError(path, "labels/ has no single label for this. Add it.")
        names = [str(one.item()) for one in stored if one is not None]
        sources["label"] = "the files in labels/"
    elif all(parents) and (
        len({parts[0] for parts in parents}) > 1
        or all(not FEATURE_FOLDER.fullmatch(p.parent.name) for p in paths)
    ):
        names = [readable(parts[0]) for parts in parents]
        sources["label"] = "the subfolders' names"
    else:
        return found
    table = Table(folder, ["label"], [column_of(names)], np.arange(1, len(names) + 1), "file")
    return found | {"labels": labels.bag_labels(table, 0, np.arange(len(names)), _ids(paths))}


def _patch_labels(slide: Slide) -> np.ndarray | None:
    path, size = slide.path, slide.shape[0]
    if (known := beside(path, "patch_labels", slide.max_bytes)) is None:
        return None
    if known.size != size or known.dtype.kind not in "biuf":
        problem = (
            f"patch_labels/ must have a number for each of its {size} patches. Write it again."
        )
        raise DataFileError(path, problem)
    return np.where(known >= 0, known > 0, np.nan).ravel()
