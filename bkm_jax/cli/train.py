"""`bkm fit` and `bkm summary`."""

import sys
import warnings
from pathlib import Path
from typing import Any

from bkm_jax.cli.advise import read_answers
from bkm_jax.cli.data import Dataset, read_dataset
from bkm_jax.cli.options import ModelOptions, ReadOptions
from bkm_jax.cli.outputs import check_output, save_somewhere, spare_inputs
from bkm_jax.cli.settings import has_values, is_recognizer, machine_of, new_model
from bkm_jax.io.boxes import read_boxes


def run_fit(
    path: Path, output: Path, reading: ReadOptions, options: ModelOptions, checkpoint: Path | None
) -> None:
    tables = [
        *filter(None, (options.parameters, options.instance_labels, options.boxes)),
        *reading.tables(path),
    ]
    check_output(output, path, *tables)
    data = read_dataset(path, reading)
    spare_inputs([output], data.files)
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
            save_somewhere(model, partial)
            note = f"Interrupted. The draws so far are in {partial}."
        print(note, *(["Run the same command to go on."] if checkpoint else []), file=sys.stderr)
        raise SystemExit(130) from None
    save_somewhere(model, output)
    with warnings.catch_warnings(action="ignore"):
        print(describe(model))
    print(f"Saved {output}", file=sys.stderr)


def fit(
    model: Any,
    data: Dataset,
    options: ModelOptions,
    checkpoint: Path | None = None,
    is_part: bool = False,
) -> Any:
    """Fit a model or recognizer on all that `data`, a file or part of one, has and is allowed."""
    extra = {"groups": data.get("groups"), "checkpoint": checkpoint}
    for name, asked in (
        ("masks", options.use_masks),
        ("instance_labels", options.use_instance_labels),
    ):
        if asked and not any(value is not None for value in data.get(name) or ()):
            raise ValueError(f"{data.path} has no {name.replace('_', ' ')}. Drop use_{name}.")
        extra |= {name: data.get(name)} if asked else {}
    if options.instance_labels:
        if data.is_images or "instance_labels" in extra:
            raise ValueError("--instance-labels needs a bag file, and no use_instance_labels.")
        extra["instance_labels"] = read_answers(options.instance_labels, data.ids, is_part)
    if options.boxes:
        extra["boxes"] = read_boxes(options.boxes, data.items)
    if data.get("weights") is not None:
        extra["sample_weight"] = data.get("weights")
    if has_values(model) and "instance_labels" in extra:
        raise ValueError(
            "Numbers and risks are learned from the bags alone. Drop the instance labels."
        )
    for name in () if has_values(model) else ("all_object", "proportions"):
        extra |= {} if data.get(name) is None else {name: data.get(name)}
    can_do_without = "proportions" in extra or "instance_labels" in extra
    labels = data.get("labels") if can_do_without else data.require_labels()
    return model.fit(data.items, labels, **extra)


def describe(model: Any) -> str:
    """Return what a fitted model or recognizer learned from, its settings and its diagnostics."""
    machine = machine_of(model)
    if has_values(model):
        kind = "times and events" if hasattr(model, "predict_survival") else "numbers"
        return f"trained on: {kind}, {model.n_features_in_} features\n{model.summary()}"
    positive = "" if machine._has_columns else f" (positive: {machine.pos_label_})"
    lines = [
        f"classes: {', '.join(map(str, machine.classes_))}{positive}",
        f"trained on: {len(machine.instance_proba_)} bags, "
        f"{sum(map(len, machine.instance_proba_))} instances, {machine.n_features_in_} features",
    ]
    if is_recognizer(model):
        lines.append(f"features: {model.features}")
    return "\n".join([*lines, str(machine.summary())])
