"""Fig. 19: pixel ROC curves with and without the CRF.

    python -m experiments.paper.fig19 [--quick]

The paper's two panels, under its settings.
"""

import pandas as pd
from matplotlib.figure import Figure

from experiments.recognizers import FIELDS, Trial
from experiments.runner import make_parser, start

PANELS = ("graz_bikes", "kadir_brady"), ("graz_cars", "harris_laplace")


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    figure, rows = Figure(figsize=(9, 3.8), layout="constrained"), {}
    axes = figure.subplots(1, 2)
    for (task, method), ax in zip(PANELS[: 1 if runner.quick else None], axes, strict=False):
        trial = Trial(runner, task, method)
        for field in FIELDS[:3]:
            curve = trial.pixels(field)
            rows[task, method, field] = curve.auc, curve.precision_at_equal_error
            ax.plot(curve.false_positive_rate, curve.true_positive_rate, label=field)
        ax.set(title=f"{task}, {method}", xlabel="false positive rate", ylabel="true positive rate")
        ax.legend(loc="lower right")
    index = pd.MultiIndex.from_tuples(rows, names=["task", "method", "field"])
    runner.table("fig19", pd.DataFrame(rows.values(), index, ["auc", "precision_at_equal_error"]))
    runner.figure("fig19", figure)


if __name__ == "__main__":
    main()
