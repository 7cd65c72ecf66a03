"""Where a fit's data lies: all in this process, copied to several, or split between them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
import pandas as pd

from bkm_jax.estimator.bags import Bags
from bkm_jax.estimator.design import Choice, Design
from bkm_jax.estimator.targets import Training, gather, join
from bkm_jax.estimator.trials import sample_bags
from bkm_jax.sampler.devices import AXIS, ONE_DEVICE, AllDevices, OneDevice, exchange
from bkm_jax.sampler.layout import Layout, Sizes
from bkm_jax.sampler.problem import Problem, Settings, build_problem

Value = TypeVar("Value")

# Split data is scaled and tuned on a sample of about this many instances, which all processes hold.
_SAMPLE_INSTANCES = 16384


class Site:
    """All bags in this process, and the chains on one device."""

    devices: OneDevice = ONE_DEVICE
    training: Training
    """This process's bags."""
    sample: Training
    """The bags on which settings are chosen; the same in every process."""
    num_instances: int
    """Over all processes."""
    first = 0
    """The number, among them, of this process's first."""

    def everyone(self, compute: Callable[[], Value]) -> list[Value]:
        """Return what `compute` gives in each process."""
        return [compute()]

    def load(self, bags: Bags, y: Any, pos_label: Any, **labels: Any) -> None:
        """Check and take in the labels."""
        self.training = self.sample = self.mine(lambda: gather(bags, y, pos_label, **labels))
        self.num_instances = len(bags.features)
        self.sample.check_both_classes()

    def problems(self, design: Design, choice: Choice, settings: Settings) -> list[Problem]:
        """Return the sampler's input for each local device."""
        problem = build_problem(self.training.bags.features, design.layout(choice), settings)
        return [problem] * self.devices.num_local

    def own_rows(self, per_problem: list[np.ndarray]) -> np.ndarray:
        """Turn values for the padded rows of each problem into one for each own instance."""
        return per_problem[0][: len(self.training.bags.features)]

    def features_of(self, instances: np.ndarray) -> np.ndarray:
        """Return the features of some instances, given by their sorted numbers."""
        return self.training.bags.features[instances]

    def mine(self, compute: Callable[[], Value]) -> Value:
        """Return this process's result alone, but raise in every process if any fails."""
        kept: list[Value] = []
        self.everyone(lambda: kept.append(compute()))
        return kept[0]


class SplitChains(Site):
    """Every process has all bags, and each device runs some of the chains."""

    devices = AllDevices(split_chains=True)

    def everyone(self, compute: Callable[[], Value]) -> list[Value]:
        # A process that raised alone would leave the others waiting for it.
        try:
            outcome: Any = compute()
        except ValueError as error:
            outcome = ValueError(f"In process {jax.process_index()}: {error}")
        outcomes = exchange(outcome)
        for outcome in outcomes:
            if isinstance(outcome, ValueError):
                raise outcome
        return outcomes

    def load(self, bags: Bags, y: Any, pos_label: Any, **labels: Any) -> None:
        super().load(bags, y, pos_label, **labels)
        if len(set(self.everyone(self.training.digest))) > 1:
            raise ValueError(
                "The processes were given different data. Pass the same bags to all of them, or "
                "set distribute='bags'."
            )


class SplitBags(SplitChains):
    """Each process has its own bags, and all devices work on every chain together."""

    devices = AllDevices(split_chains=False)

    def load(self, bags: Bags, y: Any, pos_label: Any, **labels: Any) -> None:
        forms = self.everyone(lambda: (bags.features.shape[1], bags.feature_names, y is None))
        if any(form != forms[0] for form in forms):
            raise ValueError(
                "The processes' bags differ in their features, or only some were given y. Pass "
                "the same columns, in the same order, and the same kind of labels to all."
            )
        if y is not None:
            values = self.everyone(
                lambda: pd.Series(bags.per_bag(y, "y")).drop_duplicates().tolist()
            )
            labels["other_labels"] = np.concatenate(values)
        self.training = self.mine(lambda: gather(bags, y, pos_label, **labels))
        counts = self.everyone(lambda: len(bags.features))
        self.num_instances, self.first = sum(counts), sum(counts[: jax.process_index()])
        quota = max(_SAMPLE_INSTANCES * len(bags.features) // self.num_instances, 1)
        self.sample = join(self.everyone(lambda: sample_bags(self.training, quota, 8, seed=0)))
        self.sample.check_both_classes()

    def problems(self, design: Design, choice: Choice, settings: Settings) -> list[Problem]:
        parts = self.mine(self._parts)
        self._counts = [len(part.bags.features) for part in parts]
        designs = [replace(design, training=part) for part in parts]

        def lay_out(least: Sizes | None) -> list[Layout]:
            return self.mine(lambda: [one.layout(choice, least) for one in designs])

        # Every device runs one program, so each axis is lengthened to the longest of its kind.
        layouts = lay_out(None)
        while len(sizes := set().union(*exchange({Sizes.of(one) for one in layouts}))) > 1:
            layouts = lay_out(Sizes(*map(max, *sizes)))
        firsts = self.first + np.cumsum([0, *self._counts[:-1]])

        def build(part: Training, layout: Layout, first: int) -> Problem:
            problem = build_problem(part.bags.features, layout, settings)
            return replace(problem, first=np.int32(first), axis_name=AXIS)

        return self.mine(lambda: list(map(build, parts, layouts, firsts)))

    def own_rows(self, per_problem: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([rows[:n] for rows, n in zip(per_problem, self._counts, strict=True)])

    def features_of(self, instances: np.ndarray) -> np.ndarray:
        features, local = self.training.bags.features, instances - self.first
        return np.concatenate(exchange(features[local[(local >= 0) & (local < len(features))]]))

    def _parts(self) -> list[Training]:
        """Cut this process's bags into one stretch for each of its devices."""
        sizes, count = self.training.bags.sizes, self.devices.num_local
        if count == 1:
            return [self.training]
        if len(sizes) < count:
            raise ValueError(f"There are {len(sizes)} bags for {count} devices. Use fewer devices.")
        cuts = np.searchsorted(np.cumsum(sizes), sizes.sum() * np.arange(1, count) / count, "right")
        # No stretch may be empty, however uneven the bags.
        order = np.arange(1, count)
        cuts = np.maximum.accumulate(np.clip(cuts - order, 0, len(sizes) - count)) + order
        device = np.searchsorted(cuts, np.arange(len(sizes)), "right")
        return [self.training.select(device == number) for number in range(count)]


SITES: dict[str | None, type[Site]] = {None: Site, "chains": SplitChains, "bags": SplitBags}
