"""Gathers the bags that lie far outside the training data, for one warning about them all."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MOST_NAMED = 8
_NAMES: ContextVar[list[str] | None] = ContextVar("far_bags", default=None)


class NoveltyWarning(UserWarning):
    """Some bags are so unlike those in training that the model cannot judge them."""


@contextmanager
def one_warning() -> Iterator[list[str]]:
    """Yield a list for the names of far bags. The outermost such block warns, as it ends."""
    if (names := _NAMES.get()) is not None:
        yield names
        return
    token = _NAMES.set(names := [])
    try:
        yield names
    finally:
        _NAMES.reset(token)
    if names := list(dict.fromkeys(names)):
        more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        warnings.warn(
            f"The features of {', '.join(names[:_MOST_NAMED])}{more} lie far outside the training "
            "data, so the model cannot judge them, and any probabilities fall back towards the "
            "base rate. Check their units, and that they were made as the training features were.",
            NoveltyWarning,
            stacklevel=4,
        )
