"""The simplest peer: a logistic regression on each bag's mean."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


class MeanLogistic:
    """The means are standardised, and three inner folds choose the ridge by the log loss."""

    def fit(self, bags: Sequence[np.ndarray], y: np.ndarray) -> Self:
        pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        ridges = {"logisticregression__C": np.geomspace(1e-3, 1, 7)}
        search = GridSearchCV(pipeline, ridges, scoring="neg_log_loss", cv=3)
        self._model = search.fit(_means(bags), y)
        return self

    def predict_proba(self, bags: Sequence[np.ndarray]) -> np.ndarray:
        return self._model.predict_proba(_means(bags))

    def predict_instance_proba(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Score each instance as a bag of its own."""
        return [self._model.predict_proba(bag)[:, 1] for bag in bags]


def _means(bags: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([bag.mean(axis=0) for bag in bags])
