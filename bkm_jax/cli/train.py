"""`bkm fit` and `bkm summary`."""

import re
import sys
import warnings
from pathlib import Path
from typing import Any

from bkm_jax.cli.data import Dataset, check_output, read_dataset
from bkm_jax.cli.options import ModelOptions, ReadOptions
from bkm_jax.cli.settings import is_recognizer, new_model


def run_fit(
    path: Path, output: Path, reading: ReadOptions, options: ModelOptions, checkpoint: Path | None
) -> None:
    check_output(output, path, *([options.parameters] if options.parameters else []))
    data = read_dataset(path, reading).split("train")
    model = new_model(data, options)
    if checkpoint and data.is_images and not options.cache_dir:
        model.set_params(cache_dir=checkpoint / "features")
    try:
        fit(model, data, options, checkpoint)
    except KeyboardInterrupt:
        note = "Interrupted before the first draw."
        if hasattr(model, "classes_"):
            # A whole model from an earlier run is worth more than part of this one.
            partial = output.with_name(f"{output.name}.partial") if output.is_file() else output
            model.save(partial)
            note = f"Interrupted. The draws so far are in {partial}."
        print(note, *(["Run the same command to go on."] if checkpoint else []), file=sys.stderr)
        raise SystemExit(130) from None
    model.save(output)
    with warnings.catch_warnings(action="ignore"):
        print(describe(model))
    print(f"Saved {output}", file=sys.stderr)


def fit(model: Any, data: Dataset, options: ModelOptions, checkpoint: Path | None = None) -> Any:
    """Fit a model or recognizer on all that `data` has and the options allow."""
    extra = {"groups": data.get("groups"), "checkpoint": checkpoint}
    for name, asked in (
        ("masks", options.use_masks),
        ("instance_labels", options.use_instance_labels),
    ):
        if asked and not any(value is not None for value in data.get(name) or ()):
            raise ValueError(f"{data.path} has no {name.replace('_', ' ')}. Drop use_{name}.")
        extra |= {name: data.get(name)} if asked else {}
    for name in "all_object", "proportions":
        extra |= {} if data.get(name) is None else {name: data.get(name)}
    can_do_without = "proportions" in extra or "instance_labels" in extra
    labels = data.get("labels") if can_do_without else data.require_labels()
    try:
        return model.fit(data.items, labels, **extra)
    except ValueError as error:
        # The library counts bags from 0; the user knows them by the file's ids.
        def name_of(match: re.Match[str]) -> str:
            return f"bag {data.ids[int(match[1])]!r}" if int(match[1]) < len(data.ids) else match[0]

        raise ValueError(re.sub(r"\bbag (\d+)\b", name_of, str(error))) from error


def describe(model: Any) -> str:
    """Return what a fitted model or recognizer learned from, its settings and its diagnostics."""
    machine = model.model_ if is_recognizer(model) else model
    lines = [
        f"classes: {', '.join(map(str, machine.classes_))} (positive: {machine.pos_label_})",
        f"trained on: {len(machine.instance_proba_)} bags, {len(machine.inclusion_proba_)} "
        f"instances, {machine.n_features_in_} features",
    ]
    if is_recognizer(model):
        lines.append(f"features: {model.features}")
    return "\n".join([*lines, str(machine.summary())])
