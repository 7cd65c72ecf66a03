"""`bkm fit` and `bkm summary`."""

import sys
import warnings
from pathlib import Path

from bkm_jax.cli.advise import read_instance_labels
from bkm_jax.cli.data import Dataset, read_dataset
from bkm_jax.cli.options import ModelOptions, ReadOptions
from bkm_jax.cli.outputs import check_output, refuse_overwriting, save_with_fallback
from bkm_jax.cli.settings import AnyModel, estimator_of, has_values, is_recognizer, new_model
from bkm_jax.io.boxes import read_boxes

# The exit status by which shells report Ctrl-C: 128 + SIGINT.
_INTERRUPTED_STATUS = 130


def run_fit(
    path: Path, output: Path, reading: ReadOptions, options: ModelOptions, checkpoint: Path | None
) -> None:
    tables = [
        *filter(None, (options.parameters, options.instance_labels, options.boxes)),
        *reading.tables(path),
    ]
    check_output(output, path, *tables)
    data = read_dataset(path, reading)
    refuse_overwriting([output], data.files)
    data = data.split("train")
    model = new_model(data, options)
    if checkpoint and data.is_images and not options.cache_dir:
        model.set_params(cache_dir=checkpoint / "features")
    try:
        fit(model, data, options, checkpoint)
    except KeyboardInterrupt:
        note = "Interrupted before the first draw."
        if hasattr(model, "classes_") or hasattr(model, "posterior_"):
            # A whole model from an earlier run is worth more than part of this one.
            partial = output.with_name(f"{output.name}.partial") if output.is_file() else output
            save_with_fallback(model, partial)
            note = f"Interrupted. The draws so far are in {partial}."
        if checkpoint:
            note += " Run the same command to go on."
        print(note, file=sys.stderr)
        raise SystemExit(_INTERRUPTED_STATUS) from None
    save_with_fallback(model, output)
    with warnings.catch_warnings(action="ignore"):
        print(describe(model))
    print(f"Saved {output}", file=sys.stderr)


def fit(
    model: AnyModel,
    data: Dataset,
    options: ModelOptions,
    checkpoint: Path | None = None,
    is_part: bool = False,
) -> AnyModel:
    """Fit a model to `data`, with its labels and any further supervision that the options allow.

    `is_part` says that `data` is a fold, so a file of instance labels may name other bags too.
    """
    arguments = {"groups": data.get("groups"), "checkpoint": checkpoint}
    for name, asked in (
        ("masks", options.use_masks),
        ("instance_labels", options.use_instance_labels),
    ):
        if asked and not any(value is not None for value in data.get(name) or ()):
            raise ValueError(f"{data.path} has no {name.replace('_', ' ')}. Drop use_{name}.")
        if asked:
            arguments[name] = data.get(name)
    if options.instance_labels:
        if data.is_images or "instance_labels" in arguments:
            raise ValueError("--instance-labels needs a bag file, and no use_instance_labels.")
        arguments["instance_labels"] = read_instance_labels(
            options.instance_labels, data.ids, is_part
        )
    if options.boxes:
        arguments["boxes"] = read_boxes(options.boxes, data.items)
    if data.get("weights") is not None:
        arguments["sample_weight"] = data.get("weights")
    if has_values(model) and "instance_labels" in arguments:
        raise ValueError(
            "Numbers and risks are learned from the bags alone. Drop the instance labels."
        )
    for name in "all_object", "proportions":
        if not has_values(model) and data.get(name) is not None:
            arguments[name] = data.get(name)
    has_other_labels = "proportions" in arguments or "instance_labels" in arguments
    labels = data.get("labels") if has_other_labels else data.require_labels()
    return model.fit(data.items, labels, **arguments)


def describe(model: AnyModel) -> str:
    """Return what a fitted model or recognizer learned from, its settings and its diagnostics."""
    estimator = estimator_of(model)
    if has_values(model):
        kind = "times and events" if hasattr(model, "predict_survival") else "numbers"
        return f"trained on: {kind}, {model.n_features_in_} features\n{model.summary()}"
    positive = "" if estimator._has_columns else f" (positive: {estimator.pos_label_})"
    lines = [
        f"classes: {', '.join(map(str, estimator.classes_))}{positive}",
        f"trained on: {len(estimator.instance_proba_)} bags, "
        f"{sum(map(len, estimator.instance_proba_))} instances, "
        f"{estimator.n_features_in_} features",
    ]
    if is_recognizer(model):
        lines.append(f"features: {model.features}")
    return "\n".join([*lines, str(estimator.summary())])
