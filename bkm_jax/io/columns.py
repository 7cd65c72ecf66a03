"""Decides which column is the bag, which is the label, and which are features."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from bkm_jax.io.errors import listing, quote, warn
from bkm_jax.io.grammar import as_number
from bkm_jax.io.labels import factorize_labels, is_binary
from bkm_jax.io.numbers import holds_numbers
from bkm_jax.io.table import Table, name_key

# Distinct values. A column named like a fold that has more is taken for a measurement.
_MAX_FOLDS = 100
# Rows. Measurements nearly always show a fraction this early, and reading on would be slow.
_FRACTION_SAMPLE_ROWS = 1000

_ID = "(id|name|index|idx|no|nr|num|number)"
_BAG_NOUNS = "molecule|compound|slide|wsi|image|img|document|doc|patient|subject|case|recording"
_INSTANCE_NOUNS = "instance|inst|patch|tile|region"
# Patterns for each role's names, as `name_key` reduces them, with the most specific first.
_ROLE_NAMES = {
    "bag": [
        f"bags?{_ID}?s?",
        f"({_BAG_NOUNS}){_ID}?",
        f"(group|sample|file){_ID}?",
        "id|name",
    ],
    "label": [
        "bag(label|class|target)s?|bagy|ybag",
        f"({_BAG_NOUNS})?(labels?|class(label|name|id)?|target)",
        "outcome|diagnosis|y|ytrue|groundtruth",
    ],
    "instance_label": [
        f"({_INSTANCE_NOUNS})labels?",
        f"({_INSTANCE_NOUNS})(class|target|y)|yinstance",
    ],
    "proportion": ["(bag|label|positive|pos)(proportion|fraction)s?|proportions?"],
}
_BOOKKEEPING = re.compile(
    rf"unnamed\d+|indexlevel\d+|level0|index|idx|(bag|cv)?(fold|split)|row{_ID}?"
    rf"|(instance|inst|conformation|patch|tile|line){_ID}|instance|conformation"
)
# The next three could also name measurements, so a column is left out only if its values fit.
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
_ANY_ROLE = re.compile("|".join(name for names in _ROLE_NAMES.values() for name in names))
_ID_OR_LABEL = re.compile(
    r"^(No|no|Nr|nr)\.?$|"
    r"(?i:(^|[\W_])(id|uuid|label|class|target|date|timestamp))$|[a-z](ID|Id|Label|Class)$"
)


def is_known(name: str) -> bool:
    """Say whether a column's name is one that tables of bags commonly use."""
    key = name_key(name)
    return bool(_ANY_ROLE.fullmatch(key) or _BOOKKEEPING.fullmatch(key))


def is_person(name: str) -> bool:
    """Say whether a column's name suggests a patient's id."""
    # Without a suffix, 'pt' and 'pat' are more often the names of measurements.
    return name_key(name) not in ("pt", "pat") and bool(_PERSON.fullmatch(name_key(name)))


def is_slide(name: str) -> bool:
    """Say whether a column's name suggests a slide, a sample or a file."""
    return bool(_SLIDE.fullmatch(name_key(name)))


def is_row_number(name: str) -> bool:
    """Say whether a column's name is one under which pandas or R write the numbers of rows."""
    return bool(
        _ROW_NAMES.fullmatch(name) or re.fullmatch(r"|unnamed\d+|index|row", name_key(name))
    )


def is_bookkeeping(name: str) -> bool:
    """Say whether a column's name suggests row numbers, folds or an id."""
    patterns = _BOOKKEEPING, _FOLDS, _RECORDS, _SLIDE
    return is_row_number(name) or any(pattern.fullmatch(name_key(name)) for pattern in patterns)


def describes_bag(name: str) -> bool:
    """Say whether a column's name suggests a label or a proportion."""
    return bool(best_matches("label", [name]) or best_matches("proportion", [name]))


def best_matches(role: str, names: list[str]) -> list[int]:
    """Return the positions of the names that match the first of a role's patterns to match any."""
    for pattern in _LIKELY_LABELS if role == "likely_label" else _ROLE_NAMES[role]:
        if matches := [
            index for index, name in enumerate(names) if re.fullmatch(pattern, name_key(name))
        ]:
            return matches
    return []


def find_roles(table: Table, named: Mapping[str, int], taken: set[int]) -> dict[str, int]:
    """Return the column of each role: as the user `named` it, or as the format or names suggest.

    No role is guessed for a column that is `taken`.
    """
    roles = dict(named)
    # A column that groups the bags may be the bag too.
    unavailable = taken | {column for role, column in named.items() if role != "group"}
    roles |= {
        role: j for role, j in table.roles.items() if role not in roles and j not in unavailable
    }
    if not table.has_header:
        return _roles_by_position(table, roles, unavailable)
    for role in _ROLE_NAMES:
        unavailable |= {column for other, column in roles.items() if other != "group"}
        free = [j for j in range(len(table.names)) if j not in unavailable]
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
    """Return the free column that is named like a role, or None. Several are an error."""
    free = [j for j in free if not is_coordinate(table, j)]
    candidates = [free[index] for index in best_matches(role, [table.names[j] for j in free])]
    candidates = [j for j in candidates if j != group] or candidates
    if len(candidates) > 1:
        names, remedy = [table.names[j] for j in candidates], f"Set `{role}_column`"
        if role == "bag" and (person := next(filter(is_person, names), None)):
            remedy += f", or `group_column` to {quote(person)} to keep its bags together"
        raise table.error(
            f"any of {listing(names)} could be the {role.replace('_', ' ')}. {remedy}."
        )
    return candidates[0] if candidates else None


