"""How much each feature matters to a model's predictions, and in which direction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.memory import require_memory

# The effects are averages over at most so many bags, with about so many instances in all.
_MOST_BAGS, _MOST_INSTANCES = 256, 4096
# Large bags are cut to a sample of their instances, so that at least so many bags count.
_FEWEST_BAGS = 16
# Each feature takes three predictions, so more than this must be named.
_MOST_FEATURES = 2048


def feature_effects(
    draws_of: Callable[[BagArray], np.ndarray],
    bags: BagArray,
    wanted: Sequence[Any] | None,
    level: float,
) -> list[pd.DataFrame]:
    """Return a table for each output of a function that gives (draws, bags, outputs) scores.

    The `bags` are as they were read, before any encoding.
    """
    names = pd.Index(bags.feature_names or range(bags.features.shape[1]), name="feature")
    columns = _columns(names, wanted)
    rng = np.random.default_rng(0)
    features = (some := _sample(bags, rng)).features
    scores, order = draws_of(some), rng.permutation(len(features))

    def with_column(column: int, values: np.ndarray) -> np.ndarray:
        changed = features.copy()
        changed[:, column] = values
        return draws_of(replace(some, features=changed))

    def measure(column: int) -> np.ndarray:
        own = features[:, column]
        importance = np.abs(with_column(column, own[order]) - scores).mean(axis=1)
        effect = np.full_like(importance, np.nan)
        if column not in bags.categories and np.isfinite(own).any():
            step = np.nanstd(own) / 2
            effect = np.mean(with_column(column, own + step) - with_column(column, own - step), 1)
        both, tails = np.stack([importance, effect]), [(1 - level) / 2, (1 + level) / 2]
        return np.hstack([both.mean(axis=1)[:, None], np.quantile(both, tails, 1).swapaxes(0, 1)])

    found = np.array([measure(column) for column in columns]).reshape(len(columns), 6, -1)
    titles = [name + end for name in ("importance", "effect") for end in ("", "_low", "_high")]
    tables = (pd.DataFrame(own, names[columns], titles) for own in np.moveaxis(found, 2, 0))
    return [table.sort_values("importance", ascending=False, kind="stable") for table in tables]


def _columns(names: pd.Index, wanted: Sequence[Any] | None) -> np.ndarray:
    if wanted is None:
        if len(names) > _MOST_FEATURES:
            raise ValueError(
                f"There are {len(names):,} features, above the limit of {_MOST_FEATURES:,} at a "
                "time. Name some in `features`."
            )
        return np.arange(len(names))
    listed = [wanted] if isinstance(wanted, str) else list(wanted)
    if not listed or (columns := names.get_indexer(listed)).min() < 0:
        unknown = [name for name in listed if name not in names]
        raise ValueError(f"There are no features {unknown}. Choose from {names[:12].tolist()}.")
    return columns


def _sample(bags: BagArray, rng: np.random.Generator) -> BagArray:
    """Return some instances of some bags, as a dense array."""
    if not bags.num_instances:
        raise ValueError("There are no instances in these bags. Pass some that have any.")
    members = rng.permutation(np.flatnonzero(bags.sizes))[:_MOST_BAGS]
    sizes = np.minimum(bags.sizes[members], _MOST_INSTANCES // _FEWEST_BAGS)
    sizes = sizes[np.cumsum(sizes) <= _MOST_INSTANCES]
    rows = [
        bags.starts[bag] + rng.permutation(bags.sizes[bag])[:size]
        for bag, size in zip(members, sizes, strict=False)
    ]
    features = bags.features[np.concatenate(rows)]
    if sparse.issparse(features):
        task = f"Varying {features.shape[1]:,} sparse features"
        require_memory(16 * sizes.sum() * features.shape[1], task, "Pass fewer bags.")
        features = features.toarray()
    covariates = None if bags.covariates is None else bags.covariates.iloc[members[: len(sizes)]]
    return BagArray(features, sizes, covariates=covariates)
