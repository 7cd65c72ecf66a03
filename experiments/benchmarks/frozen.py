"""Whether the paper's chains end in agreement, and whether frozen centres give honest intervals.

    python -m experiments.benchmarks.frozen [agreement] [coverage] [--sets NAME ...]

`agreement` makes one fit of two thirds of each set with `inference="gibbs"`, in a new process with
nothing compiled. With `--checkout DIR` that process runs another checkout.
"""

import json
import pickle
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from bkm_jax import BayesianKernelMachine, Constraints, Prior
from bkm_jax.posterior.mixing import r_hat_and_ess
from experiments.bag_tasks import read_bag_set
from experiments.benchmarks.fits import HERE, new_process
from experiments.benchmarks.measure import Result
from experiments.benchmarks.workload import all_folds_but_one, paper_sized_bags
from experiments.runner import Runner, make_parser, parse_with_parts, start

SETS = (
    *("musk1", "elephant", "birds", "musk2", "ucsb_breast", "news_alt_atheism", "colon_nuclei"),
    *("web1", "slides", "SIFT"),
)
_FIT = """
import json, pickle, sys, time, warnings
from pathlib import Path
from bkm_jax import BayesianKernelMachine
job, begin = Path(sys.argv[1]), time.perf_counter()
bags, y, held_out = pickle.loads(job.read_bytes())
with warnings.catch_warnings(record=True) as caught:
    model = BayesianKernelMachine(progress_bar=False, **json.loads(sys.argv[2])).fit(bags, y)
found = {"seconds": time.perf_counter() - begin, "warned": bool(caught)}
warnings.simplefilter("ignore")
found["frozen"] = "centres" in model.summary().attrs
predictions = model.decision_function(held_out), model.predict_draws(held_out)
job.write_bytes(pickle.dumps((found, *predictions)))
"""
# The simulations: the expected centres, and the typical δ². Few large centres mix worst.
REGIMES = {"6 centres": (6, 400.0), "40 centres": (40, 60.0)}
_BAGS, _SIZE, _WIDTH, _NEW = 60, 8, 1.0, 200


def fit_once(name: str, checkout: Path, inference: str) -> Result:
    """Return the time, the verdict and the held-out bags' AUC and diagnostics."""
    data = paper_sized_bags() if name == "SIFT" else all_folds_but_one(name)
    with TemporaryDirectory() as folder:
        (job := Path(folder, "job")).write_bytes(pickle.dumps(data[:3]))
        new_process(checkout, "-c", _FIT, job, json.dumps({"inference": inference}))
        found, log_odds, draws = pickle.loads(job.read_bytes())
    if name == "SIFT":
        labels = np.arange(len(log_odds)) < 50
    else:
        labels = (whole := read_bag_set(name)).labels[whole.folds == 0]
    r_hat, ess = r_hat_and_ess(draws)
    return found | {
        "draws": draws.shape[1],
        "auc": roc_auc_score(labels, log_odds),
        "share_agreeing": np.mean(~(r_hat >= 1.05)),
        "ess_a_second": np.median(ess) / found["seconds"],
    }


def simulate(regime: str, seed: int) -> tuple[BayesianKernelMachine, Any, Any, Any, np.ndarray]:
    """Return a model, bags and labels drawn from it, and new instances with their true f."""
    (count, delta2), rng, total = REGIMES[regime], np.random.default_rng(seed), _BAGS * _SIZE
    prior = Prior(a=10 * count, b=10 * (total - count), mu=20, nu=20 * delta2, epsilon=1.0)
    while True:
        points = rng.normal(size=(total + _NEW, 3))
        centres = points[:total][rng.random(total) < rng.beta(10 * count, 10 * (total - count))]
        columns = np.exp(-cdist(points, centres, "sqeuclidean") / _WIDTH)
        root = np.linalg.cholesky(columns[:total].T @ columns[:total] + np.eye(len(centres)))
        scale = (20 * delta2 / rng.chisquare(20)) ** 0.5
        f = columns @ np.linalg.solve(root.T, scale * rng.normal(size=len(centres)))
        f += prior.intercept_scale * rng.normal()
        labels = (f[:total] + rng.normal(size=total) > 0).reshape(_BAGS, _SIZE).any(axis=1)
        # Choosing by the labels alone leaves the posterior as it is.
        if 0.25 <= labels.mean() <= 0.75:
            break
    model = BayesianKernelMachine(
        Constraints(), kernel_width=_WIDTH, standardize=False, prior=prior, pooling="max"
    )
    bags = points[:total].reshape(_BAGS, _SIZE, -1)
    return model.set_params(progress_bar=False), bags, labels, points[total:], f[total:]


def forced_freezing() -> ExitStack:
    """Make fits freeze their centres at the first look, whether or not their chains agree."""
    stack = ExitStack()
    stack.enter_context(patch("bkm_jax.fit.paper.disagreeing", lambda table: table["r_hat"]))
    stack.enter_context(patch("bkm_jax.fit.paper.is_hopeless", lambda *_: True))
    return stack


def covered(regime: str, seed: int) -> Result:
    """Return the share of new instances inside their 90% intervals, and the intervals' width."""
    (model, bags, labels, new, truth), found = simulate(regime, seed), {}
    for stage, freezes in ("moving", False), ("frozen", True):
        with forced_freezing():
            fitted = model.set_params(freeze_centres=freezes).fit(bags, labels)._posterior
        # Φ is monotone, and f does not round to 0 or 1 as a probability may.
        draws = np.hstack([f for _, f in fitted.draws.responses(fitted.settings, new)])
        low, high = np.quantile(draws, [0.05, 0.95], axis=0)
        found[f"{stage}_coverage"] = np.mean((low <= truth) & (truth <= high))
        found[f"{stage}_width"] = np.mean(high - low)
    return found


def coverage(runner: Runner, count: int) -> pd.DataFrame:
    """Average `covered` over some simulated sets."""
    rows = {}
    for regime in REGIMES:
        steps = (partial(covered, regime, seed) for seed in range(count))
        table = pd.DataFrame(runner.step(f"frozen/{regime}/{n}", s) for n, s in enumerate(steps))
        rows[regime] = dict(table.mean()) | {"error": table["frozen_coverage"].sem()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("simulation")


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--checkout", type=Path, default=HERE)
    parser.add_argument("--inference", default="gibbs", help="laplace gives an AUC far sooner")
    parser.add_argument("--simulations", type=int, default=40)
    options = parse_with_parts(parser, ["agreement", "coverage"], arguments)
    runner = start(options)
    if "agreement" in options.parts:
        fit = f"{'here' if options.checkout == HERE else 'checkout'}, {options.inference}"
        for name in options.sets:
            row = fit_once(name, options.checkout, options.inference)
            table = pd.DataFrame(
                [row], pd.MultiIndex.from_tuples([(name, fit)], names=["set", "fit"])
            )
            runner.table("frozen_agreement", runner.with_earlier("frozen_agreement", table))
    if "coverage" in options.parts:
        runner.table("frozen_coverage", coverage(runner, options.simulations))


if __name__ == "__main__":
    main()
