"""The error and the warning that the readers give, and helpers that word their messages."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

# Characters. Longer text from a file is cut short, so that a message stays readable.
_MAX_QUOTED_CHARS = 80
# Items. By default a message gives this many examples, and counts the rest.
_MAX_LISTED = 8
# Names. Where a message only shows what names look like, this many are enough.
NUM_EXAMPLES = 3
# Slides. Users need the names of left-out slides to mend a cohort, so far more are listed.
MAX_LISTED_SLIDES = 100


class DataFileError(ValueError):
    """A file cannot be read, or cannot be read in only one way.

    Attributes
    ----------
    path : str
        The file.
    problem : str
        What is wrong and what to do about it.
    line : int or None
        The line of the fault, counted from 1, if it has one. In a workbook or an
        array file this is the row.
    column : str or None
        The name of the fault's column, if it has one.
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
        location = [self.path]
        if self.line is not None:
            location.append(f"{self._unit} {self.line}")
        if self.column is not None:
            location.append(f"column {quote(self.column)}")
        return f"{', '.join(location)}: {self.problem}"


class DataFileWarning(UserWarning):
    """A file was read, but with a choice that its owner should check."""


def warn(path: Path, message: str) -> None:
    """Tell the user of a choice that the reader made."""
    warnings.warn(f"{path}: {message}", DataFileWarning, stacklevel=2)


def quote(text: str) -> str:
    """Show a file's text in a message: short, and with no raw control characters."""
    return repr(text if len(text) <= _MAX_QUOTED_CHARS else text[: _MAX_QUOTED_CHARS - 3] + "...")


def listing(texts: Sequence[str], limit: int = _MAX_LISTED) -> str:
    """Quote the first `limit` of `texts` for a message, and say how many more there are."""
    shown = ", ".join(map(quote, texts[:limit]))
    return shown if len(texts) <= limit else f"{shown} and {len(texts) - limit} more"


@contextmanager
def library_errors(path: Path, kind: str) -> Iterator[None]:
    """Report the failure of another library's parser as a damaged file."""
    try:
        yield
    except DataFileError:
        raise
    except Exception as error:  # Parsers raise many unrelated types on damaged input.
        raise DataFileError(
            path,
            f"this is not a readable {kind} file ({quote(str(error) or type(error).__name__)}). "
            "Copy or save it again.",
        ) from error
