"""Turns the command line's options into an unfitted model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from sklearn.base import clone

from bkm_jax import (
    BayesianKernelMachine,
    BayesianKernelRegressor,
    BayesianKernelSurvival,
    Constraints,
    GroupStatistics,
    NoisyThreshold,
    Prior,
)
from bkm_jax.cli.data import Dataset
from bkm_jax.cli.options import ModelOptions
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.value_model import ValueModel
from bkm_jax.io.parameters import read_parameters
from bkm_jax.io.words import BINARY_WORDS
from bkm_jax.model.checks import check_fraction
from bkm_jax.model.supervision import Supervision

if TYPE_CHECKING:
    from bkm_jax.vision import ObjectRecognizer

AnyModel: TypeAlias = "BagModel | ObjectRecognizer"
"""What a model file holds: an estimator of bags, or a recognizer of images."""

# The fields of `ModelOptions` that are refused for numbers and survival.
_CLASSIFIER_ONLY_OPTIONS = (
    *("pos_label", "class_weight", "min_positive", "min_positive_fraction", "min_negative"),
    *("fraction", "confidence", "threshold", "hamiltonian", "freeze_centres", "parameters"),
)


def is_recognizer(model: AnyModel) -> bool:
    return not isinstance(model, BagModel)


def has_values(model: AnyModel) -> bool:
    """Whether a model gives numbers or risks, and no classes."""
    return isinstance(model, ValueModel)


def estimator_class_for(data: Dataset) -> type[BagModel]:
    """Return the class of estimator that the labels of `data` call for."""
    if data.has_times:
        return BayesianKernelSurvival
    return BayesianKernelRegressor if data.has_numbers else BayesianKernelMachine


def estimator_of(model: AnyModel) -> BagModel:
    """Return a fitted estimator of bags: the model itself, or the one inside a recognizer."""
    return model.model_ if is_recognizer(model) else model


def has_several(model: AnyModel) -> bool:
    """Whether a fitted model has several classes or labels."""
    return hasattr(estimator_of(model), "estimators_")


def new_model(data: Dataset, options: ModelOptions, like: "AnyModel | None" = None) -> AnyModel:
    """Return an unfitted model for `data`: the default or a clone of `like`, with the options."""
    if not data.is_images:
        if options.features or options.use_masks or options.boxes or options.cache_dir:
            raise ValueError(
                f"--features, --boxes, use_masks and cache_dir need images; {data.path} has bags."
            )
        return _configure(clone(like) if like else estimator_class_for(data)(), data, options)

    from bkm_jax.vision import ObjectRecognizer, default_model

    recognizer = clone(like) if like else ObjectRecognizer()
    features = options.features or recognizer.features
    estimator = clone(like.model_) if like and not options.features else default_model(features)
    return recognizer.set_params(
        features=features,
        model=_configure(estimator, data, options),
        inference=None,
        pos_label=None,
        random_state=None,
        cache_dir=options.cache_dir,
        progress_bar=not options.quiet,
    )


def _configure(model: BagModel, data: Dataset, options: ModelOptions) -> BagModel:
    """Set an estimator's arguments from the options, and refuse any that do not apply to it."""
    refused = list(_CLASSIFIER_ONLY_OPTIONS) if has_values(model) else []
    if not hasattr(model, "noise"):
        refused.append("noise")
    for name in refused:
        if getattr(options, name) is not None:
            use = "numbers, from target_column" if name == "noise" else "classes"
            raise ValueError(f"--{name.replace('_', '-')} is for {use}. Drop it.")
    if options.parameters:
        model = from_authors_file(options.parameters)
    given = {name: value for name, value in asdict(options).items() if value is not None}
    changes = {name: value for name, value in given.items() if name in model.get_params(deep=False)}
    if options.kernel_width not in (None, "auto", "per_feature"):
        try:
            changes["kernel_width"] = float(given["kernel_width"])
        except ValueError:
            raise ValueError(
                f"kernel_width must be a number, auto or per_feature; got {options.kernel_width!r}."
            ) from None
    if options.rank:
        if options.standardize is not None:
            raise ValueError("Give --rank or --[no-]standardize, not both.")
        changes["standardize"] = "rank"
    if options.pos_label is not None and np.ndim(data.get("labels")) == 1:
        # The readers turn yes and no into 1 and 0, but a flag is always text.
        by_text = {str(label): label for label in data.get("labels").tolist()}
        if set(by_text) == {"0", "1"} and options.pos_label.lower() in BINARY_WORDS:
            by_text[options.pos_label] = by_text["1"]
        changes["pos_label"] = by_text.get(options.pos_label, options.pos_label)
    if options.num_active is not None and getattr(model, "prior", None) is not None:
        # The prior's b would otherwise settle the number of centres.
        changes["prior"] = replace(model.prior, b=None)
    changes |= _supervision_change(model, given)
    return model.set_params(**changes, progress_bar=not options.quiet)


def _supervision_change(model: BagModel, given: dict[str, Any]) -> dict[str, Supervision]:
    """Return the argument `supervision`, if the `given` options ask for one."""
    changes: dict[str, Supervision] = {}
    rules = [
        (kind, values)
        for kind in (Constraints, GroupStatistics)
        if (values := {name: given[name] for name in vars(kind()) if name in given})
    ]
    if len(rules) + ("threshold" in given) > 1:
        raise ValueError(
            "Give constraints (--min-...) or --fraction and --confidence, not both, and neither "
            "with --threshold."
        )
    if "threshold" in given:
        check_fraction("--threshold", given["threshold"])
        changes["supervision"] = NoisyThreshold(given["threshold"])
    for kind, values in rules:
        rule = model.supervision
        # A new minimum of positives replaces the old one, whether that was a count or a fraction.
        is_new = not isinstance(rule, kind) or any("positive" in name for name in values)
        old = {} if is_new else dict(vars(rule))
        if kind is Constraints and isinstance(rule, Constraints):
            old = old or {"min_negative": rule.min_negative}
        changes["supervision"] = kind(**old | values)
    return changes


def from_authors_file(path: Path) -> BayesianKernelMachine:
    """Return the paper's model, changed by a parameter file of its authors' program."""
    values: dict[str, Any] = read_parameters(path)
    model = BayesianKernelMachine.paper()

    def renamed(**keys: str) -> dict[str, Any]:
        """Return the values that the file has, given each argument's key in the file."""
        return {name: values[key] for name, key in keys.items() if key in values}

    hyperparameters = renamed(a="a", b="b", mu="mu", nu="nu", epsilon="epsilon", mu_alpha="mua")
    changes = renamed(kernel_width="sigma", num_samples="ns", thinning="nskip")
    changes["prior"] = replace(model.prior or Prior(), **hyperparameters)
    if "b" in values:
        changes["num_active"] = None
    if counts := renamed(min_positive="nc1", min_negative="nc2"):
        changes["supervision"] = Constraints(**counts)
    if shares := renamed(fraction="m", confidence="chi"):
        changes["supervision"] = GroupStatistics(**shares)
    return model.set_params(**changes)
