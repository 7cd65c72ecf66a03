"""The time of whole fits with no arguments, beside peers in the same run.

    python -m experiments.benchmarks.fits [release] [predict] [rates] --release DIR --sketch FILE

`release` and `predict` compare with another checkout, each time in a new process with nothing
compiled. `rates` gives effective samples a second beside NumPyro's NUTS, and beside a plain
sampler of a like model: a file with `fit_predict(x, sizes, y, is_test, binary, covariates, draws)`.
"""

import argparse
import json
import os
import pickle
import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.stats import gmean

import bkm_jax
from bkm_jax.posterior.mixing import r_hat_and_ess
from experiments.bag_tasks import read_bag_set
from experiments.benchmarks.measure import Result, report, seconds
from experiments.benchmarks.workload import all_folds_but_one
from experiments.peers import pooled_nuts
from experiments.runner import parse_with_parts

HERE = Path(bkm_jax.__file__).parents[1]
_FIT = """
import json, pickle, sys, warnings
from bkm_jax import BayesianKernelMachine
warnings.simplefilter("ignore")
bags, y = pickle.load(open(sys.argv[1], "rb"))
model = BayesianKernelMachine(progress_bar=False, **json.loads(sys.argv[2])).fit(bags, y)
if sys.argv[3:]:
    model.save(sys.argv[3])
"""
# The plain sampler keeps so many draws a chain, and NUTS so many after as long a warm-up.
_SKETCH_DRAWS, _NUTS_DRAWS = 200, 150


def new_process(checkout: Path, *arguments: object) -> float:
    """Time a new Python process in a checkout, with an empty cache of compiled code."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    with TemporaryDirectory() as cache:
        begin, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        subprocess.run(
            command, cwd=checkout, env=environment | {"XDG_CACHE_HOME": cache}, check=True
        )
        return time.perf_counter() - begin


def release(checkout: Path, names: list[str]) -> Result:
    """Time whole processes that import, read and fit, here and in `checkout`."""
    result: Result = {}
    for label, settings in ("default", {}), ("laplace", {"inference": "laplace"}):
        rows = {}
        for name in names:
            with TemporaryDirectory() as folder:
                (job := Path(folder, "job")).write_bytes(pickle.dumps(all_folds_but_one(name)[:2]))
                theirs, ours = (
                    new_process(root, "-c", _FIT, job, json.dumps(settings))
                    for root in (checkout, HERE)
                )
            rows[name] = {"checkout": theirs, "here": ours, "speed_up": theirs / ours}
            print(label, name, rows[name], flush=True)
        result[label] = rows | {"speed_up": gmean([row["speed_up"] for row in rows.values()])}
    return result


def predict(checkout: Path) -> Result:
    """Save a default model of all of musk1 in each checkout, and time `bkm predict` with it."""
    data, result = read_bag_set("musk1"), {}
    table = pd.DataFrame(np.concatenate(data.bags)).add_prefix("x")
    owners = np.repeat(np.arange(len(data.bags)), [len(bag) for bag in data.bags])
    with TemporaryDirectory() as folder:
        job, bags, scores = (Path(folder, name) for name in ("job", "bags.csv", "scores.csv"))
        job.write_bytes(pickle.dumps((data.bags, data.labels)))
        pd.concat([pd.Series(owners, name="bag"), table], axis=1).to_csv(bags, index=False)
        roots = {Path(folder, "checkout.bkm"): checkout, Path(folder, "here.bkm"): HERE}
        for model, root in roots.items():
            new_process(root, "-c", _FIT, job, "{}", model)
        command = "-m", "bkm_jax", "predict"
        rounds = [
            [
                new_process(root, *command, model, bags, "-o", scores)
                for model, root in roots.items()
            ]
            for _ in range(5)
        ]
        for model, elapsed in zip(roots, np.median(rounds, axis=0), strict=True):
            result[model.stem] = {"megabytes": model.stat().st_size / 1e6, "seconds": elapsed}
    return result


def rates(sketch: Path | None, names: list[str]) -> Result:
    """Give the median ESS of held-out bags' scores, for each second of a fit that is compiled."""

    def rate(sample: partial) -> float:
        kept: list[np.ndarray] = []
        elapsed = seconds(lambda: kept.append(sample()))
        return float(np.median(r_hat_and_ess(kept[0][..., :100])[1]) / elapsed)

    def ours(num_samples: int | None) -> np.ndarray:
        model = bkm_jax.BayesianKernelMachine(num_samples=num_samples, progress_bar=False)
        return model.fit(train.bags, train.labels).predict_draws(test.bags[:100])

    def plain(num_draws: int) -> np.ndarray:
        sizes, labels = np.array([len(bag) for bag in data.bags]), data.labels.astype(float)
        arrays = np.concatenate(data.bags).astype(np.float32), sizes, labels, data.folds == 0
        return peer["fit_predict"](*arrays, peer["binary"], np.zeros((len(sizes), 0)), num_draws)[0]

    peer, result = runpy.run_path(str(sketch)) if sketch else {}, {}
    for name in names:
        data = read_bag_set(name)
        train, test = data.select(data.folds != 0), data.select(data.folds == 0)
        ours(4)
        found = {"here": rate(partial(ours, None))}
        if peer:
            plain(_SKETCH_DRAWS)
            found["sketch"] = rate(partial(plain, _SKETCH_DRAWS))
        draws, elapsed = pooled_nuts.sample(train.bags, train.labels, test.bags[:100], _NUTS_DRAWS)
        result[name] = found | {"nuts": np.median(r_hat_and_ess(draws)[1]) / elapsed}
        print(name, result[name], flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--release", type=Path, help="another checkout")
    parser.add_argument("--sketch", type=Path)
    parser.add_argument("--sets", nargs="+")
    options = parse_with_parts(parser, ("release", "predict", "rates"))
    if {"release", "predict"} & set(options.parts) and not options.release:
        parser.error("release and predict need --release.")
    if "release" in options.parts:
        names = options.sets or ["musk2", "birds", "colon_nuclei", "tcga_brca", "slides"]
        report("fits_release", release(options.release, names))
    if "predict" in options.parts:
        report("fits_predict", predict(options.release))
    if "rates" in options.parts:
        report(
            "fits_rates", rates(options.sketch, options.sets or ["birds", "elephant", "tcga_brca"])
        )


if __name__ == "__main__":
    main()
