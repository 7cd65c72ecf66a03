"""Where results go: checked before any work, never on an input, and not lost on a full disk."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bkm_jax.cli.settings import AnyModel

# Bytes that are written to test a folder. A disk with less room is taken to be full.
_TRIAL_BYTES = 2**20
# Bytes in a file's stem. File systems allow 255, which must also hold an ending and a number.
_MAX_STEM_BYTES = 200


def check_output(output: Path, *inputs: Path) -> None:
    """Refuse a file that cannot or must not be written."""
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Give -o the name of a file.")
    refuse_overwriting([output], inputs)
    # A pipe or a device is written to as it is.
    if output.is_file() or not output.exists():
        _check_writable(output.resolve().parent)


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise an error if any output is the same file as an input, even under another name."""
    if existing := {_identity(path): path for path in outputs if path.is_file()}:
        for path in inputs:
            if path.is_file() and (clash := existing.get(_identity(path))):
                raise ValueError(f"{clash} is an input, and would be lost. Give -o another name.")


def batch_targets(
    sources: list[Path], folder: Path, endings: Sequence[str], inputs: Iterable[Path]
) -> dict[Path, list[Path]]:
    """Give each source outputs of its own in a folder, one for each ending, and check them."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give -o a folder.")
    targets = [[folder / f"{stem}{ending}" for ending in endings] for stem in _stems(sources)]
    refuse_overwriting((path for paths in targets for path in paths), [*sources, *inputs])
    _check_writable(folder)
    return dict(zip(sources, targets, strict=True))


def folder_names(labels: Iterable[object]) -> list[str]:
    """Give each class a name of its own that is safe for a folder."""
    names = (re.sub(r"[^\w +-]", "_", _safe_name(str(label))).strip() for label in labels)
    return _distinct(name or "_" for name in names)


def save_with_fallback(model: "AnyModel", output: Path) -> None:
    """Save a model. If that fails, keep it elsewhere, and raise an error that says where."""
    try:
        model.save(output)
    except OSError as error:
        problem = f"Cannot write {output} ({error.strerror or error})."
        for parent in None, Path.home(), Path.cwd():
            with suppress(OSError):
                kept = Path(tempfile.mkdtemp(prefix="bkm-", dir=parent), "model.bkm")
                model.save(kept)
                raise ValueError(f"{problem} The model is in {kept}: move it from there.") from None
        raise ValueError(f"{problem} No other place could hold it. Free some space.") from None


def _identity(path: Path) -> tuple[int, int]:
    """Return the device and inode, which all links to a file share."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_writable(folder: Path) -> None:
    """Make a folder, and raise an error unless a trial file can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TRIAL_BYTES))
    except OSError as error:
        raise ValueError(
            f"Cannot write in {folder} ({error.strerror}). Give -o another place."
        ) from None


def _stems(sources: list[Path]) -> list[str]:
    """Name each source's outputs, with its subfolder, and its extension or a number if need be."""
    if not sources:
        return []
    root = os.path.commonpath([os.path.abspath(source.parent) for source in sources])
    relative = [Path(os.path.relpath(source, root)) for source in sources]
    bare = [path.with_suffix("") for path in relative]
    counts = Counter(str(stem).casefold() for stem in bare)
    chosen = (
        stem if counts[str(stem).casefold()] == 1 else path
        for stem, path in zip(bare, relative, strict=True)
    )
    return _distinct(os.path.join(*map(_safe_name, path.parts)) for path in chosen)


def _distinct(names: Iterable[str]) -> list[str]:
    """Number the names that repeat, in any letter case."""
    taken: dict[str, str] = {}
    for first in names:
        name, number = first, 1
        while name.casefold() in taken:
            number += 1
            name = f"{first}-{number}"
        taken[name.casefold()] = name
    return list(taken.values())


def _safe_name(name: str) -> str:
    """Make a name short enough to extend, and valid text, so that a table can list it."""
    valid = os.fsencode(name).decode(errors="replace").replace("\ufffd", "_")
    return valid.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
