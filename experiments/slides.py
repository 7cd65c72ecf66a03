"""A folder of slides: a held-out slide's heat map, and the cost of a larger cohort.

    python -m experiments.slides FOLDER [picture] [scale]

FOLDER has `features/*.h5` and `labels.csv`. The patches' true labels come from the set
`slides`, in the same order. `scale` writes ten noisy copies of the cohort to a temporary folder.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bkm_jax import BayesianKernelMachine, read_bags
from bkm_jax.cli.main import main as bkm
from bkm_jax.patches import PatchMap
from experiments.bag_tasks import read_bag_set
from experiments.benchmarks.measure import Result, alone, peak_gb
from experiments.runner import Runner, make_parser, parse_with_parts, start

# In units of each feature's standard deviation within its slide.
_NOISE = 0.1


def picture(runner: Runner, folder: Path) -> None:
    """Draw the first positive slide from a model of the other patients."""
    slides, truth = read_bags(folder, labels="labels.csv"), read_bag_set("slides").instance_labels
    model = BayesianKernelMachine(inference="laplace", progress_bar=False)
    at = next(number for number, known in enumerate(truth) if known.any())
    assert slides.groups is not None and slides.coords is not None
    patches = PatchMap.of(model.fit(slides[slides.groups != slides.groups[at]]), slides[[at]])
    figure = Figure((12, 4), layout="constrained")
    for ax, uncertainty in zip(figure.subplots(1, 2), (False, True), strict=True):
        patches.draw(ax, uncertainty)
        ax.plot(*patches.outlines()[truth[at] == 1].T, color="white", linewidth=0.4)
    runner.figure("heatmap", figure)


def scale(runner: Runner, folder: Path) -> pd.DataFrame:
    """Run `bkm fit` under both kinds of inference, and `bkm predict`, each in its own process."""
    rows = {}
    with TemporaryDirectory() as scratch:
        large = write_copies(folder, Path(scratch, "cohort"), 2 if runner.quick else 10)
        for cohort in folder, large:
            model, count = Path(scratch, "model.bkm"), len(read_bags(cohort))
            fit = "fit", cohort, "--labels", "labels.csv", "-q", "-o", model, "--inference"
            commands: dict[str, tuple[object, ...]] = {
                f"fit, {kind}": (*fit, kind) for kind in ("laplace", "auto")
            }
            commands["predict"] = "predict", model, cohort, "--instances", "-o", f"{model}.csv"
            for name, command in commands.items():
                rows[name, count] = alone(_measured, *map(str, command))
                print(name, count, rows[name, count], flush=True)
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["command", "slides"])


def write_copies(folder: Path, target: Path, count: int) -> Path:
    """Write `count` noisy copies of each slide, with patients of their own."""
    slides, rng = read_bags(folder, labels="labels.csv"), np.random.default_rng(0)
    (target / "features").mkdir(parents=True)
    rows = []
    assert slides.groups is not None and slides.coords is not None
    for at, features in enumerate(slides):
        spread = _NOISE * features.std(axis=0)
        for copy in range(count):
            name, patient = f"{slides.ids[at]}_{copy}", f"{slides.groups[at]}_{copy}"
            with h5py.File(target / "features" / f"{name}.h5", "w") as file:
                file["features"] = features + spread * rng.standard_normal(features.shape, "f4")
                file["coords"] = slides.coords[at]
            rows.append({"case_id": patient, "slide_id": name, "label": slides.labels[at]})
    pd.DataFrame(rows).to_csv(target / "labels.csv", index=False)
    return target


def _measured(*arguments: str) -> Result:
    begin = time.perf_counter()
    try:
        bkm(arguments)
    except SystemExit as end:
        if end.code:
            raise
    return {"seconds": time.perf_counter() - begin, "peak_gb": peak_gb()}


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    options = parse_with_parts(parser, ["picture", "scale"], arguments)
    runner = start(options)
    if "picture" in options.parts:
        picture(runner, options.folder)
    if "scale" in options.parts:
        runner.table("slides_scale", scale(runner, options.folder))


if __name__ == "__main__":
    main()
