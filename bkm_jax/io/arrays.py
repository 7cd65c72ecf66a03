"""Files of named arrays: NumPy's npz, and MATLAB files laid out as Andrews's are."""

import pickle
import struct
import subprocess
import sys
import zlib
from io import BytesIO
from typing import Any

import numpy as np

from bkm_jax.io.errors import DataFileError, library_errors, listing, quote
from bkm_jax.io.source import Source
from bkm_jax.io.table import Table, column_of, name_key

_KEYS = {
    "features": ("x", "features"),
    "bag": ("bag", "bagids", "bagid"),
    "names": ("featurenames",),
}


def read_npz(source: Source) -> Table:
    """Read an npz file, never unpickling anything."""
    arrays = {}
    with library_errors(source.path, "npz"), np.load(BytesIO(source.data)) as file:
        for key in file.files:
            if b"'descr': '|O'" in file.zip.open(f"{key}.npy").read(128):
                raise DataFileError(
                    source.path,
                    f"{quote(key)} holds pickled objects, which are never loaded. Save X, bag "
                    "and bag_label as plain arrays of numbers or strings.",
                )
            arrays[key] = file[key]
    return _as_table(source, arrays)


def read_matlab(source: Source) -> Table:
    """Read a MATLAB file of version 5 to 7."""
    import scipy.sparse  # Slow to import, and most files do not need it.

    if source.data.startswith(b"MATLAB 7.3"):
        raise DataFileError(source.path, "MATLAB's version 7.3 is not read. Save with '-v7'.")
    with library_errors(source.path, "MATLAB"):
        source.check_size(_matlab_size(source.data))
        arrays = _load_matlab(source.data)
        for key, array in arrays.items():
            if scipy.sparse.issparse(array):
                source.check_size(8 * int(array.shape[0]) * int(array.shape[1]))
                array = array.tocsc()
                array.check_format(full_check=True)  # `toarray` trusts the indices.
                arrays[key] = array.toarray()
            elif isinstance(array, np.ndarray) and array.dtype == object:
                cells = [np.asarray(cell) for cell in array.ravel()]
                if all(cell.dtype.kind == "U" and cell.size == 1 for cell in cells):
                    arrays[key] = np.array([cell.item() for cell in cells], str)
    return _as_table(source, {k: array for k, array in arrays.items() if not k.startswith("__")})


def _load_matlab(data: bytes) -> dict[str, Any]:
    """Run SciPy's parser in a child process, since one wrong byte can crash it outright."""
    program = (
        "import io, pickle, sys; sys.path[:] = sys.argv[1:]; import scipy.io; "
        "pickle.dump(scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read())), sys.stdout.buffer)"
    )
    command = [sys.executable, "-P", "-c", program, *filter(None, sys.path)]
    child = subprocess.run(command, input=data, capture_output=True)
    if child.returncode != 0:
        complaints = child.stderr.decode(errors="replace").splitlines()
        raise ValueError(complaints[-1] if complaints else "its structure is damaged")
    # This pickle is the child's own account of the arrays, not something from the file.
    return pickle.loads(child.stdout)


def _matlab_size(data: bytes) -> int:
    """Add up the sizes that the file's variables declare, without unpacking them."""
    tag = struct.Struct("<II" if data[126:128] == b"IM" else ">II")
    position, total = 128, 0
    while position + tag.size <= len(data):
        kind, size = tag.unpack_from(data, position)
        position += tag.size
        if kind == 15:  # Compressed: the true tag is the first thing inside.
            inside = zlib.decompressobj().decompress(data[position : position + 4096], tag.size)
            total += tag.unpack(inside)[1]
        else:
            total += size
        position += size
    return total


def _as_table(source: Source, arrays: dict[str, np.ndarray]) -> Table:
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
    """Spread the arrays that have a value a bag, in order of bag id, over the instances."""
    ids, position = np.unique(bag, return_inverse=True)
    columns = {}
    for key, array in arrays.items():
        values, name = _vector(array), name_key(key)
        size = None if values is None else len(values)
        own = name.startswith("instance")
        # With one instance a bag the lengths are equal, and only the name tells them apart.
        if (
            values is not None
            and size == len(ids)
            and not own
            and (size != len(bag) or name.startswith("bag"))
        ):
            columns[key] = values[position]
        elif values is not None and size == len(bag):
            # Here -1 means 'not annotated' even if no instance is labelled 0.
            unknown = own and name.endswith(("label", "labels")) and values.dtype.kind in "if"
            columns[key] = np.where(values == -1, np.nan, values) if unknown else values
        elif name.removesuffix("s") in ("y", "label", "baglabel", "instancelabel"):
            raise DataFileError(
                source.path,
                f"found {array.dtype} of shape {array.shape}. Save one label for each of the "
                f"{len(bag)} instances" + ("." if own else f" or each of the {len(ids)} bags."),
                column=key,
            )
    return columns
