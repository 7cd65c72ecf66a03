"""Reads files that each hold one bag, such as the features of a slide's patches."""

import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.io import columns
from bkm_jax.io.arrays import npz_arrays
from bkm_jax.io.delimited import read_delimited
from bkm_jax.io.errors import DataFileError, library_errors, listing
from bkm_jax.io.numbers import number_matrix
from bkm_jax.io.placement import Placement, stride
from bkm_jax.io.source import check_size, open_source
from bkm_jax.io.table import name_key
from bkm_jax.io.tabular import read_binary_table

ONE_BAG_SUFFIXES = (".h5", ".hdf5", ".npy", ".pt")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
# An npz file or a table holds one bag only inside a folder of slides.
SUFFIXES = (*ONE_BAG_SUFFIXES, ".npz", *TABLE_SUFFIXES)
CENTRES_ENDING = ".index.npz"
"""The ending of the file beside a slide in which Slideflow keeps the centres of its patches."""
_FEATURES = ("features", "feats", "embeddings", "x", "arr0")
_COORDINATES = (("x", "y"), ("coordx", "coordy"), ("xcoord", "ycoord"))


class EmptySlideError(DataFileError):
    """A slide has no patches, as when no tissue was found on it."""


class Slide(NamedTuple):
    """A checked file of one slide, whose features and coordinates stay on disk until needed."""

    path: Path
    shape: tuple[int, int]
    dtype: np.dtype
    has_coords: bool
    placement: Placement
    feature_names: list[str] | None
    max_bytes: int

    def features(self) -> np.ndarray:
        """Read the (patches, features) array, in the dtype in which it is stored."""
        with _opened(self.path, self.max_bytes) as arrays:
            return np.array(_features(self.path, arrays, self.max_bytes)).reshape(self.shape)

    def coords(self) -> np.ndarray | None:
        """Read the x and y of each patch's top left corner."""
        if not self.has_coords:
            return None
        with _opened(self.path, self.max_bytes) as arrays:
            return np.array(_coords(self.path, arrays, self.max_bytes)[0]).reshape(-1, 2)


@dataclass(frozen=True)
class SlideFiles(Sequence[np.ndarray]):
    """A sequence of the slides' features, or of their coordinates, each read on demand."""

    slides: list[Slide]
    read: Callable[[Slide], Any] = field(default=Slide.features, repr=False)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [slide.shape for slide in self.slides]

    def take(self, chosen: Iterable[int], axis: int = 0) -> "SlideFiles":
        """Return the slides at the `chosen` positions. `axis` only mirrors `ndarray.take`."""
        return replace(self, slides=[self.slides[index] for index in chosen])

    def __len__(self) -> int:
        return len(self.slides)

    def __getitem__(self, key: Any) -> Any:
        selected = self.slides[key]
        return replace(self, slides=selected) if isinstance(key, slice) else self.read(selected)


def inspect_slide(path: Path, max_bytes: int) -> Slide:
    """Check a slide's file, and return its description without keeping its arrays."""
    with _opened(path, max_bytes) as arrays:
        stored = _features(path, arrays, max_bytes)
        shape = stored.shape[-2:]
        coords, attributes = _coords(path, arrays, max_bytes)
        if coords is not None:
            if coords.shape[-2:] != (shape[0], 2) or coords.size != 2 * shape[0]:
                problem = f"coords has shape {coords.shape}. Give x and y for {shape[0]} patches."
                raise DataFileError(path, problem)
            if coords.dtype.kind not in "iuf" or not np.isfinite(coords).all():
                raise DataFileError(path, "coords must be finite numbers. Write the file again.")
        names = arrays.get("feature_names") if path.suffix.lower() in TABLE_SUFFIXES else None
        placement = Placement.of(attributes)
        return Slide(path, shape, stored.dtype, coords is not None, placement, names, max_bytes)


def torchmil_root(path: Path) -> Path | None:
    """Return the folder in which a slide's `features/` stands beside `labels/` and the like."""
    outer = [folder for folder in path.absolute().parents[:2] if folder.name.startswith("features")]
    return outer[-1].parent if outer else None


def torchmil_array(path: Path, folder: str, max_bytes: int) -> np.ndarray | None:
    """Return the array that torchmil keeps for a slide in another folder, if there is one."""
    if (root := torchmil_root(path)) is None:
        return None
    file = root / folder / f"{path.stem}.npy"
    if not file.is_file():
        return None
    with _opened(file, max_bytes) as arrays:
        return np.array(arrays["features"])


def _coords(path: Path, arrays: dict[str, Any], max_bytes: int) -> tuple[Any, dict[str, Any]]:
    """Return a slide's coordinates or None, and the HDF5 attributes that describe them."""
    coords, attributes = _with_attributes(arrays)
    if Placement.of(attributes) == Placement():
        # CLAM describes the slide only in the file that it wrote before there were any features.
        folder = path.absolute().parent.parent / "patches"
        for file in filter(
            Path.is_file, (folder / f"{path.stem}{end}.h5" for end in ("", "_patches"))
        ):
            with _opened(file, max_bytes) as patches:
                patch_coords, attributes = _with_attributes(patches)
                if coords is None and patch_coords is not None:
                    coords = np.array(patch_coords)
    if coords is None and (file := path.with_suffix(CENTRES_ENDING)).is_file():
        with _opened(file, max_bytes) as index:
            centres = next(iter(index.values()))
            coords = centres - int(stride(centres)) // 2
    return torchmil_array(path, "coords", max_bytes) if coords is None else coords, attributes


