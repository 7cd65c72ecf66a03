"""Lets a prediction read a cohort a few slides at a time."""

from collections.abc import Callable
from functools import wraps
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from bkm_jax.data.bags import slide_files
from bkm_jax.estimator.far_bags import single_novelty_warning
from bkm_jax.estimator.types import BagsLike
from bkm_jax.io.bag_sequence import Bags

Method = TypeVar("Method", bound=Callable[..., Any])

# Feature values in a part, roughly (32 MB of float32), which bounds memory. A slide is never cut.
_PART_VALUES = 2**23


def part_indices(bags: BagsLike) -> list[np.ndarray] | None:
    """Return the indices of the slides in each part, or None for bags that are not on disk."""
    if not (files := slide_files(bags)):
        return None
    part_of_slide = np.cumsum(np.prod(files.shapes, axis=1)) // _PART_VALUES
    return np.split(np.arange(len(files)), np.flatnonzero(np.diff(part_of_slide)) + 1)


def parts(bags: BagsLike) -> list[BagsLike]:
    """Cut slides on disk into parts of a few each. Any other bags make a single part."""
    if (indices := part_indices(bags)) is None:
        return [bags]
    # Without ids, the bags' numbers would begin again in each part.
    whole = bags if isinstance(bags, Bags) else Bags(bags)
    return [whole[slides] for slides in indices]


def in_parts(method: Method) -> Method:
    """Run a method on each of the `parts`, and join its results, which go by bag or instance."""

    @wraps(method)
    def wrapper(self: Any, bags: BagsLike, *arguments: Any, **options: Any) -> Any:
        with single_novelty_warning():
            return _joined([method(self, part, *arguments, **options) for part in parts(bags)])

    return cast(Method, wrapper)


def _joined(results: list[Any]) -> Any:
    """Concatenate the parts' arrays, lists or DataFrames, or tuples of those field by field."""
    if len(results) == 1:
        return results[0]
    if isinstance(results[0], tuple):
        return tuple(_joined(list(field)) for field in zip(*results, strict=True))
    if isinstance(results[0], pd.DataFrame):
        return pd.concat(results, ignore_index=True)
    return list(chain(*results)) if isinstance(results[0], list) else np.concatenate(results)
