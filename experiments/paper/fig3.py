"""Fig. 3: nine points in three images, under three kinds of supervision.

    python -m experiments.paper.fig3 [--quick]

The paper gives the labels but not the coordinates. As there, the first image has no car, the
seventh and eighth points stand apart, and the fifth is a car that looks like background.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bkm_jax import BayesianKernelMachine, Constraints, GroupStatistics, Prior
from bkm_jax.plots import plot_decision_surface
from experiments.runner import Runner, make_parser, start

BAGS = np.array(
    [
        [[0.10, 0.35], [0.30, 0.10], [0.55, 0.45]],
        [[0.15, 0.15], [0.70, 0.75], [0.85, 0.30]],
        [[1.15, 1.25], [1.35, 1.05], [0.35, 0.55]],
    ]
)
TRUTH = np.array([[0, 0, 0], [0, 1, 0], [1, 1, 0]])
SUPERVISION: dict[str, tuple[Any, Any]] = {
    "full labels": (Constraints(), TRUTH),
    "constraints": (Constraints(min_positive=1), None),
    "group statistics": (GroupStatistics(fraction=0.5, confidence=1), None),
}


def fit(runner: Runner, name: str) -> BayesianKernelMachine:
    supervision, known = SUPERVISION[name]
    # Three centres expected, and σ = 1/4, as in §2. Nine points need a proper prior on δ².
    prior = Prior(a=3, b=6, mu=6, nu=60, epsilon=0.1)
    model = BayesianKernelMachine.paper(
        supervision=supervision, kernel_width=0.25, standardize=False, prior=prior, num_active=None
    )
    model.set_params(progress_bar=False, **runner.chain(4100))
    return model.fit(BAGS, TRUTH.any(axis=1), instance_labels=known)


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    table = pd.DataFrame({"truth": TRUTH.ravel()}, index=pd.RangeIndex(1, 10, name="point"))
    for name, ax in zip(SUPERVISION, figure.subplots(1, 3), strict=True):
        model = runner.step(f"fig3/{name}", partial(fit, runner, name))
        table[name] = np.concatenate(model.predict_instance_proba(BAGS))
        plot_decision_surface(model, list(BAGS.reshape(9, 1, 2)), TRUTH.ravel(), ax=ax).set_title(
            name
        )
        ax.get_legend().set_title("true label")
        for number, point in enumerate(BAGS.reshape(9, 2), start=1):
            ax.annotate(str(number), point, xytext=(4, 4), textcoords="offset points")
    runner.table("fig3", table)
    runner.figure("fig3", figure)


if __name__ == "__main__":
    main()
