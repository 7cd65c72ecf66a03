"""Groups the rows of a table of instances into bags."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bkm_jax.io import (
    clinical,
    columns,
    patients,
    splits,
)
from bkm_jax.io.annotations import Column, ReadOptions, bag_annotations
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.errors import quote, warn
from bkm_jax.io.fields import Field, TableLink, describe_fields
from bkm_jax.io.grammar import as_number
from bkm_jax.io.labels import (
    factorize_labels,
    identifiers,
    instance_labels,
    is_binary,
    value_per_bag,
)
from bkm_jax.io.leaks import warn_of_leaks
from bkm_jax.io.numbers import check_missing, number_matrix
from bkm_jax.io.table import Table, column_names, name_key


def assemble(table: Table, options: ReadOptions, fixed: dict[str, int] | None = None) -> BagFile:
    """Group a table's rows into bags, with their features and what the table says of each bag.

    `fixed` maps roles to columns. If it is given, no other role is guessed.
    """
    named = {role: table.find(column) for role, column in options.roles.items()}
    features, ignored = options.features, options.ignored
    categorical = [*map(table.find, options.categorical)]
    if table.matrix is None:
        chosen = None if features is None else [table.find(column) for column in features]
        dropped = {table.find(column) for column in ignored}
    else:
        chosen, dropped = None, {table.find(c) for c in ignored if c in table.names}
    covariates = [] if fixed else [*map(table.find, options.covariates)]
    dropped |= {*map(table.find, options.several_labels), *categorical, *covariates}
    # Events and sites are never guessed from names, and the site's column may also be the group.
    extra: dict[str, int] = {role: named.pop(role) for role in ("event", "site") if role in named}
    dropped |= set(extra.values()) - set(named.values())
    coords, kept = ([*map(table.find, given)] for given in (options.coords, options.kept))
    if len(coords) > 2:
        raise table.error("`coord_columns` takes one or two columns. Drop the others.")
    dropped |= {*table.several_labels, *coords} - set(chosen or ())
    roles = fixed or columns.find_roles(table, named, dropped | set(chosen or ()))
    # A column that is kept may still be the bag's id or its label.
    dropped |= set(kept) - {*roles.values(), *(chosen or ())}
    if "label" in named:
        table = replace(table, several_labels=[*map(table.find, options.several_labels)])
    free = sorted(set(range(len(table.names))) - dropped - {*roles.values(), *(chosen or ())})
    split_columns = [roles["split"]] if "split" in roles else []
    if not (split_columns or fixed):
        split_columns = splits.find_splits(table, free)
        # Flags such as is_train are left to `find_features`, so `_left_out` keeps their values.
        dropped |= {j for j in split_columns if not columns.is_bookkeeping(table.names[j])}

    bag, ids = _bags_of_rows(table, roles["bag"], guessed="bag" not in named | table.roles)
    annotations = bag_annotations(table, roles | extra, options, bag, ids)
    if covariates:
        covariate_values = {
            table.names[j]: clinical.covariate(table, j, bag, ids, options.decimal)
            for j in covariates
        }
        annotations["covariates"] = pd.DataFrame(covariate_values).set_axis(ids)
    if "site" in extra:
        annotations["sites"] = clinical.sites(table, extra["site"], bag, ids)
    id_columns: list[int] = []
    row_labels = None
    if options.read_labels and "instance_label" in roles:
        row_labels = instance_labels(table, roles["instance_label"])

    if table.matrix is not None:
        ignored_features = [column for column in ignored if column not in table.names]
        matrix, names = _stored_features(table, table.matrix, features, ignored_features)
    else:
        if chosen is None:
            chosen, id_columns = columns.find_features(table, dropped | set(roles.values()))
        chosen = [j for j in chosen if j not in dropped]
        chosen_names = [table.names[j] for j in chosen]
        columns.check_names(table, chosen_names + [table.names[j] for j in categorical])
        matrix = number_matrix(table, chosen, options.decimal)
        names = chosen_names if table.has_header else None
        if features is None:
            classes = annotations["labels"] if np.ndim(annotations.get("labels", 0)) == 1 else None
            warn_of_leaks(table, chosen_names, matrix, bag, classes, "label" in roles)
    if options.read_labels and not fixed:
        unused = [j for j in free if j not in (*split_columns, *(chosen or ()))]
        pairs = pd.DataFrame({"row": np.arange(len(bag)), "bag": bag})
        link = TableLink(table, roles["bag"], pairs)
        annotations |= _patients_and_splits(link, ids, roles, annotations, split_columns, unused)
    if categorical:
        matrix = _with_categories(table, matrix, names, categorical)
        names = matrix.columns.tolist()

    # Bags are views of one matrix, which is copied only if their rows are not adjacent.
    order = slice(None) if (np.diff(bag) >= 0).all() else np.argsort(bag, kind="stable")
    ends = np.cumsum(np.bincount(bag)).tolist()

    def split(values: Any) -> list[Any]:
        values = values.iloc[order].iloc if isinstance(values, pd.DataFrame) else values[order]
        return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    left_out = {table.names[j]: split(_whole_numbers(table, j)) for j in id_columns}
    return BagFile(
        bags=split(matrix),
        ids=ids,
        feature_names=names,
        instance_labels=None if row_labels is None else split(row_labels),
        rows=split(np.arange(len(bag))),
        lines=split(table.lines),
        coords=split(number_matrix(table, coords, options.decimal)) if coords else None,
        kept=split(pd.DataFrame({table.names[j]: table.text(j).to_pandas() for j in kept}))
        if kept
        else None,
        _left_out=[{name: left_out[name][index] for name in left_out} for index in range(len(ids))]
        if left_out
        else None,
        **annotations,
    )


def _patients_and_splits(
    link: TableLink,
    ids: list[str],
    roles: dict[str, int],
    annotations: dict[str, Any],
    split_columns: list[int],
    unused: list[int],
) -> dict[str, Any]:
    """Return the bags' `groups` and any `splits`, and the `sources` of every role."""
    table, fields = link.table, [Field(link, column) for column in unused]
    sources = {role: table.describe_column(column) for role, column in roles.items()}
    result: dict[str, Any] = {"sources": sources, "groups": annotations.get("groups")}
    if "group" not in roles and (patient_fields := patients.patient_fields(fields)):
        result["groups"] = patients.fill_missing_groups(table.path, patient_fields[0].by_bag(), ids)
        sources["group"] = patient_fields[0].description
    elif "group" not in roles:
        result |= patients.infer_groups(table.path, ids, fields, annotations.get("labels"), sources)
    # A flag that varies within a bag describes its instances, so it is not a split.
    split_columns = [
        j
        for j in split_columns
        if not is_binary(factorize_labels(table, j)[1]) or Field(link, j).by_bag() is not None
    ]
    if split_columns:
        codes, names = pd.factorize(splits.read_splits(table, split_columns, allow_missing=False))
        bag = link.pairs["bag"].to_numpy()
        result["splits"] = names[value_per_bag(table, split_columns[0], codes, bag, ids, "split")]
        sources["split"] = describe_fields([Field(link, column) for column in split_columns])
        splits.warn_of_shared_groups(table, result["groups"], result["splits"])
    return result


