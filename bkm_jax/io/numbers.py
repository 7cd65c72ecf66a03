"""Converts cells to numbers, under one decimal mark for the whole file."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from bkm_jax.io.errors import DataFileError, quote, warn
from bkm_jax.io.grammar import (
    MISSING_PATTERN,
    NUMBER_PATTERNS,
    THOUSANDS_SEPARATORS,
    decimal_marks,
    is_missing,
)
from bkm_jax.io.table import Table

# An amount with a unit, a currency or accountants' signs was meant as a number.
_AMOUNT = r"^[$€£(<>~]? ?[-+]?[\p{Nd}.,]*\p{Nd} ?(%|[$€£)-]|[\pL°/]{1,4})?$"
_MARK_NAMES = {".": "point", ",": "comma"}
# Columns. Writing one column at a time would miss the processor's cache on every row.
_BLOCK_COLUMNS = 16
# Cells of a column. These nearly always settle the decimal mark, which saves a pass over the rest.
_DECIMAL_SAMPLE_CELLS = 2000


def holds_numbers(table: Table, column: int) -> bool:
    """Say whether a column was meant as numbers, even if some of its cells are not."""
    if _is_typed(table.columns[column]):
        return True
    cells = table.text(column)
    for part in (cells[:1], cells):
        if any(_matches(part, grammar).any() for grammar in NUMBER_PATTERNS.values()):
            return True
    return _truth_values(cells) is not None or bool(_matches(cells, _AMOUNT).all())


def number_matrix(
    table: Table, columns: list[int], decimal: str | None, allow_missing: bool = True
) -> np.ndarray:
    """Convert columns to a (rows, columns) matrix, or raise an error at the first bad cell.

    Missing values become NaN if `allow_missing`. The matrix is float32 if every column is stored
    so, and otherwise float64.
    """
    is_float32 = all(table.columns[j].type == pa.float32() for j in columns)
    matrix = np.empty((len(table.lines), len(columns)), np.float32 if is_float32 else np.float64)
    texts = {j: table.text(j) for j in columns if not _is_typed(table.columns[j])}
    decimal = table.decimal or decimal or _choose_decimal(table, texts)
    for k in range(0, len(columns), _BLOCK_COLUMNS):
        block = [
            _parse(texts.pop(j), decimal)
            if j in texts
            else table.columns[j].cast(pa.float64(), safe=False).to_numpy()
            for j in columns[k : k + _BLOCK_COLUMNS]
        ]
        matrix[:, k : k + _BLOCK_COLUMNS] = np.transpose(block)
    is_wrong = ~np.isfinite(matrix)
    if allow_missing:
        for k in np.flatnonzero(is_wrong.any(axis=0)).tolist():
            is_wrong[:, k] &= ~_matches(table.text(columns[k]), MISSING_PATTERN)
    if is_wrong.any():
        row, k = divmod(int(is_wrong.argmax()), len(columns))
        column = columns[k]
        cell = table.text(column)[row].as_py()
        if is_missing(cell):
            problem = f"the value is missing ({quote(cell)}). Fill it in or delete the row"
        elif decimal_marks(cell) not in ("", ".,", decimal):
            problem = (
                f"{quote(cell)} is not a number in a file with a decimal {_MARK_NAMES[decimal]}. "
                "Use one decimal mark throughout"
            )
        else:
            problem = f"{quote(cell)} is not a finite number. Write a plain one, such as -1.5"
        remedy = ", or name the column in `ignore_columns`" if allow_missing else ""
        raise table.error(f"{problem}{remedy}.", row, column)
    check_missing(table, matrix, [table.names[j] for j in columns])
    return matrix


def check_missing(table: Table, matrix: np.ndarray | csr_array, names: list[str]) -> None:
    """Refuse infinite values and rows with every value missing, and warn of other missing ones."""
    if isinstance(matrix, np.ndarray):
        rows, columns = np.nonzero(~np.isfinite(matrix))
    else:
        cells = matrix.tocoo()
        rows, columns = (indices[~np.isfinite(cells.data)] for indices in cells.coords)
    if not len(rows):
        return
    is_empty = (np.bincount(rows)[rows] == len(names)) & (len(names) > 1)
    if (wrong := is_empty | np.isinf(matrix[rows, columns])).any():
        row, column = rows[wrong.argmax()], columns[wrong.argmax()]
        problem = "every value is missing" if is_empty[wrong.argmax()] else "the value is infinite"
        problem += ". Fill it in or delete the row."
        raise DataFileError(table.path, problem, int(table.lines[row]), names[column], table.unit)
    warn(
        table.path,
        f"missing values, {len(rows):,} in all, are read as NaN, and a model takes the median for "
        f"each. The first is on {table.unit} {table.lines[rows[0]]}, column "
        f"{quote(names[columns[0]])}.",
    )


def _is_typed(column: pa.ChunkedArray) -> bool:
    """Say whether a column is stored as numbers or booleans, and so needs no parsing."""
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(column.type) for test in tests)


def _matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy()


def _contains(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    return pc.match_substring(cells, mark).to_numpy()


def _choose_decimal(table: Table, texts: dict[int, pa.ChunkedArray]) -> str:
    """Return the decimal mark that most cells need. Refuse 1,234 if no other cell settles it."""
    # Only between semicolons is a point likely to group thousands.
    ambiguous_marks = ",." if table.delimiter == ";" else ","
    votes = {".": 0, ",": 0}
    ambiguous_cell = None
    if not any(
        _contains(cells, mark).any() for cells in texts.values() for mark in ambiguous_marks
    ):
        return "."
    for j, cells in texts.items():
        # Cells beyond a decisive sample are still checked, when they are parsed.
        for part in (cells[:_DECIMAL_SAMPLE_CELLS], cells):
            point, comma = (_matches(part, NUMBER_PATTERNS[mark]) for mark in ".,")
            votes["."] += int((point & ~comma).sum())
            votes[","] += int((comma & ~point).sum())
            if any(votes.values()):
                break
        else:
            is_ambiguous = point & comma & _matches(cells, f"[{ambiguous_marks}]")
            if ambiguous_cell is None and is_ambiguous.any():
                ambiguous_cell = int(is_ambiguous.argmax()), j
    if ambiguous_cell is not None and not any(votes.values()):
        cell = texts[ambiguous_cell[1]][ambiguous_cell[0]].as_py()
        raise table.error(
            f"the mark in {quote(cell)} could set off decimals or thousands. "
            "Set `decimal` to ',' or '.'.",
            *ambiguous_cell,
        )
    return "," if votes[","] > votes["."] else "."


def _truth_values(cells: pa.ChunkedArray) -> np.ndarray | None:
    """Read a column of True and False, as one-hot encoders write it, or return None for others."""
    if not _matches(cells, "(?i)^(true|false|)$").all() or _matches(cells, "^$").all():
        return None
    return np.where(_matches(cells, "^$"), np.nan, _matches(cells, "^[tT]"))


def _parse(cells: pa.ChunkedArray, decimal: str) -> np.ndarray:
    """Convert text to numbers, with NaN for each cell that is not one."""
    if decimal == "." or not _contains(cells, ".").any():
        try:
            with_points = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
            return with_points.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            pass
    if (truth := _truth_values(cells)) is not None:
        return truth
    cells = pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERNS[decimal]), cells, "nan")
    cells = pc.replace_substring_regex(
        cells, f"{THOUSANDS_SEPARATORS}|[{',' if decimal == '.' else '.'}]", ""
    )
    cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), ",", ".")
    return cells.cast(pa.float64()).to_numpy()
