"""Joins a cohort's tables to its bags, and finds each bag's label, patient and split in them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import clinical, columns, labels, patients, splits
from bkm_jax.io.annotations import Column, Wanted, annotate
from bkm_jax.io.errors import DataFileError, listing, warn
from bkm_jax.io.fields import Field, Link, one_a_bag, places
from bkm_jax.io.grammar import is_missing
from bkm_jax.io.keys import plain
from bkm_jax.io.links import link_tables
from bkm_jax.io.table import Table, column_of, name_key

# A message lists up to so many slides.
_MOST_LISTED = 100
# A column that is the label for want of any other has at most so many classes.
_MOST_CLASSES = 10


@dataclass(frozen=True)
class _Gathered(Table):
    """A row for each bag, of cells from several tables. An error names the cell's own place."""

    origins: list[tuple[list[Field], pd.DataFrame]] = field(default_factory=list)

    @classmethod
    def of(cls, origins: list[tuple[list[Field], pd.DataFrame]]) -> "_Gathered":
        table = origins[0][0][0].link.table
        return cls(
            path=table.path,
            names=[fields[0].name for fields, _ in origins],
            columns=[column_of(cells["text"].fillna("").tolist()) for _, cells in origins],
            lines=np.arange(len(origins[0][1])),
            delimiter=table.delimiter,
            decimal=table.decimal,
            origins=origins,
        )

    def error(
        self, problem: str, row: int | None = None, column: int | None = None
    ) -> DataFileError:
        if column is None:
            return super().error(problem)
        fields, cells = self.origins[column]
        cell = cells.iloc[row or 0].fillna({"field": 0})
        own, has_row = fields[int(cell["field"])], row is not None and pd.notna(cell["row"])
        return own.link.table.error(problem, int(cell["row"]) if has_row else None, own.column)


def join(
    names: list[str], of_labels: list[Table], of_splits: list[Table], wanted: Wanted
) -> tuple[list[int], dict[str, Any]]:
    """Return which of the named bags to keep, and those fields of a `BagFile` that tables give.

    With tables `of_labels`, bags with no label are left out, and the rest take their order.
    """
    tables = [splits.unstacked(table) for table in (*of_labels, *of_splits)]
    chosen = [None if "bag" not in wanted.roles else t.look_up(wanted.roles["bag"]) for t in tables]
    if "bag" in wanted.roles and set(chosen) == {None}:
        tables[0].find(wanted.roles["bag"])
    links = link_tables(tables, names, chosen)
    named = {role: _named(links, one) for role, one in wanted.roles.items() if role != "bag"}
    several = [_named(links, column) for column in wanted.several_labels]
    covariates = [_named(links, column) for column in wanted.covariates]
    taken = [
        *named.values(),
        *several,
        *covariates,
        *(_named(links, column) for column in wanted.ignored),
    ]
    free = [one for link in links for one in link.fields if not any(one in own for own in taken)]
    free = [one for one in free if one.link.table.is_flat(one.column)]

    group_fields = named.get("group") or patients.patient_fields(free) or _shared_keys(links)
    split_fields = named.get("split") or _split_fields(links[len(of_labels) :] or links, free)
    keys = {name_key(link.table.names[link.key]) for link in links}
    used = {*group_fields, *split_fields, *(one for one in free if name_key(one.name) in keys)}
    free = [one for one in free if one not in used and not columns.is_person(one.name)]
    kept = list(range(len(names)))
    found: dict[str, Any] = {}
    # A table of patients is matched through another, which has a row for each bag.
    finest = max(
        links,
        key=lambda link: (
            columns.is_slide(link.table.names[link.key]),
            link.pairs["row"].is_unique,
        ),
    )
    sources = {"bag": finest.table.place(finest.key)}
    if of_labels and wanted.read_labels:
        own = [one for one in free if one.link in links[: len(of_labels)]]
        roles = {
            role: one
            for role, one in named.items()
            if role in ("label", "event", "proportion", "weight")
        }
        roles.setdefault("proportion", _by_name("proportion", own))
        roles.setdefault("label", _by_name("label", own))
        if not roles["label"] and not roles["proportion"]:
            roles["label"] = _likely_label(own, tables[0], must=not wanted.may_lack_labels)
        roles = {role: fields for role, fields in roles.items() if fields}
        free = [one for one in free if not any(one in fields for fields in roles.values())]
        if roles:
            kept, found = _labelled(roles, several, names, wanted)
            label_fields = roles.get("label") or roles.get("proportion", [])
            sources["label"] = places([own[0] for own in several] or label_fields)

    ids, path = [names[bag] for bag in kept], tables[0].path
    if covariates:
        each = (_gathered("covariate", fields, kept, names) for fields in covariates)
        arguments = 0, np.arange(len(ids)), ids, wanted.decimal
        found["covariates"] = pd.DataFrame(
            {t.names[0]: clinical.covariate(t, *arguments) for t in each}
        ).set_axis(ids)
    if not wanted.read_labels:
        return kept, found | {"sources": sources}
    if "site" in named:
        table = _gathered("site", named["site"], kept, names)
        found["sites"] = clinical.sites(table, 0, np.arange(len(ids)), ids)
    if group_fields:
        cells = one_a_bag(group_fields, _cells(group_fields, "group"), names, "group")
        found["groups"] = patients.with_strays(
            path, cells["value"].reindex(kept).reset_index(drop=True), ids
        )
        sources["group"] = places(group_fields)
    if (by_bag := _splits(split_fields, links[len(of_labels) :] or links, names)) is not None:
        found["splits"] = by_bag.reindex(kept).fillna("").to_numpy(str)
        sources["split"] = places(split_fields) or "the tables' names"
        split_table = split_fields[0].link.table if split_fields else tables[-1]
        for link in links[len(of_labels) :]:
            if absent := _unmatched(link, kept):
                warn(
                    link.table.path, f"no labelled slide is called {listing(absent, _MOST_LISTED)}."
                )
        if unlisted := [ids[at] for at in np.flatnonzero(found["splits"] == "")]:
            warn(split_table.path, f"in no split are {listing(unlisted, _MOST_LISTED)}.")
        splits.warn_of_shared_groups(split_table, found.get("groups"), found["splits"])
    elif of_splits:
        raise tables[-1].error(
            "no column gives the splits. List the slides under train, val and test, or write those "
            "words in a column 'split'."
        )
    if "groups" not in found:
        renumbered = {link: _renumbered(link, kept) for link in links}
        unused = [Field(renumbered[one.link], one.column) for one in free]
        found |= patients.guess(path, ids, unused, found.get("labels"), sources)
    return kept, found | {"sources": sources}


