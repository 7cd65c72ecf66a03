"""Matches the cells of a table to the names of slides or patients, however each is spelt."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection

_KNOWN_SUFFIXES = re.compile(
    r"(?i)(\.(svs|ndpi|mrxs|scn|bif|vms|czi|isyntax|dcm|ome|tiff?|h5|hdf5|np[yz]|pt|[ct]sv|parquet))+$"
)
_ANY_SUFFIX = re.compile(r"(?i)\.[a-z][a-z\d]{0,5}(\.gz)?$")
_WHOLE_NUMBER = re.compile(r"(?a)(\d+)\.0*")
# A patient's id ends before a punctuation mark, or where its digits do.
_END_OF_ID = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=\D)")


def slide_name(text: str) -> str:
    """Reduce a path to what a slide's image, its features and a table's cell have in common."""
    return _KNOWN_SUFFIXES.sub("", unicodedata.normalize("NFC", re.split(r"[/\\]", text)[-1]))


def without_zero_decimals(text: str) -> str:
    """Drop the '.0' that pandas adds to whole numbers in a column with missing values."""
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text


def match(cells: Collection[str], names: Collection[str], are_files: bool) -> dict[str, str]:
    """Map each cell to the name that it stands for, omitting the cells that match none.

    Exact spellings are tried first. A looser spelling counts only if it fits just one name, which
    no stricter spelling has matched. With `are_files`, folders and suffixes are ignored too.
    """
    exact: list[Callable[[str], str]] = [str, without_zero_decimals]
    if are_files:
        exact.append(slide_name)
    known = set(names)
    matches: dict[str, str] = {}
    for form in exact:
        matches |= {c: name for c in cells if c not in matches and (name := form(c)) in known}
    loose: list[tuple[Callable[[str], str], ...]] = [(_loose, _loose)]
    if are_files:
        loose += [(_loose_file, _loose), (_without_suffix, _loose), (_loose_file, _without_suffix)]
    for cell_form, name_form in loose:
        if len(matches) == len(cells) or not (free := known - set(matches.values())):
            break
        by_form = _by_form(known, name_form)
        matches |= {
            cell: candidate
            for cell in cells
            if cell not in matches and (candidate := by_form.get(cell_form(cell))) in free
        }
    return matches


def match_prefixes(cells: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Map each name to the longest cell that begins it, as a patient's id begins a slide's name."""
    by_form = _by_form(cells, _loose)
    matches = {}
    for name in names:
        for end in _END_OF_ID.finditer(name):
            if cell := by_form.get(_loose(name[: end.start()])):
                matches[name] = cell
    return matches


def _by_form(texts: Collection[str], form: Callable[[str], str]) -> dict[str, str]:
    """Map each normalised form to its text, omitting the forms that several texts share."""
    forms = {text: form(text) for text in texts}
    counts = Counter(forms.values())
    return {key: text for text, key in forms.items() if key and counts[key] == 1}


def _loose(text: str) -> str:
    """Normalise letter case, punctuation, and the leading zeros that a spreadsheet drops."""
    text = re.sub(r"[\W_]", "-", without_zero_decimals(text).casefold())
    return (text.lstrip("0") or "0") if text.isdigit() else text


def _loose_file(text: str) -> str:
    return _loose(slide_name(text))


def _without_suffix(text: str) -> str:
    return _loose(_ANY_SUFFIX.sub("", slide_name(text)))
