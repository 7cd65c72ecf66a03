"""How a number or a gap is written, in patterns that both Python and Arrow can match."""

import math
import re

SPACES = "[ '’\xa0\u202f]"
"""What may set off thousands, besides the mark that is not the decimal one."""
GAP = r"(?i)^(|\?|-+|\.|#?n/?a|<na>|nan|null)$"
"""The ways in which a feature may be missing. A spreadsheet's other errors are mistakes."""


def _grammar(mark: str, other: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(([{other}]|{SPACES})\d{{3}})+)"
    return rf"^[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
"""A pattern for each decimal mark."""

_COMPILED = {mark: re.compile(pattern, re.ASCII) for mark, pattern in GRAMMARS.items()}
_MISSING = re.compile(GAP + r"|#[a-z/0]+[!?]")


def is_missing(cell: str) -> bool:
    """Say whether a cell is empty, a spreadsheet's error or a usual word for 'no value'."""
    return _MISSING.fullmatch(cell) is not None


def decimal_marks(cell: str) -> str:
    """Return the decimal marks under which a cell is a number: both, one or none."""
    return "".join(mark for mark, grammar in _COMPILED.items() if grammar.fullmatch(cell))


def looks_numeric(cell: str) -> bool:
    """Say whether a cell is a number under some choice of decimal mark."""
    return bool(decimal_marks(cell))


def as_number(cell: str) -> float:
    """Read a label or a share, whose one mark can only be the decimal one, or return NaN."""
    try:
        return float(cell.replace(",", ".").replace("−", "-")) if looks_numeric(cell) else math.nan
    except ValueError:
        return math.nan
