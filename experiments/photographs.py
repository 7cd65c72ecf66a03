"""The recognizer with its defaults on the ten image tasks: labels, pixels, boxes and time.

    python -m experiments.photographs [dinov2] [sift] [--inference gibbs] [--tasks ...] [--quick]

Only the last column of pixel precision uses masks in training.
"""

import pandas as pd

from experiments.image_tasks import TASKS
from experiments.recognizers import Trial
from experiments.runner import make_parser, parse_with_parts, start

METHODS = {"dinov2": "dinov2", "sift": "default"}
ALL_TASKS = ("cows", *TASKS)
# The boxes of the others are missing, or mostly cover the whole image.
_BOXED = ("airplanes", "cars_side", "faces")


def measure(trial: Trial) -> dict[str, float]:
    """Return one row of the table."""
    row = {
        "accuracy": trial.result["accuracy"],
        "fit_cpu_seconds": trial.result["cpu_seconds"],
        "extraction_cpu_seconds": trial.extraction_seconds(),
        "grown": trial.recognizer.localizer_ is not None,
    }
    if (has_masks := any(trial.test.masks)) or trial.task in _BOXED:
        row["corloc"] = trial.corloc()
    for field in ("regions alone", "default CRF", "learned CRF") if has_masks else ():
        row[field] = trial.pixels(field).precision_at_equal_error
    return row


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--inference", choices=["laplace", "auto", "gibbs"], default="laplace")
    parser.add_argument("--tasks", nargs="+", choices=ALL_TASKS, default=ALL_TASKS)
    options = parse_with_parts(parser, METHODS, arguments)
    runner, inference = start(options), options.inference
    for features in options.parts:
        for task in ["graz_bikes"] if runner.quick else options.tasks:
            row = measure(Trial(runner, task, METHODS[features], inference=inference))
            key = pd.MultiIndex.from_tuples(
                [(task, features, inference)], names=["task", "features", "inference"]
            )
            table = runner.with_earlier("photographs", pd.DataFrame(row, key))
            runner.table("photographs", table.sort_index())


if __name__ == "__main__":
    main()
