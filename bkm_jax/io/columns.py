"""Which column is the bag, which the label, and which are features."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from bkm_jax.io.errors import listing, quote, warn
from bkm_jax.io.grammar import as_number
from bkm_jax.io.labels import is_binary, spellings
from bkm_jax.io.numbers import holds_numbers
from bkm_jax.io.table import Table, name_key

_ID = "(id|name|index|idx|no|nr|num|number)"
_OWNERS = "molecule|compound|slide|wsi|image|img|document|doc|patient|subject|case|recording"
_PARTS = "instance|inst|patch|tile|region"
# Each role's names, the surest first, as `name_key` reduces them.
_NAMES = {
    "bag": [
        f"bags?{_ID}?s?",
        f"({_OWNERS}){_ID}?",
        f"(group|sample|file){_ID}?",
        "id|name",
    ],
    "label": [
        "bag(label|class|target)s?|bagy|ybag",
        f"({_OWNERS})?(labels?|class(label|name|id)?|target)",
        "outcome|diagnosis|y|ytrue|groundtruth",
    ],
    "instance_label": [f"({_PARTS})labels?", f"({_PARTS})(class|target|y)|yinstance"],
    "proportion": ["(bag|label|positive|pos)(proportion|fraction)s?|proportions?"],
}
_BOOKKEEPING = re.compile(
    rf"unnamed\d+|indexlevel\d+|level0|index|idx|(bag|cv)?(fold|split)|row{_ID}?"
    rf"|(instance|inst|conformation|patch|tile|line){_ID}|instance|conformation"
)
# These could be measurements too, so their values must agree.
_ROW_NAMES = re.compile(r"X(\.\d+)?|X?\.\.\.\d+|[Rr]ow\.?[Nn]ames?|rn|_n_?|_N_|Obs")
_FOLDS = re.compile(
    rf"(k|cv|inner|outer)?folds?{_ID}?|(is|in)?(train|test|val|valid|holdout)(ing|ation)?(set|flag)?"
)
_RECORDS = re.compile(
    rf"(mrn|accession|barcode|ssn){_ID}?|(record|serial|study|visit|specimen){_ID}"
)
# In a cohort's tables no column is a feature, so these too may be the label.
_LIKELY_LABELS = [
    "condition|disease(state|status)?|phenotype|tags?",
    "status|subtype|category|response",
]
_PERSON = re.compile(
    "(bag|bcr|tcga|anon|anonymi[sz]ed|deidentified)?"
    "(patient|subject|case|participant|donor|individual|person|pat|pt|subj|mouse|animal)"
    f"(submitter)?({_ID}|barcode|uuid|code|identifier)?|pid|mrn|eid|usubjid|submitterid"
)
_SLIDE = re.compile(
    "(bag|molecule|compound|slide|wsi|svs|image|img|document|doc|recording|file|(bio)?sample"
    f"|specimen|library|h5|features?)(submitter|file)?({_ID}|barcode|path|stem)?s?|path|fname|origident"
)
_ANY_ROLE = re.compile("|".join(name for names in _NAMES.values() for name in names))
_ID_OR_LABEL = re.compile(
    r"^(No|no|Nr|nr)\.?$|"
    r"(?i:(^|[\W_])(id|uuid|label|class|target|date|timestamp))$|[a-z](ID|Id|Label|Class)$"
)


def is_known(name: str) -> bool:
    """Say whether a column's name is one that tables of bags commonly use."""
    key = name_key(name)
    return bool(_ANY_ROLE.fullmatch(key) or _BOOKKEEPING.fullmatch(key))


def is_person(name: str) -> bool:
    """Say whether a column's name is that of a patient's id."""
    # Alone, these are more often the names of measurements.
    return name_key(name) not in ("pt", "pat") and bool(_PERSON.fullmatch(name_key(name)))


def is_slide(name: str) -> bool:
    """Say whether a column's name is that of a slide, a sample or a file."""
    return bool(_SLIDE.fullmatch(name_key(name)))


