"""The default fit on real sets of bags, beside other multiple-instance methods.

    python -m experiments.scoreboard [bags] [proportions] [steadiness]

With no arguments it measures `bags`, for the default fit and a logistic regression on bag means.
`--methods` names others. The attention network needs `torchmil`, and VGPMIL `--vgpmil CLONE`.
Rows that a run does not measure stay as they are.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax import BayesianKernelMachine, Prior
from experiments.bag_tasks import FAMILIES, read_bag_set
from experiments.cross_validation import cross_validate, learn_from_proportions
from experiments.peers.instance_models import MaxPooled, train_svc, vgpmil_trainer
from experiments.peers.logistic import MeanLogistic
from experiments.peers.trees import SummaryTrees
from experiments.runner import Runner, make_parser, parse_with_parts, start

OURS: dict[str, dict[str, Any]] = {
    "default": {},
    "laplace": {"inference": "laplace"},
    "gibbs": {"inference": "gibbs"},
    "paper_laplace": {"inference": "laplace", "prior": Prior()},
}
PEERS = ("logistic", "trees", "svc", "attention", "vgpmil")


def new_model(method: str, vgpmil: Path | None = None) -> Any:
    """Return one of `OURS`, with no other arguments, or one of the `PEERS`."""
    if method in OURS:
        return BayesianKernelMachine(progress_bar=False, **OURS[method])
    if method == "attention":
        from experiments.peers.attention import AttentionMIL

        return AttentionMIL()
    if method == "vgpmil":
        if vgpmil is None:
            raise SystemExit("VGPMIL needs its authors' code: give --vgpmil CLONE.")
        return MaxPooled(vgpmil_trainer(vgpmil))
    makers: dict[str, Callable[[], Any]] = {"logistic": MeanLogistic, "trees": SummaryTrees}
    return MaxPooled(train_svc) if method == "svc" else makers[method]()


def bags(
    runner: Runner, methods: list[str], sets: list[str] | None, vgpmil: Path | None
) -> pd.DataFrame:
    """Cross-validate each method on each set, and add the mean of every family that is whole."""
    every = [name for family in FAMILIES.values() for name in family]
    makers: dict[str, Any] = {method: partial(new_model, method, vgpmil) for method in methods}
    table = cross_validate(runner, sets or every[: 1 if runner.quick else None], makers)
    table = runner.with_earlier("scoreboard_bags", table)
    table = table[~table.index.isin(list(FAMILIES), level="set")]
    means = {}
    for family, names in FAMILIES.items():
        by_method = table[table.index.isin(names, level="set")].groupby("method", sort=False)
        means[family] = by_method.mean()[by_method.size() == len(names)]
    return pd.concat([table.sort_index(), pd.concat(means, names=["set"])])


def proportions(runner: Runner) -> pd.DataFrame:
    """Learn from label proportions, which only the paper's model takes."""
    rows = {
        (name, method): learn_from_proportions(runner, name, method, partial(new_model, method))
        for name in (["vote"] if runner.quick else ["heart", "vote"])
        for method in ("laplace", "default")
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "method"])


def steadiness(runner: Runner) -> pd.DataFrame:
    """Compare two seeds on held-out instances, and score the refits on shuffled labels."""

    def correlation(name: str, method: str) -> float:
        data = read_bag_set(name)
        train, test = data.select(data.folds != 0), data.select(data.folds == 0)
        models = (new_model(method).set_params(random_state=seed) for seed in (1, 2))
        found = (
            one.fit(train.bags, train.labels).predict_instance_proba(test.bags) for one in models
        )
        return float(np.corrcoef([np.concatenate(one) for one in found])[0, 1])

    def shuffled_auc(method: str, seed: int) -> float:
        data = read_bag_set("musk1")
        labels = np.random.default_rng(seed).permutation(data.labels)
        # Chains have the refits, and so the scores, of their model's Laplace fit.
        return new_model(method).fit(data.bags, labels).summary().attrs["left-out AUC"]

    rows = {
        f"correlation, {name}, {method}": runner.step(
            f"bags/{name}-{method}-seeds", partial(correlation, name, method)
        )
        for name in (["musk1"] if runner.quick else ["birds", "rsna_ich"])
        for method in ("default", "laplace")
    }
    for method in "laplace", "paper_laplace":
        aucs = [
            runner.step(f"bags/shuffled-{method}-{seed}", partial(shuffled_auc, method, seed))
            for seed in range(1 if runner.quick else 20)
        ]
        rows[f"left-out AUC, shuffled musk1, {method}"] = float(np.mean(aucs))
    return pd.Series(rows, name="value").rename_axis("figure").to_frame()


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], help="for bags")
    parser.add_argument("--sets", nargs="+", help="for bags: these files of bags/, as musk1")
    parser.add_argument("--vgpmil", type=Path, help="a clone of manuelhaussmann/vgpmil")
    parts: dict[str, Callable[[Runner], pd.DataFrame]] = {
        "bags": lambda runner: bags(runner, methods, options.sets, options.vgpmil),
        "proportions": proportions,
        "steadiness": steadiness,
    }
    options = parse_with_parts(parser, parts, arguments, usual=["bags"])
    runner, methods = start(options), options.methods or ["default", "logistic"]
    for name in options.parts:
        runner.table(f"scoreboard_{name}", parts[name](runner))


if __name__ == "__main__":
    main()
