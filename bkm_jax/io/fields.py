"""A table whose rows have been matched to bags, and its columns as seen from those bags."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bkm_jax.io.errors import quote
from bkm_jax.io.grammar import is_missing
from bkm_jax.io.keys import plain
from bkm_jax.io.table import Table


@dataclass(frozen=True, eq=False)
class Link:
    """A row may tell of several bags, as a patient's does, and several rows of one bag."""

    table: Table
    key: int
    """The column by which they were matched."""
    pairs: pd.DataFrame
    """The columns `row` and `bag`, which count from 0, in the order of the rows."""

    @property
    def fields(self) -> list["Field"]:
        return [Field(self, column) for column in range(len(self.table.names))]


class Field(NamedTuple):
    """One column of a linked table."""

    link: Link
    column: int

    @property
    def name(self) -> str:
        return self.link.table.names[self.column]

    @property
    def place(self) -> str:
        """Name it for a message."""
        return self.link.table.place(self.column)

    def cells(self) -> pd.DataFrame:
        """Return the link's `row` and `bag`, with the `text` of the cell."""
        codes, texts = self.link.table.factorize(self.column)
        rows = self.link.pairs["row"].to_numpy()
        return self.link.pairs.assign(text=np.array(texts, object)[codes[rows]])

    def by_bag(self) -> pd.Series | None:
        """Return the text of each bag that has any, or None if some bag has two."""
        codes, texts = self.link.table.factorize(self.column)
        values = np.array([None if is_missing(text) else plain(text) for text in texts], object)
        pairs = self.link.pairs.assign(row=codes[self.link.pairs["row"]]).drop_duplicates()
        found = pd.DataFrame({"bag": pairs["bag"], "text": values[pairs["row"]]})
        found = found.dropna().drop_duplicates().set_index("bag")["text"]
        return found if found.index.is_unique else None


def places(fields: list[Field]) -> str:
    """Name some columns for a message."""
    rest = f" and {len(fields) - 4} more" * (len(fields) > 4)
    return " and ".join(field.place for field in fields[:4]) + rest


def one_a_bag(fields: list[Field], cells: pd.DataFrame, ids: list[str], role: str) -> pd.DataFrame:
    """Keep each bag's first of some `cells`, or name two that differ in their `value`.

    The cells are those of the `fields`, and their column `field` says of which.
    """
    distinct = cells.drop_duplicates(["bag", "value"])
    if len(second := distinct[distinct.duplicated("bag")]):
        here = second.iloc[0]
        there = distinct[distinct["bag"] == here["bag"]].iloc[0]
        own, other = fields[here["field"]], fields[there["field"]]
        line = f"{other.link.table.unit} {other.link.table.lines[there['row']]}"
        remedy = f". Give each bag one {role}."
        if own != other:
            remedy = f", in {other.place}. Correct one, or set `{role}_column`."
        problem = f"bag {quote(ids[here['bag']])} has the {role} {quote(here['text'])} here, but "
        problem += f"{quote(there['text'])} on {line}{remedy}"
        raise own.link.table.error(problem, here["row"], own.column)
    return distinct.set_index("bag")