def _named(links: list[Link], column: Column) -> list[Field]:
    """Return a column that the user named, in each table that has it. A position is the first's."""
    searched = links if isinstance(column, str) else links[:1]
    found = [Field(one, j) for one in searched if (j := one.table.look_up(column)) is not None]
    if not found:
        names = [name for link in links for name in link.table.names]
        raise links[0].table.error(f"there is no column {column!r}. Choose from {listing(names)}.")
    return found


def _shared_keys(links: list[Link]) -> list[Field]:
    """Return the first key whose rows each tell of several bags: it groups them, by any name."""
    return [Field(link, link.key) for link in links if not link.pairs["row"].is_unique][:1]


def _split_fields(links: list[Link], free: list[Field]) -> list[Field]:
    return [
        Field(link, column)
        for link in links
        for column in splits.find_splits(
            link.table, [one.column for one in free if one.link is link and one.column != link.key]
        )
    ]


def _by_name(role: str, fields: list[Field]) -> list[Field]:
    fields = [one for one in fields if not columns.is_coordinate(one.link.table, one.column)]
    return [fields[at] for at in columns.surest(role, [one.name for one in fields])]


def _likely_label(fields: list[Field], table: Table, must: bool) -> list[Field]:
    """Take a column with a name such as 'condition', or else the only one, if it holds classes."""
    fields = [one for one in fields if not columns.is_bookkeeping(one.name)]
    likely = _by_name("likely_label", fields) or fields
    if len({name_key(one.name) for one in likely}) == 1:
        counts = _cells(likely, "label")["value"].value_counts()
        if 2 <= len(counts) <= min(_MOST_CLASSES, counts.sum() / 2):
            return likely
    if must:
        names = listing([one.name for one in likely] or table.names)
        raise table.error(f"none of {names} is plainly the label. Set `label_column`.")
    return []


def _cells(fields: list[Field], role: str) -> pd.DataFrame:
    """Return the cells that are filled in, each with the `value` by which it is compared."""
    parts = (one.cells().assign(field=at) for at, one in enumerate(fields))
    cells = pd.concat(parts, ignore_index=True)
    if role == "label":
        table = replace(fields[0].link.table, columns=[column_of(cells["text"].tolist())])
        codes, values = labels.spellings(replace(table, names=[role]), 0)
        stand_ins = labels.stand_ins(values)
        cells["value"] = np.array(["" if one in stand_ins else one for one in values], object)[
            codes
        ]
    else:
        cells["value"] = [
            "" if is_missing(text) or labels.is_stand_in(text) else plain(text)
            for text in cells["text"]
        ]
    return cells[cells["value"] != ""]


