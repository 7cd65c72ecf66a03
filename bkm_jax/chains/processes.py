"""What a fit asks of the processes that run it. `split_processes.py` has the case of several."""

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
    """A single process with all the bags, which runs the chains on one device."""

    splits_bags = False
    """Whether each device has its own bags, and works on every chain."""

    @staticmethod
    def named(distribute: str | None) -> "Processes":
        """Return the processes for a value of `distribute`. With None, JAX is not imported."""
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
        """Return this process's result. A ValueError in any process is raised in all of them."""
        results: list[Value] = []
        self.all_gather(lambda: results.append(compute()))
        return results[0]

    def agree(self, encoding: Encoding, inputs: Inputs) -> Encoding:
        """Return the encoding that all processes are to use, given this process's."""
        return encoding

    def load(
        self, bags: BagArray, y: Any, pos_label: Any, **labels: Any
    ) -> tuple[Training, Training]:
        """Check the labels. Return this process's bags, and the bags on which the mode is found."""
        training = self.run_local(lambda: gather(bags, y, pos_label, **labels))
        training.check_both_classes()
        return training, training

    def device_masks(self, sizes: np.ndarray) -> list[np.ndarray]:
        """Return a mask of the bags for each distinct input that this process's devices get."""
        return [np.ones(len(sizes), bool)]

    def features_of(self, training: Training, instances: np.ndarray) -> np.ndarray:
        """Return the features of some instances, given by their sorted numbers."""
        return training.bags.features[instances]
