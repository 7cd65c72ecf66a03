"""Simple models that a model of bags should beat: each sees only a row of numbers for a bag."""

from collections.abc import Callable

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

# The baselines' names in the table of scores.
LINEAR = "linear on bag means"
TREES = "trees on bag summaries"
COVARIATES = "covariates alone"

# The ridge penalties that the linear models choose among, per feature of unit variance. They are a
# factor of ten apart, since each costs a fit on every inner fold.
_PENALTIES = np.geomspace(0.003, 30, 5)
# Folds of the training bags on which the penalty is chosen. More would be steadier, and slower.
_INNER_FOLDS = 3
# Iterations of a logistic regression, which bounds its time under a weak penalty.
_MAX_ITERATIONS = 300
# A factor on the covariates. They are few and known to matter, and this all but lifts the penalty.
_COVARIATE_SCALE = 30.0
# Trees in a forest. More would be steadier, and slower.
_NUM_TREES = 200
# The share of a forest's probabilities that is spread evenly, since a 0 would ruin its log loss.
_TREE_SMOOTHING = 0.01
# Components to which an SVD cuts sparse features, without the labels, so summaries can be dense.
_MAX_SVD_COMPONENTS = 256
# Instances read at a time, roughly, which bounds the memory for slides on disk.
_BLOCK_INSTANCES = 2**14
# Bags read at a time, at most, for the same reason.
_BLOCK_BAGS = 2**10


