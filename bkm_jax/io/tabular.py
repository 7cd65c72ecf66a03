"""Reads a table from delimited text, an xlsx workbook or a Parquet file."""

import re
import warnings
from collections.abc import Iterator
from io import BytesIO
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from bkm_jax.io.delimited import read_delimited
from bkm_jax.io.errors import DataFileError, library_errors, listing, quote
from bkm_jax.io.source import Source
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

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import EmptyCell, ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

ZIP_MAGIC = b"PK\x03\x04"
FLOW_CYTOMETRY = (
    "flow cytometry (FCS). Save each file as a CSV of its events, for example with fcsparser or "
    "FlowJo, and give their folder"
)
# The first bytes of formats that are not read, each with the message that explains what to do.
_UNSUPPORTED = {
    **dict.fromkeys([b"FCS2.0", b"FCS3."], FLOW_CYTOMETRY),
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as plain xlsx",
    b"\x89HDF": "an HDF5 file, not a table. Give a table",
    b"\x93NUMPY": "a single array, with no bags. Use numpy.savez with X, bag and bag_label",
    b"\x80\x04": "a pickle, which is never loaded. Save the data as npz or Parquet",
    b"\x80\x05": "a pickle, which is never loaded. Save the data as npz or Parquet",
    b"\x89PNG": "a picture, not a table. Give a table",
    b"\xff\xd8\xff": "a picture, not a table. Give a table",
    b"%PDF": "a PDF document. Save the table as CSV",
    b"\xfd7zXZ": "packed with xz. Unpack it first",
    b"BZh91AY": "packed with bzip2. Unpack it first",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard. Unpack it first",
}


def read_table(source: Source, is_known: NamePredicate, sheet: str | None = None) -> Table:
    """Read a table in whichever format its first bytes show."""
    return read_binary_table(source, is_known, sheet) or read_delimited(
        source.path, source.utf8(), is_known
    )


def read_binary_table(source: Source, is_known: NamePredicate, sheet: str | None) -> Table | None:
    """Read a workbook or a Parquet file, or return None for what may be text."""
    if source.data.startswith(ZIP_MAGIC):
        return trim_and_check(_read_workbook(source, is_known, sheet))
    if source.data.startswith(b"PAR1\x15"):
        with library_errors(source.path, "Parquet"):
            return trim_and_check(_read_parquet(source))
    for magic, what in _UNSUPPORTED.items():
        if source.data.startswith(magic):
            raise DataFileError(source.path, f"this is {what}.")
    return None


def _read_parquet(source: Source) -> Table:
    """Read a Parquet file, expanding each column of lists into the columns name_0, name_1, ..."""
    file = pyarrow.parquet.ParquetFile(pa.BufferReader(arrow_buffer([source.data])))
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    values = sum(group.column(j).num_values for group in groups for j in range(group.num_columns))
    source.check_size(max(8 * values, sum(group.total_byte_size for group in groups)))
    stored = file.read()
    stored.validate(full=True)
    table = Table(source.path, [], [], np.arange(1, stored.num_rows + 1), "row", decimal=".")
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        name = column_names([name], True)[0]
        if isinstance(column.type, pa.BaseExtensionType):
            # A tensor is stored as a list.
            column = pa.chunked_array(
                [chunk.storage for chunk in column.chunks], column.type.storage_type
            )
        if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            table.names.append(name)
            table.columns.append(_widened(column))
            continue
        # Embeddings are usually stored as one column of lists.
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        if (uneven := np.flatnonzero(sizes != sizes[:1])).size:
            problem = (
                f"this list has {sizes[uneven[0]]} values, the first {sizes[0]}. Make all alike."
            )
            raise DataFileError(source.path, problem, int(uneven[0]) + 1, name, "row")
        values = _widened(pc.list_flatten(column))
        width = sizes.max(initial=0)
        if pa.types.is_nested(values.type):
            problem = "each cell holds a list of lists. Give every instance a row of its own."
            raise DataFileError(source.path, problem, column=name)
        for k in range(width):
            table.names.append(f"{name}_{k}")
            table.columns.append(values.take(np.arange(k, len(values), width)))
    return table


