"""What a fitted model can say about new bags."""

from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bkm_jax.estimator.bags import Bags, as_bags
from bkm_jax.estimator.draws import Draws
from bkm_jax.estimator.pooling import Pooling
from bkm_jax.estimator.storage import Storable
from bkm_jax.model.checks import check_choice, check_fraction


class BagPredictor(ClassifierMixin, Storable):
    """The prediction methods of `BayesianKernelMachine`.

    Each takes bags in any form that `fit` does. Results for a table with `bag_ids` come in the
    order in which the ids first appear.
    """

    classes_: np.ndarray
    n_features_in_: int
    _draws: Draws
    _pooling: Pooling
    _positive_index: int
    _private_state = ("_draws", "_pooling", "_positive_index")

    def predict(self, bags: Any, *, bag_ids: Any = None) -> np.ndarray:
        """Return the more probable class of each bag."""
        is_second = self.decision_function(bags, bag_ids=bag_ids) > 0
        return self.classes_[is_second.astype(int)]

    def predict_proba(self, bags: Any, *, bag_ids: Any = None) -> np.ndarray:
        """Return each bag's probability of each class in `classes_`, shaped (bags, 2)."""
        log_odds = self.decision_function(bags, bag_ids=bag_ids)
        return np.column_stack([expit(-log_odds), expit(log_odds)])

    def decision_function(self, bags: Any, *, bag_ids: Any = None) -> np.ndarray:
        """Return each bag's log odds of `classes_[1]`."""
        checked = self._check_bags(bags, bag_ids)
        pooled = self._pooling.pool(self._draws.moments(checked.features)[0], checked)
        log_odds = self._pooling.log_odds(pooled, checked.sizes)
        return log_odds if self._positive_index else -log_odds

    def predict_instance_proba(
        self, bags: Any, return_std: bool = False, *, bag_ids: Any = None
    ) -> Any:
        """Return each instance's probability of being positive (eq. 12), as one array a bag.

        With `return_std`, return a second such list: the posterior standard deviations.
        """
        checked = self._check_bags(bags, bag_ids)
        mean, spread = map(checked.split, self._draws.moments(checked.features))
        return (mean, spread) if return_std else mean

    def predict_interval(
        self, bags: Any, level: float = 0.9, *, of: str = "probability", bag_ids: Any = None
    ) -> np.ndarray:
        """Return a central credible interval for each bag, shaped (bags, 2).

        Parameters
        ----------
        level
            The posterior probability inside the interval.
        of
            "probability" for the bag's probability of `classes_[1]`, as in `predict_proba`;
            "share" for the share of its instances that are positive (0 in an empty bag).
        """
        check_fraction("level", level)
        check_choice("of", of, ("probability", "share"))
        checked = self._check_bags(bags, bag_ids)
        tails = [(1 - level) / 2, (1 + level) / 2]
        if of == "share":
            counts = self._sum_by_bag(checked, None)
            low_high = np.quantile(counts, tails, axis=0, method="inverted_cdf")
            return (low_high / np.maximum(checked.sizes, 1)).T
        weights = self._pooling.weights(self._draws.moments(checked.features)[0], checked)
        pooled = self._sum_by_bag(checked, weights)
        low, high = np.quantile(pooled, tails, axis=0)
        # A very skewed posterior can have its mean, which `predict_proba` uses, in a tail.
        ends = np.minimum(low, pooled.mean(axis=0)), np.maximum(high, pooled.mean(axis=0))
        log_odds = np.column_stack([self._pooling.log_odds(e, checked.sizes) for e in ends])
        return expit(log_odds if self._positive_index else -log_odds[:, ::-1])

    def _sum_by_bag(self, bags: Bags, weights: np.ndarray | None) -> np.ndarray:
        """Sum weighted probabilities, or else simulated labels, by bag: (draws, bags)."""
        totals, owners = np.zeros((len(self._draws), len(bags))), bags.owners()
        rng = np.random.default_rng(0)
        for rows, values in self._draws.probabilities(bags.features):
            terms = rng.random(values.shape) < values if weights is None else values * weights[rows]
            present, starts = np.unique(owners[rows], return_index=True)
            totals[:, present] += np.add.reduceat(terms, starts, axis=1, dtype=float)
        return totals

    def _check_bags(self, bags: Any, bag_ids: Any) -> Bags:
        check_is_fitted(self, "posterior_")
        names = getattr(self, "feature_names_in_", None)
        return as_bags(bags, bag_ids, names, self.n_features_in_)
