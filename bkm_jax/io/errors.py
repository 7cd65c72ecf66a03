"""The one error and the one warning that the readers give."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class DataFileError(ValueError):
    """A file cannot be read, or cannot be read in only one way.

    Attributes
    ----------
    path : str
        The file.
    problem : str
        What is wrong and what to do about it.
    line : int or None
        The line, counted from 1, where the fault is on one. In a workbook or an
        array file this is the row.
    column : str or None
        The column's name, where the fault is in one.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        problem: str,
        line: int | None = None,
        column: str | None = None,
        unit: str = "line",
    ) -> None:
        # Passing everything on lets the error be pickled across processes.
        super().__init__(os.fspath(path), problem, line, column, unit)
        self.path, self.problem, self.line, self.column = os.fspath(path), problem, line, column
        self._unit = unit

    def __str__(self) -> str:
        place = [self.path]
        if self.line is not None:
            place.append(f"{self._unit} {self.line}")
        if self.column is not None:
            place.append(f"column {quote(self.column)}")
        return f"{', '.join(place)}: {self.problem}"


class DataFileWarning(UserWarning):
    """A file was read, but with a choice that its owner should check."""


def warn(path: Path, message: str) -> None:
    """Tell the user of a choice that the reader made."""
    warnings.warn(f"{path}: {message}", DataFileWarning, stacklevel=2)


def quote(text: str) -> str:
    """Show a file's text in a message: short, and with no raw control characters."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def listing(texts: Sequence[str], most: int = 8) -> str:
    """Show the first few of `texts` in a message."""
    shown = ", ".join(map(quote, texts[:most]))
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most} more"


@contextmanager
def library_errors(path: Path, kind: str) -> Iterator[None]:
    """Report the failure of another library's parser as a damaged file."""
    try:
        yield
    except DataFileError:
        raise
    except Exception as error:  # They raise a dozen unrelated types on damaged input.
        raise DataFileError(
            path,
            f"this is not a readable {kind} file ({quote(str(error) or type(error).__name__)}). "
            "Copy or save it again.",
        ) from error
