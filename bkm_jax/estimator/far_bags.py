"""Gathers the bags that lie far outside the training data, for one warning about them all."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Bags that the warning names. It only counts the rest, to stay readable.
_MAX_NAMED = 8
_NAMES: ContextVar[list[str] | None] = ContextVar("far_bags", default=None)


class NoveltyWarning(UserWarning):
    """Some bags are so unlike the training bags that the model cannot judge them."""


@contextmanager
def single_novelty_warning() -> Iterator[list[str]]:
    """Yield a list for the names of far bags.

    Nested blocks share the list, and the outermost gives one `NoveltyWarning` as it ends.
    """
    if (names := _NAMES.get()) is not None:
        yield names
        return
    names = []
    token = _NAMES.set(names)
    try:
        yield names
    finally:
        _NAMES.reset(token)
    if names := list(dict.fromkeys(names)):
        more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
        warnings.warn(
            f"The features of {', '.join(names[:_MAX_NAMED])}{more} lie far outside the training "
            "data, so the model cannot judge them, and any probabilities fall back towards the "
            "base rate. Check their units, and that they were made as the training features were.",
            NoveltyWarning,
            stacklevel=4,
        )
