"""Reads MATLAB files that hold named arrays, a cell for each bag, or a PRTools dataset."""

import pickle
import struct
import subprocess
import sys
import zlib
from typing import Any

import numpy as np
from scipy import sparse

from bkm_jax.io.arrays import as_table
from bkm_jax.io.errors import DataFileError, library_errors, warn
from bkm_jax.io.source import Source
from bkm_jax.io.table import Table, name_key

Arrays = dict[str, Any]

# Bytes in a MAT-file's header, of which the last two give the byte order.
_HEADER_BYTES = 128
# The format's code for a compressed variable (miCOMPRESSED).
_COMPRESSED = 15
# Bytes of compressed data, ample to unpack the eight-byte tag with which a variable begins.
_PEEK_BYTES = 4096


def read(source: Source) -> Table:
    """Read a MATLAB file of version 5 to 7."""
    if source.data.startswith(b"MATLAB 7.3"):
        raise DataFileError(source.path, "MATLAB's version 7.3 is not read. Save with '-v7'.")
    with library_errors(source.path, "MATLAB"):
        source.check_size(_matlab_size(source.data))
        stored = {
            key: array
            for key, array in _load_matlab(source.data).items()
            if not key.startswith("__")
        }
        arrays = {key: _as_array(source, array) for key, array in stored.items()}
        if not {"bag", "bagids", "bagid"} & set(map(name_key, arrays)):
            arrays = _from_other_layout(source, arrays)
    return as_table(source, arrays)


def _as_array(source: Source, array: Any) -> np.ndarray:
    """Convert a sparse matrix, or a cell array of single strings or numbers, to a dense array."""
    if sparse.issparse(array):
        source.check_size(8 * int(array.shape[0]) * int(array.shape[1]))
        array = array.tocsc()
        array.check_format(full_check=True)  # `toarray` trusts the indices.
        return array.toarray()
    if isinstance(array, np.ndarray) and array.dtype == object:
        cells = [np.asarray(cell) for cell in array.ravel()]
        if all(cell.dtype.kind in "Ubiuf" and cell.size == 1 for cell in cells):
            return np.array([cell.item() for cell in cells])
    return array


def _from_other_layout(source: Source, arrays: Arrays) -> Arrays:
    """Find the features, bags and labels in a PRTools dataset, a struct or a cell array."""
    for key, array in arrays.items():
        fields = array.dtype.names or ()
        if type(array).__name__ == "MatlabOpaque":
            raise DataFileError(
                source.path,
                "this holds a MATLAB object, which only MATLAB can read. There, save its features, "
                "bag_ids and labels as plain arrays, with '-v7'.",
            )
        if set(fields) >= {"data", "nlab", "lablist", "ident"}:
            return _from_prtools(source, array.ravel()[0])
        if fields and array.size == 1:
            inner = {name: _as_array(source, array.ravel()[0][name]) for name in fields}
            return _from_other_layout(source, inner)
        if array.dtype == object and array.size and np.ndim(array.flat[0]) == 2:
            other_arrays = {name: value for name, value in arrays.items() if name != key}
            return _from_cells(source, array, other_arrays)
    return arrays


def _from_prtools(source: Source, dataset: Any) -> Arrays:
    """Unpack a PRTools dataset. It labels instances, and a bag is positive if any instance is."""
    names, ident = dataset["lablist"], dataset["ident"]
    if "milbag" not in (ident.dtype.names or ()):
        raise DataFileError(source.path, "this PRTools dataset has no bags. Add them with genmil.")
    bag = _as_array(source, ident["milbag"] if ident.size > 1 else ident["milbag"].flat[0]).ravel()
    # With several lists of labels, the first is the default.
    if (names := _as_array(source, names)).dtype == object:
        names = _as_array(source, names.flat[0])
    numbers = dataset["nlab"].reshape(len(bag), -1)[:, 0].astype(int)
    labels = np.array(["", *(str(name).strip() for name in names.ravel())])[numbers]
    if "positive" in labels:
        labels = np.where(np.isin(bag, bag[labels == "positive"]), "positive", labels)
    return {"features": _as_array(source, dataset["data"]), "bag": bag, "label": labels}


def _from_cells(source: Source, cells: np.ndarray, other_arrays: Arrays) -> Arrays:
    """Unpack a cell array with one (instances, features) matrix for each bag.

    The labels are in a second column of cells, or among `other_arrays`.
    """
    if cells.shape[1] == 2 and all(np.size(cell) == 1 for cell in cells[:, 1]):
        other_arrays = other_arrays | {"bag_label": _as_array(source, cells[:, 1])}
        cells = cells[:, 0]
    bags = [_as_array(source, cell) for cell in cells.ravel()]
    if len({bag.shape[1:] for bag in bags}) > 1 or not all(bag.size for bag in bags):
        problem = "the cells differ in width, or one is empty. Give each a row an instance."
        raise DataFileError(source.path, problem)
    features = np.concatenate(bags)
    bag = np.repeat(np.arange(1, len(bags) + 1), [len(instances) for instances in bags])
    labels = np.ravel(other_arrays.get("bag_label", []))
    if labels.dtype.kind in "biuf" and len(set(labels)) == 2 and features.shape[1] > 1:
        last = features[:, -1]
        is_positive = labels == labels.max()
        has_positive = np.bincount(bag - 1, last == labels.max()) > 0
        if np.isin(last, labels).all() and (has_positive == is_positive).all():
            warn(source.path, "left out the cells' last column, which holds their labels.")
            features = features[:, :-1]
    return other_arrays | {"features": features, "bag": bag}


def _load_matlab(data: bytes) -> dict[str, Any]:
    """Run SciPy's parser in a child process, since one wrong byte can crash it outright."""
    program = (
        "import io, pickle, sys; sys.path[:] = sys.argv[1:]; import scipy.io; "
        "pickle.dump(scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read())), sys.stdout.buffer)"
    )
    command = [sys.executable, "-P", "-c", program, *filter(None, sys.path)]
    child = subprocess.run(command, input=data, capture_output=True)
    if child.returncode != 0:
        error_lines = child.stderr.decode(errors="replace").splitlines()
        raise ValueError(error_lines[-1] if error_lines else "its structure is damaged")
    # The child process wrote this pickle. It does not come from the user's file.
    return pickle.loads(child.stdout)


def _matlab_size(data: bytes) -> int:
    """Add up the sizes that the file's variables declare, without unpacking them."""
    tag = struct.Struct("<II" if data[_HEADER_BYTES - 2 : _HEADER_BYTES] == b"IM" else ">II")
    position, total = _HEADER_BYTES, 0
    while position + tag.size <= len(data):
        kind, size = tag.unpack_from(data, position)
        position += tag.size
        if kind == _COMPRESSED:  # The tag with the unpacked size is the first thing inside.
            inside = zlib.decompressobj().decompress(
                data[position : position + _PEEK_BYTES], tag.size
            )
            total += tag.unpack(inside)[1]
        else:
            total += size
        position += size
    return total
