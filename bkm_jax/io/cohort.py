"""A folder with one file a bag, and the tables that give their labels and splits."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bkm_jax.io import columns, labels
from bkm_jax.io.annotations import Wanted, annotate, warn_of_shared_groups
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.errors import DataFileError, listing, quote, warn
from bkm_jax.io.slide import SUFFIXES, Slide, SlideFiles, beside, look_at
from bkm_jax.io.source import local_path, open_source, readable
from bkm_jax.io.table import Table, column_of, name_key
from bkm_jax.io.tabular import read_table
from bkm_jax.io.words import SPLITS

Location = str | os.PathLike[str] | None

FEATURE_FOLDER = re.compile(r"h5_files|pt_files|features(_.+)?")
_TABLE_NAME = re.compile(r"(?i).*(labels?|splits?(_\d+)?(_\w+)?|process_list\w*)\.csv")
_SLIDE_SUFFIX = re.compile(
    r"(?i)(\.(svs|ndpi|mrxs|scn|bif|vms|czi|isyntax|dcm|ome|tiff?|h5|hdf5|np[yz]|pt|csv))+$"
)
# A message lists up to so many slides.
_MOST_LISTED = 100


def list_slides(folder: Path) -> list[Path]:
    """Return the files in a folder that hold a bag each."""
    paths = [
        path.relative_to(folder)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
        and not _TABLE_NAME.fullmatch(path.name)
        and path.is_file()
    ]
    paths = [p for p in paths if not any(part.startswith((".", "__MACOSX")) for part in p.parts)]
    if kinds := {p.parent.name for p in paths if FEATURE_FOLDER.fullmatch(p.parent.name)}:
        # CLAM writes both, and only the first has coordinates.
        if len(kinds := kinds - {"pt_files"} or kinds) > 1:
            problem = f"any of {listing(sorted(kinds))} could hold the slides. Give that folder."
            raise DataFileError(folder, problem)
        paths = [path for path in paths if path.parent.name in kinds]
    # Beside other slides, a CSV at the top is a table about them.
    paths = [p for p in paths if len(p.parts) > 1 or p.suffix.lower() != ".csv"] or paths
    return [folder / path for path in paths]


def read_cohort(
    folder: Path,
    labels_path: Location,
    splits_path: Location,
    wanted: Wanted,
    encoding: str | None,
    sheet: str | None,
    max_bytes: int,
) -> BagFile:
    """Read a folder of slides. Those with no label in a table of them are left out."""
    if wanted.features is not None or wanted.categorical or "instance_label" in wanted.roles:
        raise DataFileError(folder, "a folder's files are read whole. Name no columns of theirs.")
    tables = [_locate(folder, path) for path in (labels_path, splits_path)]
    if not (
        paths := [p for p in list_slides(folder) if not any(t and t.samefile(p) for t in tables)]
    ):
        raise DataFileError(folder, f"this folder has no files of slides ({', '.join(SUFFIXES)}).")
    by_bag: dict[str, Any] = {}
    if tables[0] and wanted.read_labels:
        table = read_table(open_source(tables[0], encoding, max_bytes), wanted.is_known, sheet)
        paths, by_bag = _from_table(table, paths, wanted)
    elif wanted.read_labels:
        if wanted.roles:
            raise DataFileError(folder, "columns were named, but no table. Set `labels` to it.")
        by_bag = _from_folders(folder, paths, max_bytes)
    if tables[1] and wanted.read_labels:
        source = open_source(tables[1], encoding, max_bytes)
        table = read_table(source, lambda name: name.casefold() in SPLITS)
        by_bag["splits"] = _listed_splits(table, paths)
        warn_of_shared_groups(table, by_bag.get("groups"), by_bag["splits"])
    return replace(read_slides(paths, max_bytes, wanted.read_labels), **by_bag)


def read_slides(paths: list[Path], max_bytes: int, read_labels: bool = False) -> BagFile:
    """Check some files of slides, and return them with no labels but those of their patches."""
    slides = [look_at(path, max_bytes) for path in paths]
    forms = [(slide.shape[1], tuple(slide.feature_names or ())) for slide in slides]
    usual = slides[forms.index(Counter(forms).most_common(1)[0][0])]
    for slide in slides:
        if (slide.shape[1], slide.feature_names) != (usual.shape[1], usual.feature_names):
            own = slide.shape[1] if slide.shape[1] != usual.shape[1] else "other"
            problem = (
                f"this has {own} features, but {quote(usual.path.name)} has {usual.shape[1]}. "
            )
            raise DataFileError(slide.path, problem + "Extract all slides in the same way.")
    known = [_patch_labels(s.path, s.shape[0], max_bytes) if read_labels else None for s in slides]
    # All slides share these, so that a cohort takes no memory for each patch.
    (numbers := np.arange(max(slide.shape[0] for slide in slides) + 1)).flags.writeable = False
    rows = [numbers[: slide.shape[0]] for slide in slides]
    has_coords = any(slide.has_coords for slide in slides)
    return BagFile(
        bags=SlideFiles(slides),
        ids=_ids(paths),
        feature_names=usual.feature_names,
        instance_labels=None
        if all(one is None for one in known)
        else [
            np.full(len(r), np.nan) if k is None else k for k, r in zip(known, rows, strict=True)
        ],
        rows=rows,
        lines=[numbers[1 : len(own) + 1] for own in rows],
        coords=SlideFiles(slides, Slide.coords) if has_coords else None,
        patch_sizes=[slide.patch_size for slide in slides] if has_coords else None,
    )


def _locate(folder: Path, path: Location) -> Path | None:
    if path is None:
        return None
    for file in (local_path(path), folder / path):
        if file.is_file():
            return file
    raise DataFileError(path, f"there is no such file, here or in {folder}. Check the path.")


def _key(name: str) -> str:
    """Reduce a slide's name to what its image, its features and a table's cell have in common."""
    return _SLIDE_SUFFIX.sub("", unicodedata.normalize("NFC", re.split(r"[/\\]", name)[-1]))


def _ids(paths: list[Path]) -> list[str]:
    counts = Counter(keys := [_key(path.name) for path in paths])
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [
        readable(key if counts[key] == 1 else path.absolute().relative_to(root).as_posix())
        for key, path in zip(keys, paths, strict=True)
    ]


def _by_key(paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if (first := found.setdefault(_key(path.name), path)) != path:
            raise DataFileError(path, f"a table cannot tell this from {first}. Rename one.")
    return found


def _from_table(
    table: Table, paths: list[Path], wanted: Wanted
) -> tuple[list[Path], dict[str, Any]]:
    """Return the slides that have a label, in the table's order, and what it says of them."""
    named = {role: table.find(column) for role, column in wanted.roles.items()}
    taken = {*map(table.find, [*wanted.ignored, *wanted.several_labels])}
    files = _by_key(paths)
    if "bag" not in named:
        matches = [
            sum(_key(cell) in files for cell in table.factorize(j)[1])
            for j in range(len(table.names))
        ]
        if not any(matches):
            raise table.error(f"no column names the slides, such as {listing(list(files)[:3])}.")
        named["bag"] = max(
            range(len(matches)), key=lambda j: (matches[j], not columns.is_person(table.names[j]))
        )
    people = [j for j, name in enumerate(table.names) if columns.is_person(name) and j not in taken]
    if people and "group" not in named:
        named["group"] = people[0]
    roles = columns.find_roles(table, named, taken)
    roles.pop("instance_label", None)
    if not {"label", "proportion"} & set(roles):
        raise table.error(
            f"none of {listing(table.names)} is plainly the label. Set `label_column`."
        )

    codes, names = labels.identifiers(table, roles["bag"], "slide")
    keys = np.array([_key(name) for name in names])[codes]
    is_labelled = np.ones(len(keys), bool)
    if "label" in roles:
        codes, values = labels.spellings(table, roles["label"])
        is_labelled = np.array(values)[codes] != ""
    if absent := sorted(set(keys[is_labelled].tolist()) - set(files)):
        warn(table.path, f"left out labels with no slide: {listing(absent, _MOST_LISTED)}.")
    if bare := sorted(set(files) - set(keys[is_labelled].tolist())):
        warn(table.path, f"left out slides with no label: {listing(bare, _MOST_LISTED)}.")
    if not len(rows := np.flatnonzero(is_labelled & np.isin(keys, list(files)))):
        raise table.error("no slide of the folder has a label here. Fill them in.")
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys[rows].tolist()))}
    bag = np.array([numbers[key] for key in keys[rows]])
    return [files[key] for key in numbers], annotate(
        table.take(rows), roles, wanted, bag, list(numbers)
    )


