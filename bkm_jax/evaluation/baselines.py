"""Simple models that a model of bags should beat: each sees only a row of numbers for a bag."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.covariates import encode_covariates, learn_covariates
from bkm_jax.data.encoding import Encoding
from bkm_jax.evaluation import tasks
from bkm_jax.outcomes.grades import Grades
from bkm_jax.outcomes.survival import Survival

LINEAR, TREES, COVARIATES = "linear on bag means", "trees on bag summaries", "covariates alone"

# The linear models choose among these penalties, for each feature of unit variance.
_PENALTIES = np.geomspace(0.003, 30, 5)
# Covariates are few and known to matter, so they are scaled up, which all but lifts their penalty.
_COVARIATE_SCALE = 30.0
_NUM_TREES = 200
# Wider bags are first reduced to so many features, without a look at the labels.
_MOST_FEATURES = 2048


class Baselines:
    """Each bag's mean, minimum and maximum of the features, and the models of those."""

    def __init__(self, task: tasks.Task, bags: BagArray) -> None:
        self.task, self.covariates = task, bags.covariates
        bags = BagArray(bags.features, bags.sizes, categories=bags.categories)
        bags = Encoding.of(bags, may_be_sparse=True)(bags)
        if sparse.issparse(features := bags.features):
            count = min(_MOST_FEATURES // 8, *np.subtract(features.shape, 1))
            bags = BagArray(TruncatedSVD(count, random_state=0).fit_transform(features), bags.sizes)
        each = (bag for part in bags.stretches(2**14, 2**10) for bag in part.split(part.features))
        self.summaries = np.array(
            [
                [
                    how(bag, axis=0) if len(bag) else bag.sum(axis=0)
                    for how in (np.mean, np.min, np.max)
                ]
                for bag in each
            ]
        )

    def predict(self, train: np.ndarray, test: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
        """Return each baseline's predictions for some bags, from others."""
        means = StandardScaler().fit(self.summaries[train, 0]).transform(self.summaries[:, 0])
        rest = self.summaries.reshape(len(means), -1)
        known = learn_covariates(None if self.covariates is None else self.covariates.iloc[train])
        found = {}
        if known:
            covariates = encode_covariates(self.covariates, known)
            means, rest = np.c_[means, _COVARIATE_SCALE * covariates], np.c_[rest, covariates]
            found[COVARIATES] = self._linear(_COVARIATE_SCALE * covariates, train, test, groups)
        first = {
            LINEAR: self._linear(means, train, test, groups),
            TREES: self._trees(rest, train, test),
        }
        return first | found

    def _linear(self, rows: np.ndarray, train: Any, test: Any, groups: np.ndarray) -> np.ndarray:
        task, rows = self.task, rows.astype(float)
        if isinstance(task, tasks.Numbers):
            ridge = RidgeCV(_PENALTIES * rows.shape[1]).fit(rows[train], task.truth[train])
            return _without_interval(ridge.predict(rows[test]))
        fit = _cox if isinstance(task, tasks.Survival) else _logistic

        def tuned(truth: np.ndarray) -> np.ndarray:
            def predict(penalty: float, seen: Any, new: Any) -> tuple[np.ndarray, float]:
                return fit(rows[seen], truth[seen], penalty * rows.shape[1], rows[new], truth[new])

            return predict(_best(predict, train, groups), train, test)[0]

        if isinstance(task, tasks.Labels):
            return np.column_stack([tuned(np.eye(2)[truth])[:, 1] for truth in task.truth.T])
        if isinstance(task, tasks.Classes):
            return self._with_grade(tuned(np.eye(len(task.names))[task.truth]), train)
        return tuned(task.truth)

    def _trees(self, rows: np.ndarray, train: Any, test: Any) -> np.ndarray:
        task, truth = self.task, self.task.truth[train]
        settings = {"min_samples_leaf": 2, "max_features": "sqrt", "random_state": 0, "n_jobs": -1}
        if isinstance(task, tasks.Classes):
            trees = ExtraTreesClassifier(_NUM_TREES, **settings).fit(rows[train], truth)
            chances = trees.predict_proba(rows[test]) @ np.eye(len(task.names))[trees.classes_]
            return self._with_grade(0.99 * chances + 0.01 / len(task.names), train)
        if isinstance(task, tasks.Survival):
            # The trees learn how many more events a bag had than its follow-up would lead to.
            outcome, zeros = Survival(), np.zeros((len(truth), 1))
            truth = outcome.derivatives(zeros, outcome.targets(truth, zeros, 1 + zeros), zeros)[0][
                :, 0
            ]
        found = (
            ExtraTreesRegressor(_NUM_TREES, **settings).fit(rows[train], truth).predict(rows[test])
        )
        if isinstance(task, tasks.Numbers):
            return _without_interval(found)
        return 0.99 * found + 0.005 if isinstance(task, tasks.Labels) else found[:, None]

    def _with_grade(self, chances: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Decide on grades as the model does."""
        if not isinstance(self.task, tasks.Grades):
            return chances
        truth, count = self.task.truth[train], chances.shape[1]
        explained = np.std(chances @ np.arange(count)) / truth.std()
        outcome = Grades.of(truth, np.ones(len(truth)), count)
        return np.column_stack([chances, outcome.decide(chances, explained)])


def _best(predict: Callable[..., Any], train: np.ndarray, groups: np.ndarray) -> float:
    """Return the penalty with the least loss on three inner folds, which keep groups whole."""
    names, own = np.unique(groups[train], return_inverse=True)
    if len(names) < 3:
        return float(np.median(_PENALTIES))
    masks = [np.isin(own, held) for _, held in KFold(3, shuffle=True, random_state=0).split(names)]
    losses = [sum(predict(one, train[~m], train[m])[1] for m in masks) for one in _PENALTIES]
    return float(_PENALTIES[np.argmin(losses)])


def _logistic(
    rows: np.ndarray, truth: np.ndarray, penalty: float, new: np.ndarray, new_truth: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return probabilities for new rows, and their loss. The truth has a column a class."""
    chances = np.tile(truth.mean(axis=0), (len(new), 1))
    if np.count_nonzero(truth.sum(axis=0)) > 1:
        model = LogisticRegression(C=1 / penalty, max_iter=300).fit(rows, truth.argmax(axis=1))
        chances[:, model.classes_] = model.predict_proba(new)
    return chances, -np.sum(new_truth * np.log(chances.clip(1e-6)))


def _cox(
    rows: np.ndarray, truth: np.ndarray, penalty: float, new: np.ndarray, new_truth: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return risks for new rows under Cox's model with a ridge, and their loss."""
    outcome = Survival()
    targets, new_targets = (
        outcome.targets(own, own, np.ones((len(own), 1))) for own in (truth, new_truth)
    )

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        arguments = rows @ weights[:, None], targets, targets
        value = penalty * weights @ weights / 2 - outcome.log_likelihood(*arguments).sum()
        return value, penalty * weights - outcome.derivatives(*arguments)[0][:, 0] @ rows

    risks = new @ minimize(loss, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B").x[:, None]
    return risks, -outcome.log_likelihood(risks, new_targets, None).sum()


def _without_interval(means: np.ndarray) -> np.ndarray:
    return np.column_stack([means, np.full((len(means), 2), np.nan)])
