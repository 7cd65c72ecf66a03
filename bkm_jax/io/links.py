"""Finds the column that matches each table's rows to the slides, from its name and its values."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bkm_jax.io import columns
from bkm_jax.io.errors import NUM_EXAMPLES, listing
from bkm_jax.io.fields import Field, TableLink
from bkm_jax.io.grammar import is_missing
from bkm_jax.io.keys import match, match_prefixes, without_zero_decimals
from bkm_jax.io.table import Table, name_key

# Ranks of a column's name, from the likeliest key to the least likely. They are tried in order.
_SLIDE, _PATIENT, _OTHER, _ROW_NUMBER = range(4)


def link_tables(tables: list[Table], names: list[str], keys: list[int | None]) -> list[TableLink]:
    """Match each table to the slides' `names`, by its column in `keys` if that is given.

    A table of patients may be matched through another, so tables that name slides are linked first.
    """
    links: dict[int, TableLink] = {}
    all_ranks = [_SLIDE, _PATIENT, _OTHER, _ROW_NUMBER]
    # The last pass is for tables that match only through one that the pass before it linked.
    for ranks in [_SLIDE], all_ranks, all_ranks:
        for index, (table, key) in enumerate(zip(tables, keys, strict=True)):
            if index not in links and (
                link := _best_link(table, key, ranks, names, [*links.values()])
            ):
                links[index] = link
    if unlinked := [table for index, table in enumerate(tables) if index not in links]:
        raise unlinked[0].error(
            f"no column names the slides, such as {listing(names[:NUM_EXAMPLES])}, or their "
            "patients. Add one, or also give a table that has both."
        )
    return [links[index] for index in range(len(tables))]


def _best_link(
    table: Table, key: int | None, ranks: list[int], names: list[str], linked: list[TableLink]
) -> TableLink | None:
    """Link a table by the best-ranked column that matches enough slides, or return None.

    If several `ranks` are tried and no column matches enough, the best partial match is taken.
    """
    ranked = {key: _SLIDE} if key is not None else dict(enumerate(map(_rank, table.names)))
    # A column suffices if it matches as many bags as half of the slides or half of the rows.
    enough = min(len(names), len(table.lines)) / 2
    partial = []
    for rank in ranks:
        candidates = [column for column in ranked if ranked[column] == rank]
        links = [
            link
            for column in candidates
            for link in _candidate_links(table, column, rank, names, linked)
        ]
        if sufficient := [link for link in links if link.pairs["bag"].nunique() >= enough]:
            chosen = _undisputed(sufficient, len(names))
            named = [column for column in ranked if ranked[column] == _SLIDE]
            if named and rank >= _OTHER and _has_numeric_keys(chosen):
                raise table.error(
                    f"the slides' names, such as {listing(names[:NUM_EXAMPLES])}, are not in "
                    f"{table.describe_column(named[0])}, though they are the numbers in "
                    f"{table.describe_column(chosen.key)}. Correct the first, or set `bag_column`."
                )
            return chosen
        partial += [link for link in links if rank < _OTHER or not _has_numeric_keys(link)]
    return _undisputed(partial, len(names)) if partial and len(ranks) > 1 else None


def _rank(name: str) -> int | None:
    """Rank a column's name as a key. A label or a proportion is never one, and gets None."""
    if columns.is_row_number(name):
        return _ROW_NUMBER
    if columns.is_person(name):
        return _PATIENT
    if columns.is_slide(name):
        return _SLIDE
    return None if columns.describes_bag(name) else _OTHER


def _has_numeric_keys(link: TableLink) -> bool:
    """Say whether a link's keys are all whole numbers, which could match the slides by chance."""
    keys = Field(link, link.key).cells()["text"]
    return bool(keys.map(without_zero_decimals).str.isdigit().all())


def _candidate_links(
    table: Table, column: int, rank: int, names: list[str], linked: list[TableLink]
) -> Iterator[TableLink]:
    """Yield each link that a column gives: through a table already `linked`, or directly."""
    if not table.is_flat(column):
        return
    codes, texts = table.factorize(column)
    rows = pd.DataFrame({"row": np.arange(len(codes)), "cell": np.array(texts, object)[codes]})
    known = set(names)
    cells = [text for text in texts if text and (text in known or not is_missing(text))]

    def link(pairs: list[tuple[str, str]], by_bag: pd.Series) -> Iterator[TableLink]:
        if pairs:
            matched = pd.DataFrame(pairs, columns=["cell", "name"], dtype=object)
            bags = pd.DataFrame({"name": by_bag.astype(object), "bag": by_bag.index})
            row_bags = rows.astype({"cell": object}).merge(matched).merge(bags)[["row", "bag"]]
            yield TableLink(table, column, row_bags.sort_values(["row", "bag"], ignore_index=True))

    shared = [
        field
        for other in linked
        for field in other.fields
        if (columns.is_person(field.name) and rank != _SLIDE)
        or (
            len(texts) == len(codes) and name_key(field.name) == name_key(table.names[column]) != ""
        )
    ]
    indirect = [
        candidate
        for field in shared
        if (by_bag := field.by_bag()) is not None
        for candidate in link([*match(cells, set(by_bag), are_files=False).items()], by_bag)
    ]
    yield from indirect
    if indirect and rank == _PATIENT:
        return
    exact = match(cells, names, are_files=True)
    pairs = list(exact.items())
    if rank == _PATIENT or not exact:
        rest = known - set(exact.values())
        pairs += [(cell, name) for name, cell in match_prefixes(cells, rest).items()]
    yield from link(pairs, pd.Series(names))


def _undisputed(links: list[TableLink], num_slides: int) -> TableLink:
    """Return the link that accounts for most rows and slides, unless another contradicts it."""

    def coverage(link: TableLink) -> float:
        rows, bags = link.pairs.nunique()
        return rows / len(link.table.lines) + bags / num_slides

    best, *rivals = sorted(links, key=coverage, reverse=True)
    for rival in rivals:
        # The same column is a rival only if it does just as well by another way.
        if rival.key == best.key and coverage(rival) < coverage(best):
            continue
        best_pairs = set(best.pairs.itertuples(index=False))
        rival_pairs = set(rival.pairs.itertuples(index=False))
        shared = {row for row, _ in best_pairs} & {row for row, _ in rival_pairs}
        disputed = shared - {row for row, _ in best_pairs & rival_pairs}
        if disputed or (rival.key == best.key and best_pairs != rival_pairs):
            table = best.table
            column = table.describe_column(best.key)
            if rival.key == best.key:
                problem = f"{column} could hold slides or patients. Call it "
                raise table.error(problem + "'slide_id' or 'patient_id'.")
            raise table.error(
                f"{column} and {table.describe_column(rival.key)} could both name the "
                "slides, and they disagree. Set `bag_column`."
            )
    return best
