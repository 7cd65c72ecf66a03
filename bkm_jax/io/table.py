"""`Table`, into which every format is parsed, and the search for a table's header."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bkm_jax.io.errors import DataFileError, listing, quote
from bkm_jax.io.grammar import looks_numeric
from bkm_jax.io.source import readable

NamePredicate = Callable[[str], bool]
Record = tuple[int, list[str]]  # A line number and that line's cells.

# Rows from which a table's layout is judged: enough to get past a title, and quick to parse.
HEAD_ROWS = 60
# Rows searched for familiar column names to choose a separator or a sheet. A header comes early.
HEADER_SEARCH_ROWS = 10
# Cells. Python strings take several times the room of Arrow's, so few are kept at once.
_BLOCK_CELLS = 2**20
# Columns. In a narrower table, a first row of 0, 1, 2, ... could well be data.
_MIN_NUMBERED_COLUMNS = 5
PADDING = " \t\n\r\0\xa0\u202f\u200b\u3000\ufeff"
_SUMMARY = re.compile(r"((grand |sub)?totals?|summe|gesamt|sum|mean|average):?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """Columns of text or numbers, with the place in the file of every row."""

    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    """Each row's position in the file, counted from 1."""
    unit: str = "line"
    """What `lines` counts, for messages: 'line', 'row' or 'file'."""
    has_header: bool = True
    delimiter: str | None = None
    decimal: str | None = None
    """The decimal mark, where the format settles it."""
    roles: dict[str, int] = field(default_factory=dict)
    """The position of each role's column, such as the bag's, where the format settles them."""
    several_labels: list[int] = field(default_factory=list)
    """The positions of the label columns, where each bag has several labels."""
    bare_na: bool = False
    """Whether NA stands without quotes where all text has them, as R writes a missing value."""
    matrix: Any = None
    """The (rows, features) array, dense or sparse, where the format keeps features apart."""
    matrix_names: list[str] | None = None

    def error(
        self, problem: str, row: int | None = None, column: int | None = None
    ) -> DataFileError:
        """Make an error about the cell at a row and column position."""
        line = None if row is None else int(self.lines[row])
        name = None if column is None else self.names[column]
        return DataFileError(self.path, problem, line, name, self.unit)

    def text(self, column: int) -> pa.ChunkedArray:
        """Return a column as trimmed text, in which an empty cell is ''."""
        try:
            cells = self.columns[column].cast(pa.string())
        except pa.ArrowException:
            raise self.error(
                f"a cell must be a number or text, not {self.columns[column].type}. "
                "Convert the column, or name it in `ignore_columns`.",
                column=column,
            ) from None
        return pc.utf8_trim(cells.fill_null(""), PADDING)

    def is_flat(self, column: int) -> bool:
        """Say whether a column's cells are single numbers or texts."""
        kind = self.columns[column].type
        return not (pa.types.is_nested(kind) or pa.types.is_binary(kind))

    def head(self, column: int) -> list[str]:
        """Return the first cells of a column, which are a quick sign of what it holds."""
        first = replace(self, columns=[self.columns[column][:HEAD_ROWS]])
        return first.text(0).to_pylist() if first.is_flat(0) else []

    def factorize(self, column: int) -> tuple[np.ndarray, list[str]]:
        """Return a code for each row and the text of each code, in order of first appearance."""
        encoded = self.text(column).combine_chunks().dictionary_encode()
        values = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
        return merge_equal(encoded.indices.to_numpy(), values)

    def take(self, rows: np.ndarray) -> "Table":
        """Return a table of the rows at the given positions."""
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, lines=self.lines[rows])

    def look_up(self, key: str | int) -> int | None:
        """Return the position of a column that the user named or numbered, if it is here."""
        if not isinstance(key, str):
            width = len(self.names)
            return int(key) % width if -width <= key < width else None
        if self.names.count(key) == 1:
            return self.names.index(key)
        alike = [j for j, name in enumerate(self.names) if name_key(name) == name_key(key)]
        if len(alike) > 1:
            raise self.error(f"{len(alike)} columns are called {quote(key)}. Rename one.")
        return alike[0] if alike else None

    def find(self, key: str | int) -> int:
        """Return the position of a column that the user named or numbered, or raise an error."""
        if (column := self.look_up(key)) is None:
            raise self.error(f"there is no column {key!r}. Choose from {listing(self.names)}.")
        return column

    def describe_column(self, column: int) -> str:
        """Name a column and its file for a message."""
        name = quote(self.names[column]) if self.names[column] else column + 1
        return f"column {name} of {readable(self.path.name)}"


def merge_equal(codes: np.ndarray, values: list[str]) -> tuple[np.ndarray, list[str]]:
    """Merge the codes whose values are equal, and return the new codes and distinct values."""
    merged: dict[str, int] = {}
    new_codes = np.array([merged.setdefault(value, len(merged)) for value in values], np.int64)
    return new_codes[codes], list(merged)


