"""Reads text tables whose cells are separated by commas, semicolons, tabs, bars or spaces."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bkm_jax.io.errors import DataFileError
from bkm_jax.io.grammar import decimal_marks, looks_numeric
from bkm_jax.io.table import (
    HEAD_ROWS,
    HEADER_SEARCH_ROWS,
    PADDING,
    NamePredicate,
    Record,
    Table,
    arrow_buffer,
    column_names,
    columns_from_records,
    find_start,
    trim_and_check,
)

_COMMENT = re.compile(rb"\s*+%[^\n]*+\n")
# Bytes. A separator that does not occur this early is not tried, which saves scanning a large file.
_DELIMITER_SEARCH_BYTES = 2**22


def read_delimited(
    path: Path, data: bytes, is_known: NamePredicate, *, parse_numbers: bool = False
) -> Table:
    """Split UTF-8 text into a table.

    With `parse_numbers`, columns that are plainly numbers and have no familiar name may
    be converted while they are split, which is faster than going through text.
    """
    data = _without_comments(data, is_known)
    delimiter = _choose_delimiter(path, data, is_known)
    head = _head(path, data, delimiter)
    if not head:
        raise DataFileError(path, "there are no rows of data. Export the file again.")
    start, has_header = find_start([cells for _, cells in head], is_known)
    body = head[start + has_header :]
    if not body:
        raise DataFileError(path, "there are no rows below the header. Export the file again.")
    first_row = head[start][1]
    # A separator at the end of the header alone makes no column.
    while len(first_row) > len(body[0][1]) and not first_row[-1]:
        first_row = first_row[:-1]
    below = [cells for _, cells in head[start + 1 :]]
    if below and not any(map(looks_numeric, first_row)):
        may_be_r = has_header and (delimiter != "," or data.startswith(b'"'))
        first_row = _with_row_names(path, (head[start][0], first_row), below, may_be_r)
    names = column_names(first_row, has_header)

    first_line = body[0][0]
    parsed = decimal = None
    if parse_numbers:
        numeric, mark = _numeric_columns([cells for _, cells in body], delimiter)
        # Ids and labels keep their spelling.
        familiar = {j for j, name in enumerate(names) if is_known(name)}
        numeric -= familiar if has_header else familiar | {0, 1, 2, len(names) - 1}
        if numeric:
            parsed = _split_with_arrow(data, delimiter, first_line, len(names), numeric, mark)
            decimal = mark if parsed else None
    parsed = parsed or _split_with_arrow(data, delimiter, first_line, len(names), set(), ".")
    if parsed is None:
        records = (record for record in _records(path, data, delimiter) if record[0] >= first_line)
        parsed = columns_from_records(path, records, len(names))
    table = Table(path, names, *parsed, "line", has_header, delimiter, decimal)
    return trim_and_check(replace(table, bare_na=data.startswith(b'"') and b'"NA"' not in data))


def _without_comments(data: bytes, is_known: NamePredicate) -> bytes:
    """Blank the leading lines that begin with %, which is how MATLAB marks a comment.

    A header such as '% area,bag' is kept. The blank lines preserve the line numbers.
    """
    end = count = 0
    while comment := _COMMENT.match(data, end):
        if any(map(is_known, re.split("[,;\t|]", comment[0].decode())[1:])):
            break
        end, count = comment.end(), count + comment[0].count(b"\n")
    return b"\n" * count + data[end:] if end else data


def _with_row_names(path: Path, header: Record, rows: list[list[str]], may_be_r: bool) -> list[str]:
    """Add the header cell that R's `write.table` omits, and refuse any other short header."""
    line, names = header
    width = min(max(j for j, cell in enumerate(row, 1) if cell) for row in rows)
    if width <= len(names):
        return names
    # Decimal commas also lengthen a row, but R's row names are distinct.
    is_distinct = len({row[0] for row in rows}) == len(rows)
    if may_be_r and is_distinct and width == len(names) + 1:
        return ["", *names]
    problem = f"this header has {len(names)} cells, but the rows below have {width}. Name every "
    problem += "column or delete the line; a cell that holds the separator needs quotes around it."
    raise DataFileError(path, problem, line)


