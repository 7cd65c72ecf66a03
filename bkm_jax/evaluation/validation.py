"""Holds bags out, fits the model and the baselines to the rest, and gathers their predictions."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from bkm_jax.data.alignment import per_bag
from bkm_jax.data.bags import as_bags, list_bags
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.far_bags import one_warning
from bkm_jax.evaluation.baselines import Baselines
from bkm_jax.evaluation.result import Evaluation
from bkm_jax.evaluation.scores import MODEL, score
from bkm_jax.evaluation.tasks import Task, steps_of, task_of
from bkm_jax.io.bag_sequence import Bags
from bkm_jax.model.checks import check_count
from bkm_jax.model.products import one_blas_thread
from bkm_jax.model.shapes import shared_sizes

DEFAULT_FOLDS = 5
Split = tuple[np.ndarray, np.ndarray]


def evaluate(
    model: Any,
    bags: Any,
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
        One id a bag, such as its patient; by default those of `Bags`. A group is held out whole.
    sites
        One a bag, such as its hospital; by default those of `Bags`. A second cross-validation
        then holds out whole sites.
    folds
        By default 5, or fewer if there are too few groups.
    repeats
        How often to cross-validate, with other folds each time. The scores are their means.
    random_state
        The seed of the folds.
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

    def fit(rows: np.ndarray) -> Any:
        return clone(model).fit(part := labelled[rows], part.labels)

    study = Study(task, labelled, bags.ids, groups, sites, fit)
    if getattr(bags, "splits", None) is not None and folds is None and repeats == 1:
        return study.run([[given_split(bags.splits)]], "the given split")  # type: ignore[attr-defined]
    return study.cross_validate(folds, repeats, random_state, "bag" if groups is None else "group")


def given_split(splits: np.ndarray) -> Split:
    """Return the train bags, and the test bags or else those for validation."""
    held = "test" if "test" in splits else "validation"
    train, test = (np.flatnonzero(splits == name) for name in ("train", held))
    if not (len(train) and len(test)):
        raise ValueError("The splits lack train bags or test bags. Mark some, or set `folds`.")
    return train, test


def make_folds(
    groups: np.ndarray, strata: np.ndarray | None, count: int | None, seed: int, unit: str
) -> list[Split]:
    """Deal whole groups to folds, with the `strata` shared out evenly."""
    most = len(set(groups))
    if strata is not None:
        most = min(most, int(np.unique(strata, return_counts=True)[1].max()))
    count = max(min(DEFAULT_FOLDS, most), 2) if count is None else count
    check_count("folds", count, 2)
    if count > most:
        raise ValueError(f"There are too few {unit} for {count} folds. Lower `folds`, or add some.")
    kind = GroupKFold if strata is None else StratifiedGroupKFold
    with warnings.catch_warnings(action="ignore"):
        splits = list(kind(count, shuffle=True, random_state=seed).split(groups, strata, groups))
    return [(train, test) for train, test in splits if len(test)]


class Study(NamedTuple):
    """Labelled bags or images, and a function that fits the model to some of them by number."""

    task: Task
    items: Any
    ids: list[Any]
    groups: np.ndarray | None
    sites: np.ndarray | None
    fit: Callable[[np.ndarray], Any]
    watch: Callable[[Any, np.ndarray], None] | None = None
    """It is shown each fitted model, with the numbers of the bags that it was scored on."""

    @property
    def codes(self) -> np.ndarray:
        """The number of each bag's group."""
        if self.groups is None:
            return np.arange(len(self.ids))
        return pd.factorize(np.asarray(self.groups), use_na_sentinel=False)[0]

    def cross_validate(self, count: int | None, repeats: int, seed: int, unit: str) -> Evaluation:
        check_count("repeats", repeats, 1)
        plan = [
            make_folds(self.codes, self.task.strata, count, seed + number, "bags or groups")
            for number in range(repeats)
        ]
        method = f"{len(plan[0])}-fold cross-validation by {unit}"
        return self.run(plan, method + f", {repeats} times over" * (repeats > 1))

    def run(self, plan: list[list[Split]], method: str) -> Evaluation:
        """Follow a plan, which has the splits of each repeat. A split with no train bags is for a
        model that is fitted already."""
        task, can_fit = self.task, len(plan[0][0][0]) > 0
        by_site = self._site_folds(len(plan[0])) if can_fit and self.sites is not None else None
        has_baselines = can_fit and isinstance(self.items, Bags)
        baselines = Baselines(task, as_bags(self.items)) if has_baselines else None
        with shared_sizes(), one_warning():
            scores, predictions, chains = self._follow(plan, baselines, self.codes)
            if by_site:
                by_site, _, more = self._replace(watch=None)._follow(
                    [by_site], baselines, self.codes
                )
                chains += more
        data = {"bags" if isinstance(self.items, Bags) else "images": f"{len(self.ids):,}"}
        data |= {"labels": task.describe()}
        for name, values in ("groups", self.groups), ("sites", self.sites):
            data |= {} if values is None else {name: f"{len(set(values)):,}"}
        if (covariates := getattr(self.items, "covariates", None)) is not None:
            data["covariates"] = ", ".join(map(str, covariates.columns))
        data |= {f"{k} from": v for k, v in getattr(self.items, "sources", {}).items()}
        return Evaluation(scores, predictions, by_site, method, data, chains, task)

    def _site_folds(self, count: int) -> list[Split]:
        """A group that spans sites is left out of training wherever one of its bags is held out."""
        sites, codes = pd.factorize(np.asarray(self.sites), use_na_sentinel=False)[0], self.codes
        count = max(min(count if count > 1 else DEFAULT_FOLDS, sites.max() + 1), 2)
        folds = make_folds(sites, self.task.strata, count, 0, "sites")
        return [(train[~np.isin(codes[train], codes[test])], test) for train, test in folds]

    def _follow(
        self, plan: list[list[Split]], baselines: Baselines | None, codes: np.ndarray
    ) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
        """Return the scores, the model's predictions, and the verdict on each fit's chains."""
        task, found, tables, chains = self.task, defaultdict(list), [], []
        for repeat, splits in enumerate(plan):
            parts = []
            for fold, (train, test) in enumerate(splits):
                model, items = self.fit(train), self._take(test)
                parts.append({MODEL: task.predict(model, items)})
                if baselines:
                    with one_blas_thread(), warnings.catch_warnings(action="ignore"):
                        parts[-1] |= baselines.predict(train, test, codes)
                if self.watch:
                    self.watch(model, test)
                *before, last = steps_of(model)
                for step in before:
                    items = step.transform(items)
                with warnings.catch_warnings(action="ignore"):
                    chains.append(last.summary().attrs["chains"])
                table: dict[str, Any] = {"bag": [self.ids[row] for row in test]}
                table |= {} if self.groups is None else {"group": np.asarray(self.groups)[test]}
                table |= {"repeat": repeat, "fold": fold}
                table |= task.columns(task.truth[test], parts[-1][MODEL])
                tables.append(pd.DataFrame(table | {"novelty": last.novelty(items)}, test))
            order = np.argsort(rows := np.concatenate([test for _, test in splits]))
            for method in filter(lambda name: all(name in part for part in parts), parts[0]):
                found[method].append(np.vstack([part[method] for part in parts])[order])
        stacked = {method: np.array(repeats) for method, repeats in found.items()}
        scores = score(task, stacked, rows[order], codes, is_crossed=len(plan[0]) > 1)
        predictions = pd.concat(tables).sort_index().sort_values("repeat", kind="stable")
        return scores, predictions.reset_index(drop=True), chains

    def _take(self, rows: np.ndarray) -> Any:
        return self.items[rows] if isinstance(self.items, Bags) else [self.items[at] for at in rows]
