"""Several classes, numbers, suggested labels, and intervals for shares.

    python -m experiments.labels [tasks] [cost] [suggestions] [shares] [--inference laplace]

Each trains on the odd stored folds and tests on the even ones, with no argument but `inference`.
A set with a published split uses that.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

from bkm_jax import Bags, BayesianKernelMachine, BayesianKernelRegressor
from experiments.bag_tasks import bag_file
from experiments.runner import Runner, make_parser, parse_with_parts, start

TASKS = {
    "corel_african": "classes",
    "birds": "labels",
    "colon_nuclei": "numbers",
    "reviews": "numbers",
    "factor_xa_atoms": "numbers",
}
NUM_SUGGESTED = 50


class Halves(NamedTuple):
    train: Bags
    test: Bags


def read_halves(runner: Runner, name: str, kind: str = "binary") -> Halves:
    """Return a set under one kind of label. A quick run has only some of its bags."""
    with np.load(bag_file(name)) as stored:
        cuts = np.flatnonzero(np.diff(stored["bag"])) + 1
        key = {"binary": "bag_label", "numbers": "bag_target"}.get(kind, "bag_classes")
        labels = stored[key].argmax(axis=1) if kind == "classes" else stored[key]
        own = stored.get("instance_label")
        known = None if own is None else np.split(np.where(own < 0, np.nan, own), cuts)
        bags = Bags(np.split(stored["X"], cuts), labels, instance_labels=known)
        folds = stored["bag_fold"]
        if "bag_published_test" in stored:
            is_test = stored["bag_published_test"] == 1
            return Halves(bags[~is_test], bags[is_test])
    is_used = folds < (2 if runner.quick else 10)
    return Halves(bags[is_used & (folds % 2 == 1)], bags[is_used & (folds % 2 == 0)])


def classifier(inference: str = "laplace", **changes: Any) -> BayesianKernelMachine:
    return BayesianKernelMachine(inference=inference, progress_bar=False, **changes)


def tasks(runner: Runner, inferences: list[str], only: list[str] | None) -> pd.DataFrame:
    """Score accuracy for classes, mean AUC for labels and R² for numbers."""

    def measure(name: str, inference: str) -> dict[str, float]:
        train, test = read_halves(runner, name, kind := TASKS[name])
        make: Any = BayesianKernelRegressor if kind == "numbers" else BayesianKernelMachine
        begin = time.process_time()
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = make(inference=inference, progress_bar=False).fit(train)
        found = {"cpu_seconds": time.process_time() - begin, "warned": float(bool(caught))}
        if inference != "laplace":
            predictions = "(bag|instance)_(probability|value)"
            found["ess"] = model.summary()["ess_bulk"].filter(regex=predictions).min()
        if kind == "labels":
            return {"score": roc_auc_score(test.labels, model.predict_proba(test))} | found
        if kind == "numbers":
            low, high = model.predict_interval(test).T
            found["coverage"] = np.mean((low <= test.labels) & (test.labels <= high))
            found["rmse"] = np.sqrt(np.mean((model.predict(test) - test.labels) ** 2))
        return {"score": model.score(test)} | found

    rows = {
        (name, one): runner.step(f"labels/{name}-{one}", partial(measure, name, one))
        for name in only or (["colon_nuclei"] if runner.quick else TASKS)
        for one in inferences
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "inference"])


def cost(runner: Runner) -> pd.DataFrame:
    """Time Corel's 20 classes against the mean of three of them, each alone, in five rounds."""
    train = read_halves(runner, "corel_african", "classes").train

    def seconds(labels: np.ndarray) -> float:
        begin = time.process_time()
        classifier().fit(train, labels)
        return time.process_time() - begin

    def measure() -> dict[str, float]:
        one = np.mean([seconds(train.labels == index) for index in (0, 7, 14)])
        return {"one": one, "all": (every := seconds(train.labels)), "ratio": every / one}

    rounds = [runner.step(f"labels/cost-{n}", measure) for n in range(1 if runner.quick else 5)]
    return pd.DataFrame(rounds).agg(["median", "min", "max"]).T


