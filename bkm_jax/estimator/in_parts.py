"""Lets a prediction read a cohort a few slides at a time."""

from collections.abc import Callable, Iterator
from functools import wraps
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from bkm_jax.io.bag_sequence import Bags
from bkm_jax.io.slide import SlideFiles

Method = TypeVar("Method", bound=Callable[..., Any])

# A part holds about so many numbers, or else one slide.
_PART = 2**23


def parts(bags: Any) -> Iterator[Any]:
    """Cut bags that are still on disk into stretches. Any others stay whole."""
    if not (isinstance(bags, Bags) and isinstance(bags.bags, SlideFiles) and len(bags)):
        yield bags
        return
    stretch = np.cumsum(np.prod(bags.bags.shapes, axis=1)) // _PART
    for members in np.split(np.arange(len(bags)), np.flatnonzero(np.diff(stretch)) + 1):
        yield bags[members]


def in_parts(method: Method) -> Method:
    """Run a method on each of the `parts`, and join its results, which go by bag or instance."""

    @wraps(method)
    def wrapper(self: Any, bags: Any, *arguments: Any, **options: Any) -> Any:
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