def _widened(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast a float16 column to float32, since Arrow can do little with float16."""
    return column.cast(pa.float32()) if column.type == pa.float16() else column


def _read_workbook(source: Source, is_known: NamePredicate, sheet: str | None) -> Table:
    if "[Content_Types].xml" not in source.archive_members():
        raise DataFileError(source.path, "this archive is no xlsx workbook. Unpack it, or use CSV.")
    import openpyxl  # Slow to import, and most files do not need it.

    with library_errors(source.path, "xlsx"), warnings.catch_warnings():
        # Its warnings are about styles and extensions, which hold no data.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = openpyxl.load_workbook(BytesIO(source.data), read_only=True, data_only=True)
        worksheet = _choose_sheet(source, book, is_known, sheet)
        records = _unmerged(_sheet_records(worksheet), worksheet)
        head = list(islice(records, HEAD_ROWS))
        start, has_header = find_start([cells for _, cells in head], is_known)
        width = max(len(cells) for _, cells in head[start:])
        has_floats = False

        def padded() -> Iterator[Record]:
            nonlocal has_floats
            for line, cells in chain(head[start:], records):
                has_floats = has_floats or _FloatText in map(type, cells)
                yield line, cells + [""] * (width - len(cells))

        rows = padded()
        first = next(rows)
        body = rows if has_header else chain([first], rows)
        columns, lines = columns_from_records(source.path, body, width, "row")
    # Stored numbers were written out with a point, which must not be taken for thousands.
    names = column_names(first[1], has_header)
    return Table(
        source.path, names, columns, lines, "row", has_header, None, "." if has_floats else None
    )


def _choose_sheet(
    source: Source, book: "Workbook", is_known: NamePredicate, sheet: str | None
) -> "ReadOnlyWorksheet":
    """Return the named `sheet`, or else the visible sheet with the most familiar column names."""
    heads = {
        worksheet.title: [
            cells for _, cells in islice(_sheet_records(worksheet), HEADER_SEARCH_ROWS)
        ]
        for worksheet in book.worksheets
    }
    titles = [title for title, head in heads.items() if head]
    if not titles:
        raise DataFileError(source.path, "the workbook is empty. Export it again.")
    if sheet is not None:
        chosen = [title for title in titles if title.casefold() == sheet.casefold()]
        problem = f"there is no sheet {quote(sheet)} with data"
    else:
        titles = [title for title in titles if book[title].sheet_state == "visible"] or titles
        known = {title: max(sum(map(is_known, row)) for row in heads[title]) for title in titles}
        chosen = [title for title in titles if known[title] == max(known.values())]
        problem = "several sheets could hold the table"
    if len(chosen) != 1:
        raise DataFileError(source.path, f"{problem}. Set `sheet` to one of {listing(titles)}.")
    return book[chosen[0]]


class _FloatText(str):
    """The text of a cell that the workbook holds as a number with decimals."""


def _sheet_records(worksheet: "ReadOnlyWorksheet") -> Iterator[Record]:
    # Some writers record a wrong size, which would cut the table short.
    worksheet.reset_dimensions()
    for line, row in enumerate(worksheet.iter_rows(), 1):
        cells = list(map(_cell_text, row))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _unmerged(records: Iterator[Record], worksheet: "ReadOnlyWorksheet") -> Iterator[Record]:
    """Repeat the value of cells merged down a column, as pandas writes an index of two levels."""
    # The XML is searched directly, since openpyxl lists merged ranges only if it loads every cell.
    with worksheet._get_source() as file:
        ranges = re.findall(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"', file.read())
    from openpyxl.utils import column_index_from_string

    starts: dict[int, list[tuple[int, int]]] = {}
    for letters, first, last in ranges:
        column = column_index_from_string(letters.decode()) - 1
        starts.setdefault(int(first), []).append((column, int(last)))
    merged: dict[int, tuple[int, str]] = {}
    for line, cells in records:
        merged = {column: pair for column, pair in merged.items() if line <= pair[0]}
        for column, (_, value) in merged.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = value
        merged |= {j: (last, cells[j]) for j, last in starts.get(line, ()) if j < len(cells)}
        yield line, cells


def _cell_text(cell: "ReadOnlyCell | EmptyCell") -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, float):
        return _FloatText(value)
    # Excel keeps an id such as 007 as the number 7, shown in the format '000'.
    if type(value) is int and not cell.number_format.strip("0"):
        return str(value).zfill(len(cell.number_format))
    return str(value).strip(PADDING)
