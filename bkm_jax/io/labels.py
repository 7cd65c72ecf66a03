"""Reads labels, proportions and ids from the columns that describe a bag or an instance.

Throughout, `bag` is a (rows,) array that gives each row's position in `ids`, the bags' names.
`what` is the word for the column in an error message.
"""

import math
import re
from collections import Counter

import numpy as np
import pandas as pd

from bkm_jax.io.errors import listing, quote, warn
from bkm_jax.io.grammar import as_number, is_missing, looks_numeric
from bkm_jax.io.numbers import number_matrix
from bkm_jax.io.table import Table, merge_equal, name_key
from bkm_jax.io.words import BINARY_LETTERS, BINARY_WORDS, PLACEHOLDER_CODES, PLACEHOLDER_WORDS

_WORDS = dict.fromkeys(BINARY_WORDS, "1") | dict.fromkeys(BINARY_WORDS.values(), "0")
_LIST_MARKS = "[;|]|,(?! )"
# A magnitude. Smaller whole numbers are taken for class codes and respelt, as '1.0' is to '1'.
# Larger ones may be ids, and keep their spelling.
_CLASS_CODE_LIMIT = 100


def first_row(codes: np.ndarray, code: int) -> int:
    """Return the first row that has `code`."""
    return int(np.argmax(codes == code))


def factorize_labels(table: Table, column: int) -> tuple[np.ndarray, list[str]]:
    """Return a code for each row and the distinct labels, with equivalent spellings merged.

    '1.0' becomes '1', a missing value becomes '', and labels that differ in letter case take the
    first spelling. If all are words such as 'yes' and 'no', they become '1' and '0'.
    """
    codes, cells = table.factorize(column)
    # C4.5 ends each row with a full stop.
    stop = "." if not table.has_header and column == len(table.names) - 1 else ""
    seen: dict[str, str] = {}
    has_signs = "+" in cells
    values = []
    for cell in cells:
        cell = cell.removesuffix(stop)
        if has_signs and cell in ("-", "−", "–"):
            values.append(seen.setdefault("-", "-"))
            continue
        if (number := as_number(cell)).is_integer() and abs(number) < _CLASS_CODE_LIMIT:
            cell = str(int(number))
        values.append("" if is_missing(cell) else seen.setdefault(cell.casefold(), cell))
    words = _WORDS | ({} if "0" in seen else {"-1": "0"})
    for yes, no in BINARY_LETTERS.items():
        if set(seen) == {yes, no}:
            words = {yes: "1", no: "0"}
    if set(seen) <= {*words, "-1"}:
        values = [words.get(value.casefold(), value) for value in values]
    return merge_equal(codes, values)


def is_binary(values: list[str]) -> bool:
    """Say whether the values from `factorize_labels` are plainly positive and negative."""
    return bool(set(values) & {"0", "1"}) and set(values) <= {"0", "1", ""}


def is_placeholder(cell: str) -> bool:
    """Say whether a cell is a word for no value, such as '[Not Available]'."""
    return name_key(cell) in PLACEHOLDER_WORDS and cell not in ("+", "-") and bool(cell)


def placeholders(values: list[str]) -> set[str]:
    """Return the values from `factorize_labels` that seem to stand for a missing label."""
    words = set(filter(is_placeholder, values))
    rest = set(values) - words - {""}
    if rest - PLACEHOLDER_CODES == {"0", "1"}:
        return words | (rest & PLACEHOLDER_CODES)
    # If fewer than two classes would remain, such a word must be a class itself.
    return words if len(rest) > 1 else set()


def identifiers(table: Table, column: int, what: str) -> tuple[np.ndarray, list[str]]:
    """Factorize a column of names exactly as written, none of which may be empty."""
    codes, values = table.factorize(column)
    missing = {"", "#N/A", "#REF!"} | (set() if table.columns[column].type == "string" else {"nan"})
    # Among numbers, or among names in quotes, NA is a missing value and not a name.
    if "NA" in values and (
        table.bare_na or sum(not v.isdigit() for v in values) == 1 < len(values)
    ):
        missing.add("NA")
    for code, value in enumerate(values):
        if value in missing:
            problem = f"the {what} is missing. Give it on every row, or delete this one."
            raise table.error(problem, first_row(codes, code), column)
    return codes, values


def value_per_bag(
    table: Table, column: int, codes: np.ndarray, bag: np.ndarray, ids: list[str], what: str
) -> np.ndarray:
    """Reduce the rows' `codes` to one for each bag, or raise an error at two rows that disagree."""
    firsts = np.unique(bag, return_index=True)[1]
    differs = codes != codes[firsts][bag]
    if differs.any():
        row = int(differs.argmax())
        first = int(firsts[bag[row]])
        here, there = (quote(table.text(column)[i].as_py()) for i in (row, first))
        hint = {
            "label": " If these label instances, set `instance_label_column`.",
            "proportion": " If this is a feature, rename it or name it in `feature_columns`.",
        }.get(what, "")
        raise table.error(
            f"bag {quote(ids[bag[row]])} has the {what} {here} here, but {there} on {table.unit} "
            f"{table.lines[first]}. Give each bag one {what}.{hint}",
            row,
            column,
        )
    return codes[firsts]


