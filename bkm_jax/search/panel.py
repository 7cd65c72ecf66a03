"""Candidates side by side on the same left-out bags: their poolings, weights and joint score."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from bkm_jax.data.training import Training
from bkm_jax.model.supervision import Constraints, Supervision
from bkm_jax.posterior.pooling import METHODS, Pooling
from bkm_jax.search.calibration import fit_curves
from bkm_jax.search.candidates import Trial, can_leave_out
from bkm_jax.search.weights import Scores

_NUM_FOLDS = 5


class Weights(NamedTuple):
    """The leading candidate's number, and two weights for each candidate."""

    lead: int
    bags: np.ndarray
    instances: np.ndarray


class _Calibrated(NamedTuple):
    poolings: list[Pooling]
    log_odds: np.ndarray
    """(candidates, bags), for all the labelled bags."""
    loss: np.ndarray
    """(candidates,) on the bags that calibrated them."""


class Panel:
    """Judges trials on `training`, to keep `most` of each kind. `pooling` is a method or "auto"."""

    def __init__(
        self, trials: Sequence[Trial], training: Training, pooling: str, most: int = 8
    ) -> None:
        self.trials, self._training, self._most = trials, training, most
        self._scores = Scores(trials, most)
        labelled = np.isfinite(training.label)
        self._sizes, self._groups = training.bags.sizes[labelled], training.groups[labelled]
        self._labels = training.label[labelled] == 1
        self._weights = training.weights[labelled].astype(np.float32)
        self._all = np.ones(len(self._sizes), bool)
        fewest = min(len(set(self._groups[self._labels == c])) for c in (False, True))
        # A few empty or pure bags among proportions are too little to calibrate on.
        self._calibrates = fewest >= (5 if training.has_proportions else 1)
        self.by_bags = can_leave_out(training) and not training.has_proportions

        # Each is a method, and whether the bag's size counts too.
        self._options = [(one, False) for one in (METHODS if pooling == "auto" else [pooling])]
        if pooling == "auto" and np.ptp(self._sizes):
            self._options += [("mean", True), ("softmax", True)]
        methods = [METHODS.index(method) for method, _ in self._options]
        self._links = np.vstack([trial.links[methods][:, labelled] for trial in trials])
        # A pooling pays a nat unless it is the supervision's own, and one for a second slope.
        own = (_own_method(trial.candidate.supervision) for trial in trials)
        self._fees = np.array([[(m != one) + sized for m, sized in self._options] for one in own])

    def losses(self) -> np.ndarray:
        """Return how badly each candidate does alone."""
        if self.by_bags:
            return self._scores.alone(self._on_all.loss)
        return self._scores.without_bags(self._training)

    def best(self, supervision: Supervision | None = None) -> tuple[float, float]:
        """Return the least left-out loss and the highest evidence, of one family or of all."""
        among = [supervision in (None, one.candidate.supervision) for one in self.trials]
        evidence = np.array([one.evidence for one in self.trials])[among]
        least = self._on_all.loss[among].min(initial=np.inf)
        return float(least), float(np.fmax.reduce(evidence, initial=-np.inf))

    def weigh(self) -> Weights:
        """Return the leading candidate, and the weights of all."""
        if not self.by_bags:
            weights = self._scores.by_evidence(self._training)
            return Weights(int(weights.argmax()), weights, weights)
        _, log_odds, loss = self._on_all
        lead, weights = self._scores.for_bags(log_odds, loss, self._labels, self._weights)
        return Weights(lead, weights, self._scores.for_instances(loss, lead))

    def calibrate(self, weights: np.ndarray) -> list[Pooling]:
        """Return each candidate's pooling, such that their weighted log odds are calibrated."""
        if not self._calibrates:
            # Uncalibrated, only the maximum reads as "this bag holds a positive".
            return [Pooling(self._options[0][0])] * len(self.trials)
        slope, offset = self._correction(weights @ self._on_all.log_odds, self._all)
        return [one.followed_by(slope, offset) for one in self._on_all.poolings]

    def log_odds(self, weights: np.ndarray) -> np.ndarray:
        """Return the calibrated log odds of each labelled bag, when it is left out."""
        slope, offset = self._correction(mean := weights @ self._on_all.log_odds, self._all)
        return slope * mean + offset

    def estimate(self) -> dict[str, float]:
        """Score the whole choice, by making it again without each fifth of the groups."""
        training, labels = self._training, self._labels
        if not can_leave_out(training):
            return {}
        if training.has_proportions:
            shares = self.weigh().bags @ [trial.shares for trial in self.trials]
            return {"share error": float(np.nanmean(np.abs(shares - training.proportions)))}
        folds, held = assign_folds(self._groups, labels, _NUM_FOLDS), np.zeros(len(labels))
        # The evidence has seen every label, so it has no say here.
        scores = Scores([replace(trial, evidence=np.nan) for trial in self.trials], self._most)
        for fold in np.unique(folds):
            # A fold that has all of one class leaves nothing to choose by.
            if len(set(labels[used := folds != fold])) == 2:
                _, log_odds, loss = self._calibrate(used)
                seen = log_odds[:, used], loss, labels[used], self._weights[used]
                mean = scores.for_bags(*seen)[1] @ log_odds
                slope, offset = self._correction(mean, used)
                held[~used] = slope * mean[~used] + offset
        counts = self._stands_for[labels.astype(int)] * self._weights
        loss = log_loss(labels, expit(held), sample_weight=counts)
        return {"AUC": float(roc_auc_score(labels, held)), "log loss": float(loss)}

    @property
    def _stands_for(self) -> np.ndarray:
        """How many bags of the whole a negative and a positive one here stand for."""
        return self._training.class_counts / np.bincount(self._labels)

    @cached_property
    def _on_all(self) -> _Calibrated:
        return self._calibrate(self._all)

    def _calibrate(self, used: np.ndarray) -> _Calibrated:
        """Fit each candidate's best pooling to the marked bags."""
        count, sizes, labels = len(self.trials), self._sizes, self._labels[used]
        sized = np.tile([sized for _, sized in self._options], count)
        curves = fit_curves(self._links[:, used], sized, sizes[used], labels, self._weights[used])
        slope, size_slope, offset = curves.astype(np.float32).T[..., None]
        log_odds = slope * self._links + size_slope * np.log(sizes, dtype=np.float32) + offset
        wrong = np.where(labels, -log_odds[:, used], log_odds[:, used])
        loss = np.sum(np.log1p(np.exp(np.minimum(wrong, 30))) * self._weights[None, used], axis=1)
        choices = np.argmin(loss.reshape(count, -1) + self._fees, axis=1)
        rows = np.arange(count) * len(self._options) + choices
        poolings = [
            Pooling(self._options[choice][0], a, c, b, (int(sizes.min()), int(sizes.max())))
            for choice, (a, b, c) in zip(choices, curves[rows].tolist(), strict=True)
        ]
        return _Calibrated(poolings, log_odds[rows], loss[rows] + sized[rows])

    def _correction(self, log_odds: np.ndarray, used: np.ndarray) -> tuple[float, float]:
        """Return the slope and offset that calibrate the average, for the whole data."""
        bags = self._sizes[used], self._labels[used], self._weights[used]
        slope, _, offset = fit_curves(log_odds[None, used], np.array([False]), *bags)[0]
        # These bags chose the members, and so flatter them: go only half of the way.
        return (1 + slope) / 2, offset / 2 + np.log(self._stands_for[1] / self._stands_for[0])


def assign_folds(groups: np.ndarray, labels: np.ndarray, num_folds: int) -> np.ndarray:
    """Deal whole groups to folds in turn, in order of their labels, so that folds are alike."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(0).random(len(sizes))
    order = np.lexsort((shuffled, -sizes, np.bincount(group, labels) / sizes))
    return np.argsort(order)[group] % num_folds


def _own_method(supervision: Supervision) -> str:
    few = isinstance(supervision, Constraints) and supervision.required_positives(100) <= 1
    return "max" if few else "mean"
