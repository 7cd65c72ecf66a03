"""`bkm localize`."""

import sys
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from bkm_jax.cli.data import read_dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.outputs import batch_targets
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
    datasets = [read_dataset(path, ReadOptions(), True, read_labels=False) for path in paths]
    # An earlier run may have written into a folder that is being read.
    earlier = {
        image
        for data in datasets
        for image in data.items
        if data.path.is_dir()
        and image.name.endswith(_ENDINGS)
        and output.absolute() in image.absolute().parents
    }
    images = [i for data in datasets for i in data.split("test").items if i not in earlier]
    images = list(dict.fromkeys(image.absolute() for image in images))
    if clash := [path for path in paths if path.is_dir() and path.resolve() == output.resolve()]:
        raise ValueError(
            f"{clash[0]} holds the images, which could be overwritten. Give -o another."
        )
    listed = [file for data in datasets for file in data.files if file not in earlier]
    outputs = batch_targets(images, output, _ENDINGS, [model_path, *listed])
    rows, failures = [], 0
    for image, targets in zip(tqdm(images, "Images", unit="image", delay=1), outputs, strict=True):
        try:
            probabilities = model.localize(image, crf=crf)
        except (ValueError, OSError) as error:
            tqdm.write(f"Skipped: {error}", file=sys.stderr)
            failures += 1
            continue
        mask = probabilities >= threshold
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


def _overlay(image: Path, probabilities: np.ndarray) -> Image.Image:
    """Tint a grey copy of the image by probability."""
    grey = Image.fromarray(load_image(image)).convert("L").convert("RGB")
    levels = Image.fromarray((probabilities * 255).astype(np.uint8))
    levels.putpalette(matplotlib.colormaps["viridis"](np.arange(256), bytes=True)[:, :3].tobytes())
    return Image.blend(grey, levels.convert("RGB"), 0.55)