def _gathered(role: str, fields: list[Field], kept: list[int], names: list[str]) -> Table:
    """Return one column, with a cell for each of the kept bags."""
    return _Gathered.of(
        [(fields, one_a_bag(fields, _cells(fields, role), names, role).reindex(kept))]
    )


def _labelled(
    roles: dict[str, list[Field]], several: list[list[Field]], names: list[str], wanted: Wanted
) -> tuple[list[int], dict[str, Any]]:
    """Return the bags that have a label, with their labels, proportions and weights."""
    chosen = [*roles.items(), *(("label", fields) for fields in several[1:])]
    chosen.sort(key=lambda pair: pair[0] != "label")
    kinds = ["target" if role == "label" and wanted.has_target else role for role, _ in chosen]
    cells = [
        one_a_bag(fields, _cells(fields, kind), names, kind)
        for kind, (_, fields) in zip(kinds, chosen, strict=True)
    ]
    first = chosen[0][1]
    kept = cells[0].index
    for own in cells[1 : len(several) + 2 * ("event" in roles)]:
        kept = kept[kept.isin(own.index)]
    _warn_of_strays(first, cells[0], kept, names)
    origins = [(fields, own.reindex(kept)) for (_, fields), own in zip(chosen, cells, strict=True)]
    gathered = replace(_Gathered.of(origins), several_labels=list(range(len(several))))
    positions = {role: at for at, (role, _) in reversed(list(enumerate(chosen)))}
    ids = [names[bag] for bag in kept]
    return kept.tolist(), annotate(gathered, positions, wanted, np.arange(len(ids)), ids)


def _warn_of_strays(
    fields: list[Field], cells: pd.DataFrame, kept: pd.Index, names: list[str]
) -> None:
    table = fields[0].link.table
    if not len(kept):
        raise table.error("no slide of the folder has a label here. Fill them in.")
    for link, column in fields:
        is_filled = [not is_missing(text) for text in link.table.text(column).to_pylist()]
        if absent := _unmatched(link, range(len(names)), np.array(is_filled)):
            listed = listing(absent, _MOST_LISTED)
            warn(
                link.table.path, f"left out {len(absent):,} of the labels with no slide: {listed}."
            )
    if bare := sorted(set(names) - {names[bag] for bag in kept}):
        texts = pd.concat(one.cells() for one in fields).query("bag not in @cells.index")["text"]
        words = sorted(text for text in set(texts) if not is_missing(text))
        note = f" {listing(words)} is taken for no label. If it is a class, rename it." * bool(
            words
        )
        listed = listing(bare, _MOST_LISTED)
        warn(table.path, f"left out {len(bare):,} of the slides, with no label: {listed}.{note}")


def _unmatched(link: Link, bags: Any, among: Any = True) -> list[str]:
    """Return the keys of the rows, `among` some, that tell of none of these bags."""
    codes, keys = link.table.factorize(link.key)
    matched = link.pairs["row"][link.pairs["bag"].isin(bags)]
    is_stray = ~np.isin(np.arange(len(codes)), matched) & among
    return sorted({keys[code] for code in codes[is_stray]} - {""})


def _splits(fields: list[Field], named_links: list[Link], names: list[str]) -> pd.Series | None:
    """Return each bag's split. With no `fields`, it is in the file names of the `named_links`."""
    if fields:
        by_link = {one.link: [f.column for f in fields if f.link is one.link] for one in fields}
        by_row = {link: splits.read_splits(link.table, own) for link, own in by_link.items()}
        fields = [Field(link, own[0]) for link, own in by_link.items()]
    else:
        words = {link: word for link in named_links if (word := splits.split_in_name(link.table))}
        if len(set(words.values())) < 2:
            return None
        by_row = {link: np.full(len(link.table.lines), word) for link, word in words.items()}
        fields = [Field(link, link.key) for link in by_row]
    cells = pd.concat(
        link.pairs.assign(field=at, text=own[link.pairs["row"]], value=lambda cells: cells["text"])
        for at, (link, own) in enumerate(by_row.items())
    )
    return one_a_bag(fields, cells[cells["value"] != ""], names, "split")["value"]


def _renumbered(link: Link, kept: list[int]) -> Link:
    """Keep some of a link's bags, and number them in that order."""
    pairs = link.pairs.assign(bag=pd.Index(kept).get_indexer(link.pairs["bag"]))
    return replace(link, pairs=pairs[pairs["bag"] >= 0])
