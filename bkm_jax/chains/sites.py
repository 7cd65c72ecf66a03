"""Where a fit's data lies: all in this process, copied to several, or split between them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
import pandas as pd

from bkm_jax.chains.devices import AXIS, ONE_DEVICE, AllDevices, OneDevice, exchange
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.encoding import Encoding
from bkm_jax.data.gathering import gather
from bkm_jax.data.inputs import Inputs
from bkm_jax.data.training import Training, join
from bkm_jax.posterior.mixture import Component
from bkm_jax.sampler.layout import Layout, Sizes, make_layout
from bkm_jax.sampler.problem import Effort, Problem, build_problem
from bkm_jax.sampler.stiffness import Stiffness
from bkm_jax.search.likelihood import Likelihood

Value = TypeVar("Value")

# Split data is searched on a sample of about this many instances, which all processes hold.
_SAMPLE_INSTANCES = 2**16


class Site:
    """All bags in this process, and the chains on one device."""

    devices: OneDevice = ONE_DEVICE
    training: Training
    """This process's bags."""
    sample: Training
    """The bags on which settings are chosen; the same in every process."""

    def everyone(self, compute: Callable[[], Value]) -> list[Value]:
        """Return what `compute` gives in each process."""
        return [compute()]

    def agree(self, encoding: Encoding, inputs: Inputs) -> Encoding:
        """Return the encoding for all processes, given this one's."""
        return encoding

    def load(self, bags: BagArray, y: Any, pos_label: Any, **labels: Any) -> None:
        """Check and take in the labels."""
        self.training = self.sample = self.mine(lambda: gather(bags, y, pos_label, **labels))
        self.sample.check_both_classes()

    def problems(self, start: Component, effort: Effort) -> list[Problem]:
        """Return the sampler's input for each local device. Chains start from the given mode."""
        problem = self._problem(self.training, _lay_out(self.training, start), start, effort)
        return [problem] * self.devices.num_local

    def features_of(self, instances: np.ndarray) -> np.ndarray:
        """Return the features of some instances, given by their sorted numbers."""
        return self.training.bags.features[instances]

    def mine(self, compute: Callable[[], Value]) -> Value:
        """Return this process's result alone, but raise in every process if any fails."""
        kept: list[Value] = []
        self.everyone(lambda: kept.append(compute()))
        return kept[0]

    def _problem(self, part: Training, layout: Layout, start: Component, effort: Effort) -> Problem:
        whole = part.num_instances, self.sample.bags.features
        features = part.bags.features
        around = start.around_mode(features)
        likelihood = Likelihood(part, start.settings.supervision, by_instance=True)
        stiffness = Stiffness.sample(likelihood.gradient(around[0]), len(layout.known))
        return build_problem(features, layout, around, stiffness, start.settings, effort, *whole)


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

    def load(self, bags: BagArray, y: Any, pos_label: Any, **labels: Any) -> None:
        super().load(bags, y, pos_label, **labels)
        if len(set(self.everyone(self.training.digest))) > 1:
            raise ValueError(
                "The processes were given different data. Pass the same bags to all of them, or "
                "set distribute='bags'."
            )


class SplitBags(SplitChains):
    """Each process has its own bags, and all devices work on every chain together."""

    devices = AllDevices(split_chains=False)

    def agree(self, encoding: Encoding, inputs: Inputs) -> Encoding:
        bags = inputs.bags
        forms = exchange(
            (bags.features.shape[1], bags.feature_names, bags.categories, inputs.y is None)
        )
        if any(form != forms[0] for form in forms):
            raise ValueError(
                "The processes' bags differ in their features or categories, or only some were "
                "given y. Pass the same columns, in the same order, and the same kind of labels."
            )
        return encoding._replace(fill=pd.DataFrame(exchange(encoding.fill)).median().to_numpy())

    def load(self, bags: BagArray, y: Any, pos_label: Any, **labels: Any) -> None:
        if y is not None:
            values = self.everyone(
                lambda: pd.Series(bags.per_bag(y, "y")).drop_duplicates().tolist()
            )
            labels["other_labels"] = np.concatenate(values)
        own = self.mine(lambda: gather(bags, y, pos_label, **labels))
        counts, classes = map(
            np.array, zip(*exchange((own.num_instances, own.class_counts)), strict=True)
        )
        total, first = int(counts.sum()), own.first + counts[: jax.process_index()].sum()
        self.training = replace(own, first=first, num_instances=total, class_counts=classes.sum(0))
        quota = _SAMPLE_INSTANCES * bags.num_instances // total + 1
        self.sample = join(self.everyone(lambda: self.training.sample(quota, 8, seed=0)))
        self.sample.check_both_classes()

    def problems(self, start: Component, effort: Effort) -> list[Problem]:
        parts = self.mine(self._parts)

        def lay_out(least: Sizes | None) -> list[Layout]:
            return self.mine(lambda: [_lay_out(part, start, least) for part in parts])

        # Every device runs one program, so each axis is lengthened to the longest of its kind.
        layouts = lay_out(None)
        while len(sizes := set().union(*exchange({Sizes.of(one) for one in layouts}))) > 1:
            layouts = lay_out(Sizes(*map(max, *sizes)))

        def build(part: Training, layout: Layout) -> Problem:
            problem = self._problem(part, layout, start, effort)
            return replace(problem, first=np.int32(part.first[0]), axis_name=AXIS)

        return self.mine(lambda: list(map(build, parts, layouts)))

    def features_of(self, instances: np.ndarray) -> np.ndarray:
        features, local = self.training.bags.features, instances - self.training.first[0]
        return np.concatenate(exchange(features[local[(local >= 0) & (local < len(features))]]))

    def _parts(self) -> list[Training]:
        """Cut this process's bags into one stretch for each of its devices."""
        sizes, count = self.training.bags.sizes, self.devices.num_local
        if len(sizes) < count:
            raise ValueError(f"There are {len(sizes)} bags for {count} devices. Use fewer devices.")
        cuts = np.searchsorted(np.cumsum(sizes), sizes.sum() * np.arange(1, count) / count, "right")
        # No stretch may be empty, however uneven the bags.
        order = np.arange(1, count)
        cuts = np.maximum.accumulate(np.clip(cuts - order, 0, len(sizes) - count)) + order
        device = np.searchsorted(cuts, np.arange(len(sizes)), "right")
        return [self.training.select(device == number) for number in range(count)]


def _lay_out(part: Training, start: Component, least: Sizes | None = None) -> Layout:
    return make_layout(part.evidence(start.settings.supervision), least)


SITES: dict[str | None, type[Site]] = {None: Site, "chains": SplitChains, "bags": SplitBags}
