"""MATLAB files: named arrays as Andrews's are, a cell a bag, or a PRTools dataset."""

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


def read(source: Source) -> Table:
    """Read a MATLAB file of version 5 to 7."""
    if source.data.startswith(b"MATLAB 7.3"):
        raise DataFileError(source.path, "MATLAB's version 7.3 is not read. Save with '-v7'.")
    with library_errors(source.path, "MATLAB"):
        source.check_size(_matlab_size(source.data))
        stored = {k: one for k, one in _load_matlab(source.data).items() if not k.startswith("__")}
        arrays = {key: _plain(source, one) for key, one in stored.items()}
        if not {"bag", "bagids", "bagid"} & set(map(name_key, arrays)):
            arrays = _from_other_layout(source, arrays)
    return as_table(source, arrays)


def _plain(source: Source, array: Any) -> np.ndarray:
    """Make a sparse matrix dense, and cells of single texts or numbers an array of them."""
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
    for key, array in arrays.items():
        fields = set(array.dtype.names or ())
        if type(array).__name__ == "MatlabOpaque":
            raise DataFileError(
                source.path,
                "this holds a MATLAB object, which only MATLAB can read. There, save its features, "
                "bag_ids and labels as plain arrays, with '-v7'.",
            )
        if fields >= {"data", "nlab", "lablist", "ident"}:
            return _from_prtools(source, array.ravel()[0])
        if fields and array.size == 1:
            inner = {name: _plain(source, array.ravel()[0][name]) for name in fields}
            return _from_other_layout(source, inner)
        if array.dtype == object and array.size and np.ndim(array.flat[0]) == 2:
            others = {name: one for name, one in arrays.items() if name != key}
            return _from_cells(source, array, others)
    return arrays


def _from_prtools(source: Source, dataset: Any) -> Arrays:
    """Its labels are the instances', and a bag is positive if any of those is."""
    names, ident = dataset["lablist"], dataset["ident"]
    if "milbag" not in (ident.dtype.names or ()):
        raise DataFileError(source.path, "this PRTools dataset has no bags. Add them with genmil.")
    bag = _plain(source, ident["milbag"] if ident.size > 1 else ident["milbag"].flat[0]).ravel()
    # With several lists of labels, the first is the default.
    if (names := _plain(source, names)).dtype == object:
        names = _plain(source, names.flat[0])
    numbers = dataset["nlab"].reshape(len(bag), -1)[:, 0].astype(int)
    labels = np.array(["", *(str(name).strip() for name in names.ravel())])[numbers]
    if "positive" in labels:
        labels = np.where(np.isin(bag, bag[labels == "positive"]), "positive", labels)
    return {"features": _plain(source, dataset["data"]), "bag": bag, "label": labels}


def _from_cells(source: Source, cells: np.ndarray, others: Arrays) -> Arrays:
    """The labels are in a second column of cells, or an array of their own."""
    if cells.shape[1] == 2 and all(np.size(cell) == 1 for cell in cells[:, 1]):
        cells, others = cells[:, 0], others | {"bag_label": _plain(source, cells[:, 1])}
    bags = [_plain(source, cell) for cell in cells.ravel()]
    if len({bag.shape[1:] for bag in bags}) > 1 or not all(bag.size for bag in bags):
        problem = "the cells differ in width, or one is empty. Give each a row an instance."
        raise DataFileError(source.path, problem)
    features = np.concatenate(bags)
    bag = np.repeat(np.arange(1, len(bags) + 1), [len(one) for one in bags])
    labels = np.ravel(others.get("bag_label", []))
    if labels.dtype.kind in "biuf" and len(set(labels)) == 2 and features.shape[1] > 1:
        last, is_positive = features[:, -1], labels == labels.max()
        has_one = np.bincount(bag - 1, last == labels.max()) > 0
        if np.isin(last, labels).all() and (has_one == is_positive).all():
            warn(source.path, "left out the cells' last column, which holds their labels.")
            features = features[:, :-1]
    return others | {"features": features, "bag": bag}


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
