"""The data format of the paper's authors: bag sizes first, then one line an instance."""

import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import numpy as np

from bkm_jax.io.errors import DataFileError, quote
from bkm_jax.io.source import Source
from bkm_jax.io.table import Table, column_of

Lines = Iterator[tuple[int, str]]

_COUNT = "0*([1-9][0-9]{0,11})"


def recognises(text: bytes) -> bool:
    """Say whether the text begins with the count of documents."""
    return re.match(rb"(?i)\s*(```.*\s*)?number\s+of\s+documents\s*:", text) is not None


def read(source: Source, text: bytes) -> Table:
    """Parse the file. Captions 0 (some positives) and 1 (all positive) make a positive bag."""
    path = source.path
    numbered = enumerate((line.decode().strip() for line in BytesIO(text)), 1)
    lines = ((number, line) for number, line in numbered if line and not line.startswith("```"))
    count = int(
        _expect(path, lines, f"number of documents ?: ?{_COUNT}", "a count of documents")[1]
    )
    width = int(
        _expect(path, lines, f"number of features ?: ?{_COUNT}", "'Number of features: N'")[1]
    )
    _expect(path, lines, "documents ?:", "'Documents:'")
    wanted = f"one of the {count} documents, as a caption (0, 1 or 2) and a size above 0"
    documents = [_expect(path, lines, f"([012]) {_COUNT}", wanted) for _ in range(count)]
    _expect(path, lines, "data points ?:", f"'Data points:' after {count} documents")
    captions, sizes = np.array([document.groups() for document in documents], np.int64).T

    points = list(lines)
    if len(points) != sizes.sum():
        raise DataFileError(
            path,
            f"the documents' sizes add up to {sizes.sum()}, but there are {len(points)} data "
            "points. Correct the sizes, or copy the file again.",
            points[min(sizes.sum(), len(points) - 1)][0] if points else None,
        )
    values = _values(path, points, width)
    numbers = np.array([number for number, _ in points])
    if (odd := ~np.isin(values[:, 0], [0, 1, 2])).any():
        problem = "a data point must begin with 1 (positive), 2 (negative) or 0 (not known)."
        raise DataFileError(path, problem, int(numbers[odd.argmax()]))
    caption = np.repeat(captions, sizes)
    # A caption of 1 or 2 speaks for the instances that have no label of their own.
    known = np.where(values[:, 0] == 0, caption, values[:, 0]).astype(int)
    columns = {
        "bag": np.repeat(np.arange(count), sizes),
        "label": (caption != 2).astype(int),
        "instance_label": np.array([np.nan, 1, 0])[known],
        "proportion": np.where(caption == 1, 1.0, np.nan),
    }
    return Table(
        path,
        list(columns),
        list(map(column_of, columns.values())),
        numbers,
        roles={role: j for j, role in enumerate(columns)},
        matrix=values[:, 1:],
    )


def _expect(path: Path, lines: Lines, pattern: str, wanted: str) -> re.Match[str]:
    number, line = next(lines, (None, ""))
    if match := re.fullmatch(pattern, " ".join(line.split()), re.IGNORECASE):
        return match
    found = quote(line) if line else "the end of the file"
    raise DataFileError(path, f"expected {wanted}, but found {found}. Correct the file.", number)


def _values(path: Path, points: list[tuple[int, str]], width: int) -> np.ndarray:
    if (values := _load([line for _, line in points], width + 1)) is not None:
        return values
    # Only a faulty file is gone through line by line.
    number, line = next(point for point in points if _load([point[1]], width + 1) is None)
    for j, cell in enumerate(cells := line.split()):
        if _load([cell], 1) is None:
            problem = f"{quote(cell)} is not a number. Write a plain one, such as -1.5."
            raise DataFileError(path, problem, number, f"column{j}" if j else "instance_label")
    problem = f"found {len(cells)} values, not a label and {width} features. Correct the line."
    raise DataFileError(path, problem, number)


def _load(lines: list[str], width: int) -> np.ndarray | None:
    try:
        values = np.loadtxt(lines, ndmin=2, comments=None)
    except ValueError:
        return None
    return values if values.shape == (len(lines), width) else None
