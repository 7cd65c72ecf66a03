"""From cells to numbers, under one decimal mark for the whole file."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bkm_jax.io.errors import DataFileError, quote, warn
from bkm_jax.io.grammar import GAP, GRAMMARS, SPACES, decimal_marks, is_missing
from bkm_jax.io.table import Table

# An amount with a unit, a currency or accountants' signs was meant as a number.
_AMOUNT = r"^[$€£(<>~]? ?[-+]?[\p{Nd}.,]*\p{Nd} ?(%|[$€£)-]|[\pL°/]{1,4})?$"
_MARK_NAMES = {".": "point", ",": "comma"}


def holds_numbers(table: Table, column: int) -> bool:
    """Say whether a column was meant as numbers, even if some of its cells are not."""
    if _is_typed(table.columns[column]):
        return True
    cells = table.text(column)
    for part in (cells[:1], cells):
        if any(_matches(part, grammar).any() for grammar in GRAMMARS.values()):
            return True
    return _truth_values(cells) is not None or bool(_matches(cells, _AMOUNT).all())


def number_matrix(
    table: Table, columns: list[int], decimal: str | None, may_lack: bool = True
) -> np.ndarray:
    """Convert columns to numbers, with NaN if they `may_lack` some, or name a cell in the way."""
    single = all(table.columns[j].type == pa.float32() for j in columns)
    matrix = np.empty((len(table.lines), len(columns)), np.float32 if single else np.float64)
    texts = {j: table.text(j) for j in columns if not _is_typed(table.columns[j])}
    decimal = table.decimal or decimal or _choose_decimal(table, texts)
    # Writing one column at a time would miss the processor's cache on every row.
    for k in range(0, len(columns), 16):
        block = [
            _parse(texts.pop(j), decimal)
            if j in texts
            else table.columns[j].cast(pa.float64(), safe=False).to_numpy()
            for j in columns[k : k + 16]
        ]
        matrix[:, k : k + 16] = np.transpose(block)
    is_wrong = ~np.isfinite(matrix)
    for k in np.flatnonzero(is_wrong.any(axis=0)).tolist() if may_lack else ():
        is_wrong[:, k] &= ~_matches(table.text(columns[k]), GAP)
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
        remedy = ", or name the column in `ignore_columns`" * may_lack
        raise table.error(f"{problem}{remedy}.", row, column)
    check_gaps(table, matrix, [table.names[j] for j in columns])
    return matrix


def check_gaps(table: Table, matrix: Any, names: list[str]) -> None:
    """Refuse infinite features and rows that have none, and warn of other missing values."""
    if isinstance(matrix, np.ndarray):
        rows, columns = np.nonzero(~np.isfinite(matrix))
    else:
        cells = matrix.tocoo()
        rows, columns = (places[~np.isfinite(cells.data)] for places in cells.coords)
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
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(column.type) for test in tests)


def _matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy()


def _contains(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    return pc.match_substring(cells, mark).to_numpy()


def _choose_decimal(table: Table, texts: dict[int, pa.ChunkedArray]) -> str:
    """Take the mark that most cells need, and stop if none settles what 1,234 means."""
    # Only between semicolons is a point likely to group thousands.
    doubtful_marks = ",." if table.delimiter == ";" else ","
    votes = {".": 0, ",": 0}
    doubt = None
    if not any(_contains(cells, mark).any() for cells in texts.values() for mark in doubtful_marks):
        return "."
    for j, cells in texts.items():
        # A few thousand cells nearly always settle it, and the rest are checked as they are read.
        for part in (cells[:2000], cells):
            point, comma = (_matches(part, GRAMMARS[mark]) for mark in ".,")
            votes["."] += int((point & ~comma).sum())
            votes[","] += int((comma & ~point).sum())
            if any(votes.values()):
                break
        else:
            either = point & comma & _matches(cells, f"[{doubtful_marks}]")
            if doubt is None and either.any():
                doubt = int(either.argmax()), j
    if doubt is not None and not any(votes.values()):
        cell = texts[doubt[1]][doubt[0]].as_py()
        raise table.error(
            f"the mark in {quote(cell)} could set off decimals or thousands. "
            "Set `decimal` to ',' or '.'.",
            *doubt,
        )
    return "," if votes[","] > votes["."] else "."


def _truth_values(cells: pa.ChunkedArray) -> np.ndarray | None:
    """Read a column of True and False, as one-hot encoders write them."""
    if not _matches(cells, "(?i)^(true|false|)$").all() or _matches(cells, "^$").all():
        return None
    return np.where(_matches(cells, "^$"), np.nan, _matches(cells, "^[tT]"))


def _parse(cells: pa.ChunkedArray, decimal: str) -> np.ndarray:
    """Convert text to numbers, with NaN for each cell that is not one."""
    if decimal == "." or not _contains(cells, ".").any():
        try:
            plain = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
            return plain.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            pass
    if (truth := _truth_values(cells)) is not None:
        return truth
    cells = pc.if_else(pc.match_substring_regex(cells, GRAMMARS[decimal]), cells, "nan")
    cells = pc.replace_substring_regex(cells, f"{SPACES}|[{',' if decimal == '.' else '.'}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), ",", ".")
    return cells.cast(pa.float64()).to_numpy()
