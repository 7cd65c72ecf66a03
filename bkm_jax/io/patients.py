"""Finds the patients, whose bags must stay in one fold, or warns of any signs of them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import columns
from bkm_jax.io.errors import listing, quote, warn
from bkm_jax.io.fields import Field, places
from bkm_jax.io.grammar import as_number
from bkm_jax.io.labels import is_binary, spellings
from bkm_jax.io.table import name_key

# The beginnings of names that say whose they are: TCGA's barcodes, and such as patient_004_node_1.
_PATIENT_IN_NAME = r"(?i)^(TCGA-\w\w-\w{4}|(?:patient|subject|donor|participant)[-_ ]?\d+)"
_LAST_PART = r"(?:[\W_]+[^\W_]*|(?<=\d)[^\W\d_])$"
_NAMED_AS_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|code|barcode|no|nr|group))$|[a-z](ID|Id)$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[/.]\d\d?[/.]\d{2,4}")
# Unless its name is an id's, a column of patients has more values than this, and than this share
# of the bags. Stages and hospitals have fewer.
_FEWEST_PATIENTS, _LEAST_SHARE = 5, 0.1
# A slide's name has at most so many parts after its patient's id.
_MOST_PARTS = 10


def patient_fields(fields: list[Field]) -> list[Field]:
    """Return the column that names the patients, in each table that has it.

    Of several, that with the largest groups is taken, since a patient may have several cases.
    """
    by_name: dict[str, list[tuple[Field, pd.Series]]] = {}
    for field in fields:
        # A column `case` of 0 and 1 tells the cases from the controls.
        if (
            columns.is_person(field.name)
            and not is_binary(spellings(field.link.table, field.column)[1])
            and (own := field.by_bag()) is not None
        ):
            by_name.setdefault(name_key(field.name), []).append((field, own))
    if not by_name:
        return []
    values = {key: pd.concat(own for _, own in found) for key, found in by_name.items()}
    best = min(values, key=lambda key: (-values[key].index.nunique(), values[key].nunique()))
    for key, own in values.items():
        both = pd.merge(own.rename("other"), values[best].rename("best"), on="bag")
        if key != best and both.groupby("other")["best"].nunique().max() > 1:
            first, second = by_name[best][0][0], by_name[key][0][0]
            problem = f"{places([first, second])} could both be the patient, and they disagree. "
            raise first.link.table.error(problem + "Set `group_column`.")
    return [field for field, _ in by_name[best]]


def with_strays(path: Path, found: pd.Series, ids: list[str]) -> np.ndarray:
    """Return each bag's group. One that has none is a group of its own."""
    groups = found.reindex(range(len(ids)))
    if strays := [ids[bag] for bag in np.flatnonzero(groups.isna())]:
        warn(path, f"no patient is given for {listing(strays)}, so each is taken for one.")
    return groups.fillna(pd.Series(ids)).to_numpy(str)


def guess(
    path: Path, ids: list[str], unused: list[Field], labels: Any, sources: dict[str, str]
) -> dict[str, np.ndarray]:
    """Where no column is the patient, take the groups from the bags' names, or warn of any signs.

    Any that are found are noted in `sources`.
    """
    if (groups := _patients_in_names(path, ids)) is None:
        _warn_of_patients(path, ids, unused, labels)
        return {}
    sources["group"] = "the bags' names"
    return {"groups": groups}


def _patients_in_names(path: Path, ids: list[str]) -> np.ndarray | None:
    """Return the patients, if all the names plainly begin with theirs and some have several."""
    found = pd.Series(ids, dtype=object).str.extract(_PATIENT_IN_NAME)[0]
    if found.isna().any() or found.is_unique or found.nunique() < 2:
        return None
    warn(
        path,
        f"no column gives the patients, so they are read from the names: {quote(found[0])} for "
        f"{quote(ids[0])}. To choose others, set `group_column`.",
    )
    return found.to_numpy(str)


def _warn_of_patients(path: Path, ids: list[str], unused: list[Field], labels: Any) -> None:
    """Name what suggests that some bags share a patient, though the folds will be by bag."""
    classes = pd.Series(labels) if np.ndim(labels) == 1 else None
    flat = (field for field in unused if field.link.table.is_flat(field.column))
    likely = [field for field in flat if _names_patients(field, classes)]
    danger = "Folds are by bag, so a patient could be in both training and test."
    if likely:
        remedy = "Set `group_column` to keep each one's bags together, or else `ignore_columns`."
        warn(path, f"the ids in {places(likely)} repeat, as patients' do. {danger} {remedy}")
    elif (stems := _shared_beginnings(ids)) is not None:
        alike = [ids[at] for at in np.flatnonzero(stems == stems[stems.duplicated()].iloc[0])]
        remedy = "Give each one's patient in a column 'patient_id' of the labels."
        warn(
            path,
            f"names such as {listing(alike, 3)} begin alike, as a patient's do. {danger} {remedy}",
        )


def _names_patients(field: Field, classes: pd.Series | None) -> bool:
    head = field.link.table.head(field.column)
    if any(as_number(cell) % 1 > 0 or _DATE.fullmatch(cell) for cell in head):
        return False
    if (values := field.by_bag()) is None or values.is_unique:
        return False
    if _NAMED_AS_ID.search(field.name):
        return values.nunique() > 3
    if not _are_many(values):
        return False
    if any(re.search(r"\d", cell) and np.isnan(as_number(cell)) for cell in head):
        return True
    # Ages repeat too, but bags of one age do not all have one label.
    if classes is None or values.duplicated().sum() < max(4, len(values) / 20):
        return False
    pairs = pd.DataFrame({"value": values, "label": classes[values.index]}).drop_duplicates()
    return len(pairs) == values.nunique()


def _are_many(values: pd.Series) -> bool:
    return values.nunique() > max(_FEWEST_PATIENTS, _LEAST_SHARE * len(values))


def _shared_beginnings(ids: list[str]) -> pd.Series | None:
    """Take parts off the ends of the names, until some are left with the same id."""
    stems = pd.Series(ids, dtype=object)
    for _ in range(_MOST_PARTS):
        stems = stems.str.replace(_LAST_PART, "", n=1, regex=True)
        if not stems.is_unique:
            return stems if _are_many(stems) and stems.str.contains(r"\d").all() else None
    return None
