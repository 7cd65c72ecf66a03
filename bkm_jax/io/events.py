"""Recognises the words with which a table says whether an event, such as a death, was observed."""

import math
import re

from bkm_jax.io.grammar import as_number
from bkm_jax.io.table import name_key

_EVENT = (
    "true yes y dead deceased died death event progressed progression recurred relapse relapsed"
)
_NO_EVENT = "false no n alive living censored censor diseasefree progressionfree noevent"
_WORDS = dict.fromkeys(_EVENT.split(), 1.0) | dict.fromkeys(_NO_EVENT.split(), 0.0)
_CENSORING_NAME = re.compile("cens|alive|living|surviv(ed|or)")


def parse_event(cell: str) -> float:
    """Return 1 for an event, 0 for none, and NaN for any other text."""
    if (number := as_number(cell)) in (0, 1):
        return number
    # cBioPortal writes "1:DECEASED".
    return _WORDS.get(name_key(re.sub(r"^[01]:", "", cell)), math.nan)


def may_mean_censored(name: object) -> bool:
    """Say whether, in a column of this name, 1 may well mark the bags that had no event."""
    return _CENSORING_NAME.search(str(name).casefold()) is not None


def censoring_question(name: object) -> str:
    """Return the question to put to the user about a column in which 1 may mean censored."""
    return f"In the column {name!r}, does 1 mean that the event was seen, or that it was censored?"
