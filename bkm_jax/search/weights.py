"""The rules that turn candidates' scores into weights. Losses are in nats, summed over bags.

A *family* is the candidates of one supervision. The first candidate's assumes least.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from bkm_jax.data.training import Training
from bkm_jax.search.candidates import Trial

# The most that the evidence counts, within a family and between families. It compares priors
# well, but is fooled where no family is true.
_MAX_GAP, _MAX_SUSPICION = 20.0, 3.0

# For bags: what a nat of evidence counts for, the part of a candidate's own loss that counts
# against it in the average, and how far behind it may be, in `_chance`s.
_EVIDENCE, _OWN_LOSS, _FURTHEST = 0.4, 0.3, 2.5
# By how much a family that assumes more must win, to lead.
_CAUTION = 1.0

# For instances: what a nat of evidence counts for.
_INSTANCE_EVIDENCE = 1.6
# In `_chance`s: the temperature, and the cost of each factor e by which a width is below `_WIDE`.
_TEMPERATURE, _NARROWNESS, _WIDE = 1.3, 1.0, 2.0
# Beside the first family's 1: the weight of one that ties with it, if its share is small or not;
# and the least part of the whole for which a family is kept.
_SMALL_SHARE, _LARGE_SHARE, _NEGLIGIBLE = 0.4, 0.05, 0.08

# Where the evidence decides: how many are kept, at what temperature, and what is few bags.
_BY_EVIDENCE, _EVIDENCE_TEMPERATURE, _HANDFUL = 12, 3.0, 8


class Scores:
    """All that speaks for or against some candidates, but for their losses on bags.

    `most` are kept for bags, and so many of the first family for instances.
    """

    def __init__(self, trials: Sequence[Trial], most: int) -> None:
        self._trials, self._most = trials, most
        rules: list[Any] = [trial.candidate.supervision for trial in trials]
        self._families = np.array([rules.index(rule) for rule in rules])
        self._widths = np.array([trial.candidate.width for trial in trials])
        self._instance_loss = np.array([trial.instance_loss for trial in trials])
        evidence = np.array([trial.evidence for trial in trials])
        best = np.array([evidence[self._families == one].max() for one in self._families])
        self._gap = np.nan_to_num(best - evidence)
        self._doubt = np.minimum(self._gap, _MAX_GAP)
        self._percents, self._suspicion = np.zeros((2, len(trials)))
        if self._families.any():
            self._percents = np.array([rule.required_positives(100) for rule in rules])
        if self._families.any() and np.isfinite(best[0]):
            # Where all families get the bags right, only the evidence tells a few positives from
            # many. A family that has none of its own takes that of the nearest share.
            apart = np.abs(self._percents[:, None] - self._percents)
            nearest = np.where(np.isfinite(best), apart, np.inf).argmin(axis=1)
            self._suspicion = _EVIDENCE * (best[0] - best[nearest])

    def alone(self, loss: np.ndarray) -> np.ndarray:
        """Return how badly each candidate does by itself."""
        return loss + _EVIDENCE * self._doubt + self._instance_loss

    def for_bags(
        self, log_odds: np.ndarray, loss: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
    ) -> tuple[int, np.ndarray]:
        """Start from the best candidate, and add in turn the one that helps the average most.

        Return the first, and the weights.
        """
        right = expit(np.where(is_positive, 1, -1) * log_odds)
        caution = _CAUTION * (self._families > 0) + self._suspicion.clip(
            -_MAX_SUSPICION, _MAX_SUSPICION
        )
        members = [int(np.argmin(self.alone(loss) + caution))]
        is_open = loss <= loss.min() + _FURTHEST * _chance(loss)
        is_open[members] = False
        while is_open.any() and (count := len(members) + 1) <= self._most:
            each = -np.log((right[members].sum(axis=0) + right) / count + 1e-30)
            total = np.sum(each * weights, axis=1)
            total += (_OWN_LOSS * loss + _EVIDENCE * self._doubt) / count
            members.append(int(np.argmin(np.where(is_open, total, np.inf))))
            is_open[members] = False
        return members[0], np.bincount(members, minlength=len(loss)) / len(members)

    def for_instances(self, loss: np.ndarray, lead: int) -> np.ndarray:
        """Weigh the candidates for instance scores, which bags alone cannot rank.

        Marking the grass classifies cows as well as marking the cows. So the scores come from
        wide kernels, and from the family that assumes least unless another is far better.
        """
        total = loss + _INSTANCE_EVIDENCE * self._doubt + self._instance_loss
        narrowness = _NARROWNESS * np.log(_WIDE / np.minimum(self._widths, _WIDE))
        merit = -(total / _chance(loss) + narrowness) / _TEMPERATURE
        # The leading candidate is the one that chains sample, so it has a say in its family.
        merit[lead] = merit[self._families == self._families[lead]].max()
        families = np.unique(self._families)
        counts = np.where(families > 0, 1 + (families == self._families[lead]), self._most)
        own = (np.where(self._families == one, merit, -np.inf) for one in families)
        within = np.array(list(map(_best, own, counts)))

        # A family that does worse on bags is soon dropped: even a small weight on its high
        # probabilities for plain negatives would bury rare positives.
        better = np.log((within[0] @ loss + 1) / (within @ loss + 1))
        between = np.minimum(3 * better, 12 * better) - within @ self._instance_loss / 4
        between -= 0.3 * self._suspicion[families].clip(-_MAX_SUSPICION, 2 * _MAX_SUSPICION)
        ties = np.where(self._percents[families] <= 15, _SMALL_SHARE, _LARGE_SHARE)
        shares = softmax(between + np.log(np.where(families > 0, ties, 1)))
        weights = np.where(shares > _NEGLIGIBLE, shares, 0) @ within
        return weights / weights.sum()

    def without_bags(self, training: Training) -> np.ndarray:
        """Do as `alone` does, where the labels are proportions or too few to leave out."""
        errors = np.nan_to_num([trial.shares for trial in self._trials] - training.proportions)
        # A handful of bags can be met in many ways, so the smoothest is taken on trust.
        ridges = np.array([trial.candidate.ridge or 1 for trial in self._trials])
        trust = min(_HANDFUL / len(training.bags), 1.2) ** 2 * np.log(self._widths * ridges**0.7)
        # Twice n·error² would be the log loss of a share near one half.
        loss = 0.5 * errors**2 @ (training.bags.sizes * training.weights)
        return self._gap + loss + self._instance_loss - trust

    def by_evidence(self, training: Training) -> np.ndarray:
        """Return the weights, for bags and instances alike, that go with `without_bags`."""
        return _best(-self.without_bags(training) / _EVIDENCE_TEMPERATURE, _BY_EVIDENCE)


def _chance(loss: np.ndarray) -> float:
    """Return the size of a difference in loss that chance could make."""
    return float(np.sqrt(loss.min() + 0.1))


def _best(merit: np.ndarray, count: int) -> np.ndarray:
    """Return the softmax of the `count` highest, and 0 for the rest or if it is next to 0."""
    kept = np.argsort(-merit, kind="stable")[:count]
    kept = kept[merit[kept] > merit[kept[0]] - 5]
    return np.bincount(kept, softmax(merit[kept]), len(merit))
