"""Reads named arrays that have one row for each instance, as in an npz file."""

from io import BytesIO

import numpy as np

from bkm_jax.io.errors import DataFileError, library_errors, listing, quote
from bkm_jax.io.source import Source
from bkm_jax.io.table import Table, column_of, name_key

_KEYS = {
    "features": ("x", "features"),
    "bag": ("bag", "bagids", "bagid"),
    "names": ("featurenames",),
}
# Bytes. An npy header begins with the dtype, so this is enough to recognise pickled objects.
_NPY_HEADER_BYTES = 128


def read_npz(source: Source) -> Table:
    """Read an npz file, never unpickling anything."""
    return as_table(source, npz_arrays(source))


def npz_arrays(source: Source) -> dict[str, np.ndarray]:
    """Return the arrays of an npz file. The caller must have checked its unpacked size."""
    arrays = {}
    with library_errors(source.path, "npz"), np.load(BytesIO(source.data)) as file:
        for key in file.files:
            if b"'descr': '|O'" in file.zip.open(f"{key}.npy").read(_NPY_HEADER_BYTES):
                raise DataFileError(
                    source.path,
                    f"{quote(key)} holds pickled objects, which are never loaded. Save X, bag "
                    "and bag_label as plain arrays of numbers or strings.",
                )
            arrays[key] = file[key]
    return arrays


def as_table(source: Source, arrays: dict[str, np.ndarray]) -> Table:
    """Make a table from the features, each row's bag, and any arrays on bags or instances."""
    keys = {
        role: next((key for key in arrays if name_key(key) in names), None)
        for role, names in _KEYS.items()
    }
    if keys["features"] is None or keys["bag"] is None:
        raise DataFileError(
            source.path,
            f"the file holds {listing(list(arrays)) or 'nothing'}. It needs 'X' or 'features' "
            "(instances by features) and 'bag' or 'bag_ids' (the bag of each instance).",
        )
    matrix, bag = arrays.pop(keys["features"]), _vector(arrays.pop(keys["bag"]))
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or matrix.size == 0:
        problem = f"found {matrix.dtype} of shape {matrix.shape}. Save numbers, a row an instance."
        raise DataFileError(source.path, problem, column=keys["features"])
    if bag is None or len(bag) != len(matrix):
        problem = f"this must name one bag for each of the {len(matrix)} rows of features."
        raise DataFileError(source.path, problem, column=keys["bag"])
    names = None
    if keys["names"] is not None:
        names = [str(name).strip() for name in arrays.pop(keys["names"]).ravel()]
        if len(names) != matrix.shape[1]:
            problem = f"this must give one name for each of the {matrix.shape[1]} features."
            raise DataFileError(source.path, problem, column=keys["names"])

    columns = {keys["bag"]: bag} | _per_instance(source, arrays, bag)
    with library_errors(source.path, "array"):
        converted = list(map(column_of, columns.values()))
    return Table(
        source.path,
        list(columns),
        converted,
        np.arange(1, len(bag) + 1),
        "row",
        roles={"bag": 0},
        matrix=matrix.astype(np.float32 if matrix.dtype == "f4" else np.float64, copy=False),
        matrix_names=names,
    )


def _vector(array: np.ndarray) -> np.ndarray | None:
    """Flatten a row or column of numbers or text, or return None for anything else."""
    if array.dtype.kind not in "biufSU" or array.size != max(array.shape, default=0):
        return None
    if array.dtype.kind == "S":
        return np.char.decode(array.ravel(), "utf-8", "replace")
    return array.ravel().astype(array.dtype.newbyteorder("="), copy=False)


def _per_instance(
    source: Source, arrays: dict[str, np.ndarray], bag: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the other arrays as columns with one value for each instance.

    An array with one value for each bag, in the sorted order of the ids, is repeated over the bag's
    instances. An array of any other length is skipped, unless it is named like a label.
    """
    ids, position = np.unique(bag, return_inverse=True)
    columns = {}
    for key, array in arrays.items():
        values, name = _vector(array), name_key(key)
        size = None if values is None else len(values)
        is_per_instance = name.startswith("instance")
        # With one instance a bag the lengths are equal, and only the name tells them apart.
        if (
            values is not None
            and size == len(ids)
            and not is_per_instance
            and (size != len(bag) or name.startswith("bag"))
        ):
            columns[key] = values[position]
        elif values is not None and size == len(bag):
            # Here -1 means 'not annotated' even if no instance is labelled 0.
            is_instance_label = (
                is_per_instance and name.endswith(("label", "labels")) and values.dtype.kind in "if"
            )
            columns[key] = np.where(values == -1, np.nan, values) if is_instance_label else values
        elif name.removesuffix("s") in ("y", "label", "baglabel", "instancelabel"):
            raise DataFileError(
                source.path,
                f"found {array.dtype} of shape {array.shape}. Save one label for each of the "
                f"{len(bag)} instances"
                + ("." if is_per_instance else f" or each of the {len(ids)} bags."),
                column=key,
            )
    return columns
