"""The time of each public call and command, on a small and a large made-up input.

    python -m experiments.benchmarks.surface [--checkout DIR] [--sizes small large]

Each checkout is timed in processes of its own, and `--checkout` adds another one for comparison.
A command's time includes its imports. Models have no arguments but where a name says so.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, run
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd
from PIL import Image

# For each size: training bags, new bags, instances a bag, and the width of a photograph.
SIZES = {"small": (60, 20, 16, 320), "large": (160, 600, 144, 3200)}
NUM_FEATURES = 48


def write_inputs(folder: Path, size: str) -> None:
    """Write a table to train on, a new table, a slide of all its rows, and photographs."""
    from bkm_jax.cli.demo import compose_scenes

    num_train, num_new, bag_size, width = SIZES[size]
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(6, NUM_FEATURES))
    for name, count in ("train", num_train), ("new", num_new):
        latent, labels = rng.normal(size=(count, bag_size, 6)), np.arange(count) % 2
        latent[1::2, : bag_size // 8, :2] += 2
        features = (latent @ mixing).reshape(-1, NUM_FEATURES)
        features += rng.normal(size=features.shape)
        table = pd.DataFrame(features).add_prefix("f")
        table = table.assign(bag=table.index // bag_size, label=np.repeat(labels, bag_size))
        table.to_csv(folder / f"{name}.csv", index=False, float_format="%.4f")
    with h5py.File(folder / "slide.h5", "w") as file:
        file["features"] = features.astype(np.float32)
        file["coords"] = 256 * np.column_stack(np.divmod(np.arange(len(features)), bag_size))
    scenes, has_face, _ = compose_scenes(40, range(60), 0)
    for index, (scene, label) in enumerate(zip(scenes, has_face, strict=True)):
        (place := folder / "photos" / ("yes" if label else "no")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene).save(place / f"{index}.png")
    Image.fromarray(scenes[1]).resize((width, width * 3 // 4)).save(folder / "photo.jpg")


def best_time(call: Callable[[], object]) -> float:
    """Return the least of up to five times, in about two seconds if the call is that quick."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 2:
        begin = time.perf_counter()
        call()
        times.append(time.perf_counter() - begin)
    return min(times)


def measure(folder: Path) -> dict[str, float]:
    """Time the library that is in the working directory."""
    sys.path[0] = str(Path.cwd())
    warnings.simplefilter("ignore")
    from bkm_jax import BayesianKernelMachine, load, read_bags

    def python(*arguments: object) -> None:
        run([sys.executable, *map(str, arguments)], check=True, stdout=DEVNULL, stderr=DEVNULL)

    def bkm(*arguments: object) -> Callable[[], None]:
        return lambda: python("-m", "bkm_jax", *arguments)

    train_file, new_file, saved = folder / "train.csv", folder / "new.csv", folder / "model.bkm"
    recognizer, output = folder / "recognizer.bkm", ("-o", folder / "output.csv")
    train, new, laplace = read_bags(train_file), read_bags(new_file), ("--inference", "laplace")
    model = BayesianKernelMachine(progress_bar=False)
    calls: dict[str, Callable[[], object]] = {
        "import jax": lambda: python("-c", "import jax"),
        "import the estimator": lambda: python("-c", "from bkm_jax import BayesianKernelMachine"),
        "read_bags": lambda: read_bags(new_file),
        "fit": lambda: model.fit(train),
        "predict_proba": lambda: model.predict_proba(new),
        "predict_instance_proba": lambda: model.predict_instance_proba(new),
        "predict_interval": lambda: model.predict_interval(new),
        "predict_interval of shares": lambda: model.predict_interval(new, of="share"),
        "predict_draws": lambda: model.predict_draws(new),
        "explain": lambda: model.explain(new),
        "suggest_labels": model.suggest_labels,
        "summary": model.summary,
        "save": lambda: model.save(saved),
        "load": lambda: load(saved),
        "bkm fit, Laplace": bkm("fit", train_file, *laplace, "-o", folder / "quick.bkm"),
        "bkm predict": bkm("predict", saved, new_file, *output),
        "bkm explain": bkm("explain", saved, new_file, *output),
        "bkm summary": bkm("summary", saved),
        "bkm heatmap": bkm("heatmap", saved, folder / "slide.h5", "-o", folder / "maps"),
        "bkm evaluate, Laplace": bkm("evaluate", train_file, *laplace),
        "bkm fit of photographs, Laplace": bkm(
            "fit", folder / "photos", *laplace, "-o", recognizer
        ),
        "bkm localize": bkm("localize", recognizer, folder / "photo.jpg", "-o", folder / "found"),
    }
    return {name: best_time(call) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkout", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options, script = parser.parse_args(), Path(__file__).resolve()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    from experiments.runner import Runner

    roots, times = {"here": script.parents[2], "checkout": options.checkout}, {}
    for size in options.sizes:
        for name, root in roots.items() if options.checkout else [("here", roots["here"])]:
            with TemporaryDirectory() as folder:
                write_inputs(Path(folder), size)
                command = [sys.executable, str(script), "--measure", folder]
                child = run(command, cwd=root, check=True, stdout=PIPE)
            times[f"{size}, {name}"] = json.loads(child.stdout)
    Runner().table("surface", pd.DataFrame(times).rename_axis("seconds"))


if __name__ == "__main__":
    main()
