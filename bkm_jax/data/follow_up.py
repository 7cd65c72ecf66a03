"""Reads survival labels: a time and an event for each bag."""

from typing import Any

import numpy as np
import pandas as pd

from bkm_jax.data.alignment import per_bag
from bkm_jax.io.events import censoring_question, may_mean_censored, parse_event
from bkm_jax.io.table import name_key

_FORMS_HINT = (
    "Pass a DataFrame with the columns time and event, or scikit-survival's structured array."
)


def is_follow_up(y: Any) -> bool:
    """Say whether labels have one of the forms that survival takes."""
    if isinstance(y, pd.DataFrame):
        keys = [name_key(str(name)) for name in y.columns]
        return "time" in keys and any(key == "event" or may_mean_censored(key) for key in keys)
    return len(getattr(getattr(y, "dtype", None), "names", None) or ()) == 2


def as_table(y: Any) -> pd.DataFrame:
    """Return the columns `time` and `event`, with any index that the labels had."""
    if not is_follow_up(y):
        raise ValueError(f"Survival needs a time and an event for each bag. {_FORMS_HINT}")
    if isinstance(y, pd.DataFrame):
        names = {name_key(str(name)): name for name in y.columns}
        time, event = names["time"], names.get("event") or next(filter(may_mean_censored, names))
    else:
        # scikit-survival has the event first. A boolean second field shows the other order.
        event, time = y.dtype.names[:: -1 if y.dtype[1].kind == "b" else 1]
        y = pd.DataFrame(y)
    if may_mean_censored(event):
        raise ValueError(
            f"{censoring_question(event)} Call it 'event', with 1 where the event was seen."
        )
    return pd.DataFrame({"time": y[time], "event": y[event]})


def read_follow_up(bags: Any, y: Any) -> np.ndarray:
    """Return (bags, 2): each bag's time, and 1 for an event or 0 for censoring."""
    table, ids = as_table(y), getattr(bags, "ids", None)
    is_in_bag_order = y is getattr(bags, "labels", None)
    given = table.to_numpy() if is_in_bag_order else per_bag(bags, table, "y", columns=True)
    times = np.asarray(pd.to_numeric(given[:, 0], errors="coerce"), float)
    events = np.array([parse_event(str(value)) for value in given[:, 1]])
    if set(map(str, given[:, 1])) in ({"1", "2"}, {"1.0", "2.0"}):
        raise ValueError("The events are 1 and 2. Which is the event? Write 1 for it, and else 0.")
    for column, is_valid, remedy in (
        (0, np.isfinite(times) & (times >= 0), "a number of 0 or more"),
        (1, np.isfinite(events), "1 or True where the event was seen, and 0 or False otherwise"),
    ):
        if not is_valid.all():
            at = int(is_valid.argmin())
            raise ValueError(
                f"The {('time', 'event')[column]} of bag {at if ids is None else ids[at]!r} is "
                f"{given[at, column]}. Give {remedy}; or drop the bag."
            )
    return np.column_stack([times, events])
