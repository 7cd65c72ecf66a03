"""Brings the content of an older file up to the present schema, one format at a time.

Steps see only plain values and `Record`s, never the classes in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bkm_jax.storage.schema import VERSION


@dataclass
class Record:
    """An object as a file holds it."""

    name: str
    fields: dict[str, Any]


def migrate(content: Any, version: int) -> Any:
    """Return the content as the present format would hold it."""
    for old in range(version, VERSION):
        content = map_tree(content, _STEPS[old])
    return content


def map_tree(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to every value in a tree, from the leaves up."""
    if isinstance(value, Record):
        value = Record(value.name, {k: map_tree(v, change) for k, v in value.fields.items()})
    elif isinstance(value, dict):
        value = {key: map_tree(item, change) for key, item in value.items()}
    elif type(value) in (list, tuple):
        value = type(value)(map_tree(item, change) for item in value)
    return change(value)


# The values of fields that a file of format 1 may lack.
_FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "Prior": {"ceiling": None},
    "CRF": {"untouched": 1.0},
    "DinoV2": {"checksum": None},
    "SiftFeatures": {"placed": False},
    "Pooling": {"size_slope": 0.0, "size_range": (1, 1)},
}


def _from_format_1(value: Any) -> Any:
    match value:
        case Record("ObjectRecognizer", {"parameters": parameters, "fitted": fitted}):
            return Record(value.name, parameters | {"inference": None, "localizer_": None} | fitted)
        case Record("BayesianKernelMachine", {"parameters": parameters, "fitted": fitted}):
            if fitted:
                fitted = _one_component(fitted, parameters)
            added = {"inference": "gibbs", "hamiltonian": True, "class_weight": None}
            return Record(value.name, parameters | added | fitted)
        case Record("Progress", {"carry": (states, _)} as fields):
            # Format 1 stores sums beside the states. They can be computed from the record.
            return Record(value.name, fields | {"carry": (states, None)})
        case Record(name, fields) if name in _FORMAT_1_DEFAULTS:
            return Record(name, _FORMAT_1_DEFAULTS[name] | fields)
        case {"identity": identity, "plan": Record("Plan", plan)}:
            # A plan of format 1 has no modes. Resuming finds them, under the plan's settings.
            fixed = plan["choice"].fields | {"pooling": plan["pooling"]}
            counts = {"seed": plan["seed"], "num_parallel": plan["num_parallel"]}
            return Record(
                "Plan", counts | {"identity": identity, "posterior": None, "fixed": fixed}
            )
    return value


def _one_component(fitted: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the fitted fields of a model of format 1 as an average with one component."""
    draws = fitted.pop("_draws").fields
    names = "supervision", "standardize", "kernel_width", "prior"
    settings = {name: fitted.pop(f"{name}_") for name in names}
    settings |= {name: draws.pop(name) for name in ("kernel", "scaling")}
    settings |= {"fit_intercept": parameters["fit_intercept"], "ranks": None}
    component = {
        "weight": 1.0,
        "instance_weight": 1.0,
        "settings": Record("Settings", settings),
        "draws": Record("Draws", draws | {"delta2": None}),
        "pooling": fitted.pop("_pooling"),
    }
    mixture = {"components": (Record("Component", component),), "num_candidates": 0, "left_out": {}}
    del fitted["pooling_"], fitted["pos_label_"]
    fitted["positive_index_"] = fitted.pop("_positive_index")
    fitted["traces_"] = fitted.pop("posterior_")
    is_split = parameters["distribute"] == "bags"
    bag_ids = _bag_ids(fitted["instance_proba_"], draws["instances"], is_split)
    return fitted | {"mixture_": Record("Posterior", mixture), "roll_": bag_ids}


def _bag_ids(by_bag: list[np.ndarray], centres: np.ndarray, is_split: bool) -> Record:
    """Return the record of the bags' ids, which in format 1 are just their numbers.

    If the bags were split between processes, the centres' bags and positions are unknown: −1.
    """
    starts = np.cumsum([0, *map(len, by_bag)])
    bags = np.searchsorted(starts, centres, "right") - 1
    places = np.full((2, len(centres)), -1) if is_split else (bags, centres - starts[bags])
    fields = {"ids": np.arange(len(by_bag)), "is_kept": np.ones(len(by_bag), bool)}
    centre = {"centre_bags": places[0], "centre_positions": places[1]}
    return Record("Roll", fields | centre | {"fingerprints": None})


def _from_format_2(value: Any) -> Any:
    fields: Any
    if isinstance(value, Record) and value.name == "BayesianKernelMachine":
        value = Record(value.name, value.fields | {"freeze_centres": True})
    match value:
        case Record("ObjectRecognizer", fields):
            return Record(value.name, fields | {"working_pixels_": fields["working_pixels"]})
        case Record("Encoding", fields):
            return Record("Encoding", fields | {"covariates": ()})
        case Record("Posterior", {"components": (first, *_)} as fields):
            rule = first.fields["settings"].fields["supervision"]
            kind = "AverageOfValues" if rule.name == "Measurement" else "AverageOfClassifiers"
            return Record(kind, fields)
        case Record("Plan", {"posterior": modes, **fields}):
            return Record("Plan", fields | {"modes": modes})
        case Record(name, {"joint_": Record(_, joint), **fields}):
            estimators = fields["estimators_"]
            members = [estimator.fields for estimator in estimators if estimator is not None]
            per_class = {
                "models": tuple(member["fitted_"] for member in members),
                "is_modelled": np.array([estimator is not None for estimator in estimators]),
                "num_chains": len(members[0]["traces_"]["intercept"]),
            }
            return Record(name, fields | {"fitted_": Record("MixedClasses", joint | per_class)})
        case Record("BayesianKernelMachine" | "BayesianKernelRegressor", fields):
            kept = {key: item for key, item in fields.items() if key not in ("joint_", "mixture_")}
            fitted = {"fitted_": fields["mixture_"]} if "mixture_" in fields else {}
            return Record(value.name, kept | fitted)
    return value


# The step that takes a value from each format to the next.
_STEPS = {1: _from_format_1, 2: _from_format_2}
