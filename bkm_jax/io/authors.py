"""Reads the format of the paper's authors: the bags' sizes, then a line for each instance.

It calls a bag a document, an instance a data point, and a bag's label its caption.
"""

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
    expected = f"one of the {count} documents, as a caption (0, 1 or 2) and a size above 0"
    documents = [_expect(path, lines, f"([012]) {_COUNT}", expected) for _ in range(count)]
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
    line_numbers = np.array([number for number, _ in points])
    if (is_invalid := ~np.isin(values[:, 0], [0, 1, 2])).any():
        problem = "a data point must begin with 1 (positive), 2 (negative) or 0 (not known)."
        raise DataFileError(path, problem, int(line_numbers[is_invalid.argmax()]))
    caption = np.repeat(captions, sizes)
    # A caption of 1 (all positive) or 2 (all negative) also labels the unlabelled instances.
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
        line_numbers,
        roles={role: j for j, role in enumerate(columns)},
        matrix=values[:, 1:],
    )


def _expect(path: Path, lines: Lines, pattern: str, expected: str) -> re.Match[str]:
    """Match the next line against `pattern`, or raise an error that says what was `expected`."""
    number, line = next(lines, (None, ""))
    if match := re.fullmatch(pattern, " ".join(line.split()), re.IGNORECASE):
        return match
    actual = quote(line) if line else "the end of the file"
    raise DataFileError(path, f"expected {expected}, but found {actual}. Correct the file.", number)


def _values(path: Path, points: list[tuple[int, str]], width: int) -> np.ndarray:
    """Parse the data points into a (points, 1 + width) matrix whose first column is the label."""
    if (values := _load([line for _, line in points], width + 1)) is not None:
        return values
    # Parsing line by line is slow, so it is done only to locate a fault.
    number, line = next(point for point in points if _load([point[1]], width + 1) is None)
    for j, cell in enumerate(cells := line.split()):
        if _load([cell], 1) is None:
            problem = f"{quote(cell)} is not a number. Write a plain one, such as -1.5."
            raise DataFileError(path, problem, number, f"column{j}" if j else "instance_label")
    problem = f"found {len(cells)} values, not a label and {width} features. Correct the line."
    raise DataFileError(path, problem, number)


def _load(lines: list[str], width: int) -> np.ndarray | None:
    """Parse lines of `width` numbers each, or return None if any line is not of that form."""
    try:
        values = np.loadtxt(lines, ndmin=2, comments=None)
    except ValueError:
        return None
    return values if values.shape == (len(lines), width) else None
