"""A time to an event, which may be censored, under Cox's proportional hazards."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bkm_jax.model.types import AnyArray
from bkm_jax.outcomes.outcome import ScorePrior

_PRIOR = ScorePrior(
    scale=2.0, scale_ceiling=20.0, bag_amplitude=0.3, min_bag_eigenvalue=0.2, covariate_spread=2.0
)
# The most time points at which a baseline hazard is kept, which bounds a saved model's size.
_MAX_TIMES = 256


class Survival(NamedTuple):
    """A score is a log hazard ratio. The likelihood is the partial one, with Efron's rule for ties.

    A row of the truth is a time, and 1 for an event or 0 for none. The partial likelihood compares
    the bags with one another, so it has no intercept, and its terms are not independent.
    """

    @property
    def prior(self) -> ScorePrior:
        return _PRIOR

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return (bags, 4): each bag's rank in time, event, weight and tie fraction.

        The tie fraction is Efron's k / d for the kth of d tied events, counting from 0.
        """
        time_ranks = np.unique(truth[:, 0], return_inverse=True)[1]
        events = truth[:, 1]
        # Bags with no event between them leave the risk sets together, and can share a rank.
        ranks = np.cumsum(np.bincount(time_ranks, events) > 0, dtype=int)[time_ranks]
        tied = pd.Series(events).groupby(ranks)
        tie_fractions = events * (tied.cumsum() - 1) / tied.transform("sum").clip(lower=1)
        return np.column_stack([ranks, events, weights[:, 0], tie_fractions])

    def log_likelihood(
        self, scores: AnyArray, targets: AnyArray, log_noise: "AnyArray | None"
    ) -> Any:
        xp = scores.__array_namespace__()
        scores = scores[:, 0] - xp.max(scores)
        at_risk = _risk_set_totals(xp.exp(scores), targets)
        return (targets[:, 1] * (scores - xp.log(at_risk)))[:, None]

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        risks = np.exp(scores[:, 0] - scores.max())
        ranks, events, weights, tie_fractions = targets.T
        ranks = ranks.astype(int)
        steps = events * weights / _risk_set_totals(risks, targets)
        hazards = np.cumsum(np.bincount(ranks, steps))[ranks]
        expected = risks * (hazards - events * np.bincount(ranks, steps * tie_fractions)[ranks])
        return (events - expected)[:, None], expected[:, None]

    def around_mode(self, scores: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return scores + deviations

    def predict(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return scores.astype(float)

    def measure(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> dict[str, float]:
        return {"C": concordance(truth, predictions.mean(axis=0)[:, 0])}

    def baseline(
        self, scores: np.ndarray, truth: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a grid of times, and the (draws, times) cumulative hazard of a score of zero.

        `scores` are (draws, bags). Each event adds an exponential step, as under a vague prior.
        """
        targets, rng = self.targets(truth, weights, weights), np.random.default_rng(0)
        by_time = np.argsort(truth[truth[:, 1] == 1, 0], kind="stable")
        event_bags = np.flatnonzero(truth[:, 1])[by_time]
        times = np.unique(
            np.quantile(truth[event_bags, 0], np.linspace(0, 1, _MAX_TIMES), method="lower")
        )
        last_events = np.searchsorted(truth[event_bags, 0], times, "right") - 1

        def draw(bag_scores: np.ndarray) -> np.ndarray:
            at_risk = _risk_set_totals(np.exp(bag_scores), targets)[event_bags]
            steps = rng.exponential(weights[event_bags, 0]) / at_risk
            return np.cumsum(steps)[last_events]

        return times, np.array([draw(bag_scores) for bag_scores in scores], np.float32)


def _risk_set_totals(risks: AnyArray, targets: AnyArray) -> AnyArray:
    """Return, for each bag, the total risk of the bags that are still followed at its time."""
    xp = risks.__array_namespace__()
    ranks, events, weights, tie_fractions = targets.T
    ranks, risks = ranks.astype(np.int32), weights * risks
    size = {"minlength" if xp is np else "length": len(risks) + 1}
    leaving, tied = (xp.bincount(ranks, addends, **size) for addends in (risks, risks * events))
    return xp.cumsum(leaving[::-1])[::-1][ranks] - tie_fractions * tied[ranks] + 1e-30


def concordance(truth: np.ndarray, risks: np.ndarray, weights: Any = None) -> float:
    """Return Harrell's C: the share of pairs in which the earlier event had the higher risk.

    Equal risks count a half. With no pair to compare, the result is NaN.
    """
    weights = np.ones(len(risks)) if weights is None else np.asarray(weights, float)
    # A bag that was censored at the time of another's event counts as the later one.
    times = 2 * np.unique(truth[:, 0], return_inverse=True)[1] + (truth[:, 1] == 0)
    order = np.argsort(-times, kind="stable")
    times, weights, events = times[order], weights[order], (weights * truth[:, 1])[order]
    ranks = np.unique(risks, return_inverse=True)[1][order]

    def pair_weight(keys: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> float:
        """Sum earlier[i] · later[j] over the pairs with equal keys in which j outlasts i."""
        by_key = np.argsort(keys, kind="stable")
        before = np.r_[0, np.cumsum(later[by_key])]
        is_new_key = np.diff(keys[by_key], prepend=-1) != 0
        is_new_time = is_new_key | (np.diff(times[by_key], prepend=-1) != 0)
        start, end = (
            np.flatnonzero(is_new)[np.cumsum(is_new) - 1] for is_new in (is_new_key, is_new_time)
        )
        return earlier[by_key] @ (before[end] - before[start])

    # Each pair of unequal ranks is counted at the highest bit in which they differ.
    bits = ((bit, ranks >> bit & 1) for bit in range(int(ranks.max()).bit_length()))
    concordant = sum(
        pair_weight(ranks >> bit + 1, events * is_set, weights * (1 - is_set))
        for bit, is_set in bits
    )
    total = pair_weight(0 * ranks, events, weights)
    if not total:
        return np.nan
    return float((concordant + pair_weight(ranks, events, weights) / 2) / total)
