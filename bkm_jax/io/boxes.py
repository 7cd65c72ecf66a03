"""A table of boxes around the objects in training images."""

from pathlib import Path

import numpy as np

from bkm_jax.io.errors import quote
from bkm_jax.io.numbers import number_matrix
from bkm_jax.io.source import open_source
from bkm_jax.io.table import name_key
from bkm_jax.io.tabular import read_table

_COLUMNS = ("image", "x0", "y0", "x1", "y1")


def read_boxes(path: Path, images: list[Path]) -> list[np.ndarray | None]:
    """Return the rows of x0, y0, x1, y1 for each image, or None if the table does not list it.

    An image is named by its path from the table's folder, or by as much of its end as is unique.
    """
    table = read_table(open_source(path, None), lambda name: name_key(name) in _COLUMNS, None)
    column, *corners = map(table.find, _COLUMNS)
    boxes, (codes, names) = (
        number_matrix(table, corners, None, may_lack=False),
        table.factorize(column),
    )
    by_name: dict[str, list[int]] = {}
    for number, image in enumerate(images):
        by_name.setdefault(image.name, []).append(number)
    found: list[np.ndarray | None] = [None] * len(images)
    for code, name in enumerate(names):
        own = Path(name.replace("\\", "/"))
        alike = [(at, images[at].resolve()) for at in by_name.get(own.name, ())]
        matches = [at for at, image in alike if image == (path.parent / own).resolve()]
        matches = matches or [
            at for at, image in alike if image.parts[-len(own.parts) :] == own.parts
        ]
        if len(matches) > 1:
            problem = f"several images are called {quote(name)}. Put its folder before the name."
            raise table.error(problem, int(np.argmax(codes == code)), column)
        if matches:
            found[matches[0]] = boxes[codes == code]
    if all(own is None for own in found):
        raise table.error("no training image is listed here. Check the column 'image'.")
    return found
