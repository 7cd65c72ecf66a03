"""Reads each bag's event, covariates and site from a table, and turns labels into grades."""

from pathlib import Path

import numpy as np
import pandas as pd

from bkm_jax.io import labels
from bkm_jax.io.errors import DataFileError, listing, quote
from bkm_jax.io.events import censoring_question, may_mean_censored, parse_event
from bkm_jax.io.grammar import as_number, is_missing, looks_numeric
from bkm_jax.io.keys import without_zero_decimals
from bkm_jax.io.numbers import number_matrix
from bkm_jax.io.table import Table, merge_equal, name_key

# A share of a column's distinct values. With more numbers than this, a covariate is numeric and
# any word in it is a mistake. With fewer, as among the stages 1, 2 and 2a, it is categorical.
_NUMERIC_ABOVE_SHARE = 0.8


def events(
    table: Table, column: int, bag: np.ndarray, ids: list[str], event_value: str | None
) -> np.ndarray:
    """Return 1 for each bag whose event was observed, and 0 for each that was censored.

    `event_value`, if given, is the cell's text that marks an event.
    """
    codes, cells = table.factorize(column)
    observed = np.array([parse_event(cell) for cell in cells])
    name = table.names[column]
    remedy = "Set `event_value` to the value that marks an event."
    if missing := [code for code, cell in enumerate(cells) if is_missing(cell)]:
        row = int(np.argmax(codes == missing[0]))
        raise table.error("the event is missing. Fill it in, or drop the bag.", row, column)
    if event_value is not None:
        keys = [name_key(without_zero_decimals(cell)) for cell in cells]
        if (key := name_key(without_zero_decimals(str(event_value)))) not in keys:
            problem = f"no event is {quote(str(event_value))}. Choose from {listing(cells)}."
            raise table.error(problem, column=column)
        observed = (np.array(keys) == key).astype(float)
    elif may_mean_censored(name) and all(looks_numeric(c) or _is_yes_or_no(c) for c in cells):
        raise table.error(f"{censoring_question(name)} {remedy}", column=column)
    elif np.isnan(observed).any():
        raise table.error(f"which of {listing(cells)} is the event? {remedy}", column=column)
    return labels.value_per_bag(table, column, observed[codes].astype(int), bag, ids, "event")


def _is_yes_or_no(cell: str) -> bool:
    return name_key(cell) in ("true", "false", "yes", "no", "y", "n")


def covariate(
    table: Table, column: int, bag: np.ndarray, ids: list[str], decimal: str | None
) -> pd.Series:
    """Return a covariate for each bag, as numbers if most values are numeric, else categories."""
    codes, cells = table.factorize(column)
    cells = ["" if is_missing(cell) or labels.is_placeholder(cell) else cell for cell in cells]
    if np.mean([looks_numeric(cell) for cell in cells if cell] or 0) > _NUMERIC_ABOVE_SHARE:
        # A stray word among numbers is then refused, with its line.
        filled = np.flatnonzero(np.array(cells)[codes] != "")
        numbers = np.full(len(codes), np.nan)
        numbers[filled] = number_matrix(table.take(filled), [column], decimal)[:, 0]
        values, codes = np.unique(numbers, return_inverse=True)
        return pd.Series(values[labels.value_per_bag(table, column, codes, bag, ids, "covariate")])
    spelling: dict[str, str] = {}
    codes, cells = merge_equal(codes, [spelling.setdefault(c.casefold(), c) for c in cells])
    names = np.array([cell or None for cell in cells], object)
    chosen = labels.value_per_bag(table, column, codes, bag, ids, "covariate")
    return pd.Series(names[chosen], dtype="category")


def sites(table: Table, column: int, bag: np.ndarray, ids: list[str]) -> np.ndarray:
    """Return each bag's site. Bags with no site share the site 'unknown'."""
    codes, names = table.factorize(column)
    codes, names = merge_equal(
        codes, ["unknown" if is_missing(n) else without_zero_decimals(n) for n in names]
    )
    return np.array(names)[labels.value_per_bag(table, column, codes, bag, ids, "site")]


def as_grades(
    path: Path, bag_labels: np.ndarray | pd.DataFrame, order: list[str]
) -> pd.Categorical:
    """Return the bags' labels as grades, whose names are matched in any letter case."""

    def key(name: object) -> float | str:
        return as_number(str(name)) if looks_numeric(str(name)) else str(name).casefold()

    ranks = {key(name): rank for rank, name in enumerate(order)}
    if len(ranks) < max(len(order), 2) or np.ndim(bag_labels) != 1:
        raise DataFileError(
            path, "`order` lists each grade of one column of labels once. Correct it."
        )
    if unlisted := sorted({str(label) for label in bag_labels if key(label) not in ranks}):
        raise DataFileError(path, f"`order` lacks the labels {listing(unlisted)}. Add them.")
    return pd.Categorical.from_codes(
        [ranks[key(label)] for label in bag_labels], order, ordered=True
    )
