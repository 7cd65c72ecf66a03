"""Reads the parameter file of the authors' program: a comment, then `key: value` lines."""

import difflib
import math
import os
import re
from pathlib import Path

from bkm_jax.io.errors import DataFileError, quote
from bkm_jax.io.source import open_source

_POSITIVE = ("lambda", "mu", "nu", "a", "b", "mua", "nua", "epsilon")
_INTEGER_MINIMUMS = {"ns": 1, "nskip": 1, "nc1": 0, "nc2": 0}
_ONLY_CHOICE = {"metric": "fdist2", "kernel": "kgaussian"}
_KEYS = (*_INTEGER_MINIMUMS, *_ONLY_CHOICE, *_POSITIVE, "m", "chi")
_ENTRY = re.compile(r"(\w+)\s*[:=]\s*(.*)")
# Bytes. A parameter file has a few short lines, so a larger file was given by mistake.
_MAX_FILE_BYTES = 2**20
# A difflib similarity, from 0 to 1. A first word this close to a key is a typo, not a comment.
_MIN_KEY_SIMILARITY = 0.75


def read_parameters(path: str | os.PathLike[str]) -> dict[str, float]:
    """Read a parameter file written for the program of the paper's authors.

    Parameters
    ----------
    path : str or path
        A comment line, which may be left out, and then `key: value` lines.

    Returns
    -------
    dict
        The numbers that the file gives, under its own keys in lower case. `ns`, `nskip`,
        `nc1` and `nc2` are ints. Beside `lambda` stands `sigma`, its reciprocal: the kernel
        is exp(-d² / sigma) on z-scored features. `metric` and `kernel` have one possible
        value each, so they are checked and left out.

    Raises
    ------
    DataFileError
        If a key is unknown or repeated, a value is out of range, or the file gives both
        constraints (`nc1`, `nc2`) and group statistics (`m`, `chi`).
    """
    source = open_source(path, max_bytes=_MAX_FILE_BYTES)
    lines = enumerate(source.utf8().decode().split("\n"), 1)
    entries = [(number, text) for number, line in lines if (text := line.split("#")[0].strip())]
    entries = [entry for entry in entries if not entry[1].startswith("```")]
    if entries and _is_comment(entries[0][1]):
        del entries[0]
    values: dict[str, float] = {}
    line_of_key: dict[str, int] = {}
    for number, line in entries:
        if (entry := _ENTRY.fullmatch(line)) is None:
            problem = f"{quote(line)} is not 'key: value'. Begin further comments with #."
            raise DataFileError(source.path, problem, number)
        key = entry[1].lower()
        if key not in _KEYS:
            choices = ", ".join(difflib.get_close_matches(key, _KEYS, 1) or _KEYS)
            raise DataFileError(source.path, f"{quote(key)} is no key. Use {choices}.", number)
        if line_of_key.setdefault(key, number) != number:
            problem = f"{key} is set on line {line_of_key[key]} too. Delete one of the two."
            raise DataFileError(source.path, problem, number)
        if key not in _ONLY_CHOICE:
            values[key] = _number(source.path, number, key, entry[2])
        elif entry[2].lower() != _ONLY_CHOICE[key]:
            problem = f"there is no {key} {quote(entry[2])}. Use {_ONLY_CHOICE[key]}."
            raise DataFileError(source.path, problem, number)
    if not values:
        raise DataFileError(source.path, "no parameter is set. Write lines such as 'ns: 1000'.")
    if values.keys() & {"nc1", "nc2"} and (statistics := values.keys() & {"m", "chi"}):
        problem = "this sets both kinds of supervision. Keep nc1 and nc2, or m and chi."
        raise DataFileError(source.path, problem, min(line_of_key[key] for key in statistics))
    if "lambda" in values:
        values["sigma"] = 1 / values["lambda"]
    return values


def _is_comment(line: str) -> bool:
    """Tell an opening comment from a first parameter, even a misspelt one."""
    entry = _ENTRY.fullmatch(line)
    if entry is None:
        return line.split()[0].lower() not in _KEYS or not re.fullmatch(r"\w+\s+[\d.]+", line)
    close = difflib.get_close_matches(entry[1].lower(), _KEYS, 1, cutoff=_MIN_KEY_SIMILARITY)
    return not close or len(entry[2].split()) > 1


def _number(path: Path, line: int, key: str, text: str) -> float:
    """Parse the value of `key`, and check that it is in that key's range."""
    # A decimal comma is taken, except where it could set off thousands.
    with_point = text if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) else text.replace(",", ".")
    try:
        value = float(with_point)
    except ValueError:
        value = math.nan
    if key in _INTEGER_MINIMUMS:
        # In 'ns: 1.000' a thousand is as likely as one.
        is_whole = value.is_integer() and not re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text)
        if is_whole and value >= _INTEGER_MINIMUMS[key]:
            return int(value)
        expected = f"a plain whole number, {_INTEGER_MINIMUMS[key]} or more"
    elif key == "m":
        if 0 <= value <= 1:
            return value
        expected = "a number from 0 to 1"
    elif (key == "chi" and value == 0) or 1e-300 < value < math.inf:
        return value
    else:
        expected = "a plain number, 0 or more" if key == "chi" else "a plain number above 0"
    raise DataFileError(path, f"{key} is {quote(text)}. Make it {expected}.", line)
