"""The ids that a COCO ground truth gives to some images and classes."""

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
            categories = {str(one["name"]): one["id"] for one in truth["categories"]}
            for one in truth["images"]:
                parts = re.split(r"[/\\]", one["file_name"])
                by_name.setdefault(parts[-1], []).append((parts, one["id"]))
        found = {image: _image_id(path, image, by_name.get(image.name, [])) for image in images}
        if len(set(found.values())) < len(found):
            raise DataFileError(
                path, "two images have the name of one here. List their folders too."
            )
        if len(classes) == len(categories) == 1:
            return cls(found, [*categories.values()])
        names = match(classes, categories, are_files=False)
        if strangers := [name for name in classes if name not in names]:
            problem = f"no category is called {listing(strangers)}, only {listing([*categories])}. "
            raise DataFileError(path, problem + "Name them as the model's classes are named.")
        return cls(found, [categories[names[name]] for name in classes])


def _image_id(path: Path, image: Path, namesakes: list[tuple[list[str], Any]]) -> Any:
    if namesakes[1:]:
        namesakes = [one for one in namesakes if list(image.parts[-len(one[0]) :]) == one[0]]
    if len(namesakes) != 1:
        problem = f"no one image here is {quote(image.name)}. Add it, or leave that image out."
        raise DataFileError(path, problem)
    return namesakes[0][1]
