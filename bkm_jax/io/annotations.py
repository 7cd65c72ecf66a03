"""Reads each bag's group, label, weight and proportion from a table of instances or of bags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.io import clinical, columns, labels
from bkm_jax.io.table import Table, name_key

Column = str | int


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_bags` that say which columns to read, and how."""

    roles: dict[str, Column]
    """The column that the user gave for each role, such as 'bag', 'label' or 'group'."""
    several_labels: list[Column]
    has_target: bool
    """Whether the label column holds numbers (targets or follow-up times) and not classes."""
    categorical: list[Column]
    features: list[Column] | None
    ignored: list[Column]
    read_labels: bool
    decimal: str | None
    coords: Sequence[Column] = ()
    kept: Sequence[Column] = ()
    covariates: Sequence[Column] = ()
    event_value: str | None = None
    labels_optional: bool = False
    """Whether a cohort's tables may have no label column without that being an error."""

    @property
    def named(self) -> list[Column]:
        """The columns that the user named, other than numeric features, coords and ignored ones."""
        return [
            *self.roles.values(),
            *self.several_labels,
            *self.categorical,
            *self.kept,
            *self.covariates,
        ]

    def is_known(self, name: str) -> bool:
        """Say whether a header's cell is a usual name, or one that the user gave."""
        keys = (name_key(column) for column in self.named if isinstance(column, str))
        return columns.is_known(name) or name_key(name) in keys


def bag_annotations(
    table: Table, roles: dict[str, int], options: ReadOptions, bag: np.ndarray, ids: list[str]
) -> dict[str, Any]:
    """Return the `groups`, `labels`, `weights` and `proportions` of a `BagFile`, where given.

    `roles` maps each role to its column, and `bag` gives each row's position in `ids`.
    """
    annotations: dict[str, Any] = {}
    if "group" in roles:
        codes, names = labels.identifiers(table, roles["group"], "group")
        annotations["groups"] = np.array(names)[
            labels.value_per_bag(table, roles["group"], codes, bag, ids, "group")
        ]
    if not options.read_labels:
        return annotations
    label_columns = table.several_labels
    if options.has_target:
        annotations["labels"] = labels.bag_numbers(
            table, roles["label"], bag, ids, "target", options.decimal
        )
        if "event" in roles:
            events = clinical.events(table, roles["event"], bag, ids, options.event_value)
            annotations["labels"] = pd.DataFrame({"time": annotations["labels"], "event": events})
    elif len(label_columns) > 1:
        annotations["labels"] = labels.several_labels(table, label_columns, bag, ids)
    elif "label" in roles:
        arguments = table, roles["label"], bag, ids
        tags = labels.tag_labels(*arguments)
        annotations["labels"] = labels.bag_labels(*arguments) if tags is None else tags
    if "weight" in roles:
        annotations["weights"] = labels.bag_numbers(
            table, roles["weight"], bag, ids, "weight", options.decimal
        )
    if "proportion" in roles:
        annotations["proportions"] = labels.proportions(table, roles["proportion"], bag, ids)
    return annotations