def _with_attributes(arrays: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the array 'coords' or None, and the HDF5 attributes of that array and its file."""
    coords: Any = arrays.get("coords")
    return coords, {**coords.file.attrs, **coords.attrs} if hasattr(coords, "attrs") else {}


def _features(path: Path, arrays: dict[str, Any], max_bytes: int) -> Any:
    """Return a file's array of features, having checked its size, shape and dtype."""
    keys = {name_key(key): key for key in arrays}
    if (key := next((keys[name] for name in _FEATURES if name in keys), None)) is None:
        problem = f"there is no 'features', only {listing(list(arrays)) or 'an empty file'}. "
        raise DataFileError(path, problem + "Give the files that a feature extractor wrote.")
    array = arrays[key]
    shape, dtype = array.shape or (), array.dtype
    check_size(path, int(np.prod(shape, dtype=object)) * dtype.itemsize, max_bytes)
    if 0 in shape:
        raise EmptySlideError(path, "the slide has no patches. Remove it, or extract it again.")
    if dtype.kind not in "biuf" or len(shape) < 2 or set(shape[:-2]) - {1}:
        problem = f"its features are {dtype} of shape {shape}. Save numbers, a row a patch."
        raise DataFileError(path, problem)
    return array


@contextmanager
def _opened(path: Path, max_bytes: int) -> Iterator[dict[str, Any]]:
    """Open a file as a dict of arrays, which stay unread where the format allows."""
    suffix = path.suffix.lower()
    with library_errors(path, suffix[1:]):
        check_size(path, path.stat().st_size, max_bytes)
        if suffix in (".h5", ".hdf5"):
            with _from_hdf5(path) as arrays:
                yield arrays
        elif suffix == ".npy":
            yield {"features": np.lib.format.open_memmap(path, "r")}
        elif suffix in TABLE_SUFFIXES:
            yield _from_table(path, max_bytes)
        else:
            source = open_source(path, None, max_bytes)
            if suffix == ".pt" and not zipfile.is_zipfile(path):
                problem = "this is damaged, or is from a PyTorch before 1.6. Save it again."
                raise DataFileError(path, problem)
            source.archive_members()  # Both formats are zip archives, whose size this checks.
            yield npz_arrays(source) if suffix == ".npz" else _from_torch(path)


@contextmanager
def _from_hdf5(path: Path) -> Iterator[dict[str, Any]]:
    import h5py  # Slow to import, and most files do not need it.

    with h5py.File(path, "r") as file:
        # HDF5 can refer to any other file on the machine, so only data stored in this one is read.
        local_keys = (key for key in file if isinstance(file.get(key, getlink=True), h5py.HardLink))
        datasets = {key: file[key] for key in local_keys if isinstance(file[key], h5py.Dataset)}
        yield {
            key: array
            for key, array in datasets.items()
            if not (array.external or array.is_virtual)
        }


def _from_torch(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        problem = "a .pt file needs PyTorch. Install torch, or give the folder of .h5 files."
        raise DataFileError(path, problem) from None
    stored = torch.load(path, map_location="cpu", weights_only=True)
    return {
        key: (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        for key, value in (stored if isinstance(stored, dict) else {"features": stored}).items()
        if isinstance(value, torch.Tensor)
    }


def _from_table(path: Path, max_bytes: int) -> dict[str, Any]:
    """Read a table of patches as 'features', with 'coords' and 'feature_names' if it has them."""
    source = open_source(path, None, max_bytes)
    arrays = {}
    is_numbered = False
    if (table := read_binary_table(source, columns.is_known, None)) is None:
        # pandas numbers the columns of a frame that has no names.
        text = source.utf8()
        header, _, rest = text.partition(b"\n")
        numbers = re.split(b"[,\t]", header.lstrip(b",\t"))
        is_numbered = len(numbers) > 1 and numbers == [b"%d" % n for n in range(len(numbers))]
        if is_numbered:
            text = re.sub(rb"\d+", rb"f\g<0>", header) + b"\n" + rest
        table = read_delimited(path, text, columns.is_known, parse_numbers=True)
    keys = [name_key(name) for name in table.names]
    if "bag" in keys and len(table.factorize(keys.index("bag"))[1]) > 1:
        raise table.error("this holds several bags. Give the file itself, not its folder.")
    pair = next((pair for pair in _COORDINATES if set(pair) < set(keys)), ())
    if coord_columns := [keys.index(key) for key in pair]:
        arrays["coords"] = number_matrix(table, coord_columns, None, allow_missing=False)
    chosen = columns.find_features(table, set(coord_columns))[0]
    names = [table.names[j] for j in chosen]
    columns.check_names(table, names)
    named = {"feature_names": names} if table.has_header and not is_numbered else {}
    return arrays | named | {"features": number_matrix(table, chosen, None)}
