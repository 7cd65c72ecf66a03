"""A fit that runs in one process. `split_processes.py` has those that run in several."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.encoding import Encoding
from bkm_jax.data.gathering import gather
from bkm_jax.data.inputs import Inputs
from bkm_jax.data.training import Training

if TYPE_CHECKING:
    from bkm_jax.chains.devices import OneDevice

Value = TypeVar("Value")


class Processes:
    """All bags in this process, and the chains on one device."""

    splits_bags = False
    """Whether each device has its own bags, and works on every chain."""

    @staticmethod
    def named(distribute: str | None) -> "Processes":
        """Return the site for a value of `distribute`. Only the others need JAX to be made."""
        if distribute is None:
            return Processes()
        from bkm_jax.chains.split_processes import SplitBags, SplitChains

        return SplitBags() if distribute == "bags" else SplitChains()

    @property
    def devices(self) -> "OneDevice":
        from bkm_jax.chains.devices import ONE_DEVICE

        return ONE_DEVICE

    def all_gather(self, compute: Callable[[], Value]) -> list[Value]:
        """Return what `compute` gives in each process."""
        return [compute()]

    def run_local(self, compute: Callable[[], Value]) -> Value:
        """Return this process's result alone, but raise in every process if any fails."""
        kept: list[Value] = []
        self.all_gather(lambda: kept.append(compute()))
        return kept[0]

    def agree(self, encoding: Encoding, inputs: Inputs) -> Encoding:
        """Return the encoding for all processes, given this one's."""
        return encoding

    def load(
        self, bags: BagArray, y: Any, pos_label: Any, **labels: Any
    ) -> tuple[Training, Training]:
        """Check the labels. Return this process's bags, and those on which all find the mode."""
        training = self.run_local(lambda: gather(bags, y, pos_label, **labels))
        training.check_both_classes()
        return training, training

    def device_masks(self, sizes: np.ndarray) -> list[np.ndarray]:
        """Return a mask of the bags for each distinct input that this process's devices get."""
        return [np.ones(len(sizes), bool)]

    def features_of(self, training: Training, instances: np.ndarray) -> np.ndarray:
        """Return the features of some instances, given by their sorted numbers."""
        return training.bags.features[instances]
