"""The ids that a COCO ground truth gives to a batch's images and a model's classes."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from bkm_jax.io.errors import DataFileError, library_errors, listing, quote
from bkm_jax.io.keys import match


class CocoIds(NamedTuple):
    """An id for each image, and one for each of a model's classes in turn."""

    images: dict[Path, Any]
    categories: list[Any]

    @classmethod
    def of(cls, path: Path, images: list[Path], classes: list[str]) -> "CocoIds":
        """Match images by the ends of their paths, and classes by name."""
        by_name: dict[str, list[tuple[list[str], Any]]] = {}
        with library_errors(path, "COCO"):
            truth = json.loads(path.read_bytes())
            categories = {str(entry["name"]): entry["id"] for entry in truth["categories"]}
            for entry in truth["images"]:
                parts = re.split(r"[/\\]", entry["file_name"])
                by_name.setdefault(parts[-1], []).append((parts, entry["id"]))
        ids = {image: _image_id(path, image, by_name.get(image.name, [])) for image in images}
        if len(set(ids.values())) < len(ids):
            raise DataFileError(
                path, "two images have the name of one here. List their folders too."
            )
        if len(classes) == len(categories) == 1:
            return cls(ids, [*categories.values()])
        names = match(classes, categories, are_files=False)
        if unknown := [name for name in classes if name not in names]:
            problem = f"no category is called {listing(unknown)}, only {listing([*categories])}. "
            raise DataFileError(path, problem + "Name them as the model's classes are named.")
        return cls(ids, [categories[names[name]] for name in classes])


def _image_id(path: Path, image: Path, candidates: list[tuple[list[str], Any]]) -> Any:
    """Return an image's id, given the path parts and id of each entry with its file name."""
    if len(candidates) > 1:
        candidates = [
            (parts, id) for parts, id in candidates if list(image.parts[-len(parts) :]) == parts
        ]
    if len(candidates) != 1:
        problem = f"no one image here is {quote(image.name)}. Add it, or leave that image out."
        raise DataFileError(path, problem)
    return candidates[0][1]
