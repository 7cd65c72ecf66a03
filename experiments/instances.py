"""Whether instance probabilities can be believed, on sets whose instances have true labels.

    python -m experiments.instances [levels] [shift] [picture] [--inference auto] [--sets ...]

The fits see bag labels alone. `levels` pools the held-out instances of three folds, and `shift`
trains on one hospital's scans and tests on others'.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import average_precision_score, f1_score, log_loss, roc_auc_score

from bkm_jax import Bags, BayesianKernelMachine
from bkm_jax.plots import plot_reliability
from experiments.bag_tasks import NUM_FOLDS, BagSet, read_bag_set
from experiments.runner import Runner, make_parser, parse_with_parts, start

SEVEN = (
    *("birds", "news_alt_atheism", "rsna_ich", "colon_nuclei", "robomedia_whiteboard"),
    *("reviews", "inria_cars_test"),
)
# These are also fitted with places. Those of `rsna_ich` are its rows' order, which means nothing.
PLACED = ("colon_nuclei+coords", "reviews+coords", "rsna_ich+coords")
NUM_SUGGESTED = 50


def as_bags(data: BagSet, placed: bool = False) -> Bags:
    """Return the bags with their true instance labels, which a fit does not use unasked."""
    coords = (data.coords or [np.arange(len(bag)) for bag in data.bags]) if placed else None
    truth = [np.where(own < 0, np.nan, own) for own in data.instance_labels]
    return Bags(data.bags, data.labels, instance_labels=truth, groups=data.groups, coords=coords)


def calibrate(model: BayesianKernelMachine, train: Bags) -> BayesianKernelMachine:
    """Answer the model's suggestions with the true labels. Some instances have none."""
    asked = model.suggest_labels(NUM_SUGGESTED)
    truth = dict(zip(train.ids, train.instance_labels or [], strict=True))
    answers = [truth[bag][at] for bag, at in zip(asked["bag"], asked["position"], strict=True)]
    return model.calibrate(train, asked.assign(label=answers))


def held_out(name: str, fold: int, inference: str) -> dict[str, Any]:
    """Return what a model says of one fold's annotated instances, before and after calibration."""
    data = read_bag_set(name.removesuffix("+coords"))
    bags = as_bags(data, name.endswith("+coords"))
    train, test = bags[data.folds != fold], bags[data.folds == fold]
    model = BayesianKernelMachine(inference=inference, progress_bar=False).fit(train)
    is_known = np.isfinite(truth := np.concatenate(test.instance_labels or []))
    draws = np.concatenate(model.predict_draws(test, of="instance"))[:, is_known]
    found = {"truth": truth[is_known], "chance": draws.mean(axis=0), "counts": draws.sum(axis=1)}
    found["weight"] = model.summary().attrs.get("weight of an instance's neighbours", 0)
    calibrated = calibrate(model, train).predict_instance_proba(test)
    return found | {"calibrated": np.concatenate(calibrated)[is_known]}


def levels(runner: Runner, names: list[str], inference: str) -> pd.DataFrame:
    """The Brier score is over the labels' variance, so that 1 is no better than their mean."""
    rows = {}
    for name in names:
        steps = {fold: partial(held_out, name, fold, inference) for fold in range(NUM_FOLDS)}
        folds = [runner.step(f"instances/{name}-{inference}-{n}", s) for n, s in steps.items()]
        truth, chance, calibrated = (
            np.concatenate([fold[key] for fold in folds])
            for key in ("truth", "chance", "calibrated")
        )
        # The folds' models share most of their bags, so their errors are taken to go together.
        ends = np.sum([np.quantile(one["counts"], [0.05, 0.95]) for one in folds], 0) / len(truth)
        rows[name, inference] = {
            "ap": average_precision_score(truth, chance),
            "brier": np.mean((chance - truth) ** 2) / truth.var(),
            "f1": f1_score(truth, chance > 0.5),
            "brier_calibrated": np.mean((calibrated - truth) ** 2) / truth.var(),
            "true_share": truth.mean(),
            "share_low": ends[0],
            "share_high": ends[1],
            "neighbours": np.mean([fold["weight"] for fold in folds]),
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    if set(SEVEN) <= set(names):
        table.loc[("mean of seven", inference), :] = table.loc[list(SEVEN)].mean()
    return table.rename_axis(["set", "inference"])


def shift(runner: Runner, inference: str) -> pd.DataFrame:
    """Score a model of `rsna_ich` on `cq500_ich`."""
    train, test = (as_bags(read_bag_set(name)) for name in ("rsna_ich", "cq500_ich"))
    model = BayesianKernelMachine(inference=inference, progress_bar=False).fit(train)
    chance = model.predict_proba(test)[:, 1]
    row = {"auc": roc_auc_score(test.labels, chance), "log_loss": log_loss(test.labels, chance)}
    row["mean_novelty"] = model.novelty(test).mean()
    return pd.DataFrame(row, pd.Index([inference], name="inference"))


def picture(runner: Runner, inference: str) -> None:
    """Draw one fold's reliability on three sets, from bag labels alone and after calibration."""
    figure = Figure((9.5, 3.5), layout="constrained")
    for name, ax in zip(("colon_nuclei", "birds", "rsna_ich"), figure.subplots(1, 3), strict=True):
        bags = as_bags(data := read_bag_set(name))
        train, test = bags[data.folds != 0], bags[data.folds == 0]
        model = BayesianKernelMachine(inference=inference, progress_bar=False).fit(train)
        plot_reliability(model, test, ax=ax)
        plot_reliability(calibrate(model, train), test, ax=ax).set_title(name)
    first = figure.axes[0]
    first.legend(first.containers, ["bag labels alone", f"and {NUM_SUGGESTED} instance labels"])
    runner.figure("reliability", figure)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--inference", choices=["laplace", "auto"], default="laplace")
    parser.add_argument("--sets", nargs="+", default=[*SEVEN, *PLACED])
    options = parse_with_parts(parser, ["levels", "shift", "picture"], arguments)
    runner = start(options)
    names = ["rsna_ich+coords"] if runner.quick else options.sets
    for part, measure in ("levels", partial(levels, names=names)), ("shift", shift):
        if part in options.parts:
            table = measure(runner, inference=options.inference)
            runner.table(f"instances_{part}", runner.with_earlier(f"instances_{part}", table))
    if "picture" in options.parts:
        picture(runner, options.inference)


if __name__ == "__main__":
    main()
