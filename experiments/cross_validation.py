"""Held-out predictions on the sets of bags, for us and for the peers."""

import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

from bkm_jax import BayesianKernelMachine
from bkm_jax.posterior.mixing import r_hat_and_ess
from experiments.bag_tasks import NUM_FOLDS, bag_file, read_bag_set
from experiments.runner import Runner

PROPORTION_BAG_SIZE = 32
# How each figure on the chains is summed up over the folds: by the worst fold, or by all.
_AGREEMENT: dict[str, Any] = {"warned": np.sum, "ess": np.min, "share_agreeing": np.mean}


def cross_validate(
    runner: Runner, names: list[str], makers: dict[str, Callable[[], Any]]
) -> pd.DataFrame:
    """Score methods on the sets' stored folds, with the held-out predictions of all folds pooled.

    Each core runs one fit at a time.
    """
    context, cores = get_context("spawn"), sorted(os.sched_getaffinity(0))
    free = context.Queue()
    for core in cores:
        free.put(core)
    # The largest sets go first, so that the cores finish together.
    names = sorted(names, key=lambda name: -bag_file(name).stat().st_size)
    with ProcessPoolExecutor(len(cores), context, _keep_to_one_core, (free,)) as pool:
        jobs = {
            (name, method): [
                pool.submit(
                    runner.step,
                    f"bags/{name}-{method}-{fold}",
                    partial(_predict_fold, make, name, fold),
                )
                for fold in range(NUM_FOLDS)
            ]
            for name in names
            for method, make in makers.items()
        }
        rows = {key: _scores([job.result() for job in own]) for key, own in jobs.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["set", "method"])


def _keep_to_one_core(free: Any) -> None:
    from threadpoolctl import threadpool_limits

    os.sched_setaffinity(0, {free.get()})
    threadpool_limits(1)


def _scores(folds: list[dict[str, Any]]) -> dict[str, float]:
    labels, bags, truth, instances = (
        np.concatenate([fold[key] for fold in folds])
        for key in ("labels", "bags", "truth", "instances")
    )
    scores = {
        "auc": roc_auc_score(labels, bags),
        "log_loss": log_loss(labels, bags),
        "accuracy": np.mean((bags > 0.5) == labels),
        "seconds": np.mean([fold["seconds"] for fold in folds]),
    }
    if len(truth):
        scores["instance_ap"] = average_precision_score(truth, instances)
    if "warned" in folds[0]:
        scores |= {key: how([fold[key] for fold in folds]) for key, how in _AGREEMENT.items()}
    return scores


def _predict_fold(make: Callable[[], Any], name: str, fold: int) -> dict[str, Any]:
    data, model = read_bag_set(name), make()
    train, test = data.select(data.folds != fold), data.select(data.folds == fold)
    is_ours, begin = isinstance(model, BayesianKernelMachine), time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(train.bags, train.labels, **({"groups": train.groups} if is_ours else {}))
    result: dict[str, Any] = {"seconds": time.perf_counter() - begin, "labels": test.labels}
    truth = np.concatenate(test.instance_labels)
    instances = (
        np.concatenate(model.predict_instance_proba(test.bags)) if max(truth) >= 0 else truth
    )
    result |= {"truth": truth[truth >= 0], "instances": instances[truth >= 0]}
    result["bags"] = model.predict_proba(test.bags)[:, 1]
    has_chains = is_ours and model.inference != "laplace"
    return result | (agreement(model, test.bags, caught) if has_chains else {})


def agreement(model: Any, bags: list[np.ndarray], caught: list[Any]) -> dict[str, float]:
    """Say whether a fit warned, its ESS, and the share of `bags` with an R-hat under 1.05."""
    with warnings.catch_warnings(action="ignore"):
        ess = model.summary()["ess_bulk"]["bag_probability"]
    agreeing = np.mean(r_hat_and_ess(model.predict_draws(bags[:256]))[0] < 1.05)
    return dict(zip(_AGREEMENT, map(float, (bool(caught), ess, agreeing)), strict=True))


def learn_from_proportions(runner: Runner, name: str, method: str, make: Callable[[], Any]) -> dict:
    """Score held-out instances after training on random bags: five folds, five seeds."""
    data = read_bag_set(name, num_folds=5)
    features, folds = np.concatenate(data.bags), data.folds

    def accuracy(seed: int, fold: int) -> float:
        rows = np.random.default_rng([seed, fold]).permutation(np.flatnonzero(folds != fold))
        members = np.split(rows, range(PROPORTION_BAG_SIZE, len(rows), PROPORTION_BAG_SIZE))
        model = make().set_params(random_state=seed)
        model.fit(
            [features[m] for m in members], proportions=[data.labels[m].mean() for m in members]
        )
        [found] = model.predict_instance_proba([features[folds == fold]])
        return float(np.mean((found > 0.5) == data.labels[folds == fold]))

    runs = np.ndindex((1, 1) if runner.quick else (5, 5))
    scores = [
        runner.step(f"bags/{name}-{method}-{s}-{f}", partial(accuracy, s, f)) for s, f in runs
    ]
    return {"instance_accuracy": np.mean(scores)}
