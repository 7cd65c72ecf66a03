"""Gathers a table with a row an instance into bags."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import (
    clinical,
    columns,
    patients,
    splits,
)
from bkm_jax.io.annotations import Column, Wanted, annotate
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.errors import quote, warn
from bkm_jax.io.fields import Field, Link, places
from bkm_jax.io.grammar import as_number
from bkm_jax.io.labels import identifiers, instance_labels, is_binary, per_bag, spellings
from bkm_jax.io.leaks import warn_of_leaks
from bkm_jax.io.numbers import check_gaps, number_matrix
from bkm_jax.io.table import Table, column_names, name_key


def assemble(table: Table, wanted: Wanted, fixed: dict[str, int] | None = None) -> BagFile:
    """Gather a table's rows into bags. With `fixed` roles, no column is taken for any other."""
    named = {role: table.find(column) for role, column in wanted.roles.items()}
    features, ignored = wanted.features, wanted.ignored
    categorical = [*map(table.find, wanted.categorical)]
    if table.matrix is None:
        chosen = None if features is None else [table.find(column) for column in features]
        dropped = {table.find(column) for column in ignored}
    else:
        chosen, dropped = None, {table.find(c) for c in ignored if c in table.names}
    covariates = [] if fixed else [*map(table.find, wanted.covariates)]
    dropped |= {*map(table.find, wanted.several_labels), *categorical, *covariates}
    # These have no usual names to be found by, and a site may be a group as well.
    extra: dict[str, int] = {role: named.pop(role) for role in ("event", "site") if role in named}
    dropped |= set(extra.values()) - set(named.values())
    coords, kept = ([*map(table.find, own)] for own in (wanted.coords, wanted.kept))
    if len(coords) > 2:
        raise table.error("`coord_columns` takes one or two columns. Drop the others.")
    dropped |= {*table.several_labels, *coords} - set(chosen or ())
    roles = fixed or columns.find_roles(table, named, dropped | set(chosen or ()))
    # A column that is kept may still be the bag's id or its label.
    dropped |= set(kept) - {*roles.values(), *(chosen or ())}
    if "label" in named:
        table = replace(table, several_labels=[*map(table.find, wanted.several_labels)])
    free = sorted(set(range(len(table.names))) - dropped - {*roles.values(), *(chosen or ())})
    split_columns = [roles["split"]] if "split" in roles else []
    if not (split_columns or fixed):
        split_columns = splits.find_splits(table, free)
        # Flags are left out of the features by their names, in a way that stored models survive.
        dropped |= {j for j in split_columns if not columns.is_bookkeeping(table.names[j])}

    bag, ids = _bags_of_rows(table, roles["bag"], guessed="bag" not in named | table.roles)
    by_bag, own_labels = annotate(table, roles | extra, wanted, bag, ids), None
    if covariates:
        each = {
            table.names[j]: clinical.covariate(table, j, bag, ids, wanted.decimal)
            for j in covariates
        }
        by_bag["covariates"] = pd.DataFrame(each).set_axis(ids)
    if "site" in extra:
        by_bag["sites"] = clinical.sites(table, extra["site"], bag, ids)
    clerical: list[int] = []
    if wanted.read_labels and "instance_label" in roles:
        own_labels = instance_labels(table, roles["instance_label"])

    if table.matrix is not None:
        others = [column for column in ignored if column not in table.names]
        matrix, names = _stored_features(table, table.matrix, features, others)
    else:
        if chosen is None:
            chosen, clerical = columns.find_features(table, dropped | set(roles.values()))
        chosen = [j for j in chosen if j not in dropped]
        shown = [table.names[j] for j in chosen]
        columns.check_names(table, shown + [table.names[j] for j in categorical])
        matrix = number_matrix(table, chosen, wanted.decimal)
        names = shown if table.has_header else None
        if features is None:
            classes = by_bag["labels"] if np.ndim(by_bag.get("labels", 0)) == 1 else None
            warn_of_leaks(table, shown, matrix, bag, classes, "label" in roles)
    if wanted.read_labels and not fixed:
        unused = [j for j in free if j not in (*split_columns, *(chosen or ()))]
        link = Link(table, roles["bag"], pd.DataFrame({"row": np.arange(len(bag)), "bag": bag}))
        by_bag |= _patients_and_splits(link, ids, roles, by_bag, split_columns, unused)
    if categorical:
        matrix = _with_categories(table, matrix, names, categorical)
        names = matrix.columns.tolist()

    # Bags are views of one matrix, which is copied only if their rows are not adjacent.
    order = slice(None) if (np.diff(bag) >= 0).all() else np.argsort(bag, kind="stable")
    ends = np.cumsum(np.bincount(bag)).tolist()

    def split(values: Any) -> list[Any]:
        values = values.iloc[order].iloc if isinstance(values, pd.DataFrame) else values[order]
        return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    spare = {table.names[j]: split(_whole_numbers(table, j)) for j in clerical}
    return BagFile(
        bags=split(matrix),
        ids=ids,
        feature_names=names,
        instance_labels=None if own_labels is None else split(own_labels),
        rows=split(np.arange(len(bag))),
        lines=split(table.lines),
        coords=split(number_matrix(table, coords, wanted.decimal)) if coords else None,
        kept=split(pd.DataFrame({table.names[j]: table.text(j).to_pandas() for j in kept}))
        if kept
        else None,
        _left_out=[{name: spare[name][at] for name in spare} for at in range(len(ids))]
        if spare
        else None,
        **by_bag,
    )


