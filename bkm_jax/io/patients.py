"""Finds each bag's patient, so that folds keep a patient's bags together.

If no patient is found, it warns of any sign that some bags share one.
"""

import re
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from bkm_jax.io import columns
from bkm_jax.io.errors import NUM_EXAMPLES, listing, quote, warn
from bkm_jax.io.fields import Field, describe_fields
from bkm_jax.io.grammar import as_number
from bkm_jax.io.labels import factorize_labels, is_binary
from bkm_jax.io.table import name_key

_Labels: TypeAlias = np.ndarray | pd.DataFrame | None

# Prefixes that identify a patient, as in TCGA's barcodes or in patient_004_node_1.
_PATIENT_IN_NAME = r"(?i)^(TCGA-\w\w-\w{4}|(?:patient|subject|donor|participant)[-_ ]?\d+)"
_LAST_PART = r"(?:[\W_]+[^\W_]*|(?<=\d)[^\W\d_])$"
_NAMED_AS_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|code|barcode|no|nr|group))$|[a-z](ID|Id)$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[/.]\d\d?[/.]\d{2,4}")
# Distinct values. A column needs more to suggest patients, since stages and hospitals have few.
_PATIENTS_ABOVE_COUNT = 5
# Distinct values per bag. It also needs more than this, since large cohorts have more hospitals.
_PATIENTS_ABOVE_SHARE = 0.1
# Distinct values. A column that is named like an id needs only more than this.
_NAMED_IDS_ABOVE_COUNT = 3
# Repeated values. With fewer, the bags that share a number could share a label by chance.
_MIN_REPEATS = 4
# Bags. One repeat is also needed for every this many, since chance repeats grow with the cohort.
_MAX_BAGS_PER_REPEAT = 20
# Parts of a slide's name. At most this many are taken off its end in search of a patient's id.
_MAX_NAME_PARTS = 10


def patient_fields(fields: list[Field]) -> list[Field]:
    """Return the column that names the patients, in each table that has it.

    Of the columns that cover most bags, the coarsest is taken: a patient may have several cases.
    """
    by_name: dict[str, list[tuple[Field, pd.Series]]] = {}
    for field in fields:
        # A column `case` of 0 and 1 tells the cases from the controls.
        if (
            columns.is_person(field.name)
            and not is_binary(factorize_labels(field.link.table, field.column)[1])
            and (by_bag := field.by_bag()) is not None
        ):
            by_name.setdefault(name_key(field.name), []).append((field, by_bag))
    if not by_name:
        return []
    values = {
        key: pd.concat(by_bag for _, by_bag in candidates) for key, candidates in by_name.items()
    }
    best = min(values, key=lambda key: (-values[key].index.nunique(), values[key].nunique()))
    for key, by_bag in values.items():
        paired = pd.merge(by_bag.rename("other"), values[best].rename("best"), on="bag")
        if key != best and paired.groupby("other")["best"].nunique().max() > 1:
            first, second = by_name[best][0][0], by_name[key][0][0]
            problem = (
                f"{describe_fields([first, second])} could both be the patient, and they disagree. "
            )
            raise first.link.table.error(problem + "Set `group_column`.")
    return [field for field, _ in by_name[best]]


def fill_missing_groups(path: Path, by_bag: pd.Series, ids: list[str]) -> np.ndarray:
    """Return each bag's group. A bag that has none forms a group alone, with a warning."""
    groups = by_bag.reindex(range(len(ids)))
    if ungrouped := [ids[bag] for bag in np.flatnonzero(groups.isna())]:
        warn(path, f"no patient is given for {listing(ungrouped)}, so each is taken for one.")
    return groups.fillna(pd.Series(ids)).to_numpy(str)


def infer_groups(
    path: Path, ids: list[str], unused: list[Field], labels: _Labels, sources: dict[str, str]
) -> dict[str, np.ndarray]:
    """Return {'groups': patients} from the bags' names, where no column gives the patients.

    Success is noted in `sources`. Otherwise, return {} and warn if the names or the `unused`
    columns suggest shared patients.
    """
    if (groups := _patients_in_names(path, ids)) is None:
        _warn_of_patients(path, ids, unused, labels)
        return {}
    sources["group"] = "the bags' names"
    return {"groups": groups}


def _patients_in_names(path: Path, ids: list[str]) -> np.ndarray | None:
    """Return the patients, if every name begins with a patient's id and some ids repeat."""
    patients = pd.Series(ids, dtype=object).str.extract(_PATIENT_IN_NAME)[0]
    if patients.isna().any() or patients.is_unique or patients.nunique() < 2:
        return None
    warn(
        path,
        f"no column gives the patients, so they are read from the names: {quote(patients[0])} for "
        f"{quote(ids[0])}. To choose others, set `group_column`.",
    )
    return patients.to_numpy(str)


def _warn_of_patients(path: Path, ids: list[str], unused: list[Field], labels: _Labels) -> None:
    """Warn if a column or the bags' names suggest that some bags share a patient."""
    classes = pd.Series(labels) if labels is not None and np.ndim(labels) == 1 else None
    flat = (field for field in unused if field.link.table.is_flat(field.column))
    likely = [field for field in flat if _looks_like_patients(field, classes)]
    danger = "Folds are by bag, so a patient could be in both training and test."
    if likely:
        remedy = "Set `group_column` to keep each one's bags together, or else `ignore_columns`."
        warn(
            path, f"the ids in {describe_fields(likely)} repeat, as patients' do. {danger} {remedy}"
        )
    elif (stems := _shared_prefixes(ids)) is not None:
        alike = [ids[index] for index in np.flatnonzero(stems == stems[stems.duplicated()].iloc[0])]
        remedy = "Give each one's patient in a column 'patient_id' of the labels."
        examples = listing(alike, NUM_EXAMPLES)
        warn(path, f"names such as {examples} begin alike, as a patient's do. {danger} {remedy}")


def _looks_like_patients(field: Field, classes: pd.Series | None) -> bool:
    """Say whether a column's values repeat over the bags as patients' ids would."""
    head = field.link.table.head(field.column)
    if any(as_number(cell) % 1 > 0 or _DATE.fullmatch(cell) for cell in head):
        return False
    if (values := field.by_bag()) is None or values.is_unique:
        return False
    if _NAMED_AS_ID.search(field.name):
        return values.nunique() > _NAMED_IDS_ABOVE_COUNT
    if not _has_many_values(values):
        return False
    if any(re.search(r"\d", cell) and np.isnan(as_number(cell)) for cell in head):
        return True
    # Ages repeat too, but bags of one age do not all have one label.
    min_repeats = max(_MIN_REPEATS, len(values) / _MAX_BAGS_PER_REPEAT)
    if classes is None or values.duplicated().sum() < min_repeats:
        return False
    pairs = pd.DataFrame({"value": values, "label": classes[values.index]}).drop_duplicates()
    return len(pairs) == values.nunique()


def _has_many_values(values: pd.Series) -> bool:
    return values.nunique() > max(_PATIENTS_ABOVE_COUNT, _PATIENTS_ABOVE_SHARE * len(values))


def _shared_prefixes(ids: list[str]) -> pd.Series | None:
    """Shorten the names until some are equal, and return them if they look like patients' ids."""
    stems = pd.Series(ids, dtype=object)
    for _ in range(_MAX_NAME_PARTS):
        stems = stems.str.replace(_LAST_PART, "", n=1, regex=True)
        if not stems.is_unique:
            return stems if _has_many_values(stems) and stems.str.contains(r"\d").all() else None
    return None