def is_row_number(name: str) -> bool:
    """Say whether a column's name is one under which pandas or R write the numbers of rows."""
    return bool(
        _ROW_NAMES.fullmatch(name) or re.fullmatch(r"|unnamed\d+|index|row", name_key(name))
    )


def is_bookkeeping(name: str) -> bool:
    """Say whether a column's name is that of row numbers, folds or an id."""
    patterns = _BOOKKEEPING, _FOLDS, _RECORDS, _SLIDE
    return is_row_number(name) or any(pattern.fullmatch(name_key(name)) for pattern in patterns)


def describes_bag(name: str) -> bool:
    """Say whether a column's name is that of a label or a proportion."""
    return bool(surest("label", [name]) or surest("proportion", [name]))


def surest(role: str, names: list[str]) -> list[int]:
    """Return the positions of the names that have the best claim to a role."""
    for pattern in _LIKELY_LABELS if role == "likely_label" else _NAMES[role]:
        if found := [at for at, name in enumerate(names) if re.fullmatch(pattern, name_key(name))]:
            return found
    return []


def find_roles(table: Table, named: Mapping[str, int], taken: set[int]) -> dict[str, int]:
    """Complete the roles that the user `named`, using no column that is `taken`."""
    roles = dict(named)
    # A column that groups the bags may be the bag too.
    busy = taken | {column for role, column in named.items() if role != "group"}
    roles |= {role: j for role, j in table.roles.items() if role not in roles and j not in busy}
    if not table.has_header:
        return _roles_by_position(table, roles, busy)
    for role in _NAMES:
        busy |= {column for other, column in roles.items() if other != "group"}
        free = [j for j in range(len(table.names)) if j not in busy]
        if role in roles:
            continue
        if (column := _role_by_name(table, role, free, roles.get("group"))) is not None:
            roles[role] = column
    if "bag" not in roles:
        raise table.error(
            f"none of the columns {listing(table.names)} is plainly the bag. "
            "Call it 'bag', or set `bag_column`."
        )
    return roles


def _role_by_name(table: Table, role: str, free: list[int], group: int | None) -> int | None:
    free = [j for j in free if not is_coordinate(table, j)]
    found = [free[at] for at in surest(role, [table.names[j] for j in free])]
    found = [j for j in found if j != group] or found
    if len(found) > 1:
        names, remedy = [table.names[j] for j in found], f"Set `{role}_column`"
        if role == "bag" and (person := next(filter(is_person, names), None)):
            remedy += f", or `group_column` to {quote(person)} to keep its bags together"
        raise table.error(
            f"any of {listing(names)} could be the {role.replace('_', ' ')}. {remedy}."
        )
    return found[0] if found else None


def is_coordinate(table: Table, column: int) -> bool:
    """Tell the measurement y from the label y."""
    return (
        name_key(table.names[column]) == "y"
        and not is_binary(spellings(table, column)[1])
        and holds_numbers(table, column)
    )


def _roles_by_position(table: Table, roles: dict[str, int], busy: set[int]) -> dict[str, int]:
    """Find the one usual layout that a table without a header fits."""
    if "bag" in roles and "label" in roles:
        return roles
    last = len(table.names) - 1
    fits = {}
    for bag, label in [(1, 0), (0, 1), (0, last)] if last >= 2 else []:
        layout = {"bag": bag, "label": label}
        if any(roles[role] != j if role in roles else j in busy for role, j in layout.items()):
            continue
        bags, ids = table.factorize(bag)
        codes, values = spellings(table, label)
        is_name = not _has_fractions(table, bag)
        is_class = is_binary(values) or (len(values) <= 2 and not holds_numbers(table, label))
        # Most bags must have one label; the few that do not are reported later, by line.
        mixed = np.unique(bags * len(values) + codes).size - len(ids)
        if (is_name or "bag" in roles) and is_class and mixed * 2 < len(ids):
            fits[bag, label] = (len(values) > 1, not is_binary(spellings(table, bag)[1]))
    best = [layout for layout, score in fits.items() if score == max(fits.values())]
    if len(best) == 1:
        if "label" not in roles and not fits[best[0]][0]:
            name = quote(table.names[best[0][1]])
            warn(table.path, f"took the constant {name} for the label. If not, add a header.")
        return roles | {"bag": best[0][0], "label": best[0][1]}
    if "bag" in roles and not best:
        return roles
    raise table.error(
        "there is no header, and the bag and label columns cannot be told from the values. Add a "
        "header, or set `bag_column` and `label_column` to names such as 'column1'.",
        0,
    )


