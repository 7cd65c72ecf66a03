"""The fit to a grade for each bag."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bkm_jax.data.classes import class_weights
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.pooled import PooledFit
from bkm_jax.outcomes.grades import Grades


def graded(data: BagData, names: pd.Index) -> PooledFit:
    """Return the fit to ordered grades, ready to run. `names` has them from the lowest up."""
    inputs, params = data.inputs, data.params
    grades = names.get_indexer(inputs.y)
    if grades.min() < 0:
        raise ValueError(f"{data.bags.name(grades.argmin())} has no grade. Give it one or drop it.")
    if not np.ptp(grades):
        raise ValueError("Every bag has the same grade. Add bags of others.")
    if params["pos_label"] is not None or params["distribute"] == "bags":
        raise ValueError("Grades take neither pos_label nor distribute='bags'. Drop it.")
    by_grade = np.ones(len(names))
    if params["class_weight"] == "balanced":
        by_grade /= np.bincount(grades, minlength=len(names)).clip(1)
    elif params["class_weight"]:
        by_grade = class_weights(params["class_weight"], names.tolist())
    weights = inputs.labels.get("sample_weight", 1) * by_grade[grades]
    outcome = Grades.of(grades, weights / weights.mean(), len(names))
    # Even if these bags lack the first grades or the last, some must count as positive.
    is_positive = grades >= np.clip(outcome.first_positive, grades.min() + 1, grades.max())
    data.spec = replace(data.spec, pos_label_is_inferred=False)
    training = data.labelled(1 * is_positive, inputs.labels | {"sample_weight": weights})[0]
    training = replace(training, classes=np.array(names.tolist()), values=1.0 * grades)
    return PooledFit(data, outcome, [training], [training])