class Baselines:
    """Each bag's mean, minimum and maximum of the features, and the models fitted to them.

    `summaries` is (bags, 3, features). An empty bag's are zero.
    """

    def __init__(self, task: tasks.Task, bags: BagArray) -> None:
        self.task, self.covariates = task, bags.covariates
        bags = BagArray(bags.features, bags.sizes, categories=bags.categories)
        bags = Encoding.of(bags, may_be_sparse=True)(bags)
        if sparse.issparse(features := bags.features):
            count = min(_MAX_SVD_COMPONENTS, *np.subtract(features.shape, 1))
            bags = BagArray(TruncatedSVD(count, random_state=0).fit_transform(features), bags.sizes)
        self.summaries = np.array(
            [
                _summarize(bag)
                for part in bags.stretches(_BLOCK_INSTANCES, _BLOCK_BAGS)
                for bag in part.split(part.features)
            ]
        )

    def predict(
        self, train: np.ndarray, test: np.ndarray, groups: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Fit each baseline to the bags at `train`, and return its predictions for `test`."""
        means = StandardScaler().fit(self.summaries[train, 0]).transform(self.summaries[:, 0])
        summaries = self.summaries.reshape(len(means), -1)
        known = learn_covariates(None if self.covariates is None else self.covariates.iloc[train])
        covariates_alone = {}
        if (covariates := encode_covariates(self.covariates, known)) is not None:
            scaled = _COVARIATE_SCALE * covariates
            means, summaries = np.c_[means, scaled], np.c_[summaries, covariates]
            covariates_alone[COVARIATES] = self._linear(scaled, train, test, groups)
        return {
            LINEAR: self._linear(means, train, test, groups),
            TREES: self._trees(summaries, train, test),
            **covariates_alone,
        }

    def _linear(
        self, rows: np.ndarray, train: np.ndarray, test: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """Predict by ridge, logistic or Cox regression on (bags, features) `rows`."""
        task, rows = self.task, rows.astype(float)
        if isinstance(task, tasks.Numbers):
            ridge = RidgeCV(_PENALTIES * rows.shape[1]).fit(rows[train], task.truth[train])
            return _without_interval(ridge.predict(rows[test]))
        fit = _cox if isinstance(task, tasks.Survival) else _logistic

        def tuned(truth: np.ndarray) -> np.ndarray:
            def predict(
                penalty: float, seen: np.ndarray, new: np.ndarray
            ) -> tuple[np.ndarray, float]:
                return fit(rows[seen], truth[seen], penalty * rows.shape[1], rows[new], truth[new])

            return predict(_best_penalty(predict, train, groups), train, test)[0]

        if isinstance(task, tasks.Labels):
            return np.column_stack([tuned(np.eye(2)[truth])[:, 1] for truth in task.truth.T])
        if isinstance(task, tasks.Classes):
            return self._with_grade(tuned(np.eye(len(task.names))[task.truth]), train)
        return tuned(task.truth)

    def _trees(self, rows: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        """Predict by extremely randomised trees on (bags, features) `rows`."""
        task, truth = self.task, self.task.truth[train]
        settings = {"min_samples_leaf": 2, "max_features": "sqrt", "random_state": 0, "n_jobs": -1}
        if isinstance(task, tasks.Classes):
            trees = ExtraTreesClassifier(_NUM_TREES, **settings).fit(rows[train], truth)
            proba = trees.predict_proba(rows[test]) @ np.eye(len(task.names))[trees.classes_]
            proba = (1 - _TREE_SMOOTHING) * proba + _TREE_SMOOTHING / len(task.names)
            return self._with_grade(proba, train)
        if isinstance(task, tasks.Survival):
            # The trees learn martingale residuals: a bag's events, less those that its follow-up
            # would lead to if all bags had the same risk.
            outcome, zeros = Survival(), np.zeros((len(truth), 1))
            targets = outcome.targets(truth, zeros, 1 + zeros)
            truth = outcome.derivatives(zeros, targets, zeros)[0][:, 0]
        trees = ExtraTreesRegressor(_NUM_TREES, **settings).fit(rows[train], truth)
        predicted = trees.predict(rows[test])
        if isinstance(task, tasks.Numbers):
            return _without_interval(predicted)
        if isinstance(task, tasks.Labels):
            return (1 - _TREE_SMOOTHING) * predicted + _TREE_SMOOTHING / 2
        return predicted[:, None]

    def _with_grade(self, proba: np.ndarray, train: np.ndarray) -> np.ndarray:
        """For grades, append a column of the grade predicted by the model's own rule."""
        if not isinstance(self.task, tasks.Grades):
            return proba
        truth, count = self.task.truth[train], proba.shape[1]
        explained = np.std(proba @ np.arange(count)) / truth.std()
        outcome = Grades.of(truth, np.ones(len(truth)), count)
        return np.column_stack([proba, outcome.decide(proba, explained)])


def _summarize(bag: np.ndarray) -> list[np.ndarray]:
    if not len(bag):
        return [bag.sum(axis=0)] * 3
    return [bag.mean(axis=0), bag.min(axis=0), bag.max(axis=0)]


def _best_penalty(
    predict: Callable[[float, np.ndarray, np.ndarray], tuple[np.ndarray, float]],
    train: np.ndarray,
    groups: np.ndarray,
) -> float:
    """Return the penalty with the least loss on inner folds of `train`, which keep groups whole."""
    names, codes = np.unique(groups[train], return_inverse=True)
    if len(names) < _INNER_FOLDS:
        return float(np.median(_PENALTIES))
    folds = KFold(_INNER_FOLDS, shuffle=True, random_state=0).split(names)
    masks = [np.isin(codes, held_out) for _, held_out in folds]
    losses = [
        sum(predict(penalty, train[~mask], train[mask])[1] for mask in masks)
        for penalty in _PENALTIES
    ]
    return float(_PENALTIES[np.argmin(losses)])


def _logistic(
    rows: np.ndarray, truth: np.ndarray, penalty: float, new: np.ndarray, new_truth: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return probabilities for new rows, and their loss. The truth has a column a class."""
    proba = np.tile(truth.mean(axis=0), (len(new), 1))
    if np.count_nonzero(truth.sum(axis=0)) > 1:
        model = LogisticRegression(C=1 / penalty, max_iter=_MAX_ITERATIONS)
        model.fit(rows, truth.argmax(axis=1))
        proba[:, model.classes_] = model.predict_proba(new)
    return proba, -np.sum(new_truth * np.log(proba.clip(1e-6)))


def _cox(
    rows: np.ndarray, truth: np.ndarray, penalty: float, new: np.ndarray, new_truth: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return risks for new rows under Cox's model with a ridge, and their loss."""
    outcome = Survival()
    targets, new_targets = (
        outcome.targets(times, times, np.ones((len(times), 1))) for times in (truth, new_truth)
    )

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        # Survival has no noise, so the targets also fill the place of the unused `log_noise`.
        arguments = rows @ weights[:, None], targets, targets
        value = penalty * weights @ weights / 2 - outcome.log_likelihood(*arguments).sum()
        return value, penalty * weights - outcome.derivatives(*arguments)[0][:, 0] @ rows

    risks = new @ minimize(loss, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B").x[:, None]
    return risks, -float(outcome.log_likelihood(risks, new_targets, new_targets).sum())


def _without_interval(means: np.ndarray) -> np.ndarray:
    """Return (bags, 3): the means, and NaN for the two ends of an interval."""
    return np.column_stack([means, np.full((len(means), 2), np.nan)])
