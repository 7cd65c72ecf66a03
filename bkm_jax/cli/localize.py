"""`bkm localize`."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image

from bkm_jax.cli.batch import run_batch
from bkm_jax.cli.data import read_dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.outputs import batch_targets
from bkm_jax.cli.predict import load_for_use
from bkm_jax.cli.settings import is_recognizer
from bkm_jax.io.atomic import atomic_write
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

    def draw(image: Path) -> tuple[Image.Image, np.ndarray]:
        probabilities = model.localize(image, crf=crf)
        return _overlay(image, probabilities), probabilities >= threshold

    targets = batch_targets(images, output, _ENDINGS, [model_path, *listed])
    run_batch(targets, draw, _write, ("image", "overlay", "mask", "object_share"))


def _write(drawn: tuple[Image.Image, np.ndarray], *targets: Path) -> float:
    overlay, mask = drawn
    for target, picture in zip(targets, (overlay, Image.fromarray(mask).convert("L")), strict=True):
        with atomic_write(target) as file:
            picture.save(file, "PNG", compress_level=3)
    return mask.mean()


def _overlay(image: Path, probabilities: np.ndarray) -> Image.Image:
    """Tint a grey copy of the image by probability."""
    grey = Image.fromarray(load_image(image)).convert("L").convert("RGB")
    levels = Image.fromarray((probabilities * 255).astype(np.uint8))
    levels.putpalette(matplotlib.colormaps["viridis"](np.arange(256), bytes=True)[:, :3].tobytes())
    return Image.blend(grey, levels.convert("RGB"), 0.55)