def name_key(name: str) -> str:
    """Reduce a column's name to what 'Bag ID', 'bag_id' and 'bagId' have in common."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def arrow_buffer(parts: Sequence[bytes | memoryview]) -> pa.Buffer:
    """Join `parts` in memory that belongs to Arrow, for one of its readers.

    A reader's threads may outlive a failed read, and one that releases Python's memory while the
    interpreter exits aborts the process.
    """
    buffer = pa.allocate_buffer(sum(map(len, parts)))
    with pa.FixedSizeBufferWriter(buffer) as writer:
        for part in parts:
            writer.write(part)
    return buffer


def column_of(values: Sequence[str] | np.ndarray) -> pa.ChunkedArray:
    """Wrap text or an array as a table's column."""
    kind = None if isinstance(values, np.ndarray) else pa.string()
    array = pa.array(values, kind)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def find_start(rows: list[list[str]], is_known: NamePredicate) -> tuple[int, bool]:
    """Return the index in `rows` at which a table begins, and whether that row is a header.

    The header is the row with the most familiar names above the first full row of
    numbers. Failing that it is the fullest row of words, if any comes first.
    """
    filled = [sum(map(bool, row)) for row in rows]
    usual_width = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    best, best_score = None, (0, 0)
    for i, row in enumerate(rows):
        known = _count_known(row, rows[i + 1 :], is_known)
        numbers = sum(map(looks_numeric, row))
        if numbers and not known and filled[i] >= usual_width:
            break
        if (
            (known or not numbers)
            and filled[i] * 2 > usual_width
            and (known, filled[i]) > best_score
        ):
            best, best_score = i, (known, filled[i])
    if best is not None:
        return best, True
    # Without a header, only a title is skipped: a row with empty cells is data, to be reported.
    titles = (filled[i] == 1 and not any(map(looks_numeric, row)) for i, row in enumerate(rows))
    return next((i for i, is_title in enumerate(titles) if not is_title), 0), False


def _count_known(row: list[str], below: list[list[str]], is_known: NamePredicate) -> int:
    """Count the cells of a row that are familiar column names."""
    # A familiar word that recurs down its column, such as the class 'patient', is a value.
    return sum(
        not any(other[j : j + 1] == [cell] and other != row for other in below)
        for j, cell in enumerate(row)
        if cell and not looks_numeric(cell) and is_known(cell)
    )


def column_names(first_row: list[str], has_header: bool) -> list[str]:
    """Name the columns after the header, or 'column1', 'column2' and so on."""
    if not has_header:
        return [f"column{j + 1}" for j in range(len(first_row))]
    # numpy.savetxt writes its header as a comment.
    cells = [first_row[0].removeprefix("# "), *first_row[1:]]
    return [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in cells]


def columns_from_records(
    path: Path, records: Iterable[Record], width: int, unit: str = "line"
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Turn rows of text into `width` columns and their line numbers."""
    lines, rows, blocks = [], [], []
    for line, cells in records:
        if len(cells) < width or any(cell.strip(PADDING) for cell in cells[width:]):
            raise DataFileError(
                path,
                f"this row has {len(cells)} cells, but the table has {width} columns. Fill in or "
                "delete the row; a cell that holds the separator needs quotes around it.",
                line,
                unit=unit,
            )
        lines.append(line)
        rows.append(cells)
        if len(rows) * width > _BLOCK_CELLS:
            blocks.append(_transpose(rows, width))
            rows = []
    blocks.append(_transpose(rows, width))
    return [pa.chunked_array(parts) for parts in zip(*blocks, strict=True)], np.array(lines, int)


def _transpose(rows: list[list[str]], width: int) -> list[pa.Array]:
    return [pa.array([row[j] for row in rows], pa.string()) for j in range(width)]


def trim_and_check(table: Table) -> Table:
    """Trim a parsed table, and refuse one with no data or with a spreadsheet's totals."""
    if len(table.lines) == 0:
        raise table.error("there are no rows of data. Export the file again.")
    if not table.has_header:
        table = _without_margins(table)
    if not table.has_header and len(table.columns) >= _MIN_NUMBERED_COLUMNS:
        first = (str(column[0].as_py()).removesuffix(".0") for column in table.columns)
        if all(cell == str(j) for j, cell in enumerate(first)):
            raise table.error("this row only numbers the columns. Name them, or delete it.", 0)
    for j, column in enumerate(table.columns):
        last = str(column[-1].as_py()).strip(PADDING)
        if _SUMMARY.fullmatch(last) and pc.sum(pc.equal(table.text(j), last)).as_py() == 1:
            raise table.error(f"{quote(last)} marks a row of totals. Delete the row.", -1, j)
        if last:
            break
    return table


def _without_margins(table: Table) -> Table:
    """Drop the empty columns at either side, where only position gives a column its meaning."""
    kept = list(range(len(table.columns)))
    for side in (0, -1):
        while len(kept) > 1 and pc.all(pc.equal(table.text(kept[side]), "")).as_py():
            del kept[side]
    return replace(table, names=table.names[: len(kept)], columns=[table.columns[j] for j in kept])
