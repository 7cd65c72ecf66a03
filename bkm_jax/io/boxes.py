"""Reads a table of boxes around the objects in training images."""

from pathlib import Path

import numpy as np

from bkm_jax.io.errors import quote
from bkm_jax.io.numbers import number_matrix
from bkm_jax.io.source import open_source
from bkm_jax.io.table import name_key
from bkm_jax.io.tabular import read_table

_COLUMNS = ("image", "x0", "y0", "x1", "y1")


def read_boxes(path: Path, images: list[Path]) -> list[np.ndarray | None]:
    """Return each image's (boxes, 4) array of x0, y0, x1, y1, or None if it is not listed.

    The table names an image by its path from the table's folder, or by any unique end of its path.
    """
    table = read_table(open_source(path, None), lambda name: name_key(name) in _COLUMNS, None)
    column, *corners = map(table.find, _COLUMNS)
    boxes = number_matrix(table, corners, None, allow_missing=False)
    codes, names = table.factorize(column)
    by_name: dict[str, list[int]] = {}
    for number, image in enumerate(images):
        by_name.setdefault(image.name, []).append(number)
    by_image: list[np.ndarray | None] = [None] * len(images)
    for code, name in enumerate(names):
        listed = Path(name.replace("\\", "/"))
        same_name = [(index, images[index].resolve()) for index in by_name.get(listed.name, ())]
        matches = [index for index, image in same_name if image == (path.parent / listed).resolve()]
        matches = matches or [
            index for index, image in same_name if image.parts[-len(listed.parts) :] == listed.parts
        ]
        if len(matches) > 1:
            problem = f"several images are called {quote(name)}. Put its folder before the name."
            raise table.error(problem, int(np.argmax(codes == code)), column)
        if matches:
            by_image[matches[0]] = boxes[codes == code]
    if all(image_boxes is None for image_boxes in by_image):
        raise table.error("no training image is listed here. Check the column 'image'.")
    return by_image
