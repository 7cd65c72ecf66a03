"""Fig. 11: image ROC curves of Harris-Laplace and of all three detectors, for cars and bicycles.

python -m experiments.paper.fig11 [--quick]
"""

import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import auc, roc_curve

from experiments.recognizers import Trial
from experiments.runner import make_parser, start


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    figure, areas = Figure(figsize=(9, 4), layout="constrained"), {}
    for task, ax in zip(("graz_cars", "graz_bikes"), figure.subplots(1, 2), strict=True):
        for method, style in ("harris_laplace", "-"), ("combo", ":"):
            trial = Trial(runner, task, method)
            false_rate, true_rate, _ = roc_curve(trial.test.labels, trial.result["scores"])
            areas[task, method] = auc(false_rate, true_rate)
            [line] = ax.plot(false_rate, true_rate, style, label=method)
            accuracy = trial.result["accuracy"]
            ax.plot(1 - accuracy, accuracy, "o", color=line.get_color())
        ax.set(title=task, xlabel="false positive rate", ylabel="true positive rate")
        ax.legend(loc="lower right")
    runner.table("fig11", pd.Series(areas).rename_axis(["task", "method"]).to_frame("auc"))
    runner.figure("fig11", figure)


if __name__ == "__main__":
    main()
