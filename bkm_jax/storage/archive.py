"""The container of saved models and checkpoints: a zip of JSON and NumPy arrays, with no pickle.

`manifest.json` holds the format's version, the kind of content, and the content as a tree in
which arrays and objects are tagged. An object is a record of `schema.py`.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from bkm_jax.io.atomic import atomic_write
from bkm_jax.io.errors import DataFileError
from bkm_jax.model.types import FilePath
from bkm_jax.storage import schema
from bkm_jax.storage.migrations import Record, map_tree, migrate

_MAGIC = "bkm_jax"
_MANIFEST = "manifest.json"

Types = Mapping[str, type]
"""The classes that may be stored, by the names of their records."""


class UserCode:
    """Stands for a user's own code, which a file cannot hold and `load` must be given."""

    def __init__(self, argument: str, description: str) -> None:
        self.argument, self.description = argument, description


def user_kernels(*kernels: object) -> dict[int, UserCode]:
    """Return an `UserCode` for each kernel that is a user's function, keyed by its `id`."""
    return {
        id(kernel): UserCode("kernel", f"kernel function {getattr(kernel, '__name__', '')!r}")
        for kernel in kernels
        if callable(kernel)
    }


def write_archive(
    path: FilePath,
    kind: str,
    content: Any,
    types: Types,
    outside: Mapping[int, UserCode] | None = None,
) -> None:
    """Write `content` atomically. `outside` maps the `id` of each object to leave out."""
    names = {cls: name for name, cls in types.items()}
    # Arrays are keyed by `id`, so that an array which several records share is stored once.
    arrays: dict[int, tuple[int, np.ndarray]] = {}

    def encode(value: Any) -> Any:
        if outside and id(value) in outside:
            return {"outside": vars(outside[id(value)])}
        if type(value) in names:
            record = names[type(value)]
            state = {
                key: encode(getattr(value, attribute))
                for key, attribute in schema.attributes(record).items()
                if hasattr(value, attribute)
            }
            return {"object": record, "state": state}
        if isinstance(value, np.generic):
            return encode(value.item())
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.random.Generator | np.random.RandomState):
            # A generator's state has advanced since the fit, so it could not repeat the fit.
            return None
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(v) for v in value]}
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            return {"pairs": encode(list(value.items()))}
        if isinstance(value, dict):
            return {"dict": {key: encode(item) for key, item in value.items()}}
        if isinstance(value, sparse.csr_array):
            return {"csr": encode((value.data, value.indices, value.indptr, value.shape))}
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.dtype == object:
                return {"objects": encode(array.tolist())}
            return {"array": arrays.setdefault(id(array), (len(arrays), array))[0]}
        raise ValueError(f"Cannot save {value!r}: replace it with plain numbers, text or arrays.")

    tree = encode(content)
    manifest = {"format": _MAGIC, "version": schema.VERSION, "kind": kind, "content": tree}
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))
        for number, array in arrays.values():
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(
    path: FilePath,
    types_by_kind: Mapping[str, Callable[[], Types]],
    supplied: Mapping[str, Any] | None = None,
) -> Any:
    """Return the content of a file of one of the given kinds.

    `supplied` holds the user's code that the file left out, by the name of `load`'s argument.
    """
    with open(path, "rb") as file, _reporting_damage(path), zipfile.ZipFile(file) as archive:
        # `write_archive` never compresses, so its members cannot be larger than the file.
        members = archive.infolist()
        has_manifest = _MANIFEST in archive.namelist()
        if has_manifest and sum(member.file_size for member in members) > os.path.getsize(path):
            raise DataFileError(path, "this file was repacked. Use it as `save` wrote it.")
        manifest = json.loads(archive.read(_MANIFEST)) if has_manifest else None
        if not isinstance(manifest, dict) or manifest.get("format") != _MAGIC:
            raise DataFileError(path, "this is not a file saved by bkm_jax. Check the path.")
        if manifest["version"] > schema.VERSION:
            raise DataFileError(
                path,
                f"this file has format {manifest['version']}, newer than the {schema.VERSION} "
                "that this release reads. Upgrade bkm_jax.",
            )
        if manifest["kind"] not in types_by_kind:
            wanted = " or ".join(types_by_kind)
            raise DataFileError(path, f"this holds a {manifest['kind']}, not a {wanted}.")
        types = types_by_kind[manifest["kind"]]()

        @cache
        def read_array(number: int) -> np.ndarray:
            with archive.open(f"{number}.npy") as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                # The checksum is only compared once the member's end is reached.
                if member.read(1):
                    raise ValueError("an array is longer than its header says")
            return array

        def decode(node: Any) -> Any:
            match node:
                case {"outside": {"argument": argument, "description": description}}:
                    if (supplied or {}).get(argument) is None:
                        raise DataFileError(
                            path,
                            f"this model uses your own {description}, which a file cannot hold. "
                            f"Pass it again: bkm_jax.load(path, {argument}=...).",
                        )
                    return (supplied or {})[argument]
                case {"object": name, "state": state}:
                    return Record(name, {k: decode(v) for k, v in state.items()})
                case {"list": items}:
                    return [decode(item) for item in items]
                case {"tuple": items}:
                    return tuple(decode(item) for item in items)
                case {"dict": items}:
                    return {key: decode(item) for key, item in items.items()}
                case {"pairs": items}:
                    return dict(decode(items))
                case {"csr": parts}:
                    *arrays, shape = decode(parts)
                    matrix = sparse.csr_array(tuple(arrays), shape=shape)
                    matrix.check_format(full_check=True)
                    return matrix
                case {"objects": items}:
                    return np.array(decode(items), object)
                case {"array": number}:
                    return read_array(number)
                case dict() | list():
                    raise ValueError("it holds a value of unknown kind")
            return node

        content = migrate(decode(manifest["content"]), manifest["version"])
        return map_tree(content, lambda v: _build(v, types) if isinstance(v, Record) else v)


def _build(record: Record, types: Types) -> Any:
    """Construct a record's object. Fields that end in `_` were fitted, and are set afterwards."""
    attributes, fields = schema.attributes(record.name), record.fields
    if not schema.required(record.name) <= fields.keys() <= attributes.keys():
        raise ValueError(f"a {record.name} has the wrong fields")
    fitted = {attributes[key]: value for key, value in fields.items() if key.endswith("_")}
    given = {attributes[key]: value for key, value in fields.items() if not key.endswith("_")}
    built = types[record.name](**given)
    for name, value in fitted.items():
        setattr(built, name, value)
    return built


@contextmanager
def _reporting_damage(path: FilePath) -> Iterator[None]:
    """Turn any unexpected error from reading the file into a `DataFileError`."""
    try:
        yield
    except (DataFileError, ImportError):
        raise
    except Exception as error:  # zipfile, json and NumPy raise a dozen types on damaged input.
        raise DataFileError(
            path,
            "this is not a file saved by bkm_jax, or it is truncated or damaged "
            f"({type(error).__name__}: {str(error)[:100]}). Copy or save it again.",
        ) from error
