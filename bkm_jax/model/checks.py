"""Checks on single settings, with messages that name the setting."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def check_count(name: str, value: object, minimum: int = 0) -> None:
    """Require a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}; got {value!r}.")


def check_positive(name: str, value: object) -> None:
    """Require a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0; got {value!r}.")


def check_fraction(name: str, value: object) -> None:
    """Require a number from 0 to 1."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a share from 0 to 1 (0.3 for 30%); got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require one of the `choices`. An array never counts as one."""
    if getattr(value, "ndim", 0) or value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
