"""`read_bags`, which recognises a file's format and passes the file to that format's reader."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bkm_jax.io import (
    arff,
    arrays,
    authors,
    clinical,
    columns,
    matlab,
    single_cell,
    sparse_text,
)
from bkm_jax.io.annotations import Column, ReadOptions
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.cohort import read_cohort
from bkm_jax.io.delimited import read_delimited
from bkm_jax.io.errors import DataFileError
from bkm_jax.io.instances import assemble
from bkm_jax.io.join import join
from bkm_jax.io.source import MAX_BYTES, Source, local_path, open_source
from bkm_jax.io.table import NamePredicate, Table, name_key
from bkm_jax.io.tabular import ZIP_MAGIC, read_binary_table, read_table
from bkm_jax.io.words import SPLITS

Location = str | os.PathLike[str]

# Bytes. A MATLAB file begins with a line such as 'MATLAB 5.0 MAT-file', which fits in this many.
_MATLAB_SIGNATURE_BYTES = 30


def read_bags(
    path: str | os.PathLike[str],
    *,
    labels: Location | Sequence[Location] | None = None,
    splits: Location | Sequence[Location] | None = None,
    bag_column: Column | None = None,
    label_column: Column | None = None,
    feature_columns: Sequence[Column] | None = None,
    ignore_columns: Sequence[Column] = (),
    instance_label_column: Column | None = None,
    proportion_column: Column | None = None,
    group_column: Column | None = None,
    split_column: Column | None = None,
    label_columns: Sequence[Column] = (),
    target_column: Column | None = None,
    time_column: Column | None = None,
    event_column: Column | None = None,
    event_value: str | None = None,
    order: Sequence[str] | None = None,
    covariate_columns: Sequence[Column] = (),
    site_column: Column | None = None,
    weight_column: Column | None = None,
    categorical_columns: Sequence[Column] = (),
    coord_columns: Sequence[Column] = (),
    keep_columns: Sequence[Column] = (),
    keep_sparse: bool = False,
    read_labels: bool = True,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> BagFile:
    """Read bags of instances from a local file, or from a folder with one file a bag.

    The format is recognised from the content: CSV and other delimited text, xlsx, Parquet,
    npz, AnnData, UCI `.data`, Weka's ARFF, MATLAB, svmlight, Andrews's sparse text, or the
    format of the paper's authors, with or without gzip around it.

    A column is given by name, in any letter case, or by its position from 0. The columns
    of a table without a header are called 'column1', 'column2' and so on.

    Parameters
    ----------
    path : str or path
        The file or folder. A URL is not fetched. A folder's files, such as slides, are h5, npy,
        npz, pt or tables, and are read when they are used.
    labels : str, path or a sequence of them, optional
        For a folder or AnnData: tables with a row a slide or a patient, to which the other
        arguments then apply. They may be in the folder. Without them, subfolders name the classes.
    splits : str, path or a sequence of them, optional
        Likewise: tables that put slides or patients in `train`, `val` and `test`.
    bag_column, label_column : str or int, optional
        The bag of each row and that bag's label. Found by common names if not given.
    feature_columns : sequence of str or int, optional
        The features, in this order. By default, every column of numbers that is not named
        like an id, a label or a row number. For AnnData, one key of `obsm` will also do.
    ignore_columns : sequence of str or int
        Columns that are not read at all.
    instance_label_column, proportion_column : str or int, optional
        Each instance's label, and its bag's share of positives. Found by common names.
    group_column : str or int, optional
        A column, or an array in an npz file, with one value a bag. By default, the patient's.
    split_column : str or int, optional
        A column of words such as train and test. Needed only if several could be the split.
    label_columns : sequence of str or int
        In place of `label_column`: columns of 0 and 1, for several labels a bag.
    target_column : str or int, optional
        In place of `label_column`: a number for each bag, for a regressor.
    time_column, event_column : str or int, optional
        In place of `label_column`: each bag's follow-up time, and whether it ended in an event.
    event_value : str, optional
        The value that marks an event. Needed only if the column leaves that unclear.
    order : sequence of str, optional
        The labels from the lowest to the highest, which makes them grades.
    covariate_columns : sequence of str or int
        Columns with one value a bag, for `covariates`. They are numbers, or else categories.
    site_column : str or int, optional
        Each bag's hospital or the like, for `sites`.
    weight_column : str or int, optional
        Each bag's weight.
    categorical_columns : sequence of str or int
        Features whose values are names. They come after the others.
    coord_columns, keep_columns : sequence of str or int
        In a table of instances: one or two columns with each instance's coordinates, and columns
        that `explain` is to carry along as text. They are features only if named as such.
    keep_sparse : bool, default False
        Whether the bags of a file of sparse text, or of sparse AnnData, are sparse matrices.
    read_labels : bool, default True
        If false, labels and proportions are not read and may be missing, as suits prediction.
    decimal : {'.', ','}, optional
        The decimal mark. Needed only if no number in the file settles it.
    encoding : str, optional
        Needed only for text that is neither Unicode nor Windows-1252.
    sheet : str, optional
        The sheet of a workbook. Needed only if several could hold the table.
    max_bytes : int, default 8 GiB
        The largest size, in bytes, that a file may have when unpacked.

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
        If a column is left out unasked, or a feature looks like an id or a label, or has missing
        values, which are read as NaN. Also if slides are left out, or seem to share patients
        although no column was recognised as the patient.
    """
    if decimal not in (None, ".", ","):
        raise DataFileError(path, f"`decimal` must be '.' or ',', not {decimal!r}.")
    if (time_column is None) != (event_column is None) or None not in (time_column, target_column):
        problem = "give `time_column` and `event_column` together, and no `target_column`."
        raise DataFileError(path, problem)
    several_labels = _as_list(label_columns) or []
    if time_column is not None:
        target_column = time_column
    if (label_column is not None) + (target_column is not None) + bool(several_labels) > 1:
        problem = "give only one of `label_column`, `label_columns` and `target_column`."
        raise DataFileError(path, problem)
    given = {
        "bag": bag_column,
        "label": next(
            (c for c in (label_column, target_column, *several_labels) if c is not None), None
        ),
        "instance_label": instance_label_column,
        "proportion": proportion_column,
        "group": group_column,
        "weight": weight_column,
        "split": split_column,
        "event": event_column,
        "site": site_column,
    }
    options = ReadOptions(
        roles={role: column for role, column in given.items() if column is not None},
        several_labels=several_labels,
        has_target=target_column is not None,
        categorical=_as_list(categorical_columns) or [],
        features=_as_list(feature_columns),
        ignored=_as_list(ignore_columns) or [],
        read_labels=read_labels,
        decimal=decimal,
        coords=_as_list(coord_columns) or [],
        kept=_as_list(keep_columns) or [],
        covariates=_as_list(covariate_columns) or [],
        event_value=event_value,
    )
    path = local_path(path)
    label_paths, split_paths = _locate(path, labels), _locate(path, splits)
    bags = _read(path, options, label_paths, split_paths, keep_sparse, encoding, sheet, max_bytes)
    if order is None or bags.labels is None:
        return bags
    return replace(bags, labels=clinical.as_grades(path, bags.labels, list(map(str, order))))


def _read(
    path: Path,
    options: ReadOptions,
    label_paths: list[Path],
    split_paths: list[Path],
    keep_sparse: bool,
    encoding: str | None,
    sheet: str | None,
    max_bytes: int,
) -> BagFile:
    """Read a folder of slides, an AnnData file or a file of instances, whichever `path` is."""

    def read_bag_table(file: Path) -> Table:
        source = open_source(file, encoding, max_bytes)
        return read_table(source, is_known, sheet if file in label_paths else None)

    def is_known(name: str) -> bool:
        return options.is_known(name) or columns.is_person(name) or name_key(name) in SPLITS

    if path.is_dir():
        if options.coords or options.kept:
            problem = "`coord_columns` and `keep_columns` are for a table of instances. Drop them."
            raise DataFileError(path, problem)
        return read_cohort(path, label_paths, split_paths, options, read_bag_table, max_bytes)
    source = open_source(path, encoding, max_bytes)
    if source.data.startswith(single_cell.HDF5_MAGIC):
        cells, cell_options = single_cell.read(source, options, keep_sparse)
        tables = (list(map(read_bag_table, paths)) for paths in (label_paths, split_paths))
        return _read_cells(cells, cell_options, *tables)
    if label_paths or split_paths:
        problem = "`labels` and `splits` go with a folder of slides. A file has them as columns."
        raise DataFileError(path, problem)
    # A column given by position might be an id, whose spelling must survive.
    parse_numbers = options.decimal is None and all(isinstance(c, str) for c in options.named)
    return assemble(_parse(source, options.is_known, sheet, parse_numbers, keep_sparse), options)


def _locate(folder: Path, tables: Location | Sequence[Location] | None) -> list[Path]:
    """Return each table's path, looking first in the working directory and then in `folder`."""
    paths = []
    for table in [tables] if isinstance(tables, str | os.PathLike) else tables or ():
        if not (files := [file for file in (local_path(table), folder / table) if file.is_file()]):
            raise DataFileError(
                table, f"there is no such file, here or in {folder}. Check the path."
            )
        paths.append(files[0])
    return paths


