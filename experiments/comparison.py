"""Our defaults beside other multiple-instance methods.

    python -m experiments.comparison [bags] [proportions] [steadiness] [cost]

The attention network runs if `torchmil` is installed, and VGPMIL with `--vgpmil CLONE`. In the
table of bags, rows that a run does not measure stay as they are.
"""

import time
from collections.abc import Callable, Collection
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax import BayesianKernelMachine
from experiments.bag_tasks import CLASSIC, FOLDS, bag_file, read_bag_set
from experiments.cross_validation import cross_validate, learn_from_proportions
from experiments.peers.instance_models import MaxPooled, train_svc, vgpmil_trainer
from experiments.peers.trees import SummaryTrees
from experiments.runner import Runner, make_parser, parse_with_parts, start

INFERENCES = ("gibbs", "laplace")
# The peers that score instances are slow, and run on these sets only.
SMALL_SETS = (*CLASSIC, "ucsb_breast", "birds", "news_alt_atheism", "inria_cars_test")


def ours(runner: Runner, inference: str = "gibbs") -> BayesianKernelMachine:
    """Return the model with no other arguments, or for a quick run a short chain."""
    settings = runner.chain() if runner.quick else {}
    return BayesianKernelMachine(inference=inference, progress_bar=False, **settings)


def methods(runner: Runner, vgpmil: Path | None) -> dict[str, Callable[[], Any]]:
    """Return a maker of each method that can run here."""
    found: dict[str, Callable[[], Any]] = {one: partial(ours, runner, one) for one in INFERENCES}
    found |= {"trees": SummaryTrees, "svc": partial(MaxPooled, train_svc)}
    if find_spec("torchmil"):
        from experiments.peers.attention import AttentionMIL

        found["attention"] = AttentionMIL
    if vgpmil:
        found["vgpmil"] = partial(MaxPooled, vgpmil_trainer(vgpmil))
    return found


def bags(
    runner: Runner, vgpmil: Path | None, sets: list[str] | None, only: Collection[str] | None
) -> pd.DataFrame:
    """Cross-validate every method on every set that is there."""
    sets = (
        sets or [name for name in FOLDS if bag_file(name).exists()][: 1 if runner.quick else None]
    )
    rows = {
        (name, method): cross_validate(runner, name, method, make)
        for name in sets
        for method, make in methods(runner, vgpmil).items()
        if method in (only or [method]) and (method in (*INFERENCES, "trees") or name in SMALL_SETS)
    }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "method"])
    table = runner.with_earlier("comparison_bags", table).reindex(list(FOLDS), level="set")
    classic = table[table.index.isin(CLASSIC, level="set")].groupby("method", sort=False).mean()
    return pd.concat([table, pd.concat({"classic five": classic}, names=["set"])])


def proportions(runner: Runner) -> pd.DataFrame:
    """Learn from label proportions."""
    rows = {
        (name, one): learn_from_proportions(runner, name, one, partial(ours, runner, one))
        for name in (["vote"] if runner.quick else ["heart", "vote"])
        for one in INFERENCES
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "method"])


def steadiness(runner: Runner) -> pd.DataFrame:
    """Compare two seeds on held-out instances, and score the search on shuffled labels."""

    def correlation(name: str, inference: str) -> float:
        data = read_bag_set(name)
        train, test = data.select(data.folds != 0), data.select(data.folds == 0)
        models = (ours(runner, inference).set_params(random_state=seed) for seed in (1, 2))
        found = (
            one.fit(train.bags, train.labels).predict_instance_proba(test.bags) for one in models
        )
        return float(np.corrcoef([np.concatenate(one) for one in found])[0, 1])

    def shuffled_auc(seed: int) -> float:
        data = read_bag_set("musk1")
        labels = np.random.default_rng(seed).permutation(data.labels)
        # The search, and so its score, is the same under both kinds of inference.
        return ours(runner, "laplace").fit(data.bags, labels).summary().attrs["left-out AUC"]

    rows = {
        f"correlation, {name}, {one}": runner.step(
            f"bags/{name}-{one}-seeds", partial(correlation, name, one)
        )
        for name in (["musk1"] if runner.quick else ["birds", "rsna_ich"])
        for one in INFERENCES
    }
    seeds = range(1 if runner.quick else 20)
    aucs = [runner.step(f"bags/shuffled-{seed}", partial(shuffled_auc, seed)) for seed in seeds]
    rows["left-out AUC, shuffled musk1"] = float(np.mean(aucs))
    return pd.Series(rows, name="value").rename_axis("figure").to_frame()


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


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--vgpmil", type=Path, help="a clone of manuelhaussmann/vgpmil")
    parser.add_argument("--sets", nargs="+", choices=list(FOLDS), help="for bags: only these")
    parser.add_argument("--methods", nargs="+", help="for bags: only these, as gibbs or trees")
    parts: dict[str, Callable[[Runner], pd.DataFrame]] = {
        "bags": lambda runner: bags(runner, options.vgpmil, options.sets, options.methods),
        "proportions": proportions,
        "steadiness": steadiness,
        "cost": cost,
    }
    options = parse_with_parts(parser, parts, arguments)
    runner = start(options)
    for name in options.parts:
        runner.table(f"comparison_{name}", parts[name](runner))


if __name__ == "__main__":
    main()