def find_features(table: Table, used: set[int]) -> tuple[list[int], list[int]]:
    """Take every other column of numbers, and say which surprising ones are left out.

    Also return those left out for their name and values together.
    """
    features, surprising, clerical = [], [], []
    for j, name in enumerate(table.names):
        if j in used or (_BOOKKEEPING.fullmatch(name_key(name)) and not _has_fractions(table, j)):
            continue
        if name in ("", "#") or re.fullmatch(r"unnamed\d+", name_key(name)):
            # pandas and R write the names of their rows under no name of their own.
            cells, has_fractions = table.factorize(j)[1], _has_fractions(table, j)
            if has_fractions or (j > 0 and any(cells)):
                if len(cells) == 1 or (has_fractions and not _names_rows(table, j)):
                    raise table.error(f"column {j + 1} has values but no name. Name or delete it.")
                warn(table.path, f"left out column {j + 1}, which has no name. To use it, name it.")
        elif (is_known(name) or _ID_OR_LABEL.search(name)) and not is_coordinate(table, j):
            surprising.append(name)
        elif _is_instance_name(table, j):
            continue
        elif _is_clerical(table, j):
            clerical.append(j)
        elif holds_numbers(table, j):
            features.append(j)
        elif table.has_header or any(table.factorize(j)[1]):
            surprising.append(name)
    if surprising:
        warn(
            table.path,
            f"left out {listing(surprising)}: not numbers, or named like an id, a label or a date. "
            "To choose, set `feature_columns` or `ignore_columns`.",
        )
    if clerical:
        warn(
            table.path,
            f"left out {listing([table.names[j] for j in clerical])}: by name and values, row "
            "numbers, folds or ids. To choose, set `feature_columns` or `ignore_columns`.",
        )
    return features, clerical


def _is_clerical(table: Table, column: int) -> bool:
    """Recognise row numbers as R names them, folds, and the numbers of records."""
    name, key = table.names[column], name_key(table.names[column])
    # Beside a Y, an X is a position.
    is_row = _ROW_NAMES.fullmatch(name) and not (name == "X" and "Y" in table.names)
    if is_row:
        return _names_rows(table, column)
    is_record = _RECORDS.fullmatch(key) or is_person(name)
    if not (is_record or _FOLDS.fullmatch(key)):
        return False
    values = [cell for cell in spellings(table, column)[1] if cell]
    if not values or not all(as_number(cell).is_integer() for cell in values):
        return False
    return bool(is_record) or len(values) <= (100 if "fold" in key else 2)


def _names_rows(table: Table, column: int) -> bool:
    """Recognise distinct row numbers, among which R writes 3.1 for a second copy of row 3."""
    cells = table.factorize(column)[1]
    numbers = np.array([as_number(cell) for cell in cells])
    is_distinct = len(cells) == len(table.lines)
    return is_distinct and bool((numbers >= 0).all() and np.isin(np.floor(numbers), numbers).all())


def _has_fractions(table: Table, column: int) -> bool:
    """Tell measurements from ids and row numbers."""
    return any(as_number(cell) % 1 > 0 for cell in table.text(column)[:1000].to_pylist())


def _is_instance_name(table: Table, column: int) -> bool:
    """Recognise the second column of the UCI layout, in which a name may look like a number."""
    if table.has_header or column != 1:
        return False
    names = table.factorize(column)[1]
    worded = sum(re.fullmatch(r"[-+−\d.,eE\s]*", name) is None for name in names)
    return len(names) > 2 and worded * 2 > len(table.lines)


def check_names(table: Table, names: list[str]) -> None:
    """Refuse features that could not be matched by name."""
    if not names:
        raise table.error("no column holds features. Add columns of numbers.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise table.error(f"{count} columns are called {quote(name)}. Rename or delete one.")
