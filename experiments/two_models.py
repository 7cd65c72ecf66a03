"""The manual's picture of both models on the same bags: `python -m experiments.two_models`."""

import numpy as np
from matplotlib.figure import Figure

from bkm_jax import BayesianKernelMachine, Constraints
from bkm_jax.plots import plot_decision_surface
from experiments.runner import make_parser, start


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    bags = rng.normal(size=(40, 8, 2))
    bags[1::2, :2] = rng.normal([2.2, 1.6], 0.5, (20, 2, 2))
    figure = Figure((11, 4), layout="constrained")
    models: dict[str, Constraints | str] = {
        "The pooled model": "auto",
        "The paper's model": Constraints(min_positive=2),
    }
    for ax, (title, supervision) in zip(figure.subplots(1, 2), models.items(), strict=True):
        model = BayesianKernelMachine(supervision, inference="laplace" if runner.quick else "auto")
        plot_decision_surface(model.fit(bags, y), bags, y, ax=ax).set_title(title)
    runner.figure("two_models", figure)


if __name__ == "__main__":
    main()
