"""The boxes of a batch of images, as CSV, as a COCO data set and as a COCO list of results."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.cli.coco import CocoIds
from bkm_jax.io.atomic import atomic_write, write_csv
from bkm_jax.io.source import readable


class BoxFiles:
    """Gathers boxes image by image. An image with none is still listed in the JSON."""

    def __init__(self, folder: Path, classes: list[str], ids: CocoIds | None = None) -> None:
        """results.json takes the `ids` of a ground truth, or else the same ids as boxes.json."""
        self.paths = folder / "boxes.csv", folder / "boxes.json", folder / "results.json"
        self._classes, self._ids = classes, ids
        self._files: list[Path] = []
        self._images: list[dict[str, Any]] = []
        # A row is (image, class, x0, y0, x1, y1, score), with images and classes counted from 1.
        self._rows: list[tuple[Any, ...]] = []

    def add(self, image: Path, shape: tuple[int, ...], boxes: list[np.ndarray]) -> None:
        """Note an image's boxes, which come as one array a class."""
        self._files.append(image)
        size = {"height": shape[0], "width": shape[1]}
        self._images.append({"id": len(self._images) + 1, "file_name": readable(image)} | size)
        for number, class_boxes in enumerate(boxes, 1):
            for *corners, score in class_boxes.tolist():
                self._rows.append((len(self._images), number, *map(int, corners), round(score, 4)))

    def write(self) -> None:
        rows = [
            (self._images[image - 1]["file_name"], self._classes[number - 1], *rest)
            for image, number, *rest in self._rows
        ]
        columns = ["image", "class", "x0", "y0", "x1", "y1", "score"]
        write_csv(self.paths[0], pd.DataFrame(rows, columns=columns))
        coco = {
            "info": {},
            "images": self._images,
            "categories": [{"id": i, "name": name} for i, name in enumerate(self._classes, 1)],
            "annotations": [{"id": i} | _annotation(*row) for i, row in enumerate(self._rows, 1)],
        }
        results = [_annotation(*self._ids_of(*row[:2]), *row[2:]) for row in self._rows]
        for path, content in zip(self.paths[1:], (coco, results), strict=True):
            with atomic_write(path, "w") as file:
                json.dump(content, file)

    def _ids_of(self, image: int, category: int) -> tuple[Any, Any]:
        """Return the ids in results.json of an image and a class, given their numbers."""
        if self._ids is None:
            return image, category
        return self._ids.images[self._files[image - 1]], self._ids.categories[category - 1]


def _annotation(
    image: int, category: int, x0: int, y0: int, x1: int, y1: int, score: float
) -> dict[str, Any]:
    box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "score": score}
    return {"image_id": image, "category_id": category, "iscrowd": 0} | box
