"""AnnData files, which have a row for each cell and say in `obs` whose it is."""

from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from bkm_jax.io import columns
from bkm_jax.io.annotations import Wanted
from bkm_jax.io.errors import DataFileError, library_errors, listing
from bkm_jax.io.source import Source
from bkm_jax.io.table import Table

HDF5 = b"\x89HDF"


def read(source: Source, wanted: Wanted, keep_sparse: bool) -> tuple[Table, Wanted]:
    """Return `obs` with the features, and what is still wanted of that table.

    The features are `X`, unless `feature_columns` names one of the arrays in `obsm`.
    """
    cells = _load(source)
    matrix, names = cells.X, list(map(str, cells.var_names))
    if wanted.features and len(wanted.features) == 1 and (key := wanted.features[0]) in cells.obsm:
        matrix = (
            cells.obsm[key] if sparse.issparse(cells.obsm[key]) else np.asarray(cells.obsm[key])
        )
        names, wanted = (
            [f"{key}_{k}" for k in range(matrix.shape[1])],
            replace(wanted, features=None),
        )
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
        [pa.chunked_array([pa.array(own.astype(object))]) for _, own in cells.obs.items()],
        np.arange(1, len(cells) + 1),
        "row",
        decimal=".",
        matrix=matrix,
        matrix_names=names,
    )
    bag = table.find(wanted.roles["bag"]) if "bag" in wanted.roles else _sample_column(table)
    return replace(table, roles={"bag": bag}), wanted


def by_sample(table: Table, wanted: Wanted) -> tuple[Table, Wanted]:
    """Return the columns that the user named or that no sample varies in, with no row twice."""
    bag = table.factorize(key := table.roles["bag"])[0]
    roles = {role: table.look_up(one) for role, one in wanted.roles.items()}
    named = {
        key,
        *roles.values(),
        *map(table.look_up, [*wanted.several_labels, *wanted.covariates]),
    }
    firsts, codes = np.unique(bag, return_index=True)[1], {}
    for column in set(range(len(table.names))) - {roles.get("instance_label")}:
        own = table.columns[column].combine_chunks().dictionary_encode(null_encoding="encode")
        own = own.indices.to_numpy()
        if column in named or np.array_equal(own, own[firsts][bag]):
            codes[column] = own
    kept, names = sorted(codes), [table.names[column] for column in sorted(codes)]
    found = replace(table, names=names, columns=[table.columns[j] for j in kept], matrix=None)
    by_name = {r: wanted.roles[r] if j is None else table.names[j] for r, j in roles.items()}
    by_name.pop("instance_label", None)
    return found.take(np.flatnonzero(~pd.DataFrame(codes).duplicated())), replace(
        wanted,
        roles=by_name | {"bag": table.names[key]},
        ignored=[one for one in wanted.ignored if one in names],
        may_lack_labels=True,
    )


def _load(source: Source) -> Any:
    import h5py  # Slow to import, and most files do not need it.

    sizes: list[int] = []
    with library_errors(source.path, "HDF5"), h5py.File(BytesIO(source.data), "r") as file:
        if not {"obs", "var"} <= set(file):
            problem = "this is an HDF5 file, but not AnnData. If it is one slide, give its folder."
            raise DataFileError(source.path, problem)
        file.visititems(lambda _, one: sizes.append(getattr(one, "nbytes", 0)))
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
        found = [j for j, name in enumerate(table.names) if is_likely(name)]
        if len({table.factorize(column)[0].tobytes() for column in found}) > 1:
            names = listing([table.names[column] for column in found])
            raise table.error(f"any of {names} could be the bag. Set `bag_column`.")
        if found:
            return found[0]
    names = listing(table.names, 20)
    raise table.error(
        f"no column of obs is plainly the sample. Set `bag_column` to one of {names}."
    )
