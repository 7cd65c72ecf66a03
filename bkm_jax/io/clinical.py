"""Reads what a table says of each bag besides its class: follow-up, covariates, site and grade."""

from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import labels
from bkm_jax.io.errors import DataFileError, listing, quote
from bkm_jax.io.events import event_of, may_mean_censored, what_it_means
from bkm_jax.io.grammar import as_number, is_missing, looks_numeric
from bkm_jax.io.keys import plain
from bkm_jax.io.numbers import number_matrix
from bkm_jax.io.table import Table, merge_equal, name_key

# A covariate is a number if more than this share of its values are.
_MOSTLY = 0.8


def events(
    table: Table, column: int, bag: np.ndarray, ids: list[str], event_value: str | None
) -> np.ndarray:
    """Return 1 for each bag whose event was seen. `event_value` is the cell that says so."""
    codes, cells = table.factorize(column)
    found, name = np.array([event_of(cell) for cell in cells]), table.names[column]
    remedy = "Set `event_value` to the value that marks an event."
    if gaps := [at for at, cell in enumerate(cells) if is_missing(cell)]:
        row = int(np.argmax(codes == gaps[0]))
        raise table.error("the event is missing. Fill it in, or drop the bag.", row, column)
    if event_value is not None:
        keys = [name_key(plain(cell)) for cell in cells]
        if (key := name_key(plain(str(event_value)))) not in keys:
            problem = f"no event is {quote(str(event_value))}. Choose from {listing(cells)}."
            raise table.error(problem, column=column)
        found = 1.0 * (np.array(keys) == key)
    elif may_mean_censored(name) and all(looks_numeric(c) or _is_yes_or_no(c) for c in cells):
        raise table.error(f"{what_it_means(name)} {remedy}", column=column)
    elif np.isnan(found).any():
        raise table.error(f"which of {listing(cells)} is the event? {remedy}", column=column)
    return labels.per_bag(table, column, found[codes].astype(int), bag, ids, "event")


def _is_yes_or_no(cell: str) -> bool:
    return name_key(cell) in ("true", "false", "yes", "no", "y", "n")


def covariate(
    table: Table, column: int, bag: np.ndarray, ids: list[str], decimal: str | None
) -> pd.Series:
    """Return each bag's number, or its category if the column has other text."""
    codes, cells = table.factorize(column)
    cells = ["" if is_missing(cell) or labels.is_stand_in(cell) else cell for cell in cells]
    if np.mean([looks_numeric(cell) for cell in cells if cell] or 0) > _MOSTLY:
        # A stray word among numbers is then refused, with its line.
        filled, numbers = np.flatnonzero(np.array(cells)[codes] != ""), np.full(len(codes), np.nan)
        numbers[filled] = number_matrix(table.take(filled), [column], decimal)[:, 0]
        values, codes = np.unique(numbers, return_inverse=True)
        return pd.Series(values[labels.per_bag(table, column, codes, bag, ids, "covariate")])
    spelling: dict[str, str] = {}
    codes, cells = merge_equal(codes, [spelling.setdefault(c.casefold(), c) for c in cells])
    names = np.array([cell or None for cell in cells], object)
    chosen = labels.per_bag(table, column, codes, bag, ids, "covariate")
    return pd.Series(names[chosen], dtype="category")


def sites(table: Table, column: int, bag: np.ndarray, ids: list[str]) -> np.ndarray:
    """Return each bag's site. Those that have none count as one more."""
    codes, names = table.factorize(column)
    codes, names = merge_equal(codes, ["unknown" if is_missing(n) else plain(n) for n in names])
    return np.array(names)[labels.per_bag(table, column, codes, bag, ids, "site")]


def in_order(path: Any, found: Any, order: list[str]) -> pd.Categorical:
    """Return the bags' labels as grades, whose names are matched in any letter case."""

    def key(name: Any) -> Any:
        return as_number(str(name)) if looks_numeric(str(name)) else str(name).casefold()

    places = {key(name): at for at, name in enumerate(order)}
    if len(places) < max(len(order), 2) or np.ndim(found) != 1:
        raise DataFileError(
            path, "`order` lists each grade of one column of labels once. Correct it."
        )
    if strangers := sorted({str(label) for label in found if key(label) not in places}):
        raise DataFileError(path, f"`order` lacks the labels {listing(strangers)}. Add them.")
    return pd.Categorical.from_codes([places[key(label)] for label in found], order, ordered=True)
