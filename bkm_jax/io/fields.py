"""A table whose rows have been matched to bags, and its columns as values of those bags."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bkm_jax.io.errors import quote
from bkm_jax.io.grammar import is_missing
from bkm_jax.io.keys import without_zero_decimals
from bkm_jax.io.table import Table

# Columns. A message names this many with their files, and counts the rest to stay short.
_MAX_LISTED_FIELDS = 4


@dataclass(frozen=True, eq=False)
class TableLink:
    """A table, and the bags that each of its rows describes.

    One row may describe several bags, as a patient's row does, and one bag may have several rows.
    """

    table: Table
    key: int
    """The column by which the rows were matched to the bags."""
    pairs: pd.DataFrame
    """One (`row`, `bag`) pair for each match, both counted from 0 and sorted by row."""

    @property
    def fields(self) -> list["Field"]:
        return [Field(self, column) for column in range(len(self.table.names))]


class Field(NamedTuple):
    """One column of a linked table."""

    link: TableLink
    column: int

    @property
    def name(self) -> str:
        return self.link.table.names[self.column]

    @property
    def description(self) -> str:
        """The column's name and file, for a message."""
        return self.link.table.describe_column(self.column)

    def cells(self) -> pd.DataFrame:
        """Return the link's `row` and `bag`, with the `text` of the cell."""
        codes, texts = self.link.table.factorize(self.column)
        rows = self.link.pairs["row"].to_numpy()
        return self.link.pairs.assign(text=np.array(texts, object)[codes[rows]])

    def by_bag(self) -> pd.Series | None:
        """Return the column's text indexed by bag, or None if any bag has two different values.

        Bags whose cells are all missing are left out.
        """
        codes, texts = self.link.table.factorize(self.column)
        values = np.array(
            [None if is_missing(text) else without_zero_decimals(text) for text in texts], object
        )
        pairs = self.link.pairs.assign(row=codes[self.link.pairs["row"]]).drop_duplicates()
        bag_texts = pd.DataFrame({"bag": pairs["bag"], "text": values[pairs["row"]]})
        bag_texts = bag_texts.dropna().drop_duplicates().set_index("bag")["text"]
        return bag_texts if bag_texts.index.is_unique else None


def describe_fields(fields: list[Field]) -> str:
    """Name the columns and their files, for a message."""
    listed = " and ".join(field.description for field in fields[:_MAX_LISTED_FIELDS])
    num_unlisted = len(fields) - _MAX_LISTED_FIELDS
    return f"{listed} and {num_unlisted} more" if num_unlisted > 0 else listed


def one_value_per_bag(
    fields: list[Field], cells: pd.DataFrame, ids: list[str], role: str
) -> pd.DataFrame:
    """Return each bag's first cell, indexed by bag, or raise an error if a bag has two values.

    `cells` has the columns `row`, `bag`, `text`, `value` (by which cells are compared) and `field`
    (the position in `fields` of the cell's column).
    """
    distinct = cells.drop_duplicates(["bag", "value"])
    if len(conflicts := distinct[distinct.duplicated("bag")]):
        here = conflicts.iloc[0]
        there = distinct[distinct["bag"] == here["bag"]].iloc[0]
        field, other_field = fields[here["field"]], fields[there["field"]]
        line = f"{other_field.link.table.unit} {other_field.link.table.lines[there['row']]}"
        remedy = f". Give each bag one {role}."
        if field != other_field:
            remedy = f", in {other_field.description}. Correct one, or set `{role}_column`."
        problem = f"bag {quote(ids[here['bag']])} has the {role} {quote(here['text'])} here, but "
        problem += f"{quote(there['text'])} on {line}{remedy}"
        raise field.link.table.error(problem, here["row"], field.column)
    return distinct.set_index("bag")
