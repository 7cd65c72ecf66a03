"""What `read_bags` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class BagFile:
    """The bags of one file, in order of first appearance.

    Every attribute but `feature_names` has one entry a bag.

    Attributes
    ----------
    bags : list of ndarray, each (instances, features)
        In float32 if the file stores float32, else in float64.
    labels : ndarray or None
        The integers 0 and 1 if the file's labels are plainly binary, else strings.
    ids : list of str
        The bags' names as written, or their numbers.
    feature_names : list of str or None
        None if the file does not name its features.
    instance_labels : list of ndarray or None
        1, 0, or NaN for an instance that is not annotated.
    proportions : ndarray or None
        The share of positive instances, or NaN for a bag that gives none.
    groups : ndarray of str or None
        The values of `group_column`.
    rows : list of ndarray
        Each instance's position among the file's instances, counted from 0.
    lines : list of ndarray
        Each instance's line in the file, or row in the sheet or array, counted from 1.
    """

    bags: list[np.ndarray]
    labels: np.ndarray | None
    ids: list[str]
    feature_names: list[str] | None
    instance_labels: list[np.ndarray] | None
    proportions: np.ndarray | None
    groups: np.ndarray | None
    rows: list[np.ndarray]
    lines: list[np.ndarray]

    def named_bags(self) -> list[pd.DataFrame] | list[np.ndarray]:
        """Return the bags as DataFrames, which a model matches to its features by name.

        Nothing is copied. A file without feature names gives the plain arrays.
        """
        if self.feature_names is None:
            return self.bags
        columns = pd.Index(self.feature_names)
        return [pd.DataFrame(bag, columns=columns, copy=False) for bag in self.bags]

    def __len__(self) -> int:
        return len(self.bags)

    def __repr__(self) -> str:
        return (
            f"BagFile({len(self)} {'unlabelled ' if self.labels is None else ''}bags, "
            f"{sum(map(len, self.bags))} instances, {self.bags[0].shape[1]} features)"
        )
