"""Peers that score instances: an SVC and VGPMIL, each with max pooling and a calibration."""

import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from bkm_jax.vision.opencv import cv2

Scorer = Callable[[np.ndarray], np.ndarray]
#: From instances, their bags' labels and their bags' numbers to a function that scores instances.
Trainer = Callable[[np.ndarray, np.ndarray, np.ndarray], Scorer]


def train_svc(features: np.ndarray, labels: np.ndarray, bags: np.ndarray) -> Scorer:
    """Train scikit-learn's default SVC on instances that inherit their bags' labels."""
    return SVC().fit(features, labels).decision_function


def vgpmil_trainer(folder: Path) -> Trainer:
    """Return a trainer that runs the clone of manuelhaussmann/vgpmil in `folder`."""
    if not (folder / "vgpmil.py").is_file():
        raise SystemExit(f"{folder} holds no vgpmil.py. Give a clone of manuelhaussmann/vgpmil.")
    sys.path.insert(0, str(folder))
    module, helpers = map(importlib.import_module, ("vgpmil", "helperfunctions"))

    def train(features: np.ndarray, labels: np.ndarray, bags: np.ndarray) -> Scorer:
        np.random.seed(0)  # noqa: NPY002  (it draws from the global generators)
        cv2.setRNGSeed(0)
        # On standardised features this is the root of their number.
        kernel = helpers.RBF(lengthscale=np.sqrt(features.var(axis=0).sum()))
        model = module.vgpmil(kernel, num_inducing=50, max_iter=20, normalize=False)
        model.train(features, labels, bags)
        return lambda points: model.predict(points).ravel()

    return train


class MaxPooled:
    """Scores a bag by its best instance.

    Three inner folds choose whether to standardise, and fit a logistic curve to that score.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def fit(self, bags: Sequence[np.ndarray], y: np.ndarray) -> Self:
        options = []
        for standardize in True, False:
            scores = np.zeros((len(bags), 1))
            for train, held in StratifiedKFold(3, shuffle=True, random_state=0).split(y, y):
                scorer = self._train([bags[row] for row in train], y[train], standardize)
                scores[held, 0] = [values.max() for values in scorer([bags[row] for row in held])]
            curve = make_pipeline(StandardScaler(), LogisticRegression(C=10)).fit(scores, y)
            options.append((log_loss(y, curve.predict_proba(scores)), standardize, curve))
        _, standardize, self._curve = min(options, key=lambda option: option[0])
        self._scorer = self._train(bags, y, standardize)
        return self

    def predict_proba(self, bags: Sequence[np.ndarray]) -> np.ndarray:
        return self._curve.predict_proba([[values.max()] for values in self._scorer(bags)])

    def predict_instance_proba(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return scores that rank the instances, on the scale of the bags' probabilities."""
        return [self._curve.predict_proba(values[:, None])[:, 1] for values in self._scorer(bags)]

    def _train(
        self, bags: Sequence[np.ndarray], y: np.ndarray, standardize: bool
    ) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        owners = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
        scaler = StandardScaler(with_mean=standardize, with_std=standardize)
        scorer = self.trainer(scaler.fit_transform(np.concatenate(bags)), y[owners], owners)
        return lambda new: np.split(
            scorer(scaler.transform(np.concatenate(new))), np.cumsum([len(b) for b in new])[:-1]
        )
