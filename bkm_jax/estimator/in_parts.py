"""Lets a prediction read a cohort a few slides at a time."""

from collections.abc import Callable
from functools import wraps
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from bkm_jax.data.bags import slide_files
from bkm_jax.estimator.far_bags import one_warning
from bkm_jax.io.bag_sequence import Bags

Method = TypeVar("Method", bound=Callable[..., Any])

# A part holds about so many numbers, or else one slide.
_PART = 2**23


def stretches(bags: Any) -> list[np.ndarray] | None:
    """Return the numbers of a few slides at a time, or None for bags that are not on disk."""
    if not (files := slide_files(bags)):
        return None
    stretch = np.cumsum(np.prod(files.shapes, axis=1)) // _PART
    return np.split(np.arange(len(files)), np.flatnonzero(np.diff(stretch)) + 1)


def parts(bags: Any) -> list[Any]:
    """Cut bags into their `stretches`, if they have any."""
    if (found := stretches(bags)) is None:
        return [bags]
    # Without ids, the bags' numbers would begin again in each part.
    whole = bags if isinstance(bags, Bags) else Bags(bags)
    return [whole[members] for members in found]


def in_parts(method: Method) -> Method:
    """Run a method on each of the `parts`, and join its results, which go by bag or instance."""

    @wraps(method)
    def wrapper(self: Any, bags: Any, *arguments: Any, **options: Any) -> Any:
        with one_warning():
            return _joined([method(self, part, *arguments, **options) for part in parts(bags)])

    return cast(Method, wrapper)


def _joined(results: list[Any]) -> Any:
    if len(results) == 1:
        return results[0]
    if isinstance(results[0], tuple):
        return tuple(_joined(list(each)) for each in zip(*results, strict=True))
    if isinstance(results[0], pd.DataFrame):
        return pd.concat(results, ignore_index=True)
    return list(chain(*results)) if isinstance(results[0], list) else np.concatenate(results)
