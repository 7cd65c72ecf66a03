"""Download the image sets that have an official address, and lay them out as tasks.

    python -m experiments.download [SET ...]

They go to `images/` in BKM_DATA. They are research data: credit their makers, and do not pass
them on. A task's table is written once all its sets are there, and an existing one is kept.
"""

import argparse
import hashlib
import io
import re
import shutil
import tarfile
import urllib.request
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from bkm_jax.io.atomic import atomic_write, write_csv
from experiments.data import data_dir
from experiments.image_tasks import GRAZ, TASKS
from experiments.runner import parse_with_parts


class Source(NamedTuple):
    url: str
    md5: str | None
    pattern: str = r"\.jpg$"
    """Finds the set's images among the archive's paths."""


_CALTECH = "https://data.caltech.edu/records"
_VGG = "http://www.robots.ox.ac.uk/~vgg/data"
_UIUC = "http://host.robots.ox.ac.uk/pascal/VOC/download/uiuc.tar.gz"
_GRAZ = "http://lear.inrialpes.fr/people/marszalek/data/ig02/ig02-v1.0"
_GRAZ_FILES = r"\.(image|mask\.\d+)\.png$"

SOURCES = {
    "airplanes": Source(f"{_VGG}/airplanes_side/airplanes_side.tar", None),
    "background": Source(f"{_VGG}/background/background.tar", None),
    "motorbikes": Source(
        f"{_CALTECH}/pxb2q-1e144/files/motorbikes_side.zip", "ac51dc40c8df085c6663f38307685079"
    ),
    "faces": Source(f"{_CALTECH}/6rjah-hdv18/files/faces.tar", "a6e5b794952e362560dba0cb6601307d"),
    "wildcats": Source(
        f"{_CALTECH}/mzrjq-6wc02/files/caltech-101.zip",
        "3138e1922a9193bfa496528edbbc45d0",
        r"/Leopards/.*\.jpg$",
    ),
    "cars_rear": Source(
        f"{_CALTECH}/dvx6b-vsc46/files/Cars_2001.zip", "e68efb9197ed6a9bc94ce46c79378d29"
    ),
    "cars_side": Source(_UIUC, "716c6078f57839bb440967fa74116da3", r"/test-\d+\.(png|pgm)$"),
    "cars_side_crops": Source(_UIUC, "716c6078f57839bb440967fa74116da3", r"/pos-\d+\.(png|pgm)$"),
    "graz_bikes": Source(f"{_GRAZ}-bikes.zip", "13266fdf968176fa3aebdd439184254f", _GRAZ_FILES),
    "graz_cars": Source(f"{_GRAZ}-cars.zip", "34de933832755ee009c6f0e9d9c6426e", _GRAZ_FILES),
    "graz_people": Source(f"{_GRAZ}-people.zip", "f80d8d21f018197979c72b977986fd2f", _GRAZ_FILES),
}


def fetch(source: Source, folder: Path) -> Path:
    """Return the source's archive, downloading it unless it is in `folder` already."""
    path = folder / PurePosixPath(source.url).name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with (
                urllib.request.urlopen(source.url, timeout=60) as reply,
                atomic_write(path) as file,
            ):
                shutil.copyfileobj(reply, file)
        except OSError as error:
            raise ValueError(f"{source.url}: {error}. Put a copy at {path}.") from error
    with open(path, "rb") as file:
        if source.md5 not in (None, hashlib.file_digest(file, "md5").hexdigest()):
            raise ValueError(f"{path} does not have the MD5 sum {source.md5}. Delete it and retry.")
    return path


def members(file: IO[bytes], name: str) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each file in a zip or tar, and in the archives within it."""
    if PurePosixPath(name).name.startswith("."):  # macOS leaves a ._ twin beside each file.
        return
    if name.endswith(".zip"):
        with zipfile.ZipFile(file) as zipped:
            for entry in zipped.namelist():
                yield from members(io.BytesIO(zipped.read(entry)), entry)
    elif name.endswith((".tar", ".tar.gz")):
        with tarfile.open(fileobj=file) as tarred:
            for item in tarred:
                if item.isfile() and (content := tarred.extractfile(item)):
                    yield from members(content, item.name)
    else:
        yield f"/{name}", file.read()


def unpack(archive: Path, pattern: str, folder: Path) -> None:
    """Put a set's images in `folder`, numbered in order, and each one's joined masks beside it."""
    images, masks = {}, defaultdict(list)
    with open(archive, "rb") as file:
        for name, content in members(file, archive.name):
            if re.search(pattern, name, re.IGNORECASE):
                owner = re.sub(r"\.mask\.\d+\.", ".image.", name)
                if owner == name:
                    images[name] = content
                else:
                    masks[owner].append(content)
    if not images:
        raise ValueError(f"{archive} holds no file like {pattern}. Fill {folder} by hand.")
    # Numbers, unlike the archive's own names, can neither clash nor leave the folder.
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(sorted(images), start=1):
        (partial / f"{number:04}{PurePosixPath(name).suffix}").write_bytes(images[name])
        if masks[name]:
            # One mask an object: black around it, and coloured on it.
            parts = [np.asarray(Image.open(io.BytesIO(m)).convert("RGB")) for m in masks[name]]
            _mask_folder(folder).mkdir(exist_ok=True)
            Image.fromarray(np.any(parts, axis=(0, 3))).save(
                _mask_folder(folder) / f"{number:04}.png"
            )
    partial.rename(folder)


def write_task(root: Path, task: str) -> None:
    """Write a task's table, unless it exists or one of its sets is missing."""
    negatives = ["cars_rear_background" if task == "cars_rear" else "background"]
    if task in GRAZ:
        negatives = [other for other in GRAZ if other != task]
    names = [task, *["cars_side_crops"] * (task == "cars_side"), *negatives]
    if (root / f"{task}.task.csv").exists():
        return
    if missing := [name for name in names if not (root / name).is_dir()]:
        print(f"No table for {task} yet: it needs {', '.join(missing)}.")
        return
    rows = []
    for name in names:
        paths = sorted(path for path in (root / name).iterdir() if not path.name.startswith("."))
        for index, path in enumerate(paths):
            # The rear views are runs of near-identical frames, which alternating would leak.
            is_test = 2 * index >= len(paths) if task == "cars_rear" else index % 2
            is_crop, mask = name.endswith("_crops"), _mask_folder(Path(name)) / f"{path.stem}.png"
            rows.append(
                {
                    "image": f"{name}/{path.name}",
                    "label": int(name not in negatives),
                    "split": "test" if is_test and not is_crop else "train",
                    "mask": mask.as_posix() if name == task and (root / mask).exists() else "",
                    "all_object": int(is_crop),
                }
            )
    write_csv(root / f"{task}.task.csv", {key: [row[key] for row in rows] for key in rows[0]})


def _mask_folder(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}_masks")


def main(arguments: list[str] | None = None) -> None:
    options = parse_with_parts(argparse.ArgumentParser(description=__doc__), SOURCES, arguments)
    root, problems = data_dir() / "images", []
    for name in options.parts:
        if not (root / name).exists():
            print(f"Getting {name}", flush=True)
            try:
                archive = fetch(SOURCES[name], data_dir() / "downloads")
                unpack(archive, SOURCES[name].pattern, root / name)
            except (ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
                problems.append(f"{name}: {error}")
    for task in TASKS:
        write_task(root, task)
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
