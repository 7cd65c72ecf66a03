"""Joins a cohort's tables to its bags, and finds each bag's label, patient and split in them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import clinical, columns, labels, patients, splits
from bkm_jax.io.annotations import Column, ReadOptions, bag_annotations
from bkm_jax.io.errors import MAX_LISTED_SLIDES, DataFileError, listing, warn
from bkm_jax.io.fields import Field, TableLink, describe_fields, one_value_per_bag
from bkm_jax.io.grammar import is_missing
from bkm_jax.io.keys import without_zero_decimals
from bkm_jax.io.links import link_tables
from bkm_jax.io.table import Table, column_of, name_key

# Classes. A column with more distinct values is not guessed to be the label: it is more likely to
# hold ids or measurements.
_MAX_GUESSED_CLASSES = 10


@dataclass(frozen=True)
class _JoinedTable(Table):
    """A table with a row for each bag, whose errors name the file and line of the source cell."""

    origins: list[tuple[list[Field], pd.DataFrame]] = field(default_factory=list)
    """For each column, its source fields and their cells as `one_value_per_bag` returns them."""

    @classmethod
    def of(cls, origins: list[tuple[list[Field], pd.DataFrame]]) -> "_JoinedTable":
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
        origin = fields[int(cell["field"])]
        has_row = row is not None and pd.notna(cell["row"])
        return origin.link.table.error(
            problem, int(cell["row"]) if has_row else None, origin.column
        )


def join(
    names: list[str], label_tables: list[Table], split_tables: list[Table], options: ReadOptions
) -> tuple[list[int], dict[str, Any]]:
    """Return the positions in `names` of the bags to keep, and their `BagFile` attributes by name.

    If labels are read from `label_tables`, unlabelled bags are left out and the rest are put in the
    tables' order.
    """
    tables = [splits.unstacked(table) for table in (*label_tables, *split_tables)]
    key_columns = [
        None if "bag" not in options.roles else table.look_up(options.roles["bag"])
        for table in tables
    ]
    if "bag" in options.roles and set(key_columns) == {None}:
        tables[0].find(options.roles["bag"])  # No table has the column, so this raises the error.
    links = link_tables(tables, names, key_columns)
    named = {
        role: _named_fields(links, column)
        for role, column in options.roles.items()
        if role != "bag"
    }
    several_labels = [_named_fields(links, column) for column in options.several_labels]
    covariates = [_named_fields(links, column) for column in options.covariates]
    ignored = [_named_fields(links, column) for column in options.ignored]
    taken = set(chain(*named.values(), *several_labels, *covariates, *ignored))
    free = [field for link in links for field in link.fields if field not in taken]
    free = [field for field in free if field.link.table.is_flat(field.column)]

    group_fields = named.get("group") or patients.patient_fields(free) or _shared_keys(links)
    split_fields = named.get("split") or _split_fields(links[len(label_tables) :] or links, free)
    keys = {name_key(link.table.names[link.key]) for link in links}
    key_fields = [field for field in free if name_key(field.name) in keys]
    used = {*group_fields, *split_fields, *key_fields}
    free = [field for field in free if field not in used and not columns.is_person(field.name)]
    kept = list(range(len(names)))
    annotations: dict[str, Any] = {}
    # The bags' source is a table with a row for each bag, in preference to a table of patients.
    bag_link = max(
        links,
        key=lambda link: (
            columns.is_slide(link.table.names[link.key]),
            link.pairs["row"].is_unique,
        ),
    )
    sources = {"bag": bag_link.table.describe_column(bag_link.key)}
    if label_tables and options.read_labels:
        candidates = [field for field in free if field.link in links[: len(label_tables)]]
        roles = {
            role: fields
            for role, fields in named.items()
            if role in ("label", "event", "proportion", "weight")
        }
        roles.setdefault("proportion", _by_name("proportion", candidates))
        roles.setdefault("label", _by_name("label", candidates))
        if not roles["label"] and not roles["proportion"]:
            roles["label"] = _likely_label(
                candidates, tables[0], required=not options.labels_optional
            )
        roles = {role: fields for role, fields in roles.items() if fields}
        free = [field for field in free if not any(field in fields for fields in roles.values())]
        if roles:
            kept, annotations = _labelled_bags(roles, several_labels, names, options)
            label_fields = roles.get("label") or roles.get("proportion", [])
            sources["label"] = describe_fields(
                [fields[0] for fields in several_labels] or label_fields
            )

    ids, path = [names[bag] for bag in kept], tables[0].path
    if covariates:
        joined = (_joined_column("covariate", fields, kept, names) for fields in covariates)
        arguments = 0, np.arange(len(ids)), ids, options.decimal
        annotations["covariates"] = pd.DataFrame(
            {table.names[0]: clinical.covariate(table, *arguments) for table in joined}
        ).set_axis(ids)
    if not options.read_labels:
        return kept, annotations | {"sources": sources}
    if "site" in named:
        table = _joined_column("site", named["site"], kept, names)
        annotations["sites"] = clinical.sites(table, 0, np.arange(len(ids)), ids)
    if group_fields:
        cells = one_value_per_bag(group_fields, _cells(group_fields, "group"), names, "group")
        annotations["groups"] = patients.fill_missing_groups(
            path, cells["value"].reindex(kept).reset_index(drop=True), ids
        )
        sources["group"] = describe_fields(group_fields)
    if (by_bag := _splits(split_fields, links[len(label_tables) :] or links, names)) is not None:
        annotations["splits"] = by_bag.reindex(kept).fillna("").to_numpy(str)
        sources["split"] = describe_fields(split_fields) or "the tables' names"
        split_table = split_fields[0].link.table if split_fields else tables[-1]
        for link in links[len(label_tables) :]:
            if absent := _unmatched_keys(link, kept):
                warn(
                    link.table.path,
                    f"no labelled slide is called {listing(absent, MAX_LISTED_SLIDES)}.",
                )
        if unlisted := [ids[index] for index in np.flatnonzero(annotations["splits"] == "")]:
            warn(split_table.path, f"in no split are {listing(unlisted, MAX_LISTED_SLIDES)}.")
        splits.warn_of_shared_groups(split_table, annotations.get("groups"), annotations["splits"])
    elif split_tables:
        raise tables[-1].error(
            "no column gives the splits. List the slides under train, val and test, or write those "
            "words in a column 'split'."
        )
    if "groups" not in annotations:
        renumbered = {link: _renumbered(link, kept) for link in links}
        unused = [Field(renumbered[field.link], field.column) for field in free]
        annotations |= patients.infer_groups(path, ids, unused, annotations.get("labels"), sources)
    return kept, annotations | {"sources": sources}


def _named_fields(links: list[TableLink], column: Column) -> list[Field]:
    """Return the column that the user named, from every table that has it.

    A column given by position is looked up only in the first table.
    """
    searched = links if isinstance(column, str) else links[:1]
    fields = [Field(link, j) for link in searched if (j := link.table.look_up(column)) is not None]
    if not fields:
        names = [name for link in links for name in link.table.names]
        raise links[0].table.error(f"there is no column {column!r}. Choose from {listing(names)}.")
    return fields


def _shared_keys(links: list[TableLink]) -> list[Field]:
    """Return the first key column with a row that matches several bags, and so groups them."""
    return [Field(link, link.key) for link in links if not link.pairs["row"].is_unique][:1]


def _split_fields(links: list[TableLink], free: list[Field]) -> list[Field]:
    """Return the `free` columns of these tables that give the splits."""
    return [
        Field(link, column)
        for link in links
        for column in splits.find_splits(
            link.table,
            [field.column for field in free if field.link is link and field.column != link.key],
        )
    ]


def _by_name(role: str, fields: list[Field]) -> list[Field]:
    """Return the fields whose names best match a role."""
    fields = [
        field for field in fields if not columns.is_coordinate(field.link.table, field.column)
    ]
    return [fields[index] for index in columns.best_matches(role, [field.name for field in fields])]


def _likely_label(fields: list[Field], table: Table, required: bool) -> list[Field]:
    """Guess the label: a column named like 'condition', or the only column, if it holds classes.

    If there is none, return [] or, if a label is `required`, raise an error.
    """
    fields = [field for field in fields if not columns.is_bookkeeping(field.name)]
    likely = _by_name("likely_label", fields) or fields
    if len({name_key(field.name) for field in likely}) == 1:
        counts = _cells(likely, "label")["value"].value_counts()
        if 2 <= len(counts) <= min(_MAX_GUESSED_CLASSES, counts.sum() / 2):
            return likely
    if required:
        names = listing([field.name for field in likely] or table.names)
        raise table.error(f"none of {names} is plainly the label. Set `label_column`.")
    return []


def _cells(fields: list[Field], role: str) -> pd.DataFrame:
    """Return the cells that are filled in, each with the `value` by which it is compared."""
    parts = (field.cells().assign(field=index) for index, field in enumerate(fields))
    cells = pd.concat(parts, ignore_index=True)
    if role == "label":
        table = replace(fields[0].link.table, columns=[column_of(cells["text"].tolist())])
        codes, values = labels.factorize_labels(replace(table, names=[role]), 0)
        placeholders = labels.placeholders(values)
        values = ["" if value in placeholders else value for value in values]
        cells["value"] = np.array(values, object)[codes]
    else:
        cells["value"] = [
            "" if is_missing(text) or labels.is_placeholder(text) else without_zero_decimals(text)
            for text in cells["text"]
        ]
    return cells[cells["value"] != ""]


def _joined_column(role: str, fields: list[Field], kept: list[int], names: list[str]) -> Table:
    """Join the fields into a table of one column, with a cell for each kept bag."""
    return _JoinedTable.of(
        [(fields, one_value_per_bag(fields, _cells(fields, role), names, role).reindex(kept))]
    )


def _labelled_bags(
    roles: dict[str, list[Field]],
    several_labels: list[list[Field]],
    names: list[str],
    options: ReadOptions,
) -> tuple[list[int], dict[str, Any]]:
    """Return the bags that have a label, with their labels, proportions and weights."""
    chosen = [*roles.items(), *(("label", fields) for fields in several_labels[1:])]
    chosen.sort(key=lambda pair: pair[0] != "label")
    kinds = ["target" if role == "label" and options.has_target else role for role, _ in chosen]
    cells = [
        one_value_per_bag(fields, _cells(fields, kind), names, kind)
        for kind, (_, fields) in zip(kinds, chosen, strict=True)
    ]
    first = chosen[0][1]
    kept = cells[0].index
    # A bag needs each of several labels, and for survival both its time and its event.
    for (role, _), column in zip(chosen, cells, strict=True):
        if role in ("label", "event"):
            kept = kept[kept.isin(column.index)]
    _warn_of_unmatched(first, cells[0], kept, names)
    origins = [
        (fields, column.reindex(kept)) for (_, fields), column in zip(chosen, cells, strict=True)
    ]
    joined = replace(_JoinedTable.of(origins), several_labels=list(range(len(several_labels))))
    positions = {role: index for index, (role, _) in reversed(list(enumerate(chosen)))}
    ids = [names[bag] for bag in kept]
    return kept.tolist(), bag_annotations(joined, positions, options, np.arange(len(ids)), ids)


def _warn_of_unmatched(
    fields: list[Field], cells: pd.DataFrame, kept: pd.Index, names: list[str]
) -> None:
    """Warn of labels that match no slide, and of slides that have no label."""
    table = fields[0].link.table
    if not len(kept):
        raise table.error("no slide of the folder has a label here. Fill them in.")
    for link, column in fields:
        is_filled = [not is_missing(text) for text in link.table.text(column).to_pylist()]
        if absent := _unmatched_keys(link, range(len(names)), np.array(is_filled)):
            listed = listing(absent, MAX_LISTED_SLIDES)
            warn(
                link.table.path, f"left out {len(absent):,} of the labels with no slide: {listed}."
            )
    if omitted := sorted(set(names) - {names[bag] for bag in kept}):
        all_cells = pd.concat(field.cells() for field in fields)
        texts = all_cells.query("bag not in @cells.index")["text"]
        words = sorted(text for text in set(texts) if not is_missing(text))
        note = ""
        if words:
            note = f" {listing(words)} is taken for no label. If it is a class, rename it."
        listed = listing(omitted, MAX_LISTED_SLIDES)
        warn(table.path, f"left out {len(omitted):,} of the slides, with no label: {listed}.{note}")


def _unmatched_keys(
    link: TableLink, bags: Sequence[int], row_mask: np.ndarray | bool = True
) -> list[str]:
    """Return the sorted keys of the rows in `row_mask` that match none of `bags`."""
    codes, keys = link.table.factorize(link.key)
    matched = link.pairs["row"][link.pairs["bag"].isin(bags)]
    is_unmatched = ~np.isin(np.arange(len(codes)), matched) & row_mask
    return sorted({keys[code] for code in codes[is_unmatched]} - {""})


def _splits(fields: list[Field], links: list[TableLink], names: list[str]) -> pd.Series | None:
    """Return the split of each bag that has one, from `fields` or else the tables' file names."""
    if fields:
        by_link: dict[TableLink, list[int]] = {}
        for link, column in fields:
            by_link.setdefault(link, []).append(column)
        by_row = {link: splits.read_splits(link.table, chosen) for link, chosen in by_link.items()}
        fields = [Field(link, chosen[0]) for link, chosen in by_link.items()]
    else:
        words = {link: word for link in links if (word := splits.split_in_name(link.table))}
        if len(set(words.values())) < 2:
            return None
        by_row = {link: np.full(len(link.table.lines), word) for link, word in words.items()}
        fields = [Field(link, link.key) for link in by_row]
    cells = pd.concat(
        link.pairs.assign(
            field=index, text=row_splits[link.pairs["row"]], value=lambda cells: cells["text"]
        )
        for index, (link, row_splits) in enumerate(by_row.items())
    )
    return one_value_per_bag(fields, cells[cells["value"] != ""], names, "split")["value"]


def _renumbered(link: TableLink, kept: list[int]) -> TableLink:
    """Return a link to only the `kept` bags, which are renumbered in that order."""
    pairs = link.pairs.assign(bag=pd.Index(kept).get_indexer(link.pairs["bag"]))
    return replace(link, pairs=pairs[pairs["bag"] >= 0])
