"""What the pooled model says of classes and labels."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.pooled.link import Link
from bkm_jax.pooled.neighbours import Neighbours
from bkm_jax.pooled.posterior import PooledPosterior, Seen
from bkm_jax.posterior import shares
from bkm_jax.posterior.classifier import (
    EMPTY_LOG_ODDS,
    Blocks,
    Classifier,
    mean_log_odds,
    moments,
    probabilities,
)

# A known share moves the offset by at most so much. Each draw then takes so many steps towards it.
_LONGEST_SHIFT, _SHIFT_STEPS = 20.0, 3
# It is refused if the nearest share that can be reached is off by this factor.
_OUT_OF_REACH = 1.25


@dataclass(frozen=True)
class PooledClassifier(PooledPosterior, Classifier):
    """An instance's probability is its bag's, times its own given that the bag is positive."""

    link: Link
    fitted_link: Link
    """What the link was before any calibration."""
    neighbours: Neighbours | None
    shifts: np.ndarray | None = None
    """(draws, outputs): what each draw adds to the link's offset, to meet a known share."""
    shown: int | None = None
    """The one output to give, for a class's own estimator; or None for all."""

    @property
    def _shown(self) -> slice:
        return slice(None) if self.shown is None else slice(self.shown, self.shown + 1)

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        def of_stretch(part: BagArray) -> np.ndarray:
            found = self._log_odds(self.see(part))[..., self._shown]
            log_odds = np.full((len(found), len(part), found.shape[2]), EMPTY_LOG_ODDS)
            log_odds[:, part.sizes > 0] = found
            return log_odds

        return self.by_sorted_stretch(bags, of_stretch)

    def instance_draws(self, bags: BagArray, context: bool = True) -> Blocks:
        return ((rows, block[..., self._shown]) for rows, block in self._chances(bags, context))

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        def of_stretch(part: BagArray) -> np.ndarray:
            return np.hstack([moments(block) for _, block in self._chances(part, context)])

        return self.by_stretch(bags, of_stretch, axis=1)[..., self._shown]

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        link = self.link
        usual = expit(logit(link.share) + link.sensitivity * link.offset_errors(self.num_draws))

        def counts_of(part: BagArray) -> np.ndarray:
            seen, is_filled = self.see(part), part.sizes > 0
            placed, means, gain = self._placed(seen, part.coords)
            chances = partial(self._around, link.log_odds(means), placed, gain)
            counts, some = shares.count_draws(chances, usual, part)
            of_bags = expit(self._log_odds(seen)[some])
            is_positive = np.random.default_rng(0).random(of_bags.shape) < of_bags
            counts[:, is_filled] = is_positive * counts[:, is_filled].clip(1)
            return counts[..., self._shown]

        return shares.count_interval(counts_of, bags, tails)

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        def of_stretch(part: BagArray) -> np.ndarray:
            rest = np.zeros((part.num_instances, self.num_outputs))
            if not part.num_instances:
                return rest
            seen, others = self.see(part), np.repeat(part.sizes - 1, part.sizes)
            for rows, scores in self.scores_without_each(seen):
                rest[rows] = mean_log_odds(self.of_positive(scores, others[rows]))
            rest[np.repeat(seen.sizes == 1, seen.sizes)] = EMPTY_LOG_ODDS
            return np.repeat(mean_log_odds(self._log_odds(seen)), seen.sizes, axis=0) - rest

        return self.by_stretch(bags, of_stretch, axis=0)[:, self._shown]

    def of_positive(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the log odds that bags hold positives, given (draws, bags, outputs) scores."""
        return self.outcome.predict(scores, sizes)

    def positive_chances(self, bags: BagArray) -> np.ndarray:
        """Return (bags, outputs): the probability of that, for bags that are not empty."""
        return self.by_stretch(bags, lambda part: expit(self._log_odds(self.see(part))).mean(0), 0)

    def mean_values(self, bags: BagArray) -> np.ndarray:
        """Return (instances, outputs): the values that the link takes, after any smoothing."""
        return self.by_stretch(bags, lambda part: self._placed(self.see(part), part.coords)[1], 0)

    def with_share(
        self, share: np.ndarray, bags: BagArray, values: np.ndarray, of_bags: np.ndarray
    ) -> "PooledClassifier":
        """Move the offsets until the mean probabilities of the bags' instances are the shares.

        The bags have these `mean_values` and probabilities. NaN leaves an output as it is.
        """
        link, sizes, weights = self.link, bags.sizes, np.repeat(of_bags, bags.sizes, axis=0)
        offset, spreads = link.offset.copy(), link.spreads.copy()

        def reached(output: int, shift: float) -> float:
            log_odds = link._replace(offset=link.offset + shift).given_positive_bag(values, sizes)
            return float(np.mean(weights[:, output] * expit(log_odds[:, output])))

        for output in np.flatnonzero(np.isfinite(share)).tolist():
            low, high = (reached(output, end) for end in (-_LONGEST_SHIFT, _LONGEST_SHIFT))
            if not low / _OUT_OF_REACH <= share[output] <= high * _OUT_OF_REACH:
                raise ValueError(
                    f"A share of {share[output]:g} is out of reach: by these bags' own "
                    f"probabilities, from {low:.3g} to {high:.3g} of their instances are positive. "
                    "Give the share among all the instances of the bags that you pass."
                )
            # The ends are reached only in the limit, where the ranking would be all that is left.
            goal = np.clip(share[output], low + min(low, high - low) / 50, high - (high - low) / 50)
            offset[output] += brentq(
                lambda shift: reached(output, shift) - goal,  # noqa: B023
                -_LONGEST_SHIFT,
                _LONGEST_SHIFT,
                xtol=1e-3,
            )
        spreads[np.isfinite(share), 1] = 0
        found = replace(self, link=link._replace(offset=offset, spreads=spreads))
        # The draws differ in the scale of f, and so would still differ in their shares.
        shifts = np.zeros((self.num_draws, self.num_outputs))
        for _ in range(_SHIFT_STEPS):
            blocks = (block for part in self.parts(bags) for _, block in found._chances(part, True))
            totals, squares = sum(np.sum([p, p * p], axis=2, dtype=float) for p in blocks)  # type: ignore[misc]
            steps = np.log(totals.mean(axis=0) / totals) / np.maximum(1 - squares / totals, 0.2)
            shifts = shifts + np.isfinite(share) * steps.clip(-1, 1)
            found = replace(found, shifts=shifts - shifts.mean(axis=0))
        return found

    def _chances(self, bags: BagArray, context: bool) -> Blocks:
        seen = self.see(bags)
        placed, means, gain = self._placed(seen, bags.coords if context else None)
        if not (context and bags.num_instances):
            yield from self._around(means * self.link.slope + self.link.offset_alone, placed, gain)
            return
        of_bags = probabilities(self._log_odds(seen).astype(np.float32))
        owners = np.repeat(range(len(seen.sizes)), seen.sizes)
        middles = self.link.given_positive_bag(means, seen.sizes)
        for rows, chances in self._around(middles, placed, gain):
            yield rows, np.multiply(chances, of_bags[:, owners[rows]], out=chances)

    def _placed(self, seen: Seen, coords: np.ndarray | None) -> tuple[Seen, np.ndarray, np.ndarray]:
        """Return the bags after any smoothing, their mean values, and the gain on each value."""
        gain, lift = np.ones(shape := (len(seen.functions), self.num_outputs)), np.zeros(shape)
        if self.neighbours and coords is not None:
            gain, lift = self.neighbours.scales(coords)
            functions = self.neighbours.smooth(seen.functions, coords, seen.sizes)
            seen = seen._replace(functions=functions)
        return seen, gain * (seen.functions @ self.mean.coefficients.of_functions.T) + lift, gain

    def _around(self, middles: np.ndarray, seen: Seen, gain: np.ndarray) -> Blocks:
        """Yield each draw's probabilities, whose means have about the log odds `middles`."""
        yield slice(0, 0), np.zeros((self.num_draws, 0, self.num_outputs), "f4")
        means = (seen.functions @ self.mean.coefficients.of_functions.T).astype(np.float32)
        slopes = (gain * self.link.slope).astype(np.float32)
        errors = np.float32(self.link.offset_errors(self.num_draws))
        errors += 0 if self.shifts is None else self.shifts
        for rows, values in self.values(seen):
            values -= means[rows, None]
            values *= slopes[rows, None]
            values += errors
            # The link was fitted to mean values. Widening it by the draws' variance keeps the mean
            # of their probabilities at the link's own (MacKay, 1992).
            variances = np.einsum("ido,ido->io", values, values) / self.num_draws
            values += (middles[rows] * np.sqrt(1 + np.pi / 8 * variances)).astype("f4")[:, None]
            yield rows, probabilities(values).swapaxes(0, 1)

    def _log_odds(self, seen: Seen) -> np.ndarray:
        return self.of_positive(self.scores(seen), seen.sizes)