def _read_cells(
    table: Table, options: ReadOptions, label_tables: list[Table], split_tables: list[Table]
) -> BagFile:
    """Group cells into bags, and join `obs` and any other tables to them as for a cohort."""
    roles = {
        role: column for role, column in options.roles.items() if role in ("bag", "instance_label")
    }
    cell_options = replace(options, roles=roles, several_labels=[], has_target=False)
    fixed = table.roles | {role: table.find(column) for role, column in roles.items()}
    bags = assemble(table, cell_options, fixed)
    if not (options.read_labels or options.covariates):
        return bags
    samples, options = single_cell.by_sample(table, options)
    kept, annotations = join(bags.ids, [samples, *label_tables], split_tables, options)
    return replace(bags[kept], **annotations)


def _as_list(names: Sequence[Column] | None) -> list[Column] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str | int) else list(names)


def _parse(
    source: Source,
    is_known: NamePredicate,
    sheet: str | None,
    parse_numbers: bool,
    keep_sparse: bool,
) -> Table:
    """Parse a file of instances with the reader that its content calls for."""
    is_zip = source.data.startswith(ZIP_MAGIC)
    if is_zip and any(name.endswith(".npy") for name in source.archive_members()):
        return arrays.read_npz(source)
    if source.data.startswith(b"MATLAB ") and b"MAT-file" in source.data[:_MATLAB_SIGNATURE_BYTES]:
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
