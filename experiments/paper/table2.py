"""Table 2: accuracy at equal error on the nine image tasks, with the training times.

    python -m experiments.paper.table2 [METHOD ...] [--quick]

Training uses no masks, and one chain of 300 sweeps.
"""

import pandas as pd

from experiments.image_tasks import CALTECH_UIUC, GRAZ, TASKS
from experiments.recognizers import Trial
from experiments.runner import make_parser, parse_with_parts, start

# As printed. The last three rows are for Graz-01's bicycles and people, and the INRIA cars.
PRINTED = pd.DataFrame(
    [
        [0.985, 0.993, 0.938, 0.998, 0.955],
        [0.988, 0.998, 0.983, 1.000, 0.990],
        [0.960, 0.980, 0.930, 0.990, 0.940],
        [0.995, 0.990, 0.975, 0.998, 0.980],
        [0.958, 0.875, 0.964, 0.969, 0.928],
        [0.972, 0.935, 0.963, 0.963, 0.871],
        [0.920, 0.880, 0.840, 0.900, 0.860],
        [0.800, 0.740, 0.840, 0.820, 0.780],
        [0.966, 0.897, 0.897, 0.931, 0.793],
    ],
    index=TASKS,
    columns=["harris_laplace", "kadir_brady", "log", "combo", "translation"],
)
METHODS = tuple(PRINTED)


def main(arguments: list[str] | None = None) -> None:
    options = parse_with_parts(make_parser(__doc__), METHODS, arguments)
    runner = start(options)
    tasks = GRAZ[:1] if runner.quick else TASKS
    results = {(t, m): Trial(runner, t, m).result for m in options.parts for t in tasks}
    table = pd.DataFrame.from_dict(results, orient="index").rename_axis(["task", "method"])

    accuracy = pd.DataFrame(index=pd.Index(tasks, name="task"))
    for method in options.parts:
        accuracy[method] = table["accuracy"].xs(method, level="method")
        accuracy[f"{method} (paper)"] = PRINTED[method]
    accuracy.loc["Caltech and UIUC"] = accuracy.reindex(CALTECH_UIUC).mean()
    for task in tasks if "combo" in options.parts else ():
        by_mean = Trial(runner, task, "combo").accuracy_by_mean()
        table.loc[(task, "combo"), "accuracy_by_mean"] = by_mean
    # Some columns alone are printed, but do not replace the whole table.
    is_whole = set(options.parts) == set(METHODS)
    runner.table("table2", accuracy, save=is_whole)
    runner.table("table2_fits", table.drop(columns="scores"), save=is_whole)


if __name__ == "__main__":
    main()