def _records(path: Path, data: bytes, delimiter: str) -> Iterator[Record]:
    """Yield the rows that hold something, each with the line on which it begins."""
    lines: Iterator[str] = map(bytes.decode, BytesIO(data))
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    # This extra last line comes back as a row by itself, unless an unclosed quote has swallowed it.
    sentinel = "\uffff"
    reader = csv.reader(chain(lines, [sentinel]), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith(sentinel):
                if cells == [sentinel]:
                    return
                break
            if any(cell.strip(PADDING) for cell in cells) and not cells[0].startswith("```"):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        pass
    raise DataFileError(path, 'a cell that begins here never ends. Close or delete its ".', line)


def _head(path: Path, data: bytes, delimiter: str) -> list[Record]:
    """Return the first `HEAD_ROWS` records, with their cells trimmed."""
    records = islice(_records(path, data, delimiter), HEAD_ROWS)
    head = [(line, [cell.strip(PADDING) for cell in cells]) for line, cells in records]
    # Excel's first line 'sep=;' names the separator and is no part of the table.
    return head[1:] if data[:4].lower() == b"sep=" else head


def _choose_delimiter(path: Path, data: bytes, is_known: NamePredicate) -> str:
    """Choose the separator that uncovers the most familiar names, then the most numbers."""
    scores: dict[str, tuple[int, int, int]] = {}
    errors: list[DataFileError] = []
    for delimiter in ",;\t| ":
        if delimiter != "," and data.find(delimiter.encode(), 0, _DELIMITER_SEARCH_BYTES) < 0:
            continue
        # Any prose splits at spaces, so they are the last resort.
        if delimiter == " " and (errors or any(any(score[:2]) for score in scores.values())):
            continue
        try:
            rows = [cells for _, cells in _head(path, data, delimiter)]
        except DataFileError as error:
            errors.append(error)
            continue
        width = Counter(map(len, reversed(rows))).most_common(1)[0][0] if rows else 0
        top = rows[:HEADER_SEARCH_ROWS]
        known = max(
            (sum(is_known(cell) for cell in row if not looks_numeric(cell)) for row in top),
            default=0,
        )
        numbers = sum(sum(map(looks_numeric, row)) for row in rows if len(row) == width)
        scores[delimiter] = (known if width > 1 or delimiter == "," else 0, numbers, width)
    best = max(scores, key=scores.__getitem__, default=None)
    if best is None or (errors and scores[best][2] < 2):
        raise errors[0]
    return best


def _numeric_columns(rows: list[list[str]], delimiter: str) -> tuple[set[int], str]:
    """Return the columns whose first cells are all numbers, and the decimal mark that they use.

    No column is returned if those cells leave the mark in doubt.
    """
    columns = list(zip(*rows, strict=False))
    numeric = {j for j, cells in enumerate(columns) if all(map(looks_numeric, cells))}
    cells = [cell for j in numeric for cell in columns[j]]
    certain_mark = next((marks for marks in map(decimal_marks, cells) if len(marks) == 1), None)
    mark = certain_mark or "."
    is_mixed = {".": ",", ",": "."}[mark] in "".join(cells)
    return numeric if (certain_mark or delimiter == ",") and not is_mixed else set(), mark


def _split_with_arrow(
    data: bytes, delimiter: str, first_line: int, width: int, numeric: set[int], decimal: str
) -> tuple[list[pa.ChunkedArray], np.ndarray] | None:
    """Parse the body with Arrow if every line is one full row, and otherwise return None."""
    has_quotes = b'"' in data
    if delimiter == " " or (has_quotes and b' "' in data):
        return None
    body, lines = _nonempty_lines(data, delimiter, first_line)
    types = {str(j): pa.float64() if j in numeric else pa.string() for j in range(width)}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=list(types)),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[], decimal_point=decimal),
        )
    except pa.ArrowException:
        return None
    if table.num_rows != len(lines) or _has_empty_row(table):
        return None
    return table.columns, lines


def _nonempty_lines(data: bytes, delimiter: str, first_line: int) -> tuple[pa.Buffer, np.ndarray]:
    """Return the lines from `first_line` on that are not empty, and their numbers."""
    is_empty = re.compile(rb"[ \t%s]*+(?:\n|\Z)" % re.escape(delimiter.encode())).match
    runs: list[list[int]] = []
    lines, line, start = [], 1, 0
    while start < len(data):
        stop = data.find(b"\n", start) + 1 or len(data)
        if line >= first_line and not is_empty(data, start):
            if not runs or runs[-1][1] != start:
                runs.append([start, stop])
            runs[-1][1] = stop
            lines.append(line)
        line, start = line + 1, stop
    return arrow_buffer([memoryview(data)[start:stop] for start, stop in runs]), np.array(lines)


def _has_empty_row(table: pa.Table) -> bool:
    empty = np.ones(table.num_rows, bool)
    for column in table.columns:
        if column.type != pa.string() or not empty.any():
            return False
        empty &= pc.equal(pc.utf8_trim(column, PADDING), "").to_numpy()
    return bool(empty.any())
