"""Survival, grades, covariates and hospitals; and whether `evaluate`'s intervals can be trusted.

    python -m experiments.clinical [cohorts] [sites] [coverage] [shuffled] [cost] [cox]

`cohorts` uses the three stored folds. `cox` needs lifelines, and is run only if it is named.
"""

import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from bkm_jax import Bags, BayesianKernelMachine, BayesianKernelSurvival, evaluate
from bkm_jax.evaluation.tasks import task_of
from bkm_jax.evaluation.validation import Validation
from experiments.bag_tasks import NUM_FOLDS, bag_file, read_bag_set
from experiments.runner import Runner, make_parser, parse_with_parts, start

COHORTS = (
    ("tcga_kirc_survival", "survival"),
    ("tcga_kirc_survival", "survival with covariates"),
    *((name, "grade") for name in ("igan_glomeruli", "tcga_kirc_survival", "reviews")),
)
# The simulated log hazard ratios of a year of age and of the later stage.
_EFFECTS = np.array([0.04, 0.7])


def read_cohort(name: str, kind: str = "class") -> tuple[Bags, np.ndarray]:
    """Return the bags that have a kind of label, and their folds."""
    data = read_bag_set(name)
    bags, is_used = Bags(data.bags, data.labels, groups=data.groups), data.folds >= 0
    with np.load(bag_file(name)) as stored:
        if kind == "grade":
            bags = replace(
                bags, labels=pd.Categorical(stored["bag_target"].astype(int), ordered=True)
            )
        if kind.startswith("survival"):
            labels = pd.DataFrame({"time": stored["bag_time"], "event": stored["bag_event"]})
            bags, is_used = replace(bags, labels=labels), (labels >= 0).all(axis=1).to_numpy()
        if kind.endswith("covariates"):
            known = pd.DataFrame(stored["bag_covariates"], columns=stored["covariate_names"])
            bags = replace(bags, covariates=known)
        bags = replace(bags, sites=stored["bag_site"]) if kind == "site" else bags
    return bags[is_used], data.folds[is_used]


def cohorts(runner: Runner, inference: str) -> pd.DataFrame:
    """Return the leading metric of the model and of the baselines."""

    def measure(name: str, kind: str) -> dict[str, Any]:
        bags, folds = read_cohort(name, kind)
        make: Any = BayesianKernelMachine if kind == "grade" else BayesianKernelSurvival
        model = make(inference=inference, progress_bar=False)
        about = bags.ids, bags.groups, None, lambda rows: clone(model).fit(bags[rows])
        splits = [
            (np.flatnonzero(folds != n), np.flatnonzero(folds == n)) for n in range(NUM_FOLDS)
        ]
        with warnings.catch_warnings(record=True, action="always") as caught:
            scores = (
                Validation(task_of(model, bags, bags.labels), bags, *about).run([splits], "").scores
            )
        return dict(scores["score"].xs(scores.index[0][1], level="metric"), warned=len(caught))

    rows = {
        (name, kind, inference): runner.step(
            f"clinical/{name}-{kind}-{inference}", partial(measure, name, kind)
        )
        for name, kind in COHORTS[-1 * runner.quick :]
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "label", "inference"])


def sites(runner: Runner, inference: str) -> pd.DataFrame:
    """Return the AUC on `tcga_nsclc` by patient and by hospital."""
    model = BayesianKernelMachine(inference=inference, progress_bar=False)
    found = evaluate(model, read_cohort("tcga_nsclc", "site")[0], folds=NUM_FOLDS)
    tables = {"by patient": found.scores, "by site": found.by_site}
    columns = {name: own["score"].xs("roc_auc", level="metric") for name, own in tables.items()}  # type: ignore[index]
    return pd.concat({inference: pd.DataFrame(columns)}, names=["inference"])


