"""Patterns for numbers and missing values, in a syntax that both Python and Arrow can match."""

import math
import re

THOUSANDS_SEPARATORS = "[ '’\xa0\u202f]"
"""The characters that may separate thousands, besides the unused decimal mark."""
MISSING_PATTERN = r"(?i)^(|\?|-+|\.|#?n/?a|<na>|nan|null)$"
"""The spellings of a missing feature. Spreadsheet errors other than #N/A are refused."""


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(([{thousands}]|{THOUSANDS_SEPARATORS})\d{{3}})+)"
    return rf"^[-+−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""The pattern of a number, for each decimal mark."""

_COMPILED = {mark: re.compile(pattern, re.ASCII) for mark, pattern in NUMBER_PATTERNS.items()}
_MISSING = re.compile(MISSING_PATTERN + r"|#[a-z/0]+[!?]")


def is_missing(cell: str) -> bool:
    """Say whether a cell is empty, a spreadsheet's error or a usual word for 'no value'."""
    return _MISSING.fullmatch(cell) is not None


def decimal_marks(cell: str) -> str:
    """Return the decimal marks under which a cell is a number: both, one or none."""
    return "".join(mark for mark, grammar in _COMPILED.items() if grammar.fullmatch(cell))


def looks_numeric(cell: str) -> bool:
    """Say whether a cell is a number under some choice of decimal mark."""
    return bool(_COMPILED["."].fullmatch(cell) or _COMPILED[","].fullmatch(cell))


def as_number(cell: str) -> float:
    """Parse a label or a share, taking a point or a comma as the decimal mark, or return NaN."""
    try:
        return float(cell.replace(",", ".").replace("−", "-")) if looks_numeric(cell) else math.nan
    except ValueError:
        return math.nan
