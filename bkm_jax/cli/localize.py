"""`bkm localize`."""

import os
import sys
from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from bkm_jax.cli.data import read_dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.predict import load_for_use
from bkm_jax.cli.settings import is_recognizer
from bkm_jax.io.atomic import atomic_write, write_csv
from bkm_jax.vision.images import load_image

_ENDINGS = ("_overlay.png", "_mask.png")


def run_localize(
    model_path: Path, paths: list[Path], output: Path, crf: bool, threshold: float
) -> None:
    model = load_for_use(model_path)
    if not is_recognizer(model):
        raise ValueError(f"{model_path} was fitted on bags. Fit a model on images to localize.")
    if output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file. Give -o a folder.")
    datasets = [read_dataset(path, ReadOptions(), True, read_labels=False) for path in paths]
    images = list(
        dict.fromkeys(i.absolute() for data in datasets for i in data.split("test").items)
    )
    # An earlier run may have written into the folder that is being read.
    images = [
        i for i in images if not (i.name.endswith(_ENDINGS) and output.absolute() in i.parents)
    ]
    if clash := [path for path in paths if path.is_dir() and path.resolve() == output.resolve()]:
        raise ValueError(
            f"{clash[0]} holds the images, which could be overwritten. Give -o another."
        )
    rows, failures = [], 0
    for image, stem in zip(
        tqdm(images, "Images", unit="image", delay=1), _stems(images), strict=True
    ):
        try:
            probabilities = model.localize(image, crf=crf)
        except (ValueError, OSError) as error:
            tqdm.write(f"Skipped: {error}", file=sys.stderr)
            failures += 1
            continue
        mask = probabilities >= threshold
        targets = [output / f"{stem}{ending}" for ending in _ENDINGS]
        targets[0].parent.mkdir(parents=True, exist_ok=True)
        pictures = _overlay(image, probabilities), Image.fromarray(mask).convert("L")
        for target, picture in zip(targets, pictures, strict=True):
            with atomic_write(target) as file:
                picture.save(file, "PNG", compress_level=3)
        rows.append((image, *targets, mask.mean()))
    names = "image", "overlay", "mask", "object_share"
    write_csv(sys.stdout, {name: [row[at] for row in rows] for at, name in enumerate(names)})
    if failures:
        raise ValueError(
            f"{failures} of {len(images)} images could not be read; the rest are done."
        )


def _stems(images: list[Path]) -> list[str]:
    """Name each image's outputs, with its subfolder, and its extension if two would collide."""
    if not images:
        return []
    root = os.path.commonpath([os.path.abspath(image.parent) for image in images])
    relative = [Path(os.path.relpath(image, root)) for image in images]
    counts = Counter(str(path.with_suffix("")).casefold() for path in relative)
    stems = [str(path.with_suffix("")) for path in relative]
    return [
        s if counts[s.casefold()] == 1 else str(p) for s, p in zip(stems, relative, strict=True)
    ]


def _overlay(image: Path, probabilities: np.ndarray) -> Image.Image:
    """Tint a grey copy of the image by probability."""
    grey = Image.fromarray(load_image(image)).convert("L").convert("RGB")
    levels = Image.fromarray((probabilities * 255).astype(np.uint8))
    levels.putpalette(matplotlib.colormaps["viridis"](np.arange(256), bytes=True)[:, :3].tobytes())
    return Image.blend(grey, levels.convert("RGB"), 0.55)
