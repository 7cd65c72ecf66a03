"""The paper's baseline: object recognition as machine translation (Duygulu et al., 2002).

Descriptors are quantised into a vocabulary of "blobs". A positive image's caption has the words
"object" and "background", a negative one's only "background", and each blob translates one word
of its caption. EM learns the table p(blob | word).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.cluster import MiniBatchKMeans
from sklearn.utils.validation import check_is_fitted

# Pseudo-counts for each blob and word. Without them a blob that happened to miss the negative
# training images would decide a test image on its own.
_SMOOTHING = 1.0
_MAX_ITERATIONS = 500


class TranslationModel(BaseEstimator):
    """K-means, then EM on the alignment of blobs to caption words.

    Parameters
    ----------
    vocabulary_size : int
        The number of blobs; fewer if there are fewer descriptors.
    random_state : int
        The seed of k-means. EM starts from a uniform table.

    Attributes
    ----------
    table_ : ndarray of shape (2, blobs)
        p(blob | background) and p(blob | object).
    """

    def __init__(self, vocabulary_size: int = 1000, random_state: int = 0) -> None:
        self.vocabulary_size = vocabulary_size
        self.random_state = random_state

    def fit(self, bags: Sequence[np.ndarray], y: ArrayLike) -> "TranslationModel":
        """Learn from (n_j, d) arrays of descriptors and their images' labels, 0 or 1."""
        labels = np.asarray(y)
        if labels.shape != (len(bags),) or set(labels.tolist()) != {0, 1}:
            raise ValueError("y must hold one label a bag, 0 or 1, with both classes present.")
        descriptors = np.concatenate(bags, dtype=np.float32)
        size = min(self.vocabulary_size, len(descriptors))
        self.vocabulary_ = MiniBatchKMeans(
            size, batch_size=4096, n_init=1, random_state=self.random_state
        ).fit(descriptors)
        blobs = self.vocabulary_.labels_
        in_positive = np.repeat(labels == 1, [len(bag) for bag in bags])
        self.table_ = _expectation_maximization(
            np.bincount(blobs[~in_positive], minlength=size),
            np.bincount(blobs[in_positive], minlength=size),
        )
        return self

    def predict_instance_proba(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return, for each bag, the probability that each descriptor translates "object"."""
        check_is_fitted(self)
        probability = self.table_[1] / self.table_.sum(axis=0)
        return [
            probability[self.vocabulary_.predict(np.asarray(bag, np.float32))]
            if len(bag)
            else np.empty(0)
            for bag in bags
        ]

    def decision_function(self, bags: Sequence[np.ndarray]) -> np.ndarray:
        """Return the log-likelihood ratio of the two captions, per descriptor.

        Dividing by the number of descriptors keeps busy images from outscoring plain ones.
        An empty bag gets the lowest score there is.
        """
        # (p(b | object) + p(b | background)) / 2 over p(b | background) is 1 / (2 (1 - p)).
        return np.array(
            [
                -np.log(2) - (np.log1p(-p).mean() if len(p) else 0)
                for p in self.predict_instance_proba(bags)
            ]
        )


def _expectation_maximization(negative: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Fit p(blob | word) to the blob counts of the negative and of the positive images."""
    table = np.full((2, len(negative)), 1 / len(negative))
    for _ in range(_MAX_ITERATIONS):
        aligned = positive * table / table.sum(axis=0)
        counts = np.stack([aligned[0] + negative, aligned[1]]) + _SMOOTHING
        previous, table = table, counts / counts.sum(axis=1, keepdims=True)
        if np.abs(table - previous).sum() < 1e-8:
            break
    return table
