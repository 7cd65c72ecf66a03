"""Writes files so that a crash loses no data and a spreadsheet runs no cell as a formula."""

import os
import secrets
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import pandas as pd

from bkm_jax.io.source import readable

_Table: TypeAlias = pd.DataFrame | Mapping[str, Any]

# Characters of the target's name. At four bytes each, a temporary name still fits in 255 bytes.
_MAX_NAME_CHARS = 50
# Random bytes in a temporary name, which keep simultaneous writers from choosing the same one.
_TOKEN_BYTES = 6


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: str = "wb") -> Iterator[IO[Any]]:
    """Open a file that replaces `path` only once it is complete and on disk.

    If the block raises, or the process dies, `path` keeps what it held. A file that is
    replaced keeps its permissions, and a symbolic link is written through.

    Parameters
    ----------
    path : str or path
        The file, in a folder that exists.
    mode : {'wb', 'w'}
        Bytes, or UTF-8 text with its line ends left as they are.
    """
    if mode not in ("wb", "w"):
        raise ValueError(f"mode must be 'wb' or 'w', not {mode!r}.")
    text_options: dict[str, Any] = {"encoding": "utf-8", "newline": ""} if mode == "w" else {}
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device such as /dev/null must be written to, never replaced.
        with open(path, mode, **text_options) as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    token = secrets.token_hex(_TOKEN_BYTES)
    temporary = target.with_name(f".{target.name[:_MAX_NAME_CHARS]}.{token}.tmp")
    try:
        # Unlike tempfile, this gives the file the permissions of any other new one.
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with open(temporary, mode, **text_options) as file:
            with suppress(OSError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
        # The file is opened again because some writers close the file that they are given.
        _sync(temporary, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    # This makes the rename itself durable. Windows and some network drives cannot do it.
    with suppress(OSError):
        _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_csv(target: str | os.PathLike[str] | IO[str], table: _Table | Iterator[_Table]) -> None:
    """Write a table as CSV in which text stays text when a spreadsheet opens it.

    Text that begins with `=`, `+`, `-` or `@` gets an apostrophe in front. Numbers,
    negative ones included, are written as they are.

    Parameters
    ----------
    target : str, path or text stream
        A path is written atomically, in UTF-8.
    table : DataFrame or mapping from names to columns, or an iterator of such chunks of rows
        A DataFrame's index is not written.
    """
    is_path = isinstance(target, str | os.PathLike)
    with atomic_write(target, "w") if is_path else nullcontext(target) as file:  # type: ignore[arg-type]
        for number, part in enumerate(table if isinstance(table, Iterator) else [table]):
            _escape_formulas(part).to_csv(
                file, header=number == 0, index=False, lineterminator="\n"
            )


def _escape_formulas(table: _Table) -> pd.DataFrame:
    """Return a table in which no header or text cell would be read as a formula."""
    frame = pd.DataFrame(table).rename(columns=_escape_cell)
    for j, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            cells = [_escape_cell(cell) for cell in frame.iloc[:, j]]
            frame.isetitem(j, pd.Series(cells, index=frame.index, dtype=object).array)
    return frame


def _escape_cell(cell: Any) -> Any:
    if isinstance(cell, os.PathLike):
        cell = readable(cell)
    if not isinstance(cell, str):
        return cell
    # Older Pythons leave a lone carriage return unquoted, where it would begin a new row.
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
