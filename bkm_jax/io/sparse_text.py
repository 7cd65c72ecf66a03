"""Reads sparse text: `index:value` pairs after `instance:bag:label` or `label qid:bag`.

The first form is Andrews's, and the second is svmlight's.
"""

import re
from io import BytesIO

import numpy as np
from scipy.sparse import csr_array

from bkm_jax.io.errors import DataFileError, quote
from bkm_jax.io.source import Source
from bkm_jax.io.table import Table, column_of

_SKIPPED = rb"(?:\s++|#[^\n]*+|```.*+)*+"
_ANDREWS = re.compile(_SKIPPED + rb"\d+:[^\s:,;]+:[-+]?[\d.?]+(\s+\d+:|[ \t]*(\n|$))")
_SVMLIGHT = re.compile(_SKIPPED + rb"[-+]?[\d.]+[ \t]+(qid:\S+|\d+:[-+.\d]\S*[ \t]*(\d+:|#|\n|$))")
_PAIRS = re.compile(r"(?:[0-9]{1,15}:[^\s:_]++\s*+)*+")
# Rows. A matrix that stays sparse is held to the size limit as if only this many were dense. That
# admits a large file, but still refuses an absurdly high index.
_SIZE_CHECK_ROWS = 64


def recognises(text: bytes) -> bool:
    """Say whether the first line that is not a comment has either form of sparse text."""
    return bool(_ANDREWS.match(text) or _SVMLIGHT.match(text))


def read(source: Source, text: bytes, keep_sparse: bool) -> Table:
    """Parse the lines into a matrix, as wide as the largest index."""
    lines, bags, labels, entries, width = [], [], [], [], 0
    is_svmlight = not _ANDREWS.match(text)
    num_prefixes = 2 if is_svmlight else 1
    # scikit-learn counts svmlight's features from 0, and the original from 1.
    first_index = 0 if is_svmlight and re.search(rb"(?m)^[^#\n]*?[ \t]0:", text) else 1
    for number, raw in enumerate(BytesIO(text), 1):
        parts = raw.decode().partition("#")[0].split(maxsplit=num_prefixes)
        if not parts or parts[0].startswith("```"):
            continue
        bag, label = _bag_and_label(source, number, parts, is_svmlight)
        indices, values = _pairs(source, number, "".join(parts[num_prefixes:]), first_index)
        lines.append(number)
        bags.append(bag)
        labels.append(label)
        entries.append((indices, values))
        width = max(width, int(indices.max(initial=0)))
        dense_rows = min(len(lines), _SIZE_CHECK_ROWS) if keep_sparse else len(lines)
        source.check_size(8 * width * dense_rows, number)
    columns, cells = map(np.concatenate, zip(*entries, strict=True))
    starts = np.cumsum([0, *(len(row_indices) for row_indices, _ in entries)])
    matrix = csr_array((cells, columns - 1, starts), shape=(len(lines), width))
    return Table(
        source.path,
        ["bag", "label"],
        [column_of(bags), column_of(labels)],
        np.array(lines),
        roles={"bag": 0, "label": 1},
        matrix=matrix if keep_sparse else matrix.toarray(),
    )


def _bag_and_label(
    source: Source, number: int, parts: list[str], is_svmlight: bool
) -> tuple[str, str]:
    """Return a line's bag and label."""
    if is_svmlight:
        if len(parts) > 1 and parts[1].startswith("qid:"):
            return parts[1].removeprefix("qid:"), parts[0]
        problem = "this line of svmlight names no bag. Put one after the label, as in '1 qid:7'."
    elif len(head := parts[0].split(":")) == 3:
        return head[1], head[2]
    else:
        problem = f"{quote(parts[0])} is not instance:bag:label. Begin as in '0:0:1'."
    raise DataFileError(source.path, problem, number)


def _pairs(
    source: Source, number: int, text: str, first_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a line's feature indices, counted from 1, and their values."""
    if (flat := _numbers(text)) is None:
        bad = next((pair for pair in text.split() if _numbers(pair) is None), text)
        problem = f"{quote(bad)} is not index:value. Write it as in '3:0.25'."
        raise DataFileError(source.path, problem, number)
    indices = flat[::2].astype(np.int64) + 1 - first_index
    if (np.diff(np.sort(indices), prepend=0) == 0).any():
        problem = "a feature's index is 0 or comes twice. Number the features from 1."
        raise DataFileError(source.path, problem, number)
    return indices, flat[1::2]


def _numbers(text: str) -> np.ndarray | None:
    """Parse `index:value` pairs into one flat array, or return None if any is malformed."""
    try:
        return np.array(text.replace(":", " ").split(), float) if _PAIRS.fullmatch(text) else None
    except ValueError:
        return None