def precisions(train: Bags, test: Bags, seed: int) -> dict[str, float]:
    """Return the held-out average precision with no instance labels, suggested and random ones."""
    assert train.instance_labels and test.instance_labels
    truth = dict(zip(train.ids, train.instance_labels, strict=True))
    held = np.concatenate(test.instance_labels)

    def precision(asked: pd.DataFrame | None) -> tuple[BayesianKernelMachine, float]:
        if asked is not None:
            places = zip(asked["bag"], asked["position"], strict=True)
            asked = asked.assign(label=[truth[bag][position] for bag, position in places])
        model = classifier(random_state=seed).fit(train, instance_labels=asked)
        chance = np.concatenate(model.predict_instance_proba(test))
        return model, average_precision_score(held[held >= 0], chance[held >= 0])

    model, plain = precision(None)
    # Random ones too are from the positive bags, since the others' labels are known already.
    others = model.explain(train[train.labels == 1]).sample(NUM_SUGGESTED, random_state=seed)
    return {
        "none": plain,
        "random": precision(others)[1],
        "suggested": precision(model.suggest_labels(NUM_SUGGESTED))[1],
    }


def suggestions(runner: Runner, only: list[str] | None) -> pd.DataFrame:
    """Average `precisions` over five seeds. An instance with no annotation teaches nothing."""
    rows = {}
    for name in only or ["colon_nuclei", "birds"][runner.quick :]:
        measure = partial(precisions, *read_halves(runner, name))
        seeds = range(1 if runner.quick else 5)
        found = [runner.step(f"labels/{name}-ask-{n}", partial(measure, n)) for n in seeds]
        table = pd.DataFrame(found)
        rows[name] = dict(table.mean(), seeds_won=np.sum(table["suggested"] > table["random"]))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("set")


def shares(runner: Runner) -> pd.DataFrame:
    """Give the coverage of 90% intervals, for bags of 50 whose shares are near 0.3 in training."""
    rng = np.random.default_rng(0)

    def bags(count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
        is_positive = rng.random((count, 50)) < share + rng.uniform(-0.05, 0.05, (count, 1))
        return rng.normal(size=(count, 50, 2)) + 1.5 * is_positive[..., None], is_positive

    def measure() -> dict[str, dict[float, float]]:
        (train, known), rows = bags(10 if runner.quick else 40, 0.3), {}
        labels = {"proportions": known.mean(axis=1), "instance_labels": list(known)}
        for name, values in labels.items():
            model = classifier().fit(train, **{name: values})
            rows[name] = dict.fromkeys((0.1, 0.3, 0.5, 0.7), 0.0)
            for share in rows[name]:
                test, truth = bags(400, share)
                low, high = model.predict_interval(test, of="share").T
                rows[name][share] = np.mean((low <= truth.mean(1)) & (truth.mean(1) <= high))
        return rows

    return pd.DataFrame(runner.step("labels/shares", measure)).rename_axis("share")


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--inference", nargs="+", choices=["laplace", "auto"], help="for tasks")
    parser.add_argument("--sets", nargs="+", choices=list(TASKS), help="only these")
    parts: dict[str, Callable[[Runner], pd.DataFrame]] = {
        "tasks": lambda runner: tasks(runner, inferences, options.sets),
        "cost": cost,
        "suggestions": lambda runner: suggestions(runner, options.sets),
        "shares": shares,
    }
    options = parse_with_parts(parser, parts, arguments)
    runner = start(options)
    inferences = options.inference or ["laplace", "auto"][: 1 if runner.quick else 2]
    for name in options.parts:
        table = parts[name](runner)
        if name in ("tasks", "suggestions"):
            table = runner.with_earlier(f"labels_{name}", table)
        runner.table(f"labels_{name}", table)


if __name__ == "__main__":
    main()