def _whole_numbers(table: Table, column: int) -> np.ndarray:
    codes, cells = factorize_labels(table, column)
    return np.array([as_number(cell) for cell in cells])[codes]


def _with_categories(
    table: Table, matrix: np.ndarray, names: list[str] | None, categorical: list[int]
) -> pd.DataFrame:
    """Return the numeric features as a DataFrame, followed by the categorical columns."""
    if names is None:
        raise table.error("`categorical_columns` needs a table with a header. Add one.")
    frame = pd.DataFrame(matrix, columns=names)
    for column in categorical:
        codes, values = table.factorize(column)
        # Only '' and '?' count as missing, since a word such as NA could be a category.
        texts = np.array([None if text in ("", "?") else text for text in values], object)
        frame[table.names[column]] = pd.Categorical(texts[codes])
    return frame


def _bags_of_rows(table: Table, column: int, guessed: bool) -> tuple[np.ndarray, list[str]]:
    """Return each row's bag and the bags' ids, and warn if the ids look mistaken."""
    bag, ids = identifiers(table, column, "bag")
    name = table.names[column]
    if guessed and len(ids) == len(bag) > 1 and not name_key(name).startswith("bag"):
        warn(table.path, f"by {quote(name)}, every row is its own bag. Check `bag_column`.")
    seen: dict[str, str] = {}
    if variant := next(
        (text for text in ids if seen.setdefault(text.casefold(), text) != text), None
    ):
        pair = f"{quote(seen[variant.casefold()])} and {quote(variant)}"
        warn(table.path, f"{pair} are read as two bags. If they are one, spell them alike.")
    return bag, ids


def _stored_features(
    table: Table,
    matrix: np.ndarray | csr_array,
    features: list[Column] | None,
    ignored: list[Column],
) -> tuple[np.ndarray | csr_array, list[str] | None]:
    """Select from and check the features of a format that keeps them as a matrix."""
    names = table.matrix_names or column_names([""] * matrix.shape[1], has_header=False)
    if features is not None or ignored:
        stored = Table(table.path, names, [], table.lines)
        dropped = set(map(stored.find, ignored))
        chosen = range(len(names)) if features is None else map(stored.find, features)
        kept = [j for j in chosen if j not in dropped]
        matrix, names = matrix[:, kept], [names[j] for j in kept]
    columns.check_names(table, names)
    check_missing(table, matrix, names)
    if not hasattr(matrix, "tocoo"):
        matrix = np.ascontiguousarray(matrix)
    return matrix, names if table.matrix_names else None
