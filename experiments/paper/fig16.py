"""Fig. 16: region ROC curves as more regions on cars are known to be so.

    python -m experiments.paper.fig16 [--quick]

Harris-Laplace regions of the Graz cars. The curves cover the images that have a mask.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import auc, roc_curve

from bkm_jax import Constraints, GroupStatistics
from bkm_jax.model.supervision import Supervision
from bkm_jax.vision.extraction import Extraction
from bkm_jax.vision.region_labels import capped_constraints, region_labels
from experiments.recognizers import paper_features, paper_model, splits
from experiments.runner import Runner, make_parser, start

SUPERVISION: dict[str, Supervision] = {
    "constraints": Constraints(min_positive=15),
    "group statistics": GroupStatistics(fraction=0.3, confidence=400),
}
KNOWN_SHARES = (0.0, 0.1, 1.0)


class Bags(NamedTuple):
    descriptors: list[np.ndarray]
    labels: np.ndarray
    truth: list[np.ndarray]
    """Each region's label by the masks, and NaN in a positive image without one."""

    def roc(self, probabilities: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(self.labels)
        truth, found = (np.concatenate([a[i] for i in rows]) for a in (self.truth, probabilities))
        return roc_curve(truth[np.isfinite(truth)], found[np.isfinite(truth)])[:2]


def read_bags(runner: Runner) -> list[Bags]:
    """Return the train and the test images as bags."""
    extraction, features = (
        Extraction(cache_dir=runner.features),
        paper_features(runner, "harris_laplace"),
    )
    parts = []
    extractors = extraction.fit_extract, extraction.extract
    for split, extract in zip(splits(runner, "graz_cars"), extractors, strict=True):
        regions, descriptors = zip(*extract(features, split.images), strict=True)
        positive = split.labels == 1
        truth = region_labels(split.images, regions, positive, split.masks, split.all_object)
        parts.append(Bags(list(descriptors), split.labels, truth))
    return parts


def curves(runner: Runner, train: Bags, test: Bags, name: str, share: float) -> dict[str, tuple]:
    """Reveal a share of the regions on cars, fit, and return the ROC curves."""
    rng = np.random.default_rng(0)
    known = [np.where((t == 1) & (rng.random(len(t)) < share), 1, np.nan) for t in train.truth]
    model = paper_model(runner, supervision=SUPERVISION[name])
    model.fit(
        train.descriptors, train.labels, known, **capped_constraints(model.supervision, known)
    )
    return {
        "train": train.roc(model.instance_proba_),
        "test": test.roc(model.predict_instance_proba(test.descriptors)),
    }


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    train, test = read_bags(runner)
    figure, rows = Figure(figsize=(9, 7.5), layout="constrained"), {}
    for name, axes in zip(SUPERVISION, figure.subplots(2, 2), strict=True):
        for share in KNOWN_SHARES[:: 2 if runner.quick else 1]:
            found = runner.step(
                f"fig16/{name}-{share}", partial(curves, runner, train, test, name, share)
            )
            rows[name, share] = {f"{split}_auc": auc(*curve) for split, curve in found.items()}
            for ax, (split, curve) in zip(axes, found.items(), strict=True):
                ax.plot(*curve, label=f"{share:.0%} known")
                ax.set(title=f"{name}, {split} images", xlabel="false positive rate")
                ax.set_ylabel("true positive rate")
                ax.legend(loc="lower right")
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["supervision", "known"])
    runner.table("fig16", table)
    runner.figure("fig16", figure)


if __name__ == "__main__":
    main()
