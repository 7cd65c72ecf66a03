"""What a table says of each bag, whether its rows are instances or whole slides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import clinical, columns, labels
from bkm_jax.io.table import Table, name_key

Column = str | int


@dataclass(frozen=True)
class Wanted:
    """The columns that the user named, and how to read them."""

    roles: dict[str, Column]
    several_labels: list[Column]
    has_target: bool
    categorical: list[Column]
    features: list[Column] | None
    ignored: list[Column]
    read_labels: bool
    decimal: str | None
    coords: Sequence[Column] = ()
    kept: Sequence[Column] = ()
    covariates: Sequence[Column] = ()
    event_value: str | None = None
    may_lack_labels: bool = False
    """Whether it is no mistake if no column of a cohort's tables is the label."""

    @property
    def named(self) -> list[Column]:
        """The columns that are not plain features."""
        return [
            *self.roles.values(),
            *self.several_labels,
            *self.categorical,
            *self.kept,
            *self.covariates,
        ]

    def is_known(self, name: str) -> bool:
        """Say whether a header's cell is a usual name, or one that the user gave."""
        keys = (name_key(one) for one in self.named if isinstance(one, str))
        return columns.is_known(name) or name_key(name) in keys


def annotate(
    table: Table, roles: dict[str, int], wanted: Wanted, bag: np.ndarray, ids: list[str]
) -> dict[str, Any]:
    """Return the groups, labels, weights and proportions of a `BagFile`."""
    found: dict[str, Any] = {}
    if "group" in roles:
        codes, names = labels.identifiers(table, roles["group"], "group")
        found["groups"] = np.array(names)[
            labels.per_bag(table, roles["group"], codes, bag, ids, "group")
        ]
    if not wanted.read_labels:
        return found
    several = table.several_labels
    if wanted.has_target:
        found["labels"] = labels.bag_numbers(
            table, roles["label"], bag, ids, "target", wanted.decimal
        )
        if "event" in roles:
            events = clinical.events(table, roles["event"], bag, ids, wanted.event_value)
            found["labels"] = pd.DataFrame({"time": found["labels"], "event": events})
    elif len(several) > 1:
        found["labels"] = labels.several_labels(table, several, bag, ids)
    elif "label" in roles:
        arguments = table, roles["label"], bag, ids
        tags = labels.tag_labels(*arguments)
        found["labels"] = labels.bag_labels(*arguments) if tags is None else tags
    if "weight" in roles:
        found["weights"] = labels.bag_numbers(
            table, roles["weight"], bag, ids, "weight", wanted.decimal
        )
    if "proportion" in roles:
        found["proportions"] = labels.proportions(table, roles["proportion"], bag, ids)
    return found
