"""Finds the column by which each table's rows belong to slides: by its name and its values."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bkm_jax.io import columns
from bkm_jax.io.errors import listing
from bkm_jax.io.fields import Field, Link
from bkm_jax.io.grammar import is_missing
from bkm_jax.io.keys import match, match_beginnings, plain
from bkm_jax.io.table import Table, name_key

# How plainly a column's name says that it holds the key. The first that serves is taken.
_SLIDE, _PATIENT, _OTHER, _ROW_NUMBER = range(4)


def link_tables(tables: list[Table], names: list[str], keys: list[int | None]) -> list[Link]:
    """Match each table to the slides' `names`, by its column in `keys` if that is given.

    A table of patients may be matched through another, so those that name slides come first.
    """
    found: dict[int, Link] = {}
    for ranks in [_SLIDE], *[[_SLIDE, _PATIENT, _OTHER, _ROW_NUMBER]] * 2:
        for at, (table, key) in enumerate(zip(tables, keys, strict=True)):
            if at not in found and (link := _best(table, key, ranks, names, [*found.values()])):
                found[at] = link
    if strays := [table for at, table in enumerate(tables) if at not in found]:
        raise strays[0].error(
            f"no column names the slides, such as {listing(names[:3])}, or their patients. Add "
            "one, or also give a table that has both."
        )
    return [found[at] for at in range(len(tables))]


def _best(
    table: Table, key: int | None, ranks: list[int], names: list[str], linked: list[Link]
) -> Link | None:
    ranked = {key: _SLIDE} if key is not None else dict(enumerate(map(_rank, table.names)))
    # A column serves if it accounts for half of the slides or half of the rows.
    enough, partial = min(len(names), len(table.lines)) / 2, []
    for rank in ranks:
        own = [column for column in ranked if ranked[column] == rank]
        routes = [link for column in own for link in _routes(table, column, rank, names, linked)]
        if serving := [link for link in routes if link.pairs["bag"].nunique() >= enough]:
            chosen = _undisputed(serving, len(names))
            named = [column for column in ranked if ranked[column] == _SLIDE]
            if named and rank >= _OTHER and _counts(chosen):
                raise table.error(
                    f"the slides' names, such as {listing(names[:3])}, are not in "
                    f"{table.place(named[0])}, though they are the numbers in "
                    f"{table.place(chosen.key)}. Correct the first, or set `bag_column`."
                )
            return chosen
        partial += [link for link in routes if rank < _OTHER or not _counts(link)]
    return _undisputed(partial, len(names)) if partial and ranks[1:] else None


def _rank(name: str) -> int | None:
    if columns.is_row_number(name):
        return _ROW_NUMBER
    if columns.is_person(name):
        return _PATIENT
    if columns.is_slide(name):
        return _SLIDE
    return None if columns.describes_bag(name) else _OTHER


def _counts(link: Link) -> bool:
    """Say whether a link is by whole numbers, which could match the slides' names by chance."""
    return bool(Field(link, link.key).cells()["text"].map(plain).str.isdigit().all())


def _routes(
    table: Table, column: int, rank: int, names: list[str], linked: list[Link]
) -> Iterator[Link]:
    """Yield each way in which a column leads to some slides."""
    if not table.is_flat(column):
        return
    codes, texts = table.factorize(column)
    rows = pd.DataFrame({"row": np.arange(len(codes)), "cell": np.array(texts, object)[codes]})
    known = set(names)
    cells = [text for text in texts if text and (text in known or not is_missing(text))]

    def link(pairs: list[tuple[str, str]], by_bag: pd.Series) -> Iterator[Link]:
        if pairs:
            matched = pd.DataFrame(pairs, columns=["cell", "name"], dtype=object)
            bags = pd.DataFrame({"name": by_bag.astype(object), "bag": by_bag.index})
            found = rows.astype({"cell": object}).merge(matched).merge(bags)[["row", "bag"]]
            yield Link(table, column, found.sort_values(["row", "bag"], ignore_index=True))

    shared = [
        field
        for other in linked
        for field in other.fields
        if (columns.is_person(field.name) and rank != _SLIDE)
        or (
            len(texts) == len(codes) and name_key(field.name) == name_key(table.names[column]) != ""
        )
    ]
    through = [
        one
        for field in shared
        if (by_bag := field.by_bag()) is not None
        for one in link([*match(cells, set(by_bag), are_files=False).items()], by_bag)
    ]
    yield from through
    if through and rank == _PATIENT:
        return
    pairs = [*(exact := match(cells, names, are_files=True)).items()]
    if rank == _PATIENT or not exact:
        rest = known - set(exact.values())
        pairs += [(cell, name) for name, cell in match_beginnings(cells, rest).items()]
    yield from link(pairs, pd.Series(names))


def _undisputed(links: list[Link], num_slides: int) -> Link:
    """Return the link that accounts for most rows and slides, unless another contradicts it."""

    def fit(link: Link) -> float:
        rows, bags = link.pairs.nunique()
        return rows / len(link.table.lines) + bags / num_slides

    best, *others = sorted(links, key=fit, reverse=True)
    for other in others:
        # The same column is a rival only if it does just as well by another way.
        if other.key == best.key and fit(other) < fit(best):
            continue
        ours, theirs = (set(one.pairs.itertuples(index=False)) for one in (best, other))
        shared = {row for row, _ in ours} & {row for row, _ in theirs}
        if shared - {row for row, _ in ours & theirs} or (other.key == best.key and ours != theirs):
            table = best.table
            if other.key == best.key:
                problem = f"{table.place(best.key)} could hold slides or patients. Call it "
                raise table.error(problem + "'slide_id' or 'patient_id'.")
            raise table.error(
                f"{table.place(best.key)} and {table.place(other.key)} could both name the "
                "slides, and they disagree. Set `bag_column`."
            )
    return best
