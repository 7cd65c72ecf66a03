"""The `BagFile` class, which `read_bags` returns."""

from dataclasses import dataclass, field

import numpy as np

from bkm_jax.io.bag_sequence import Bags


@dataclass(frozen=True, eq=False, repr=False)
class BagFile(Bags):
    """The `Bags` of one file or folder, in order of first appearance.

    Attributes
    ----------
    bags : list of ndarray, each (instances, features)
        In float32 if the file stores float32, else in float64. They are DataFrames with
        `categorical_columns`, and sparse matrices with `keep_sparse`.
    labels : ndarray, DataFrame or None
        The integers 0 and 1 if the file's labels are plainly binary, else strings. They are
        numbers with `target_column`, an ordered `Categorical` with `order`, and a DataFrame with
        several columns of labels or with times and events.
    ids : list of str
        The bags' names as written, or their numbers.
    groups : ndarray of str or None
        The patients, or the values of `group_column`.
    lines : list of ndarray
        Each instance's line in the file, or row in the sheet or array, counted from 1.
    weights : ndarray or None
        The values of `weight_column`, or Weka's weights, for `sample_weight`.
    splits : ndarray of str or None
        'train', 'validation' or 'test', or '' for a slide that `splits` does not list.
    sources : dict
        For each role, such as 'bag', 'group', 'label' or 'split', a description of its source.
    """

    lines: list[np.ndarray] = field(default_factory=list)
    weights: np.ndarray | None = None
    splits: np.ndarray | None = None
    sources: dict[str, str] = field(default_factory=dict)
