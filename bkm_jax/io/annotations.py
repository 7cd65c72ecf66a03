"""What a table says of each bag, whether its rows are instances or whole slides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bkm_jax.io import columns, labels
from bkm_jax.io.errors import listing, warn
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

    @property
    def named(self) -> list[Column]:
        """The columns that are not plain features."""
        return [*self.roles.values(), *self.several_labels, *self.categorical]

    def is_known(self, name: str) -> bool:
        """Say whether a header's cell is a usual name, or one that the user gave."""
        keys = (name_key(one) for one in self.named if isinstance(one, str))
        return columns.is_known(name) or name_key(name) in keys


def annotate(
    table: Table, roles: dict[str, int], wanted: Wanted, bag: np.ndarray, ids: list[str]
) -> dict[str, Any]:
    """Return the fields of a `BagFile` that have one value a bag."""
    found: dict[str, Any] = {}
    if "group" in roles:
        codes, names = labels.identifiers(table, roles["group"], "group")
        found["groups"] = np.array(names)[
            labels.per_bag(table, roles["group"], codes, bag, ids, "group")
        ]
    if not wanted.read_labels:
        return found
    several = [*map(table.find, wanted.several_labels)]
    several = several if "label" in wanted.roles else table.several_labels
    if wanted.has_target:
        found["labels"] = labels.bag_numbers(
            table, roles["label"], bag, ids, "target", wanted.decimal
        )
    elif len(several) > 1:
        found["labels"] = labels.several_labels(table, several, bag, ids)
    elif "label" in roles:
        found["labels"] = labels.bag_labels(table, roles["label"], bag, ids)
    if "weight" in roles:
        found["weights"] = labels.bag_numbers(
            table, roles["weight"], bag, ids, "weight", wanted.decimal
        )
    if "proportion" in roles:
        found["proportions"] = labels.proportions(table, roles["proportion"], bag, ids)
    if "split" in roles:
        codes, splits = labels.splits(table, roles["split"])
        found["splits"] = splits[labels.per_bag(table, roles["split"], codes, bag, ids, "split")]
        warn_of_shared_groups(table, found.get("groups"), found["splits"])
    return found


def warn_of_shared_groups(
    table: Table, groups: np.ndarray | None, splits: Sequence[str] | np.ndarray
) -> None:
    """Name the groups, such as patients, that have bags in two splits."""
    seen: dict[str, str] = {}
    pairs = () if groups is None else zip(groups.tolist(), splits, strict=True)
    if shared := sorted({g for g, split in pairs if split and seen.setdefault(g, split) != split}):
        warn(
            table.path,
            f"the bags of {listing(shared)} are in more than one split, which flatters the test "
            "scores. Put all of a group's bags in one.",
        )
