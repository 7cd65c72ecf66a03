"""Weka's ARFF, relational (one line a bag) or flat (one line an instance).

SciPy's reader gives no line numbers and takes neither string attributes nor single quotes,
in which Weka itself writes bags.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path

from bkm_jax.io.errors import DataFileError, quote
from bkm_jax.io.source import Source
from bkm_jax.io.table import Record, Table, columns_from_records, trim_and_check

_QUOTED = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S+)", re.IGNORECASE)
_VALUE = re.compile(rf"""\s*+({_QUOTED}|[^,'"%]*+)\s*+(,|%.*|$)""", re.DOTALL)
_TOKEN = re.compile(rf"""{_QUOTED}|%.*|[^\s,'"%]++""", re.DOTALL)
_WEIGHT = re.compile(r"[\s,]\{([^{}'\"]*)\}\s*(%[^'\"]*)?$")
_BINARY = re.compile(
    r"(?i).*\{\s*(0\s*,\s*1|1\s*,\s*0|(false|true)\s*,\s*(true|false))\s*\}\s*(%.*)?"
)
_ESCAPES = {"n": "\n", "r": "", "t": "\t"}
# Characters. A weight ends its line, so only this much of a long line is searched for one.
_WEIGHT_SEARCH_CHARS = 200


@dataclass
class _Header:
    """The declared attributes: `outer` describe a line, and `inner` the instances nested in it."""

    outer: list[str] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)
    binary: set[str] = field(default_factory=set)
    """The attributes that are declared to be 0 or 1, or true or false."""
    relation: int | None = None
    """The position in `outer` of the relational attribute, which holds the instances."""


def recognises(text: bytes) -> bool:
    """Say whether the text begins as ARFF does."""
    return re.match(rb"(?i)(?:\s++|%[^\n]*+|```.*+)*+@(relation|attribute)\s", text) is not None


def read(source: Source, text: bytes) -> Table:
    """Parse ARFF into a table with one row for each instance."""
    numbered = enumerate((line.decode().strip() for line in BytesIO(text)), 1)
    lines = (
        (number, line) for number, line in numbered if line and not line.startswith(("%", "```"))
    )
    header = _read_header(source.path, lines)
    names, roles, label_columns = list(header.outer), {}, []
    if header.relation is not None:
        trailing = header.outer[header.relation + 1 :]
        names[header.relation : header.relation + 1] = header.inner
        # Weka's layout is the bag's name, its instances and its class. Mulan's has several labels.
        roles = {"bag": 0} if header.relation > 0 else {}
        has_single_label = len(trailing) < 2 or trailing[-1].lower() in ("class", "label")
        if not has_single_label and header.binary.issuperset(trailing):
            label_columns = list(range(len(names) - len(trailing), len(names)))
        elif trailing:
            roles["label"] = len(names) - 1
    columns, line_numbers = columns_from_records(
        source.path, _instances(source.path, lines, header), len(names) + 1
    )
    if set(columns[-1].unique().to_pylist()) - {"1"}:
        names, roles = [*names, "{weight}"], roles | {"weight": len(names)}
    table = Table(source.path, names, columns[: len(names)], line_numbers, decimal=".", roles=roles)
    return trim_and_check(replace(table, several_labels=label_columns))


def _read_header(path: Path, lines: Iterator[tuple[int, str]]) -> _Header:
    header, in_relation = _Header(), False
    for number, line in lines:
        keyword = line.split()[0].lower()
        attribute = _ATTRIBUTE.match(line)
        if keyword == "@data" and header.outer and not in_relation:
            return header
        if keyword == "@end" and in_relation and header.inner:
            in_relation = False
        elif attribute and attribute[2].lower() != "relational":
            (header.inner if in_relation else header.outer).append(_unquote(attribute[1]))
            if _BINARY.fullmatch(line):
                header.binary.add(_unquote(attribute[1]))
        elif attribute and header.relation is None:
            header.relation, in_relation = len(header.outer), True
            header.outer.append(_unquote(attribute[1]))
        elif keyword != "@relation":
            raise DataFileError(
                path,
                f"{quote(line)} is out of place. The header needs '@attribute NAME TYPE' lines, "
                "with at most one relational attribute, closed by '@end', and then '@data'.",
                number,
            )
    raise DataFileError(path, "the '@data' line is missing. Copy the file again.")


def _instances(path: Path, lines: Iterator[tuple[int, str]], header: _Header) -> Iterator[Record]:
    """Yield each instance's values, with its bag's values around them and its weight last."""
    line_of_bag: dict[str, int] = {}
    for number, line in lines:
        weight = _WEIGHT.search(line, max(len(line) - _WEIGHT_SEARCH_CHARS, 0))
        values = _split(path, number, line[: weight.start()] if weight else line, len(header.outer))
        values.append(weight[1] if weight else "1")
        if (relation := header.relation) is None:
            yield number, values
            continue
        if relation > 0 and line_of_bag.setdefault(values[0], number) != number:
            problem = f"bag {quote(values[0])} is on line {line_of_bag[values[0]]} too. Rename one."
            raise DataFileError(path, problem, number, header.outer[0])
        rows = [row for row in values[relation].split("\n") if row.strip() not in ("", "?")]
        if not rows:
            problem = "the bag has no instances. Add some or delete the line."
            raise DataFileError(path, problem, number, header.outer[relation])
        for row in rows:
            inner = _split(path, number, row, len(header.inner))
            yield number, [*values[:relation], *inner, *values[relation + 1 :]]


def _split(path: Path, number: int, line: str, count: int) -> list[str]:
    """Split a line into `count` unquoted values, or raise an error that says why it cannot be."""
    if line.lstrip().startswith("{"):
        problem = "sparse ARFF is not read. Convert it with Weka's SparseToNonSparse filter."
        raise DataFileError(path, problem, number)
    if not re.search("['\"%]", line):
        values = line.split(",")
        if len(values) != count and len(tokens := _tokens(line)) == count:
            return tokens
    elif len(tokens := _tokens(line)) == count:
        return tokens
    else:
        values, position, separator = [], 0, ","
        while separator == ",":
            if (match := _VALUE.match(line, position)) is None:
                problem = "the quotes do not pair up. Put each whole value in one pair."
                raise DataFileError(path, problem, number)
            values.append(_unquote(match[1].strip()))
            position, separator = match.end(), match[2]
    if len(values) != count:
        problem = f"found {len(values)} values where the header declares {count}. Make them agree."
        raise DataFileError(path, problem, number)
    return values


def _tokens(line: str) -> list[str]:
    """Split at runs of commas, tabs and spaces, as Weka does. An unpaired quote gives []."""
    if re.search("['\"]", _TOKEN.sub("", line)):
        return []
    return [_unquote(token) for token in _TOKEN.findall(line) if not token.startswith("%")]


def _unquote(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])
