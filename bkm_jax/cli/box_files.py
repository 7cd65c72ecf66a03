"""The boxes of a batch of images, as CSV and as COCO JSON."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io.atomic import atomic_write, write_csv
from bkm_jax.io.source import readable


class BoxFiles:
    """Gathers boxes image by image. An image with none is still listed in the JSON."""

    def __init__(self, folder: Path, classes: list[str]) -> None:
        self.paths = folder / "boxes.csv", folder / "boxes.json"
        self._classes = classes
        self._images: list[dict[str, Any]] = []
        self._rows: list[tuple[Any, ...]] = []

    def add(self, image: Path, shape: tuple[int, ...], boxes: list[np.ndarray]) -> None:
        """Note an image's boxes, which come as one array a class."""
        size = {"height": shape[0], "width": shape[1]}
        self._images.append({"id": len(self._images) + 1, "file_name": readable(image)} | size)
        for number, own in enumerate(boxes, 1):
            for *corners, score in own.tolist():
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
            "categories": [{"id": at, "name": name} for at, name in enumerate(self._classes, 1)],
            "annotations": [{"id": at} | _annotation(*row) for at, row in enumerate(self._rows, 1)],
        }
        with atomic_write(self.paths[1], "w") as file:
            json.dump(coco, file)


def _annotation(
    image: int, category: int, x0: int, y0: int, x1: int, y1: int, score: float
) -> dict[str, Any]:
    box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "score": score}
    return {"image_id": image, "category_id": category, "iscrowd": 0} | box
