"""`read_bags`: recognise the format, parse it into a table, and group the rows."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import arff, arrays, authors, columns, matlab, sparse_text
from bkm_jax.io.annotations import Column, Wanted, annotate
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.cohort import read_cohort
from bkm_jax.io.delimited import read_delimited
from bkm_jax.io.errors import DataFileError, quote, warn
from bkm_jax.io.labels import identifiers, instance_labels, spellings
from bkm_jax.io.leaks import warn_of_leaks
from bkm_jax.io.numbers import as_number, check_gaps, number_matrix
from bkm_jax.io.source import MAX_BYTES, Source, local_path, open_source
from bkm_jax.io.table import NameTest, Table, column_names, name_key
from bkm_jax.io.tabular import ZIP, read_binary_table


def read_bags(
    path: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    splits: str | os.PathLike[str] | None = None,
    bag_column: Column | None = None,
    label_column: Column | None = None,
    feature_columns: Sequence[Column] | None = None,
    ignore_columns: Sequence[Column] = (),
    instance_label_column: Column | None = None,
    proportion_column: Column | None = None,
    group_column: Column | None = None,
    label_columns: Sequence[Column] = (),
    target_column: Column | None = None,
    weight_column: Column | None = None,
    categorical_columns: Sequence[Column] = (),
    keep_sparse: bool = False,
    read_labels: bool = True,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> BagFile:
    """Read bags of instances from a local file, or from a folder with one file a bag.

    The format is recognised from the content: CSV and other delimited text, xlsx, Parquet,
    npz, UCI `.data`, Weka's ARFF, MATLAB, svmlight, Andrews's sparse text, or the format of
    the paper's authors, with or without gzip around it.

    A column is given by name, in any letter case, or by its position from 0. The columns
    of a table without a header are called 'column1', 'column2' and so on.

    Parameters
    ----------
    path : str or path
        The file or folder. A URL is not fetched. A folder's files, such as slides, are h5, npy,
        npz, CSV or pt, and are read when they are used.
    labels : str or path, optional
        For a folder: a table with a row a file, to which the other arguments then apply. It may
        be in the folder. Without it, subfolders name the classes.
    splits : str or path, optional
        For a folder: a table with the files' names under `train`, `val` and `test`.
    bag_column, label_column : str or int, optional
        The bag of each row and that bag's label. Found by common names if not given.
    feature_columns : sequence of str or int, optional
        The features, in this order. By default, every column of numbers that is not named
        like an id, a label or a row number.
    ignore_columns : sequence of str or int
        Columns that are not read at all.
    instance_label_column, proportion_column : str or int, optional
        Each row's own label, and its bag's share of positives. Found by common names.
    group_column : str or int, optional
        A column, or an array in an npz file, with one value a bag, such as a fold.
    label_columns : sequence of str or int
        In place of `label_column`: columns of 0 and 1, for several labels a bag.
    target_column : str or int, optional
        In place of `label_column`: a number for each bag, for a regressor.
    weight_column : str or int, optional
        Each bag's weight.
    categorical_columns : sequence of str or int
        Features whose values are names. They come after the others.
    keep_sparse : bool, default False
        Whether the bags of a file of sparse text are sparse matrices.
    read_labels : bool, default True
        If false, labels and proportions are passed over, gaps and all, as suits prediction.
    decimal : {'.', ','}, optional
        The decimal mark. Needed only if no number in the file settles it.
    encoding : str, optional
        Needed only for text that is neither Unicode nor Windows-1252.
    sheet : str, optional
        The sheet of a workbook. Needed only if several could hold the table.
    max_bytes : int, default 8 GiB
        The most that a file may take when unpacked.

    Returns
    -------
    BagFile

    Raises
    ------
    DataFileError
        If the file is unreadable or ambiguous, or has a missing label or two labels for a
        bag. The message gives the line, the column and the remedy.

    Warns
    -----
    DataFileWarning
        If a column is left out unasked, a feature has the values of an id or a label, or one has
        missing values, which are read as NaN.
    """
    if decimal not in (None, ".", ","):
        raise DataFileError(path, f"`decimal` must be '.' or ',', not {decimal!r}.")
    several = _listed(label_columns) or []
    if (label_column is not None) + (target_column is not None) + bool(several) > 1:
        problem = "give only one of `label_column`, `label_columns` and `target_column`."
        raise DataFileError(path, problem)
    given = {
        "bag": bag_column,
        "label": next((c for c in (label_column, target_column, *several) if c is not None), None),
        "instance_label": instance_label_column,
        "proportion": proportion_column,
        "group": group_column,
        "weight": weight_column,
    }
    wanted = Wanted(
        roles={role: column for role, column in given.items() if column is not None},
        several_labels=several,
        has_target=target_column is not None,
        categorical=_listed(categorical_columns) or [],
        features=_listed(feature_columns),
        ignored=_listed(ignore_columns) or [],
        read_labels=read_labels,
        decimal=decimal,
    )
    if (path := local_path(path)).is_dir():
        return read_cohort(path, labels, splits, wanted, encoding, sheet, max_bytes)
    if labels is not None or splits is not None:
        problem = "`labels` and `splits` go with a folder of slides. A file has them as columns."
        raise DataFileError(path, problem)
    table = _parse(
        open_source(path, encoding, max_bytes),
        wanted.is_known,
        sheet,
        # A column given by position might be an id, whose spelling must survive.
        parse_numbers=decimal is None and all(isinstance(c, str) for c in wanted.named),
        keep_sparse=keep_sparse,
    )
    return _assemble(table, wanted)


def _listed(names: Sequence[Column] | None) -> list[Column] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str | int) else list(names)


def _parse(
    source: Source, is_known: NameTest, sheet: str | None, parse_numbers: bool, keep_sparse: bool
) -> Table:
    if source.data.startswith(ZIP) and any(n.endswith(".npy") for n in source.archive_members()):
        return arrays.read_npz(source)
    if source.data.startswith(b"MATLAB ") and b"MAT-file" in source.data[:30]:
        return matlab.read(source)
    if (table := read_binary_table(source, is_known, sheet)) is not None:
        return table
    if source.path.suffix.lower() == ".names":
        raise DataFileError(source.path, "this only describes the columns. Give the .data file.")
    text = source.utf8()
    for module in authors, arff:
        if module.recognises(text):
            return module.read(source, text)
    if sparse_text.recognises(text):
        return sparse_text.read(source, text, keep_sparse)
    return read_delimited(source.path, text, is_known, parse_numbers=parse_numbers)


def _assemble(table: Table, wanted: Wanted) -> BagFile:
    named = {role: table.find(column) for role, column in wanted.roles.items()}
    features, ignored = wanted.features, wanted.ignored
    categorical = [*map(table.find, wanted.categorical)]
    if table.matrix is None:
        chosen = None if features is None else [table.find(column) for column in features]
        dropped = {table.find(column) for column in ignored}
    else:
        chosen, dropped = None, {table.find(c) for c in ignored if c in table.names}
    dropped |= {*map(table.find, wanted.several_labels), *categorical}
    dropped |= set(table.several_labels) - set(chosen or ())
    roles = columns.find_roles(table, named, dropped | set(chosen or ()))

    bag, ids = _bags_of_rows(table, roles["bag"], guessed="bag" not in named | table.roles)
    by_bag, own_labels = annotate(table, roles, wanted, bag, ids), None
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
        _left_out=[{name: spare[name][at] for name in spare} for at in range(len(ids))]
        if spare
        else None,
        **by_bag,
    )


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
