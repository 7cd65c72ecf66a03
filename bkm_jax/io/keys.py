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


def plain(text: str) -> str:
    """Undo what pandas does to the whole numbers of a column with gaps: '515.0' is '515'."""
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text


def match(cells: Collection[str], names: Collection[str], are_files: bool) -> dict[str, str]:
    """Return the name that each cell stands for, if there is one.

    A looser spelling is tried only for names that no cell has matched, and only if it fits one.
    """
    exact: list[Callable[[str], str]] = [str, plain, *[slide_name] * are_files]
    known, found = set(names), dict[str, str]()
    for form in exact:
        found |= {c: name for c in cells if c not in found and (name := form(c)) in known}
    loose: list[tuple[Callable[[str], str], ...]] = [(_loose, _loose)]
    if are_files:
        loose += [(_loose_file, _loose), (_without_suffix, _loose), (_loose_file, _without_suffix)]
    for of_cell, of_name in loose:
        if len(found) == len(cells) or not (free := known - set(found.values())):
            break
        by_form = _by_form(known, of_name)
        found |= {
            c: one for c in cells if c not in found and (one := by_form.get(of_cell(c))) in free
        }
    return found


def match_beginnings(cells: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Return, for each name, the longest cell with which it begins, as a patient's id does."""
    by_form, found = _by_form(cells, _loose), {}
    for name in names:
        for end in _END_OF_ID.finditer(name):
            if cell := by_form.get(_loose(name[: end.start()])):
                found[name] = cell
    return found


def _by_form(texts: Collection[str], form: Callable[[str], str]) -> dict[str, str]:
    forms = {text: form(text) for text in texts}
    counts = Counter(forms.values())
    return {own: text for text, own in forms.items() if own and counts[own] == 1}


def _loose(text: str) -> str:
    """Pass over letter case, the kind of punctuation, and the zeros that a spreadsheet drops."""
    text = re.sub(r"[\W_]", "-", plain(text).casefold())
    return text.lstrip("0") or "0" if text.isdigit() else text


def _loose_file(text: str) -> str:
    return _loose(slide_name(text))


def _without_suffix(text: str) -> str:
    return _loose(_ANY_SUFFIX.sub("", slide_name(text)))
