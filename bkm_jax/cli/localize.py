"""`bkm localize`."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bkm_jax.cli.batch import run_batch
from bkm_jax.cli.box_files import BoxFiles
from bkm_jax.cli.coco import CocoIds
from bkm_jax.cli.data import read_dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.outputs import batch_targets, check_output, folder_names
from bkm_jax.cli.predict import load_for_use, temporary_feature_cache
from bkm_jax.cli.settings import has_several, is_recognizer
from bkm_jax.io.atomic import atomic_write
from bkm_jax.vision.boxes import find_boxes
from bkm_jax.vision.overlay import overlay

# Each image's two outputs are named by its stem and these.
_ENDINGS = ("_overlay.png", "_mask.png")


def run_localize(
    model_path: Path,
    paths: list[Path],
    output: Path,
    crf: bool,
    threshold: float,
    ground_truth: Path | None,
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
    images = [image for data in datasets for image in data.split("test").items]
    images = list(dict.fromkeys(image.absolute() for image in images if image not in earlier))
    if clash := [path for path in paths if path.is_dir() and path.resolve() == output.resolve()]:
        raise ValueError(
            f"{clash[0]} holds the images, which could be overwritten. Give -o another."
        )
    listed = [file for data in datasets for file in data.files if file not in earlier]
    listed += [ground_truth] if ground_truth else []

    several = has_several(model)
    classes = list(map(str, model.classes_)) if several else [str(model.pos_label_)]
    folders = [output / name for name in folder_names(classes)] if several else [output]
    targets = [batch_targets(images, folder, _ENDINGS, [model_path, *listed]) for folder in folders]
    box_files = BoxFiles(
        output, classes, CocoIds.of(ground_truth, images, classes) if ground_truth else None
    )
    for path in box_files.paths:
        check_output(path, model_path, *listed)

    def predict(image: Path) -> tuple[np.ndarray, str]:
        """Return the (height, width, classes) probabilities, and the image's predicted class."""
        return np.atleast_3d(model.localize(image, crf)), str(model.predict([image])[0])

    def write(image: Path, result: tuple[np.ndarray, str]) -> list[tuple[Any, ...]]:
        maps, predicted = result
        rows, boxes = [], []
        for name, files, values in zip(classes, targets, np.moveaxis(maps, 2, 0), strict=True):
            overlay_path, mask_path = files[image]
            mask = values >= threshold
            _save(overlay_path, overlay(image, values, threshold))
            _save(mask_path, Image.fromarray(mask).convert("L"))
            # Only the class that the image is predicted to have keeps its boxes.
            class_boxes = find_boxes(values, threshold)
            boxes.append(class_boxes if name == predicted else class_boxes[:0])
            rows.append((overlay_path, mask_path, mask.mean(), len(boxes[-1]), name))
        box_files.add(image, maps.shape, boxes)
        return rows

    columns = "image", "overlay", "mask", "object_share", "boxes", "class"
    with temporary_feature_cache(model):
        run_batch(images, predict, write, columns, box_files.write)


def _save(target: Path, picture: Image.Image) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        picture.save(file, "PNG", compress_level=3)
