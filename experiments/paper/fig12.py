"""Fig. 12: precision of the regions called car, against how many are found an image.

python -m experiments.paper.fig12 [--quick]
"""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bkm_jax.vision.images import load_mask
from bkm_jax.vision.metrics import region_precision_recall
from bkm_jax.vision.sift_features import DETECTORS
from experiments.recognizers import Trial
from experiments.runner import make_parser, start

FOUND = (1, 2, 5, 10)


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    figure, rows = Figure(figsize=(6, 4), layout="constrained"), {}
    ax = figure.subplots()
    for method in DETECTORS:
        trial = Trial(runner, "graz_cars", method)
        images, masks = trial.test.annotated()
        regions, probabilities = zip(*trial.recognizer.predict_regions(images), strict=True)
        precision, recall = region_precision_recall(regions, probabilities, map(load_mask, masks))
        ax.plot(recall, precision, label=method)
        at = np.interp(FOUND, recall, precision, right=np.nan)
        rows[method] = dict(zip(FOUND, at, strict=True)) | {"all": precision[-1]}
    ax.set(xlabel="car regions found an image", ylabel="precision", ylim=(0, 1))
    ax.legend()
    runner.table("fig12", pd.DataFrame.from_dict(rows, orient="index").rename_axis("method"))
    runner.figure("fig12", figure)


if __name__ == "__main__":
    main()