def _patients_and_splits(
    link: Link,
    ids: list[str],
    roles: dict[str, int],
    known: dict[str, Any],
    split_columns: list[int],
    unused: list[int],
) -> dict[str, Any]:
    """Return those of a table with a row an instance, and the `sources` of all that it gave."""
    table, fields = link.table, [Field(link, column) for column in unused]
    sources = {role: table.place(column) for role, column in roles.items()}
    found: dict[str, Any] = {"sources": sources, "groups": known.get("groups")}
    if "group" not in roles and (own := patients.patient_fields(fields)):
        found["groups"] = patients.with_strays(table.path, own[0].by_bag(), ids)
        sources["group"] = own[0].place
    elif "group" not in roles:
        found |= patients.guess(table.path, ids, fields, known.get("labels"), sources)
    # A flag that differs within a bag marks something of its instances.
    split_columns = [
        j
        for j in split_columns
        if not is_binary(spellings(table, j)[1]) or Field(link, j).by_bag() is not None
    ]
    if split_columns:
        codes, names = pd.factorize(splits.read_splits(table, split_columns, may_lack=False))
        bag = link.pairs["bag"].to_numpy()
        found["splits"] = names[per_bag(table, split_columns[0], codes, bag, ids, "split")]
        sources["split"] = places([Field(link, column) for column in split_columns])
        splits.warn_of_shared_groups(table, found["groups"], found["splits"])
    return found


def _whole_numbers(table: Table, column: int) -> np.ndarray:
    codes, cells = spellings(table, column)
    return np.array([as_number(cell) for cell in cells])[codes]


def _with_categories(
    table: Table, matrix: Any, names: list[str] | None, categorical: list[int]
) -> pd.DataFrame:
    if names is None:
        raise table.error("`categorical_columns` needs a table with a header. Add one.")
    frame = pd.DataFrame(matrix, columns=names)
    for column in categorical:
        codes, values = table.factorize(column)
        # Of the words for a gap, NA and its like could well be names.
        texts = np.array([None if text in ("", "?") else text for text in values], object)
        frame[table.names[column]] = pd.Categorical(texts[codes])
    return frame


def _bags_of_rows(table: Table, column: int, guessed: bool) -> tuple[np.ndarray, list[str]]:
    bag, ids = identifiers(table, column, "bag")
    name = table.names[column]
    if guessed and len(ids) == len(bag) > 1 and not name_key(name).startswith("bag"):
        warn(table.path, f"by {quote(name)}, every row is its own bag. Check `bag_column`.")
    seen: dict[str, str] = {}
    if twin := next((text for text in ids if seen.setdefault(text.casefold(), text) != text), None):
        pair = f"{quote(seen[twin.casefold()])} and {quote(twin)}"
        warn(table.path, f"{pair} are read as two bags. If they are one, spell them alike.")
    return bag, ids


def _stored_features(
    table: Table, matrix: Any, features: list[Column] | None, ignored: list[Column]
) -> tuple[np.ndarray, list[str] | None]:
    """Select from and check the features of a format that keeps them as a matrix."""
    names = table.matrix_names or column_names([""] * matrix.shape[1], has_header=False)
    if features is not None or ignored:
        stored = Table(table.path, names, [], table.lines)
        dropped = set(map(stored.find, ignored))
        chosen = range(len(names)) if features is None else map(stored.find, features)
        kept = [j for j in chosen if j not in dropped]
        matrix, names = matrix[:, kept], [names[j] for j in kept]
    columns.check_names(table, names)
    is_sparse = hasattr(matrix, "tocoo")
    check_gaps(table, matrix, names)
    return matrix if is_sparse else np.ascontiguousarray(
        matrix
    ), names if table.matrix_names else None