def simulate(count: int, seed: int, signal: float) -> tuple[Bags, np.ndarray]:
    """Return bags whose log hazard rises with their mean of a feature, age and stage; and that."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, 6, 3)) + rng.normal(size=(count, 1, 3))
    known = pd.DataFrame({"age": rng.normal(0, 10, count), "stage": rng.integers(2, size=count)})
    risks = signal * np.tanh(features[..., 0]).mean(axis=1) + known.to_numpy() @ _EFFECTS
    death, end = rng.exponential(np.exp(-risks)), rng.exponential(2, count)
    labels = pd.DataFrame({"time": np.ceil(50 * np.minimum(death, end)) / 50, "event": death < end})
    return Bags(list(features), labels, covariates=known), risks


def coverage(runner: Runner, inference: str) -> pd.DataFrame:
    """Return how often 90% intervals hold the true effects, and new bags' true survival."""
    model = BayesianKernelSurvival(inference=inference, num_active=48, progress_bar=False)

    def measure(seed: int) -> dict[str, float]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            fitted = clone(model).fit(simulate(200, seed, 1.5)[0])
        (new, risks), times = simulate(100, 1000 + seed, 1.5), np.array([0.2, 0.5, 1.0])
        low, high = np.moveaxis(fitted.predict_survival(new, times, True)[1], 2, 0)
        truth, ends = np.exp(-np.outer(np.exp(risks), times)), np.log(fitted.summary().covariates)
        return {
            "effects": np.mean((ends["low"] < _EFFECTS) & (ends["high"] > _EFFECTS)),
            "curves": np.mean((low <= truth) & (truth <= high)),
            "warned": bool(caught),
        }

    seeds = range(1 if runner.quick else 60)
    found = [runner.step(f"clinical/cover-{inference}-{n}", partial(measure, n)) for n in seeds]
    return pd.DataFrame(found).mean().to_frame(inference).T.rename_axis("inference")


def cox(runner: Runner, inference: str) -> pd.DataFrame:
    """Compare hazard ratios with lifelines', where the instances hold no signal."""
    from lifelines import CoxPHFitter

    bags: Any = simulate(400, 0, 0)[0]
    ours = BayesianKernelSurvival(inference=inference, progress_bar=False).fit(bags).summary()
    theirs = CoxPHFitter(alpha=0.1).fit(bags.labels.join(bags.covariates), "time", "event")
    table = pd.concat([theirs.params_, theirs.confidence_intervals_], axis=1).map(np.exp)
    both = {
        inference: ours.covariates,
        "lifelines": table.set_axis(["hazard_ratio", "low", "high"], axis=1),
    }
    return pd.concat(both, names=["fit", "covariate"])


def shuffled(runner: Runner, _: str) -> pd.DataFrame:
    """Return how often the 90% interval of the AUC or C holds a half, with Laplace."""
    settings: dict[str, Any] = {"inference": "laplace", "num_active": 32, "progress_bar": False}

    def covers(metric: str, seed: int) -> bool:
        bags, risks = simulate(120, seed, 1.5)
        order = np.random.default_rng(seed).permutation(len(bags))
        model, y = BayesianKernelMachine(**settings), 1 * (risks > np.median(risks))[order]
        if metric == "concordance":
            model, y = BayesianKernelSurvival(**settings), bags.labels.iloc[order]
        low, high = evaluate(model, list(bags), y).scores.loc[("model", metric), ["low", "high"]]
        return low <= 0.5 <= high

    seeds, rows = range(1 if runner.quick else 50), {}
    for metric in "roc_auc", "concordance":
        steps = (runner.step(f"clinical/{metric}-{n}", partial(covers, metric, n)) for n in seeds)
        rows[metric] = np.mean([*steps])
    return pd.Series(rows, name="covers_a_half").rename_axis("metric").to_frame()


def cost(runner: Runner, inference: str) -> pd.DataFrame:
    """Time five folds of `tcga_brca`, with the baselines and the page, against one fit."""
    bags, model = read_cohort("tcga_brca")[0], BayesianKernelMachine(inference=inference)
    begin = time.perf_counter()
    model.set_params(progress_bar=False).fit(bags)
    middle = time.perf_counter()
    with TemporaryDirectory() as folder:
        evaluate(model, bags).save_report(Path(folder, "report.html"))
    row = {"fit": middle - begin, "evaluation": time.perf_counter() - middle}
    row["ratio"] = row["evaluation"] / row["fit"]
    return pd.DataFrame(row, pd.Index([inference], name="inference"))


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--inference", choices=["auto", "laplace"], default="auto")
    parts = {part.__name__: part for part in (cohorts, sites, coverage, shuffled, cost, cox)}
    options = parse_with_parts(parser, parts, arguments, usual=[*parts][:-1])
    runner = start(options)
    for name in options.parts:
        table = parts[name](runner, options.inference)
        runner.table(f"clinical_{name}", runner.with_earlier(f"clinical_{name}", table))


if __name__ == "__main__":
    main()
