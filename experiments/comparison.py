"""Our defaults beside other multiple-instance methods, and DINOv2 on the image tasks.

    python -m experiments.comparison [bags] [proportions] [classes] [cost] [dinov2] [--vgpmil CLONE]

The attention network runs if `torchmil` is installed.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.multiclass import OneVsRestClassifier

from bkm_jax import BayesianKernelMachine, Constraints
from experiments.bag_tasks import CLASSIC, read_bag_set
from experiments.cross_validation import cross_validate, learn_from_proportions
from experiments.data import data_dir
from experiments.image_tasks import CALTECH_UIUC, GRAZ, TASKS
from experiments.peers.instance_models import MaxPooled, train_svc, vgpmil_trainer
from experiments.recognizers import Trial
from experiments.runner import Runner, make_parser, parse_with_parts, start

BAG_SETS = (*CLASSIC, "ucsb_breast", "birds", "news_alt_atheism", "inria_cars_test")


def ours(runner: Runner) -> BayesianKernelMachine:
    """Return the model with no arguments, or for a quick run a short chain."""
    return BayesianKernelMachine(progress_bar=False, **runner.chain() if runner.quick else {})


def peers(vgpmil: Path | None) -> dict[str, Callable[[], Any]]:
    """Return a maker of each peer that can run here."""
    found: dict[str, Callable[[], Any]] = {"svc": partial(MaxPooled, train_svc)}
    if find_spec("torchmil"):
        from experiments.peers.attention import AttentionMIL

        found["attention"] = AttentionMIL
    else:
        print("Leaving out the attention network: pip install torchmil")
    if vgpmil:
        found["vgpmil"] = partial(MaxPooled, vgpmil_trainer(vgpmil))
    return found


def bags(runner: Runner, vgpmil: Path | None) -> pd.DataFrame:
    """Cross-validate every method on every set."""
    methods = {"bkm_jax": partial(ours, runner)} | peers(vgpmil)
    rows = {
        (name, method): cross_validate(runner, name, method, make)
        for name in (["musk1"] if runner.quick else BAG_SETS)
        for method, make in methods.items()
    }
    if not runner.quick:
        # The paper's own data and settings. The authors' sample file has n₊ = 30 of about 100.
        name, rule = "inria_cars_test", Constraints(min_positive_fraction=0.3)
        make = partial(
            BayesianKernelMachine.paper, supervision=rule, progress_bar=False, **runner.chain()
        )
        rows[name, "paper settings"] = cross_validate(runner, name, "paper", make)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "method"])
    classic = table[table.index.isin(CLASSIC, level="set")].groupby("method", sort=False).mean()
    return pd.concat([table, pd.concat({"classic five": classic}, names=["set"])])


def proportions(runner: Runner) -> pd.DataFrame:
    """Learn from label proportions."""
    names = ["vote"] if runner.quick else ["heart", "vote"]
    rows = {name: learn_from_proportions(runner, name, partial(ours, runner)) for name in names}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("set")


def classes(runner: Runner) -> pd.DataFrame:
    """Learn all 13 species of `birds`, one against the rest, from a fifth of the bags."""
    data = read_bag_set("birds")
    with np.load(data_dir() / "bags" / "birds.npz") as stored:
        present, names, species = (
            stored[k] for k in ("bag_classes", "class_names", "instance_class")
        )
    is_train = data.folds < 2
    if runner.quick:
        is_train, present, names = data.folds == 0, present[:, :2], names[:2]
    train, test = data.select(is_train), data.select(~is_train)
    species = species[np.repeat(~is_train, [len(bag) for bag in data.bags])]

    def measure() -> dict[str, list[float]]:
        model = OneVsRestClassifier(ours(runner)).fit(train.bags, present[is_train])
        found = [np.concatenate(one.predict_instance_proba(test.bags)) for one in model.estimators_]
        return {
            "bag_auc": roc_auc_score(
                present[~is_train], model.predict_proba(test.bags), average=None
            ),
            "instance_auc": [
                roc_auc_score(species[species >= 0] == index, values[species >= 0])
                for index, values in enumerate(found)
            ],
        }

    table = pd.DataFrame(
        runner.step("bags/birds-classes", measure), pd.Index(names, name="species")
    )
    table.loc["mean"] = table.mean()
    return table


def cost(runner: Runner) -> pd.DataFrame:
    """Time a fit that tunes itself against one that is given the same settings, both compiled."""

    def measure(name: str) -> dict[str, float]:
        data = read_bag_set(name)
        data = data.select(data.folds != 0)

        def seconds(model: BayesianKernelMachine) -> float:
            begin = time.process_time()
            model.fit(data.bags, data.labels)
            return time.process_time() - begin

        seconds(model := ours(runner))
        tuned = seconds(model)
        chosen = {key: getattr(model, f"{key}_") for key in (*model.chosen_, "prior")}
        fixed = min(seconds(ours(runner).set_params(**chosen)) for _ in range(2))
        return {"tuned_cpu_seconds": tuned, "fixed_cpu_seconds": fixed, "ratio": tuned / fixed}

    names = ["musk1"] if runner.quick else ["musk1", "elephant"]
    rows = {name: runner.step(f"bags/{name}-cost", partial(measure, name)) for name in names}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("set")


def dinov2(runner: Runner) -> pd.DataFrame:
    """Classify on all nine tasks and give the pixel precision at equal error on Graz."""
    rows = {}
    for task in GRAZ[:1] if runner.quick else TASKS:
        trial = Trial(runner, task, "dinov2")
        rows[task] = {"accuracy": trial.result["accuracy"]}
        if task in GRAZ:
            for field in "regions alone", "default CRF", "learned CRF":
                rows[task][field] = trial.pixels(field).precision_at_equal_error
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("task")
    for name, tasks in ("Caltech and UIUC", CALTECH_UIUC), ("Graz", GRAZ):
        table.loc[name] = table.reindex(tasks).mean()
    return table


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--vgpmil", type=Path, help="a clone of manuelhaussmann/vgpmil")
    parts: dict[str, Callable[[Runner], pd.DataFrame]] = {
        "bags": lambda runner: bags(runner, options.vgpmil),
        "proportions": proportions,
        "classes": classes,
        "cost": cost,
        "dinov2": dinov2,
    }
    options = parse_with_parts(parser, parts, arguments)
    runner = start(options)
    for name in options.parts:
        runner.table(f"comparison_{name}", parts[name](runner))


if __name__ == "__main__":
    main()
