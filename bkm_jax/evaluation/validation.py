"""Holds bags out, fits the model and the baselines to the rest, and gathers their predictions."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from bkm_jax.data.alignment import per_bag
from bkm_jax.data.bags import as_bags, list_bags
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.far_bags import single_novelty_warning
from bkm_jax.estimator.types import BagsLike
from bkm_jax.evaluation.baselines import Baselines
from bkm_jax.evaluation.result import Evaluation
from bkm_jax.evaluation.scores import MODEL, score
from bkm_jax.evaluation.tasks import Task, steps_of, task_of
from bkm_jax.io.bag_sequence import Bags
from bkm_jax.model.checks import check_count
from bkm_jax.model.products import one_blas_thread
from bkm_jax.model.shapes import shared_sizes

# Folds. Each costs a fit, and with fewer, each fit would learn from less of the data.
DEFAULT_FOLDS = 5

Split = tuple[np.ndarray, np.ndarray]
"""The indices of the train bags, and of the test bags."""


def evaluate(
    model: BaseEstimator,
    bags: BagsLike,
    y: Any = None,
    *,
    groups: Any = None,
    sites: Any = None,
    folds: int | None = None,
    repeats: int = 1,
    random_state: int = 0,
) -> Evaluation:
    """Score copies of a model on bags that they did not learn from, beside simple baselines.

    Parameters
    ----------
    model
        An estimator of bags, or a pipeline that ends in one. It is not changed.
    bags, y
        As for its `fit`. If `read_bags` found splits, and `folds` and `repeats` are not set, the
        model learns from the train bags and is scored on the test bags.
    groups
        One id a bag, such as its patient; by default `Bags.groups`. A group is held out whole.
    sites
        One a bag, such as its hospital; by default `Bags.sites`. A second cross-validation
        then holds out whole sites.
    folds
        By default 5, or fewer if there are too few groups.
    repeats
        How often to cross-validate, with other folds each time. The scores are their means.
    random_state
        The seed of the folds.

    Examples
    --------
    Twenty patients have two bags each, which are held out together.

    >>> from bkm_jax import BayesianKernelMachine
    >>> bags = np.random.default_rng(0).normal(size=(40, 5, 2))  # 40 bags of 5 instances
    >>> patients = np.arange(40) // 2
    >>> y = patients % 2
    >>> bags[y == 1, 0] += 4  # one telling instance in each positive bag
    >>> model = BayesianKernelMachine(inference="laplace", progress_bar=False)
    >>> result = evaluate(model, bags, y, groups=patients, folds=2)
    >>> result.method
    '2-fold cross-validation by group'
    >>> auc = result.scores["score"].xs("roc_auc", level="metric")
    >>> auc.index.tolist()
    ['model', 'linear on bag means', 'trees on bag summaries']
    >>> bool(auc["model"] > 0.9)
    True
    """
    if not isinstance(steps_of(model)[-1], BagModel):
        raise ValueError(f"evaluate needs an estimator of bags; got {type(model).__name__}.")
    bags = bags if isinstance(bags, Bags) else Bags(list_bags(bags))
    if y is None and (y := bags.labels) is None:
        raise ValueError("evaluate needs labels: pass y, or Bags that have labels.")
    groups = bags.groups if groups is None else per_bag(bags, groups, "groups")
    sites = bags.sites if sites is None else per_bag(bags, sites, "sites")
    task = task_of(clone(model), bags, y)
    labelled = replace(bags, labels=task.labels, groups=groups, sites=sites)

    def fit(rows: np.ndarray) -> BaseEstimator:
        part = labelled[rows]
        return clone(model).fit(part, part.labels)

    validation = Validation(task, labelled, bags.ids, groups, sites, fit)
    splits = getattr(bags, "splits", None)
    if splits is not None and folds is None and repeats == 1:
        return validation.run([[given_split(splits)]], "the given split", random_state)
    return validation.cross_validate(
        folds, repeats, random_state, "bag" if groups is None else "group"
    )


def given_split(splits: np.ndarray) -> Split:
    """Return the train bags and the test bags. With no test bags, the validation bags stand in."""
    held = "test" if "test" in splits else "validation"
    train, test = (np.flatnonzero(splits == name) for name in ("train", held))
    if not (len(train) and len(test)):
        raise ValueError("The splits lack train bags or test bags. Mark some, or set `folds`.")
    return train, test


def make_folds(
    groups: np.ndarray, strata: np.ndarray | None, count: int | None, seed: int, unit: str
) -> list[Split]:
    """Return `count` stratified folds that keep groups whole. An error calls the groups `unit`."""
    max_folds = len(set(groups))
    if strata is not None:
        max_folds = min(max_folds, int(np.unique(strata, return_counts=True)[1].max()))
    count = max(min(DEFAULT_FOLDS, max_folds), 2) if count is None else count
    check_count("folds", count, 2)
    if count > max_folds:
        raise ValueError(f"There are too few {unit} for {count} folds. Lower `folds`, or add some.")
    k_fold = GroupKFold if strata is None else StratifiedGroupKFold
    with warnings.catch_warnings(action="ignore"):
        splits = list(k_fold(count, shuffle=True, random_state=seed).split(groups, strata, groups))
    return [(train, test) for train, test in splits if len(test)]


class Validation(NamedTuple):
    """What `evaluate` and `bkm evaluate` share: labelled bags or images, and a way to fit them."""

    task: Task
    items: Any
    """`Bags`, or a list of images."""
    ids: list[Any]
    groups: np.ndarray | None
    sites: np.ndarray | None
    fit: Callable[[np.ndarray], BaseEstimator]
    """Returns a model that is fitted to the items at the given indices."""
    on_fold: Callable[[BaseEstimator, np.ndarray], None] | None = None
    """Is called with each fitted model, and the indices of the items that it is scored on."""

    @property
    def group_codes(self) -> np.ndarray:
        """Each bag's group as an integer. Without groups, every bag is a group of its own."""
        if self.groups is None:
            return np.arange(len(self.ids))
        return pd.factorize(np.asarray(self.groups), use_na_sentinel=False)[0]

    def cross_validate(self, count: int | None, repeats: int, seed: int, unit: str) -> Evaluation:
        """Run `count` folds, `repeats` times over. `unit` is the report's word for a group."""
        check_count("repeats", repeats, 1)
        plan = [
            make_folds(self.group_codes, self.task.strata, count, seed + number, "bags or groups")
            for number in range(repeats)
        ]
        method = f"{len(plan[0])}-fold cross-validation by {unit}"
        if repeats > 1:
            method += f", {repeats} times over"
        return self.run(plan, method, seed)

    def run(self, plan: list[list[Split]], method: str, seed: int = 0) -> Evaluation:
        """Score the splits of `plan`, which has a list for each repeat. `method` describes it.

        A split with no train bags is for a model that is fitted already, and has no baselines.
        `seed` is that of the folds by site.
        """
        can_fit = len(plan[0][0][0]) > 0
        site_folds = (
            self._site_folds(len(plan[0]), seed) if can_fit and self.sites is not None else None
        )
        has_baselines = can_fit and isinstance(self.items, Bags)
        baselines = Baselines(self.task, as_bags(self.items)) if has_baselines else None
        by_site = None
        with shared_sizes(), single_novelty_warning():
            scores, predictions, chains = self._run_plan(plan, baselines)
            if site_folds:
                without_callback = self._replace(on_fold=None)
                by_site, _, site_chains = without_callback._run_plan([site_folds], baselines)
                chains += site_chains
        return Evaluation(scores, predictions, by_site, method, self._describe(), chains, self.task)

    def _describe(self) -> dict[str, str]:
        """Say what was read, for `Evaluation.data`."""
        data = {"bags" if isinstance(self.items, Bags) else "images": f"{len(self.ids):,}"}
        data["labels"] = self.task.describe()
        for name, values in ("groups", self.groups), ("sites", self.sites):
            if values is not None:
                data[name] = f"{len(set(values)):,}"
        if (covariates := getattr(self.items, "covariates", None)) is not None:
            data["covariates"] = ", ".join(map(str, covariates.columns))
        sources = getattr(self.items, "sources", {})
        return data | {f"{role} from": source for role, source in sources.items()}

    def _site_folds(self, count: int, seed: int) -> list[Split]:
        """Return folds that hold out whole sites.

        A group that spans sites is left out of training wherever one of its bags is held out.
        """
        sites = pd.factorize(np.asarray(self.sites), use_na_sentinel=False)[0]
        codes = self.group_codes
        count = max(min(count if count > 1 else DEFAULT_FOLDS, sites.max() + 1), 2)
        folds = make_folds(sites, self.task.strata, count, seed, "sites")
        return [(train[~np.isin(codes[train], codes[test])], test) for train, test in folds]

    def _run_plan(
        self, plan: list[list[Split]], baselines: Baselines | None
    ) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
        """Return the scores, the model's predictions, and the verdict on each fit's chains."""
        task, codes = self.task, self.group_codes
        by_method = defaultdict(list)
        tables, chains = [], []
        for repeat, splits in enumerate(plan):
            by_fold = []
            for fold, (train, test) in enumerate(splits):
                model, items = self.fit(train), self._take(test)
                predicted = {MODEL: task.predict(model, items)}
                if baselines:
                    with one_blas_thread(), warnings.catch_warnings(action="ignore"):
                        predicted |= baselines.predict(train, test, codes)
                by_fold.append(predicted)
                if self.on_fold:
                    self.on_fold(model, test)
                *before, last = steps_of(model)
                for step in before:
                    items = step.transform(items)
                with warnings.catch_warnings(action="ignore"):
                    chains.append(last.summary().attrs["chains"])
                table: dict[str, Any] = {"bag": [self.ids[row] for row in test]}
                if self.groups is not None:
                    table["group"] = np.asarray(self.groups)[test]
                table |= {"repeat": repeat, "fold": fold}
                table |= task.columns(task.truth[test], predicted[MODEL])
                tables.append(pd.DataFrame(table | {"novelty": last.novelty(items)}, test))
            rows = np.concatenate([test for _, test in splits])
            order = np.argsort(rows)
            # A baseline is scored only if every fold has it.
            for method in by_fold[0]:
                if all(method in part for part in by_fold):
                    by_method[method].append(np.vstack([part[method] for part in by_fold])[order])
        stacked = {method: np.array(repeats) for method, repeats in by_method.items()}
        scores = score(task, stacked, rows[order], codes, is_cross_validated=len(plan[0]) > 1)
        predictions = pd.concat(tables).sort_index().sort_values("repeat", kind="stable")
        return scores, predictions.reset_index(drop=True), chains

    def _take(self, rows: np.ndarray) -> Any:
        return self.items[rows] if isinstance(self.items, Bags) else [self.items[i] for i in rows]
