"""How much each feature matters to a model's predictions, and in which direction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.memory import require_memory

# Bags over which the effects are averaged. More would be steadier, and slower.
_MAX_BAGS = 256
# Instances in all those bags, which bounds the cost of each prediction.
_MAX_INSTANCES = 4096
# Bags for which there is always room: a large bag is cut to a sample of its instances.
_MIN_BAGS = 16
# Features measured without being named. Each takes three predictions.
_MAX_FEATURES = 2048
# Feature names that an error message offers, which keeps it short.
_MAX_NAMED = 12
# Bytes for a sampled value of a sparse matrix: a dense float64, and its changed copy.
_BYTES_PER_CELL = 16


def feature_effects(
    draws_of: Callable[[BagArray], np.ndarray],
    bags: BagArray,
    wanted: Sequence[Any] | None,
    level: float,
) -> list[pd.DataFrame]:
    """Return a table of each feature's importance and effect, for each output.

    `draws_of` maps bags to (draws, bags, outputs) scores. It and `bags` work on the features as
    they were read, before any encoding.
    """
    names = pd.Index(bags.feature_names or range(bags.features.shape[1]), name="feature")
    columns = _columns(names, wanted)
    rng = np.random.default_rng(0)
    sample = _sample(bags, rng)
    features = sample.features
    scores = draws_of(sample)
    shuffle = rng.permutation(len(features))

    def with_column(column: int, values: np.ndarray) -> np.ndarray:
        changed = features.copy()
        changed[:, column] = values
        return draws_of(replace(sample, features=changed))

    def measure(column: int) -> np.ndarray:
        """Return (2, 3, outputs): the importance and the effect, each as a mean, low and high."""
        values = features[:, column]
        importance = np.abs(with_column(column, values[shuffle]) - scores).mean(axis=1)
        effect = np.full_like(importance, np.nan)
        if column not in bags.categories and np.isfinite(values).any():
            step = np.nanstd(values) / 2
            rise = with_column(column, values + step) - with_column(column, values - step)
            effect = np.mean(rise, 1)
        draws = np.stack([importance, effect])
        ends = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 1)
        return np.hstack([draws.mean(axis=1)[:, None], ends.swapaxes(0, 1)])

    measured = np.array([measure(column) for column in columns]).reshape(len(columns), 6, -1)
    titles = [name + end for name in ("importance", "effect") for end in ("", "_low", "_high")]
    tables = (pd.DataFrame(rows, names[columns], titles) for rows in np.moveaxis(measured, 2, 0))
    return [table.sort_values("importance", ascending=False, kind="stable") for table in tables]


def _columns(names: pd.Index, wanted: Sequence[Any] | None) -> np.ndarray:
    """Return the column numbers of the `wanted` features, or of all."""
    if wanted is None:
        if len(names) > _MAX_FEATURES:
            raise ValueError(
                f"There are {len(names):,} features, above the limit of {_MAX_FEATURES:,} at a "
                "time. Name some in `features`."
            )
        return np.arange(len(names))
    listed = [wanted] if isinstance(wanted, str) else list(wanted)
    if not listed or (columns := names.get_indexer(listed)).min() < 0:
        unknown = [name for name in listed if name not in names]
        offered = names[:_MAX_NAMED].tolist()
        raise ValueError(f"There are no features {unknown}. Choose from {offered}.")
    return columns


def _sample(bags: BagArray, rng: np.random.Generator) -> BagArray:
    """Return random instances of random bags that are not empty, with dense features."""
    if not bags.num_instances:
        raise ValueError("There are no instances in these bags. Pass some that have any.")
    chosen = rng.permutation(np.flatnonzero(bags.sizes))[:_MAX_BAGS]
    sizes = np.minimum(bags.sizes[chosen], _MAX_INSTANCES // _MIN_BAGS)
    sizes = sizes[np.cumsum(sizes) <= _MAX_INSTANCES]
    rows = [
        bags.starts[bag] + rng.permutation(bags.sizes[bag])[:size]
        for bag, size in zip(chosen, sizes, strict=False)
    ]
    features = bags.features[np.concatenate(rows)]
    if sparse.issparse(features):
        task = f"Varying {features.shape[1]:,} sparse features"
        require_memory(_BYTES_PER_CELL * sizes.sum() * features.shape[1], task, "Pass fewer bags.")
        features = features.toarray()
    covariates = None if bags.covariates is None else bags.covariates.iloc[chosen[: len(sizes)]]
    return BagArray(features, sizes, covariates=covariates)
