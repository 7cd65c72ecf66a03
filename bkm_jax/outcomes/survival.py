"""A time to an event, which may be censored, under Cox's proportional hazards."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bkm_jax.outcomes.outcome import ScorePrior

_PRIOR = ScorePrior(
    scale=2.0, scale_ceiling=20.0, bag_amplitude=0.3, least_bag_variance=0.2, covariate_spread=2.0
)
# A baseline hazard is kept at no more than so many times.
_MOST_TIMES = 256


class Survival(NamedTuple):
    """A score is a log hazard ratio. The likelihood is the partial one, with Efron's rule for ties.

    A row of the truth is a time, and 1 for an event or 0 for none. The partial likelihood compares
    the bags with one another, so it has no intercept, and its terms are not independent.
    """

    @property
    def prior(self) -> ScorePrior:
        return _PRIOR

    def targets(self, truth: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return each bag's rank in time, its event, its weight and its place among tied events."""
        moments, events = np.unique(truth[:, 0], return_inverse=True)[1], truth[:, 1]
        # Bags with no event between them leave the risk sets together, and can share a rank.
        ranks = np.cumsum(np.bincount(moments, events) > 0, dtype=int)[moments]
        tied = pd.Series(events).groupby(ranks)
        places = events * (tied.cumsum() - 1) / tied.transform("sum").clip(lower=1)
        return np.column_stack([ranks, events, weights[:, 0], places])

    def log_likelihood(self, scores: Any, targets: Any, log_noise: Any) -> Any:
        xp = scores.__array_namespace__()
        scores = scores[:, 0] - xp.max(scores)
        return (targets[:, 1] * (scores - xp.log(_at_risk(xp.exp(scores), targets))))[:, None]

    def derivatives(
        self, scores: np.ndarray, targets: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        risks, (ranks, events, weights, places) = np.exp(scores[:, 0] - scores.max()), targets.T
        steps, ranks = events * weights / _at_risk(risks, targets), ranks.astype(int)
        hazards = np.cumsum(np.bincount(ranks, steps))[ranks]
        expected = risks * (hazards - events * np.bincount(ranks, steps * places)[ranks])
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
        """Return some times, and the (draws, times) cumulative hazard there of a score of zero.

        `scores` are (draws, bags). Each event adds an exponential step, as under a vague prior.
        """
        targets, rng = self.targets(truth, weights, weights), np.random.default_rng(0)
        order = np.flatnonzero(truth[:, 1])[np.argsort(truth[truth[:, 1] == 1, 0], kind="stable")]
        times = np.unique(
            np.quantile(truth[order, 0], np.linspace(0, 1, _MOST_TIMES), method="lower")
        )
        last = np.searchsorted(truth[order, 0], times, "right") - 1

        def draw(own: np.ndarray) -> np.ndarray:
            steps = rng.exponential(weights[order, 0]) / _at_risk(np.exp(own), targets)[order]
            return np.cumsum(steps)[last]

        return times, np.array([draw(own) for own in scores], np.float32)


def _at_risk(risks: Any, targets: Any) -> Any:
    """Return, for each bag, the total risk of the bags that are still followed at its time."""
    xp = risks.__array_namespace__()
    ranks, events, weights, places = targets.T
    ranks, risks = ranks.astype(np.int32), weights * risks
    size = {"minlength" if xp is np else "length": len(risks) + 1}
    leaving, tied = (xp.bincount(ranks, own, **size) for own in (risks, risks * events))
    return xp.cumsum(leaving[::-1])[::-1][ranks] - places * tied[ranks] + 1e-30


def concordance(truth: np.ndarray, risks: np.ndarray, weights: Any = None) -> float:
    """Return Harrell's C: how often, of two bags, the one whose event came first had more risk.

    Equal risks count a half. With no pair to compare it is NaN.
    """
    weights = np.ones(len(risks)) if weights is None else np.asarray(weights, float)
    # A bag that was censored at the time of another's event counts as the later one.
    times = 2 * np.unique(truth[:, 0], return_inverse=True)[1] + (truth[:, 1] == 0)
    order = np.argsort(-times, kind="stable")
    times, weights, events = times[order], weights[order], (weights * truth[:, 1])[order]
    ranks = np.unique(risks, return_inverse=True)[1][order]

    def pairs(kinds: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> float:
        """Add up earlier · later over the pairs that are of one kind."""
        by_kind = np.argsort(kinds, kind="stable")
        before = np.r_[0, np.cumsum(later[by_kind])]
        is_new_kind = np.diff(kinds[by_kind], prepend=-1) != 0
        is_new_time = is_new_kind | (np.diff(times[by_kind], prepend=-1) != 0)
        start, end = (np.flatnonzero(one)[np.cumsum(one) - 1] for one in (is_new_kind, is_new_time))
        return earlier[by_kind] @ (before[end] - before[start])

    # Each pair of unequal ranks is counted at the highest bit in which they differ.
    bits = ((bit, ranks >> bit & 1) for bit in range(int(ranks.max()).bit_length()))
    right = sum(pairs(ranks >> bit + 1, events * on, weights * (1 - on)) for bit, on in bits)
    total = pairs(0 * ranks, events, weights)
    return float((right + pairs(ranks, events, weights) / 2) / total) if total else np.nan
