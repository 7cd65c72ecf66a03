"""The time of whole fits with no arguments, beside peers in the same run.

    python -m experiments.benchmarks.search [sketch] [growth] [release] --sketch FILE --release DIR

`sketch` times `inference="laplace"` against a plain NumPy search at the modes: a file with a
function `fit_predict(x, starts, y, new, new_starts)`. `release` times the default fit against that
of another checkout, each in a new process.
"""

import argparse
import json
import os
import pickle
import runpy
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import bkm_jax
from bkm_jax.model.products import one_blas_thread
from experiments.benchmarks.measure import Result, report, seconds
from experiments.benchmarks.workload import BAG_SIZE, all_folds_but_one, synthetic_bags
from experiments.runner import parse_with_parts

# Only the first fit in a process includes compiling.
_TIMER = """
import json, pickle, sys, time, warnings
from bkm_jax import BayesianKernelMachine
warnings.simplefilter("ignore")
bags, y = pickle.load(open(sys.argv[1], "rb"))
times = []
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    BayesianKernelMachine(progress_bar=False).fit(bags, y)
    times.append(time.perf_counter() - start)
print(json.dumps(times))
"""


def _laplace(bags: list[np.ndarray], y: np.ndarray) -> None:
    model = bkm_jax.BayesianKernelMachine(inference="laplace", progress_bar=False)
    model.fit(bags, y).predict_proba(bags[:1])


def _medians(*jobs: Callable[[], object]) -> list[float]:
    """Time the jobs in turn, three times over, so that a busy spell falls on all alike."""
    return np.median([[seconds(job) for job in jobs] for _ in range(3)], axis=0).tolist()


def sketch(path: Path) -> Result:
    """Fit on all folds but one, and predict one bag."""
    fit_predict, result = runpy.run_path(str(path))["fit_predict"], {}

    def peer(*arrays: np.ndarray) -> None:
        # Its many small factorisations are quicker on one thread than on several.
        with one_blas_thread():
            fit_predict(*arrays)

    for name in "birds", "slides":
        bags, y, *_ = all_folds_but_one(name)
        starts = np.cumsum([0, *map(len, bags[:-1])])
        arrays = np.concatenate(bags), starts, y.astype(int), bags[0], starts[:1]
        theirs, ours = _medians(partial(peer, *arrays), partial(_laplace, bags, y))
        result[name] = {"seconds": ours, "sketch_seconds": theirs, "ratio": ours / theirs}
    return result


def growth() -> Result:
    """Fit with `inference="laplace"` on more and more synthetic bags."""
    sizes = 12_000, 40_000, 120_000
    times = _medians(*(partial(_laplace, *synthetic_bags(n // BAG_SIZE)) for n in sizes))
    return dict(zip(map(str, sizes), times, strict=True))


def release(checkout: Path, names: list[str]) -> Result:
    """Time default fits here and in `checkout`: with no cache, again, and in a new process."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}

    def fit(root: Path, count: int) -> list[float]:
        command = [sys.executable, "-c", _TIMER, str(job), str(count)]
        return json.loads(subprocess.check_output(command, cwd=root, env=environment))

    result: Result = {}
    for name in names:
        with TemporaryDirectory() as folder:
            environment["XDG_CACHE_HOME"], job = folder, Path(folder, "job.pickle")
            job.write_bytes(pickle.dumps(all_folds_but_one(name)[:2]))
            here = Path(bkm_jax.__file__).parents[1]
            times = *fit(checkout, 2), *fit(here, 2), *fit(here, 1)
        labels = "checkout_first", "checkout_second", "first", "second", "next_process"
        result[name] = dict(zip(labels, times, strict=True))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sketch", type=Path)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--sets", nargs="+", default=["musk1", "elephant", "rsna_ich", "birds"])
    options = parse_with_parts(parser, ("sketch", "growth", "release"))
    for name, peer in ("sketch", sketch), ("release", partial(release, names=options.sets)):
        if name in options.parts and (path := getattr(options, name)):
            report(f"search_{name}", peer(path))
        elif name in options.parts:
            print(f"Leaving out {name}: give --{name}.")
    if "growth" in options.parts:
        report("search_growth", growth())


if __name__ == "__main__":
    main()