def is_coordinate(table: Table, column: int) -> bool:
    """Say whether a column called y holds a measurement and not a binary label."""
    return (
        name_key(table.names[column]) == "y"
        and not is_binary(factorize_labels(table, column)[1])
        and holds_numbers(table, column)
    )


def _roles_by_position(
    table: Table, roles: dict[str, int], unavailable: set[int]
) -> dict[str, int]:
    """Find the bag and the label of a table with no header, if just one usual layout fits it.

    The layouts are (label, bag, ...), (bag, label, ...) and (bag, ..., label).
    """
    if "bag" in roles and "label" in roles:
        return roles
    last = len(table.names) - 1
    scores = {}
    for bag, label in [(1, 0), (0, 1), (0, last)] if last >= 2 else []:
        layout = {"bag": bag, "label": label}
        if any(
            roles[role] != j if role in roles else j in unavailable for role, j in layout.items()
        ):
            continue
        bags, ids = table.factorize(bag)
        codes, values = factorize_labels(table, label)
        is_name = not _has_fractions(table, bag)
        is_class = is_binary(values) or (len(values) <= 2 and not holds_numbers(table, label))
        # Most bags must have one label; the few that do not are reported later, by line.
        num_conflicts = np.unique(bags * len(values) + codes).size - len(ids)
        if (is_name or "bag" in roles) and is_class and num_conflicts * 2 < len(ids):
            scores[bag, label] = (len(values) > 1, not is_binary(factorize_labels(table, bag)[1]))
    best = [layout for layout, score in scores.items() if score == max(scores.values())]
    if len(best) == 1:
        if "label" not in roles and not scores[best[0]][0]:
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
    """Return the columns of numbers that are not `used`, and warn of any that are left out.

    The second list holds the columns that were left out because both their names and their values
    suggest row numbers, folds or ids.
    """
    features, unexpected, id_columns = [], [], []
    for j, name in enumerate(table.names):
        if j in used or (_BOOKKEEPING.fullmatch(name_key(name)) and not _has_fractions(table, j)):
            continue
        if name in ("", "#") or re.fullmatch(r"unnamed\d+", name_key(name)):
            # pandas and R write row names in a column with an empty header.
            cells, has_fractions = table.factorize(j)[1], _has_fractions(table, j)
            if has_fractions or (j > 0 and any(cells)):
                if len(cells) == 1 or (has_fractions and not _holds_row_numbers(table, j)):
                    raise table.error(f"column {j + 1} has values but no name. Name or delete it.")
                warn(table.path, f"left out column {j + 1}, which has no name. To use it, name it.")
        elif (is_known(name) or _ID_OR_LABEL.search(name)) and not is_coordinate(table, j):
            unexpected.append(name)
        elif _is_instance_name(table, j):
            continue
        elif _is_id_or_fold(table, j):
            id_columns.append(j)
        elif holds_numbers(table, j):
            features.append(j)
        elif table.has_header or any(table.factorize(j)[1]):
            unexpected.append(name)
    if unexpected:
        warn(
            table.path,
            f"left out {listing(unexpected)}: not numbers, or named like an id, a label or a date. "
            "To choose, set `feature_columns` or `ignore_columns`.",
        )
    if id_columns:
        warn(
            table.path,
            f"left out {listing([table.names[j] for j in id_columns])}: by name and values, row "
            "numbers, folds or ids. To choose, set `feature_columns` or `ignore_columns`.",
        )
    return features, id_columns


def _is_id_or_fold(table: Table, column: int) -> bool:
    """Say whether a column's name and values both suggest row numbers, folds or record ids."""
    name, key = table.names[column], name_key(table.names[column])
    # Beside a Y, an X is a position.
    is_row = _ROW_NAMES.fullmatch(name) and not (name == "X" and "Y" in table.names)
    if is_row:
        return _holds_row_numbers(table, column)
    is_record = _RECORDS.fullmatch(key) or is_person(name)
    if not (is_record or _FOLDS.fullmatch(key)):
        return False
    values = [cell for cell in factorize_labels(table, column)[1] if cell]
    if not values or not all(as_number(cell).is_integer() for cell in values):
        return False
    return bool(is_record) or len(values) <= (_MAX_FOLDS if "fold" in key else 2)


def _holds_row_numbers(table: Table, column: int) -> bool:
    """Say whether a column holds distinct row numbers. R writes 3.1 for a copy of row 3."""
    cells = table.factorize(column)[1]
    numbers = np.array([as_number(cell) for cell in cells])
    is_distinct = len(cells) == len(table.lines)
    return is_distinct and bool((numbers >= 0).all() and np.isin(np.floor(numbers), numbers).all())


def _has_fractions(table: Table, column: int) -> bool:
    """Say whether a column's first rows hold a fraction, which ids and row numbers do not."""
    cells = table.text(column)[:_FRACTION_SAMPLE_ROWS].to_pylist()
    return any(as_number(cell) % 1 > 0 for cell in cells)


def _is_instance_name(table: Table, column: int) -> bool:
    """Say whether this is the UCI layout's second column, whose names may look like numbers."""
    if table.has_header or column != 1:
        return False
    names = table.factorize(column)[1]
    num_words = sum(re.fullmatch(r"[-+−\d.,eE\s]*", name) is None for name in names)
    return len(names) > 2 and num_words * 2 > len(table.lines)


def check_names(table: Table, names: list[str]) -> None:
    """Refuse a table with no features, or with two features of the same name."""
    if not names:
        raise table.error("no column holds features. Add columns of numbers.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise table.error(f"{count} columns are called {quote(name)}. Rename or delete one.")
