"""Reads AnnData files, which have a row for each cell and give its sample in `obs`."""

from dataclasses import replace
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from bkm_jax.io import columns
from bkm_jax.io.annotations import ReadOptions
from bkm_jax.io.errors import DataFileError, library_errors, listing
from bkm_jax.io.source import Source
from bkm_jax.io.table import Table

if TYPE_CHECKING:
    from anndata import AnnData

HDF5_MAGIC = b"\x89HDF"
# Columns. `obs` is often wide, so a message that asks for one of them lists more than usual.
_MAX_LISTED_COLUMNS = 20


def read(source: Source, options: ReadOptions, keep_sparse: bool) -> tuple[Table, ReadOptions]:
    """Return a table of `obs` and the features, and the options that still apply to it.

    The features are `X`, unless `feature_columns` names one of the arrays in `obsm`.
    """
    cells = _load(source)
    matrix, names = cells.X, list(map(str, cells.var_names))
    if (
        options.features
        and len(options.features) == 1
        and (key := options.features[0]) in cells.obsm
    ):
        matrix = (
            cells.obsm[key] if sparse.issparse(cells.obsm[key]) else np.asarray(cells.obsm[key])
        )
        names = [f"{key}_{k}" for k in range(matrix.shape[1])]
        options = replace(options, features=None)
    if matrix is None or not len(cells):
        problem = f"X is empty. Fill it, or set `feature_columns` to one of {list(cells.obsm)}."
        raise DataFileError(source.path, problem)
    matrix = matrix.astype(np.float64 if matrix.dtype == np.float64 else np.float32, copy=False)
    if sparse.issparse(matrix) and not keep_sparse:
        source.check_size(matrix.shape[0] * matrix.shape[1] * matrix.dtype.itemsize)
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix) if keep_sparse else matrix.toarray()
    table = Table(
        source.path,
        list(map(str, cells.obs.columns)),
        [pa.chunked_array([pa.array(column.astype(object))]) for _, column in cells.obs.items()],
        np.arange(1, len(cells) + 1),
        "row",
        decimal=".",
        matrix=matrix,
        matrix_names=names,
    )
    bag = table.find(options.roles["bag"]) if "bag" in options.roles else _sample_column(table)
    return replace(table, roles={"bag": bag}), options


def by_sample(table: Table, options: ReadOptions) -> tuple[Table, ReadOptions]:
    """Reduce a table of cells to its distinct rows about samples, and adapt the options to it.

    The columns that remain are those constant within every sample, and any that the user named.
    """
    key = table.roles["bag"]
    bag = table.factorize(key)[0]
    roles = {role: table.look_up(name) for role, name in options.roles.items()}
    named = {
        key,
        *roles.values(),
        *map(table.look_up, [*options.several_labels, *options.covariates]),
    }
    firsts = np.unique(bag, return_index=True)[1]
    codes = {}
    for column in set(range(len(table.names))) - {roles.get("instance_label")}:
        encoded = table.columns[column].combine_chunks().dictionary_encode(null_encoding="encode")
        cell_codes = encoded.indices.to_numpy()
        if column in named or np.array_equal(cell_codes, cell_codes[firsts][bag]):
            codes[column] = cell_codes
    kept = sorted(codes)
    names = [table.names[column] for column in kept]
    samples = replace(table, names=names, columns=[table.columns[j] for j in kept], matrix=None)
    by_name = {r: options.roles[r] if j is None else table.names[j] for r, j in roles.items()}
    by_name.pop("instance_label", None)
    distinct_rows = np.flatnonzero(~pd.DataFrame(codes).duplicated())
    return samples.take(distinct_rows), replace(
        options,
        roles=by_name | {"bag": table.names[key]},
        ignored=[name for name in options.ignored if name in names],
        labels_optional=True,
    )


def _load(source: Source) -> "AnnData":
    """Load an AnnData file, having checked the size that its arrays unpack to."""
    import h5py  # Slow to import, and most files do not need it.

    sizes: list[int] = []
    with library_errors(source.path, "HDF5"), h5py.File(BytesIO(source.data), "r") as file:
        if not {"obs", "var"} <= set(file):
            problem = "this is an HDF5 file, but not AnnData. If it is one slide, give its folder."
            raise DataFileError(source.path, problem)
        file.visititems(lambda _, node: sizes.append(getattr(node, "nbytes", 0)))
    source.check_size(sum(sizes))
    try:
        import anndata
    except ImportError:
        problem = "AnnData needs the extra bkm_jax[anndata]: pip install anndata"
        raise DataFileError(source.path, problem) from None
    with library_errors(source.path, "AnnData"):
        return anndata.read_h5ad(BytesIO(source.data))


def _sample_column(table: Table) -> int:
    """Choose among the columns named like a sample, or else like a donor."""
    for is_likely in columns.is_slide, columns.is_person:
        candidates = [j for j, name in enumerate(table.names) if is_likely(name)]
        if len({table.factorize(column)[0].tobytes() for column in candidates}) > 1:
            names = listing([table.names[column] for column in candidates])
            raise table.error(f"any of {names} could be the bag. Set `bag_column`.")
        if candidates:
            return candidates[0]
    names = listing(table.names, _MAX_LISTED_COLUMNS)
    raise table.error(
        f"no column of obs is plainly the sample. Set `bag_column` to one of {names}."
    )