def bag_labels(table: Table, column: int, bag: np.ndarray, ids: list[str]) -> np.ndarray | None:
    """Return a label for each bag: 0 and 1 if they are plainly binary, else strings."""
    codes, values = factorize_labels(table, column)
    if values == [""]:
        return None
    for code, value in enumerate(values):
        if not value:
            problem = "the label is missing. Fill it in or delete the row."
        elif 0 < as_number(value) < 1:
            problem = f"{quote(value)} is no class. Call a column of shares 'proportion', "
            problem += "and give one of numbers to predict as `target_column`."
        elif {"0", "1"} <= set(values) and not as_number(value).is_integer():
            problem = f"{quote(value)} stands among the labels 0 and 1. Make it one of them."
        else:
            continue
        raise table.error(problem, first_row(codes, code), column)
    if doubtful := sorted(placeholders(values)):
        problem = (
            f"{listing(doubtful)} in {table.describe_column(column)} is read as a class. If it "
        )
        warn(table.path, problem + "means that the label is not known, delete those rows.")
    labels = np.array(values)[value_per_bag(table, column, codes, bag, ids, "label")]
    return labels.astype(np.int64) if is_binary(values) else labels


def tag_labels(table: Table, column: int, bag: np.ndarray, ids: list[str]) -> pd.DataFrame | None:
    """Return a column of 0 and 1 for each tag, if the cells are lists such as 'horn,rain'."""
    codes, cells = table.factorize(column)
    if (lists := _tag_lists(cells)) is None:
        return None
    codes, joined = merge_equal(codes, ["\n".join(sorted(set(tags))) for tags in lists])
    by_bag = pd.Series(joined, dtype=object)[value_per_bag(table, column, codes, bag, ids, "label")]
    return by_bag.reset_index(drop=True).str.get_dummies("\n")


def _tag_lists(cells: list[str]) -> list[list[str]] | None:
    """Split each cell into tags, or return None if the cells are class names ('Carcinoma, NOS')."""
    for separator in _LIST_MARKS, "[,;|]", " ":
        seen: dict[str, str] = {}
        parts = ((part.strip("[]'\" ") for part in re.split(separator, cell)) for cell in cells)
        lists = [
            [seen.setdefault(tag.casefold(), tag) for tag in cell_parts if tag]
            for cell_parts in parts
        ]
        singles = {tags[0] for tags in lists if len(tags) == 1}
        multiple = [tags for tags in lists if len(tags) > 1]
        if any(len(singles.intersection(tags)) > 1 for tags in multiple):
            return lists
        # Class names rarely hold these separators, so a tag that recurs is evidence enough.
        counts = Counter(tag for tags in lists for tag in tags if not looks_numeric(tag))
        if separator == _LIST_MARKS and any(counts[tag] > 1 for tags in multiple for tag in tags):
            return lists
    return None


def several_labels(
    table: Table, columns: list[int], bag: np.ndarray, ids: list[str]
) -> pd.DataFrame:
    """Return a column of 0 and 1 for each label, with a row for each bag."""
    by_name = {}
    for column in columns:
        by_name[table.names[column]] = labels = bag_labels(table, column, bag, ids)
        if labels is None or labels.dtype.kind != "i":
            raise table.error("each of `label_columns` holds 0 and 1. Recode it.", column=column)
    return pd.DataFrame(by_name)


def bag_numbers(
    table: Table, column: int, bag: np.ndarray, ids: list[str], what: str, decimal: str | None
) -> np.ndarray:
    """Return a finite number for each bag."""
    numbers = number_matrix(table, [column], decimal, allow_missing=False)[:, 0]
    values, codes = np.unique(numbers, return_inverse=True)
    return values[value_per_bag(table, column, codes, bag, ids, what)].astype(float)


def instance_labels(
    table: Table, column: int, what: str = "an instance label"
) -> np.ndarray | None:
    """Return 1, 0 or NaN for each row. Beside 0, the value -1 means 'not annotated'."""
    codes, values = factorize_labels(table, column)
    meanings = {"1": 1.0, "0": 0.0, "-1": math.nan, "": math.nan}
    for code, value in enumerate(values):
        if value not in meanings and value.casefold() not in _WORDS:
            problem = f"{quote(value)} is not {what}. Use 1, 0 or an empty cell."
            raise table.error(problem, first_row(codes, code), column)
    return None if values == [""] else np.array([meanings[value] for value in values])[codes]


def proportions(table: Table, column: int, bag: np.ndarray, ids: list[str]) -> np.ndarray | None:
    """Return each bag's share of positives, or NaN for a bag that gives none."""
    codes, cells = table.factorize(column)
    shares = []
    for code, cell in enumerate(cells):
        share = as_number(cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
        if not (0 <= share <= 1 or is_missing(cell)):
            problem = f"{quote(cell)} is not a proportion. Write one such as 0.25 or 25%."
            raise table.error(problem, first_row(codes, code), column)
        shares.append(f"{share:.15g}")
    codes, shares = merge_equal(codes, shares)
    if shares == ["nan"]:
        return None
    return np.array(shares, float)[value_per_bag(table, column, codes, bag, ids, "proportion")]
