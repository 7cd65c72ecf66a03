"""The sets of bags, with their stored folds."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.data import data_dir

NUM_FOLDS = 3
"""The ten stored folds merge by remainder."""
FAMILIES = {
    "classic five": ("musk1", "musk2", "elephant", "fox", "tiger"),
    "nine more": (
        *("ucsb_breast", "birds", "news_alt_atheism", "rsna_ich", "colon_nuclei"),
        *("robomedia_whiteboard", "reviews", "corel_african", "inria_cars_test"),
    ),
    "TCGA cohorts": ("tcga_nsclc", "tcga_brca", "tcga_crc_msi", "tcga_kirc_survival"),
    "kidney biopsies": ("igan_glomeruli",),
    "molecules": ("bace_atoms", "ames_atoms"),
}


class BagSet(NamedTuple):
    """Bags and what is known of them. All but `labels` and `groups` is for evaluation only."""

    bags: list[np.ndarray]
    labels: np.ndarray
    folds: np.ndarray
    instance_labels: list[np.ndarray]
    """1, 0, or -1 where there is no annotation."""
    groups: np.ndarray
    coords: list[np.ndarray] | None = None

    def select(self, chosen: np.ndarray) -> "BagSet":
        """Keep the bags marked in a boolean array."""
        rows = np.flatnonzero(chosen)
        bags, truth = [self.bags[row] for row in rows], [self.instance_labels[row] for row in rows]
        coords = self.coords and [self.coords[row] for row in rows]
        return BagSet(bags, self.labels[rows], self.folds[rows], truth, self.groups[rows], coords)


def bag_file(name: str) -> Path:
    return data_dir() / "bags" / f"{name}.npz"


def read_bag_set(name: str, num_folds: int = NUM_FOLDS) -> BagSet:
    """Read `bags/<name>.npz`."""
    with np.load(bag_file(name)) as stored:
        starts = np.flatnonzero(np.diff(stored["bag"])) + 1
        truth = stored.get("instance_label", np.full(len(stored["bag"]), -1))
        bags = np.split(stored["X"], starts)
        folds = stored["bag_fold"] % num_folds
        groups = stored.get("bag_group", np.arange(len(bags)))
        coords = np.split(stored["coords"], starts) if "coords" in stored else None
        return BagSet(bags, stored["bag_label"], folds, np.split(truth, starts), groups, coords)
