"""Fits over several processes: the data is copied to each, or split between them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from bkm_jax.chains.devices import AllDevices, exchange
from bkm_jax.chains.processes import Processes, Value
from bkm_jax.data.alignment import per_bag
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.encoding import Encoding
from bkm_jax.data.gathering import gather
from bkm_jax.data.inputs import Inputs
from bkm_jax.data.training import Training, join
from bkm_jax.model.thresholds import SPLIT_MODE_INSTANCES

# Bags of each class that a process gives to the shared sample, even if that exceeds its quota.
_MIN_SHARED_BAGS = 8


class SplitChains(Processes):
    """Every process has all bags, and each device runs some of the chains."""

    devices = AllDevices(split_chains=True)

    def all_gather(self, compute: Callable[[], Value]) -> list[Value]:
        # A process that raised alone would leave the others waiting for it.
        try:
            result: Any = compute()
        except Exception as error:
            kinds = ValueError, MemoryError, OSError
            kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
            result = kind(f"In process {jax.process_index()}: {error}")
            result.__cause__ = error
        results = exchange(result)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def load(
        self, bags: BagArray, y: Any, pos_label: Any, **labels: Any
    ) -> tuple[Training, Training]:
        training, sample = super().load(bags, y, pos_label, **labels)
        if len(set(self.all_gather(training.digest))) > 1:
            raise ValueError(
                "The processes were given different data. Pass the same bags to all of them, or "
                "set distribute='bags'."
            )
        return training, sample


class SplitBags(SplitChains):
    """Each process has its own bags, and all devices work on every chain together."""

    devices = AllDevices(split_chains=False)
    splits_bags = True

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

    def load(
        self, bags: BagArray, y: Any, pos_label: Any, **labels: Any
    ) -> tuple[Training, Training]:
        if y is not None:
            values = self.all_gather(
                lambda: pd.Series(per_bag(bags, y, "y")).drop_duplicates().tolist()
            )
            labels["other_labels"] = np.concatenate(values)
        local = self.run_local(lambda: gather(bags, y, pos_label, **labels))
        by_process = exchange((local.num_instances, local.class_counts))
        instance_counts, class_counts = map(np.array, zip(*by_process, strict=True))
        total = int(instance_counts.sum())
        first = local.first + instance_counts[: jax.process_index()].sum()
        training = replace(
            local, first=first, num_instances=total, class_counts=class_counts.sum(0)
        )
        quota = SPLIT_MODE_INSTANCES * bags.num_instances // total + 1
        sample = join(self.all_gather(lambda: training.sample(quota, _MIN_SHARED_BAGS, seed=0)))
        sample.check_both_classes()
        return training, sample

    def features_of(self, training: Training, instances: np.ndarray) -> np.ndarray:
        features, local = training.bags.features, instances - training.first[0]
        return np.concatenate(exchange(features[local[(local >= 0) & (local < len(features))]]))

    def device_masks(self, sizes: np.ndarray) -> list[np.ndarray]:
        """Cut this process's bags into a consecutive run for each device, of similar size."""
        count = self.devices.num_local
        if len(sizes) < count:
            raise ValueError(f"There are {len(sizes)} bags for {count} devices. Use fewer devices.")
        cuts = np.searchsorted(np.cumsum(sizes), sizes.sum() * np.arange(1, count) / count, "right")
        # Every device must get a bag, however uneven the bags' sizes are.
        order = np.arange(1, count)
        cuts = np.maximum.accumulate(np.clip(cuts - order, 0, len(sizes) - count)) + order
        device = np.searchsorted(cuts, np.arange(len(sizes)), "right")
        return [device == number for number in range(count)]
