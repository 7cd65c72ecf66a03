"""Gathers all that `fit` is told about the labels, and turns it into evidence for the sampler."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.estimator.bags import Bags
from bkm_jax.estimator.classes import encode_classes
from bkm_jax.model.supervision import (
    UNKNOWN,
    Constraints,
    Evidence,
    GroupStatistics,
    Supervision,
    combine,
    no_evidence,
)

_PER_BAG = ("label", "proportions", "min_positive", "min_negative", "groups")


@dataclass(frozen=True)
class Training:
    """Training bags and their labels. Arrays have one value a bag, NaN where none was given."""

    bags: Bags
    classes: np.ndarray
    positive_index: int
    label: np.ndarray
    """1 for a positive bag and 0 for a negative one."""
    known: list[np.ndarray]
    proportions: np.ndarray
    min_positive: np.ndarray
    min_negative: np.ndarray
    groups: np.ndarray

    def select(self, chosen: np.ndarray) -> "Training":
        """Keep the bags marked in a boolean array."""
        return replace(
            self,
            bags=self.bags.select(chosen),
            known=[self.known[index] for index in np.flatnonzero(chosen)],
            **{name: getattr(self, name)[chosen] for name in _PER_BAG},
        )

    @property
    def has_constraints(self) -> bool:
        return bool(np.isfinite([self.min_positive, self.min_negative]).any())

    @property
    def has_proportions(self) -> bool:
        return bool(np.isfinite(self.proportions).any())

    @property
    def num_labels(self) -> int:
        """The number of bags, or of the instances known to be positive if those are more."""
        return max(len(self.bags), sum(int(np.sum(known == 1)) for known in self.known))

    @property
    def leaves_share_open(self) -> bool:
        """Whether the share of positives assumed in a positive bag would make any difference."""
        pairs = zip(self.known, self.label, strict=True)
        is_open = any(label == 1 and len(k) > 1 and UNKNOWN in k for k, label in pairs)
        return is_open and not (self.has_constraints or self.has_proportions)

    def digest(self) -> str:
        """Return a hash of the features and of all that is known about them."""
        digest = hashlib.sha256(repr(self.classes.tolist()).encode())
        per_bag = (getattr(self, name) for name in _PER_BAG)
        for array in self.bags.features, self.bags.sizes, np.concatenate(self.known), *per_bag:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def check_both_classes(self) -> None:
        """Require that some instance is, or may be, positive and that some may be negative."""
        may_be_negative = (self.proportions != 1) & np.array([(k != 1).any() for k in self.known])
        has_negative = (may_be_negative & np.isfinite(self.label)).any() or any(
            0 in known for known in self.known
        )
        if not ((self.label == 1).any() and has_negative):
            raise ValueError("All labelled instances have the same class. Add some of the other.")

    def evidence(self, supervision: Supervision, capped: bool = False) -> list[Evidence]:
        """Apply `supervision` to the positive bags. If `capped`, n₊ yields to known labels."""
        if self.has_constraints and not isinstance(supervision, Constraints):
            raise ValueError("min_positive and min_negative need supervision=Constraints(...).")
        if self.has_proportions and not isinstance(supervision, GroupStatistics):
            raise ValueError("proportions need supervision=GroupStatistics(...), or its default.")
        return [self._evidence(index, supervision, capped) for index in range(len(self.bags))]

    def _evidence(self, index: int, rule: Supervision, capped: bool) -> Evidence:
        known, size = self.known[index], int(self.bags.sizes[index])
        if np.isnan(self.label[index]):
            return no_evidence(int(np.sum(known == UNKNOWN)))._replace(known=known)
        if self.label[index] == 0:
            rule = GroupStatistics(fraction=0)
        elif isinstance(rule, GroupStatistics):
            if np.isfinite(self.proportions[index]):
                rule = replace(rule, fraction=self.proportions[index])
        else:
            if np.isfinite(self.min_positive[index]):
                rule = Constraints(int(self.min_positive[index]), rule.min_negative)
            elif capped:
                most = max(int(np.count_nonzero(known)), 1)
                rule = Constraints(min(rule.required_positives(size), most))
            if np.isfinite(self.min_negative[index]):
                rule = replace(rule, min_negative=int(self.min_negative[index]))
        evidence = combine(known, rule.log_weights(size))
        if evidence is None or (self.label[index] == 1 and size == 0 and _needs_positive(rule)):
            raise ValueError(self._contradiction(index, rule))
        return evidence

    def _contradiction(self, index: int, rule: Supervision) -> str:
        known, name = self.known[index], self.bags.name(index)
        has = f"{len(known)} instances"
        if (known != UNKNOWN).any():
            has += f", {np.sum(known == 1)} known positive and {np.sum(known == 0)} known negative"
        if not len(known):
            return f"There are no instances in {name}, which is positive. Drop it."
        if isinstance(rule, GroupStatistics):
            kind = "positive" if rule.fraction else "negative"
            return (
                f"Every instance of {name} must be {kind}, by its label or proportion, but it "
                f"has {has}. Correct one or the other."
            )
        return (
            f"The constraints ask {name} for {rule.required_positives(len(known))} positive and "
            f"{rule.min_negative} negative instances, but it has {has}. Lower min_positive or "
            "min_negative, use min_positive_fraction, or give fit one value for each bag."
        )


def join(parts: list[Training]) -> Training:
    """Put several sets of training bags end to end. No group spans two of them."""
    features = np.concatenate([part.bags.features for part in parts])
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in _PER_BAG
    }
    source = np.repeat(np.arange(len(parts)), [len(part.bags) for part in parts])
    arrays["groups"] = arrays["groups"] * len(parts) + source
    return replace(
        parts[0],
        bags=Bags(features, np.concatenate([part.bags.sizes for part in parts])),
        known=[known for part in parts for known in part.known],
        **arrays,
    )


def _needs_positive(rule: Supervision) -> bool:
    return isinstance(rule, GroupStatistics) or rule.min_positive > 0


def gather(
    bags: Bags,
    y: Any,
    pos_label: Any,
    *,
    instance_labels: Any = None,
    proportions: Any = None,
    min_positive: Any = None,
    min_negative: Any = None,
    groups: Any = None,
    other_labels: np.ndarray | None = None,
) -> Training:
    """Check the arguments of `fit` against the bags and each other.

    If these bags are one part of the data, `other_labels` has the values of y in all parts.
    """
    known = _known_labels(bags, instance_labels)
    shares = _numbers(bags, proportions, "proportions", whole=False)
    classes, positive_index = np.array([0, 1]), 1
    if y is not None and other_labels is None and (shares > 0).all():
        # Bags that all hold some positives have one class, and y then adds nothing.
        y = None if len(set(bags.per_bag(y, "y").tolist())) == 1 else y
    if y is not None:
        own = bags.per_bag(y, "y")
        every = own if other_labels is None else np.concatenate([own, other_labels])
        classes, positive_index, is_positive = encode_classes(every, pos_label)
        is_positive = is_positive[: len(own)]
        label = is_positive.astype(float)
        if (clash := np.isfinite(shares) & ((shares > 0) != is_positive)).any():
            index = int(np.argmax(clash))
            raise ValueError(
                f"The proportion of {bags.name(index)} is {shares[index]}, against its label. "
                "A proportion is 0 for negative bags and only for them; correct one or omit y."
            )
    elif proportions is None and instance_labels is None:
        raise ValueError("fit needs labels: pass y, proportions or instance_labels.")
    else:
        by_instances = [1 if (k == 1).any() else np.nan if k.any() else 0 for k in known]
        label = np.where(np.isfinite(shares), shares > 0, by_instances)
        if instance_labels is None and np.isnan(shares).any():
            raise ValueError(
                f"The proportion of {bags.name(int(np.argmax(np.isnan(shares))))} is missing. "
                "Fill it in, drop the bag, or pass y as well."
            )
    codes = np.arange(len(bags))
    if groups is not None:
        codes = pd.factorize(bags.per_bag(groups, "groups"), use_na_sentinel=False)[0]
    return Training(
        bags=bags,
        classes=classes,
        positive_index=positive_index,
        label=label,
        known=known,
        proportions=shares,
        min_positive=_numbers(bags, min_positive, "min_positive", whole=True),
        min_negative=_numbers(bags, min_negative, "min_negative", whole=True),
        groups=codes,
    )


def _numbers(bags: Bags, values: Any, argument: str, whole: bool) -> np.ndarray:
    if values is None:
        return np.full(len(bags), np.nan)
    given = bags.per_bag(values, argument)
    numbers = np.asarray(pd.to_numeric(given, errors="coerce"), float)
    sound = (numbers >= 0) & ((numbers == np.floor(numbers)) if whole else numbers <= 1)
    if (wrong := ~(sound & np.isfinite(numbers)) & ~pd.isna(given)).any():
        index = int(np.argmax(wrong))
        kind = "a whole number, 0 or more" if whole else "a share from 0 to 1 (0.3 for 30%)"
        raise ValueError(f"{argument} is {given[index]} for {bags.name(index)}; give {kind}.")
    return numbers


def _known_labels(bags: Bags, instance_labels: Any) -> list[np.ndarray]:
    if instance_labels is None:
        return bags.split(np.full(len(bags.features), UNKNOWN, np.int8))
    entries = list(instance_labels)
    is_flat = len(entries) == len(bags.features) and all(np.ndim(e) == 0 for e in entries)
    if is_flat and bags.rows is not None:
        entries = bags.split(np.array(entries, object)[bags.rows])
    if len(entries) != len(bags):
        raise ValueError(
            f"instance_labels must have one array for each of the {len(bags)} bags (None for a "
            f"bag with no labels); got {len(entries)} entries."
        )
    known = []
    for index, (entry, size) in enumerate(zip(entries, bags.sizes, strict=True)):
        values = np.full(size, np.nan) if entry is None else np.ravel(entry)
        values = np.where(pd.isna(values), np.nan, values.astype(object))
        if len(values) != size:
            raise ValueError(
                f"instance_labels has {len(values)} values for the {size} instances of "
                f"{bags.name(index)}. Give one for each, NaN where unknown."
            )
        if (wrong := ~((values == 0) | (values == 1) | pd.isna(values))).any():
            raise ValueError(
                f"instance_labels holds {values[wrong][0]!r} for {bags.name(index)}. "
                "Use 1 for positive, 0 for negative and NaN for unknown."
            )
        known.append(np.where(pd.isna(values), UNKNOWN, values == 1).astype(np.int8))
    return known
