"""The training bags with all their labels, and the constraints that these put on the instances."""

import hashlib
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.classes import class_weights
from bkm_jax.data.streamed import in_blocks
from bkm_jax.model.supervision import (
    UNKNOWN,
    Constraints,
    GroupStatistics,
    LabelFactor,
    NoisyThreshold,
    Supervision,
    combine,
)

_LABEL_FIELDS = ("label", "proportions", "min_positive", "min_negative", "groups")
_PER_BAG_FIELDS = (*_LABEL_FIELDS, "weights", "values", "first")


@dataclass(frozen=True)
class Training:
    """Training bags and their labels.

    An array is (bags,) unless it says otherwise, with NaN where no value was given. The bags may be
    a sample, or one process's share, of the whole data, which the last three fields describe.
    """

    bags: BagArray
    classes: np.ndarray
    """The names of the classes. Of two, the one at `positive_index` is positive."""
    positive_index: int
    label: np.ndarray
    """1 for a positive bag and 0 for a negative one."""
    known: np.ndarray
    """(instances,) int8: 1, 0 or UNKNOWN."""
    proportions: np.ndarray
    min_positive: np.ndarray
    min_negative: np.ndarray
    groups: np.ndarray
    """An integer code for each bag's group. Refits leave a group out whole."""
    weights: np.ndarray
    """How much each bag counts. The paper's sampler takes no notice of them."""
    values: np.ndarray
    """Numbers or grades to predict; or for survival, (bags, 2) times and events."""
    first: np.ndarray
    """The index of each bag's first instance in the whole data."""
    num_instances: int
    """The number of instances in the whole data."""
    class_counts: np.ndarray
    """(2,) the numbers of negative and of positive bags in the whole data, without empty bags."""

    def select(self, chosen: np.ndarray) -> "Training":
        """Keep the bags marked in a boolean array."""
        if chosen.all():
            return self
        return replace(
            self,
            bags=self.bags.select(chosen),
            known=self.known[np.repeat(chosen, self.bags.sizes)],
            **{name: getattr(self, name)[chosen] for name in _PER_BAG_FIELDS},
        )

    def sample(self, num_instances: int, min_bags: int, seed: int) -> "Training":
        """Return a stratified sample of whole bags, with about `num_instances` instances.

        A stratum is the bags that have the same label and agree in having a known positive instance
        or not. The strata share the instances equally, so a rare one is kept whole. Each gives at
        least `min_bags` bags, if it has that many.
        """
        if len(self.known) <= num_instances:
            return self
        kinds = np.nan_to_num(self.label, nan=2) + 3 * (self.count(1) > 0)
        order = np.random.default_rng(seed).permutation(len(kinds))
        strata = [order[kinds[order] == kind] for kind in np.unique(kinds)]
        chosen, sizes = np.zeros(len(kinds), bool), self.bags.sizes
        for done, members in enumerate(sorted(strata, key=lambda stratum: sizes[stratum].sum())):
            share = (num_instances - sizes[chosen].sum()) / (len(strata) - done)
            chosen[members[: max(np.sum(np.cumsum(sizes[members]) <= share), min_bags)]] = True
        return self.select(chosen)

    def sampling_weights(self) -> np.ndarray:
        """Return (bags,): how many bags of its class in the whole data each bag stands for."""
        is_filled = self.bags.sizes > 0
        counts = np.array([np.sum(self.label[is_filled] == label) for label in (0, 1)])
        ratios = np.maximum(self.class_counts, 1) / np.maximum(counts, 1)
        return self._by_bag(ratios)

    def _by_bag(self, by_class: np.ndarray) -> np.ndarray:
        """Give each bag its class's entry of (negative, positive), or 1 if it has no label."""
        return np.append(by_class, 1)[np.nan_to_num(self.label, nan=2).astype(int)]

    def numbers(self) -> np.ndarray:
        """Return (instances,): each instance's index in the whole data."""
        sizes = self.bags.sizes
        return np.arange(len(self.known)) + np.repeat(self.first - np.cumsum(sizes) + sizes, sizes)

    def count(self, label: int) -> np.ndarray:
        """Return (bags,): how many instances have `label` in `known`: 1, 0 or UNKNOWN."""
        return self.bags.sum(self.known == label).astype(int)

    @property
    def has_constraints(self) -> bool:
        return bool(np.isfinite([self.min_positive, self.min_negative]).any())

    @property
    def has_proportions(self) -> bool:
        return bool(np.isfinite(self.proportions).any())

    @property
    def has_weights(self) -> bool:
        return bool(np.any(self.weights != 1))

    @property
    def has_values(self) -> bool:
        return bool(np.isfinite(self.values).any())

    def with_class_weights(self, class_weight: dict[Any, float] | str | None) -> "Training":
        """Multiply the bags' weights by their classes' weights, and scale them to a mean near 1."""
        by_class = np.ones(2)
        if class_weight == "balanced":
            by_class = self.class_counts.sum() / np.maximum(self.class_counts, 1)
        elif isinstance(class_weight, dict):
            names = self.classes.tolist()[:: 1 if self.positive_index else -1]
            by_class = class_weights(class_weight, names)
        weights = self.weights * self._by_bag(by_class)
        # A sample over-represents the rare class, so the mean uses the whole data's class counts.
        mean = np.average(by_class, weights=self.class_counts + 1e-9) * self.weights.mean()
        return replace(self, weights=weights / mean if np.ptp(weights) else np.ones(len(weights)))

    def digest(self) -> str:
        """Return a hash of the features and of all that is known about them."""
        digest = hashlib.sha256(repr(self.classes.tolist()).encode())
        labels = [getattr(self, name) for name in _LABEL_FIELDS]
        if self.has_weights:
            labels.append(self.weights)
        if self.has_values:
            labels.append(self.values)
        if self.bags.covariates is not None:
            labels.append(self.bags.covariates)
        matrix = self.bags.features
        features = in_blocks(matrix)
        if sparse.issparse(matrix):
            features = iter([matrix.data, matrix.indices, matrix.indptr])
        for array in chain(features, [self.bags.sizes, self.known], labels):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def check_both_classes(self) -> None:
        """Require that some instance is, or may be, positive and that some may be negative."""
        may_be_negative = (self.proportions != 1) & (self.count(1) < self.bags.sizes)
        has_negative = (may_be_negative & np.isfinite(self.label)).any() or 0 in self.known
        if not ((self.label == 1).any() and has_negative):
            raise ValueError("All labelled instances have the same class. Add some of the other.")

    def limits(self, rule: Constraints) -> tuple[np.ndarray, np.ndarray]:
        """Return n₊ and n₋: each bag's minimum positive and negative counts, were it positive."""
        sizes = self.bags.sizes
        room = np.maximum(sizes - self.count(0), rule.min_positive)
        defaults = np.minimum(rule.required_positives(sizes), room), rule.min_negative
        given = np.stack([self.min_positive, self.min_negative])
        positives, negatives = np.where(np.isnan(given), np.broadcast_arrays(*defaults), given)
        return positives.astype(int), negatives.astype(int)

    def shares(self, rule: GroupStatistics) -> np.ndarray:
        """Return m: each bag's expected share of positive instances, were it positive."""
        return np.where(np.isnan(self.proportions), rule.fraction, self.proportions)

    def label_factors(self, supervision: Supervision) -> list[LabelFactor]:
        """Return each bag's known labels and the log weights on its count of positives.

        Raise a ValueError that names the first bag that contradicts `supervision`.
        """
        if self.has_constraints and not isinstance(supervision, Constraints):
            raise ValueError("min_positive and min_negative need supervision=Constraints(...).")
        if self.has_proportions and not isinstance(supervision, GroupStatistics):
            raise ValueError("proportions need supervision=GroupStatistics(...), or its default.")
        rules: list[Supervision] = [supervision] * len(self.bags)
        if isinstance(supervision, Constraints):
            rules = list(map(Constraints, *self.limits(supervision)))
        elif isinstance(supervision, GroupStatistics):
            rules = [replace(supervision, fraction=share) for share in self.shares(supervision)]
        return list(map(self._label_factor, range(len(rules)), rules, self.bags.split(self.known)))

    def _label_factor(self, index: int, rule: Supervision, known: np.ndarray) -> LabelFactor:
        label, size = self.label[index], len(known)
        if np.isnan(label):
            log_weights = np.zeros(size + 1)
        elif isinstance(rule, NoisyThreshold):
            log_weights = rule.log_weights(size, label == 1)
        else:
            rule = rule if label else GroupStatistics(fraction=0)
            log_weights = rule.log_weights(size)
        factor = combine(known, log_weights)
        if factor is None or (label == 1 and size == 0 and not isinstance(rule, Constraints)):
            raise ValueError(self._contradiction(index, rule, known))
        return factor

    def _contradiction(self, index: int, rule: Any, known: np.ndarray) -> str:
        """Return the message for a bag whose instances cannot satisfy `rule`."""
        name, has = self.bags.name(index), f"{len(known)} instances"
        if (known != UNKNOWN).any():
            has += f", {np.sum(known == 1)} known positive and {np.sum(known == 0)} known negative"
        if not len(known):
            return f"There are no instances in {name}, which is positive. Drop it."
        if isinstance(rule, GroupStatistics):
            kind = "positive" if rule.fraction else "negative"
            return (
                f"Every instance of {name} must be {kind}, by its label or proportion, but it "
                f"has {has}. Correct one or the other, or allow it with NoisyThreshold(...)."
            )
        return (
            f"The constraints ask {name} for {rule.required_positives(len(known))} positive and "
            f"{rule.min_negative} negative instances, but it has {has}. Lower min_positive or "
            "min_negative, use min_positive_fraction, or give fit one value for each bag."
        )


def join(parts: list[Training]) -> Training:
    """Concatenate the training bags of several processes. No group spans two of the parts."""
    features = np.concatenate([part.bags.features for part in parts])
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in _PER_BAG_FIELDS
    }
    source = np.repeat(np.arange(len(parts)), [len(part.bags) for part in parts])
    arrays["groups"] = arrays["groups"] * len(parts) + source
    sizes = np.concatenate([part.bags.sizes for part in parts])
    each_coords = [part.bags.coords for part in parts if part.bags.coords is not None]
    coords = np.concatenate(each_coords) if len(each_coords) == len(parts) else None
    return replace(
        parts[0],
        bags=BagArray(features, sizes, coords=coords),
        known=np.concatenate([part.known for part in parts]),
        **arrays,
    )