def _from_folders(folder: Path, paths: list[Path], max_bytes: int) -> dict[str, Any]:
    """Take the labels from torchmil's `labels/`, or the labels and splits from the subfolders."""
    stored, found = [beside(path, "labels", max_bytes) for path in paths], {}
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
    if any(one is not None for one in stored):
        for path, one in zip(paths, stored, strict=True):
            if one is None or one.size != 1:
                raise DataFileError(path, "labels/ has no single label for this. Add it.")
        names = [str(one.item()) for one in stored if one is not None]
    elif all(parents) and (
        len({parts[0] for parts in parents}) > 1
        or all(not FEATURE_FOLDER.fullmatch(p.parent.name) for p in paths)
    ):
        names = [readable(parts[0]) for parts in parents]
    else:
        return found
    table = Table(folder, ["label"], [column_of(names)], np.arange(1, len(names) + 1), "file")
    return found | {"labels": labels.bag_labels(table, 0, np.arange(len(names)), _ids(paths))}


def _patch_labels(path: Path, size: int, max_bytes: int) -> np.ndarray | None:
    if (known := beside(path, "patch_labels", max_bytes)) is None:
        return None
    if known.size != size or known.dtype.kind not in "biuf":
        problem = (
            f"patch_labels/ must have a number for each of its {size} patches. Write it again."
        )
        raise DataFileError(path, problem)
    return np.where(known >= 0, known > 0, np.nan).ravel()


def _listed_splits(table: Table, paths: list[Path]) -> np.ndarray:
    """Read CLAM's table of names under train, val and test, or that of True and False."""
    lists = {
        j: SPLITS[key] for j, name in enumerate(table.names) if (key := name_key(name)) in SPLITS
    }
    if not lists:
        raise table.error("no column is called train, val or test. List the slides under those.")
    files = _by_key(paths)
    found: dict[str, str] = {}
    for column, split in lists.items():
        cells = table.text(column).to_pylist()
        if set(cells) <= {"True", "False"}:
            cells = [
                name * (cell == "True")
                for name, cell in zip(table.text(0).to_pylist(), cells, strict=True)
            ]
        for row, cell in enumerate(cells):
            if cell and found.setdefault(_key(cell), split) != split:
                raise table.error(f"{quote(cell)} is in two splits. Delete one.", row, column)
    if absent := sorted(set(found) - set(files)):
        warn(table.path, f"no labelled slide is called {listing(absent, _MOST_LISTED)}.")
    if unlisted := sorted(set(files) - set(found)):
        warn(table.path, f"in no split are {listing(unlisted, _MOST_LISTED)}.")
    return np.array([found.get(key, "") for key in files])
