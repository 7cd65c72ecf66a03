"""The sets of bags, with their stored folds."""

from typing import NamedTuple

import numpy as np

from experiments.data import data_dir

CLASSIC = ("musk1", "musk2", "elephant", "fox", "tiger")


class BagSet(NamedTuple):
    """Bags and what is known of them. All but `labels` is for evaluation only."""

    bags: list[np.ndarray]
    labels: np.ndarray
    folds: np.ndarray
    instance_labels: list[np.ndarray]
    """1, 0, or -1 where there is no annotation."""

    def select(self, chosen: np.ndarray) -> "BagSet":
        """Keep the bags marked in a boolean array."""
        rows = np.flatnonzero(chosen)
        bags, truth = [self.bags[row] for row in rows], [self.instance_labels[row] for row in rows]
        return BagSet(bags, self.labels[rows], self.folds[rows], truth)


def read_bag_set(name: str) -> BagSet:
    """Read `bags/<name>.npz`."""
    with np.load(data_dir() / "bags" / f"{name}.npz") as stored:
        starts = np.flatnonzero(np.diff(stored["bag"])) + 1
        truth = stored.get("instance_label", np.full(len(stored["bag"]), -1))
        bags = np.split(stored["X"], starts)
        return BagSet(bags, stored["bag_label"], stored["bag_fold"], np.split(truth, starts))
