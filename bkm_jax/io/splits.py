"""Reads the ways in which a table marks its train, validation and test bags."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bkm_jax.io import columns
from bkm_jax.io.errors import listing, quote, warn
from bkm_jax.io.table import Table, column_of, name_key
from bkm_jax.io.words import SPLITS

_WORD = "|".join(sorted(SPLITS, key=len, reverse=True))
_NAMED = re.compile("(bag|data)?(split|subset|set|partition)|traintest")
_FLAG = re.compile(rf"(?:is|in|for|usefor)?({_WORD})(?:set|flag|split)?")
_LIST = re.compile(rf"({_WORD})(?:set|slide|patient|case|file)?(?:id|name)?s?")
_LABELS_OF_LIST = re.compile(rf"({_WORD})(?:labels?|class|target|y)")
_ON = {"1", "1.0", "true", "t", "yes", "y", "x"}
_OFF = {"0", "0.0", "false", "f", "no", "n", ""}


def find_splits(table: Table, free: list[int]) -> list[int]:
    """Return the `free` columns that hold words such as train and test, or flags like is_train."""

    def are_split_words(column: int) -> list[bool]:
        return [name_key(cell) in SPLITS for cell in table.factorize(column)[1] if cell]

    if named := [
        j for j in free if _NAMED.fullmatch(name_key(table.names[j])) and any(are_split_words(j))
    ]:
        return named
    flags = [column for column in free if _split_of_flag(table, column)]
    # A flag called 'valid' may as well be a check of quality.
    if any(
        name_key(table.names[j]) not in ("valid", "isvalid") and len(table.factorize(j)[1]) > 1
        for j in flags
    ):
        return flags
    text = (j for j in free if not pa.types.is_floating(table.columns[j].type))
    likely = (j for j in text if any(name_key(cell) in SPLITS for cell in table.head(j)))
    return [
        column for column in likely if all(matches := are_split_words(column)) and len(matches) > 1
    ]


def read_splits(table: Table, chosen: list[int], allow_missing: bool = True) -> np.ndarray:
    """Return 'train', 'validation' or 'test' for each row, or '' for a row in no split.

    An empty cell in a column of words is an error unless `allow_missing`.
    """
    if all(flags := [_split_of_flag(table, column) for column in chosen]):
        return _from_flags(table, dict(zip(chosen, flags, strict=True)))
    first, *rest = (_from_words(table, column, allow_missing) for column in chosen)
    if not all(np.array_equal(first, other) for other in rest):
        names = listing([table.names[column] for column in chosen])
        raise table.error(f"any of {names} could be the split. Set `split_column`.")
    return first


def _from_words(table: Table, column: int, allow_missing: bool) -> np.ndarray:
    codes, cells = table.factorize(column)
    for code, cell in enumerate(cells):
        if (cell or not allow_missing) and name_key(cell) not in SPLITS:
            problem = f"{quote(cell)} is not a split. Use train, validation or test."
            raise table.error(problem, int(np.argmax(codes == code)), column)
    return np.array([SPLITS.get(name_key(cell), "") for cell in cells])[codes]


def _split_of_flag(table: Table, column: int) -> str:
    """Return the split that a column marks with 0 and 1 or the like, or ''."""
    name = _FLAG.fullmatch(name_key(table.names[column]))
    return SPLITS[name[1]] if name and _is_flag(table, column) else ""


def _is_flag(table: Table, column: int) -> bool:
    return {cell.casefold() for cell in table.factorize(column)[1]} <= _ON | _OFF


def _from_flags(table: Table, flags: dict[int, str]) -> np.ndarray:
    """Return each row's split, given the split that each column of `flags` marks."""
    splits = np.full(len(table.lines), "", object)
    for column, split in flags.items():
        codes, cells = table.factorize(column)
        is_on = np.array([cell.casefold() in _ON for cell in cells])[codes]
        if (twice := is_on & (splits != "") & (splits != split)).any():
            problem = "this row is in two splits. Leave it in one."
            raise table.error(problem, int(twice.argmax()), column)
        splits[is_on] = split
    # Unflagged rows are train if no flag marks train, test if the only flag does, else in no split.
    rest = "train" if "train" not in flags.values() else "test" if len(flags) == 1 else ""
    return np.where(splits == "", rest, splits).astype(str)


def unstacked(table: Table) -> Table:
    """Turn a table that lists names under train, val and test into one with a row for each name.

    Labels come from columns such as `train_label`. Any other table is returned as it is.
    """
    lists, labels, other_names = {}, {}, []
    for column, key in enumerate(map(name_key, table.names)):
        if (name := _LIST.fullmatch(key)) and any(table.factorize(column)[1]):
            lists[column] = SPLITS[name[1]]
        elif name := _LABELS_OF_LIST.fullmatch(key):
            labels[SPLITS[name[1]]] = column
        elif not (columns.is_row_number(table.names[column]) or _LIST.fullmatch(key)):
            other_names.append(table.names[column])
    has_key = any(columns.is_slide(name) or columns.is_person(name) for name in other_names)
    # Among other columns, a lone one called 'test' is more likely to name an assay.
    if (
        has_key
        or (other_names and len(lists) < 2)
        or all(_is_flag(table, column) for column in lists)
    ):
        return table
    entries = []
    for column, split in lists.items():
        ids = table.text(column).to_pylist()
        classes = table.text(labels.get(split, column)).to_pylist()
        entries += [(row, cell, split, classes[row]) for row, cell in enumerate(ids) if cell]
    rows, *cells = zip(*entries, strict=True)
    names = [", ".join(table.names[column] for column in lists), "split"]
    if labels:
        names.append("label")
    if labels and set(labels) < set(lists.values()):
        cells[2] = tuple(label if split in labels else "" for _, _, split, label in entries)
    listed = [column_of(list(values)) for values in cells[: len(names)]]
    return replace(table, names=names, columns=listed, lines=table.lines[list(rows)])


def split_in_name(table: Table) -> str:
    """Return the split that a table's file name gives, as `train_labels.csv` does, or ''."""
    words = re.split(r"[\W\d_]+", table.path.stem.casefold())
    splits = {SPLITS[word] for word in words if word in SPLITS}
    return splits.pop() if len(splits) == 1 else ""


def warn_of_shared_groups(table: Table, groups: np.ndarray | None, splits: np.ndarray) -> None:
    """Warn of any groups, such as patients, that have bags in more than one split."""
    seen: dict[str, str] = {}
    pairs = () if groups is None else zip(groups.tolist(), splits, strict=True)
    if shared := sorted({g for g, split in pairs if split and seen.setdefault(g, split) != split}):
        warn(
            table.path,
            f"the bags of {listing(shared)} are in more than one split, which flatters the test "
            "scores. Put all of a group's bags in one.",
        )
