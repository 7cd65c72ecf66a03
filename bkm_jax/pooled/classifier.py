"""The pooled model's predictions of classes and labels, for bags and for instances."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from bkm_jax.data.bag_array import BagArray
from bkm_jax.pooled.link import Link
from bkm_jax.pooled.neighbours import Neighbours
from bkm_jax.pooled.posterior import PooledPosterior, ProjectedBags
from bkm_jax.posterior import shares
from bkm_jax.posterior.classifier import (
    EMPTY_LOG_ODDS,
    Classifier,
    DrawBatches,
    mean_log_odds,
    moments,
    probabilities,
)

# Log odds. A known share moves the link's offset by at most this, which saturates most instances.
_MAX_SHIFT = 20.0
# A share is refused if the nearest reachable share is off by more than this factor.
_SHARE_TOLERANCE = 1.25
# The share aimed at stays inside the reachable range by up to the range divided by this. Its ends
# are reached only in the limit, where the ranking would be all that is left.
_MARGIN_DIVISOR = 50
# Newton steps that bring each draw's share to the mean share. Each is a pass over the bags.
_SHIFT_STEPS = 3
# The floor on the derivative of a log share in those steps, lest a saturated draw overshoot.
_MIN_SHARE_SLOPE = 0.2


@dataclass(frozen=True)
class PooledClassifier(PooledPosterior, Classifier):
    """The posterior of the pooled model for classes or labels.

    P(instance is positive) = P(its bag is positive) · P(instance is positive | its bag is).
    """

    link: Link
    fitted_link: Link
    """The link as it was fitted, before any calibration."""
    neighbours: Neighbours | None
    shifts: np.ndarray | None = None
    """(draws, outputs): what each draw adds to the link's offset, to meet a known share."""
    shown: int | None = None
    """The only output to return, in the estimator of a single class; or None for all outputs."""

    @property
    def _shown_outputs(self) -> slice:
        return slice(None) if self.shown is None else slice(self.shown, self.shown + 1)

    def log_odds_draws(self, bags: BagArray) -> np.ndarray:
        def of_batch(part: BagArray) -> np.ndarray:
            non_empty = self._log_odds(self.project(part))[..., self._shown_outputs]
            log_odds = np.full((len(non_empty), len(part), non_empty.shape[2]), EMPTY_LOG_ODDS)
            log_odds[:, part.sizes > 0] = non_empty
            return log_odds

        return self.by_sorted_batch(bags, of_batch)

    def instance_draws(self, bags: BagArray, context: bool = True) -> DrawBatches:
        blocks = self._instance_probabilities(bags, context)
        return ((rows, block[..., self._shown_outputs]) for rows, block in blocks)

    def instance_moments(self, bags: BagArray, context: bool = True) -> np.ndarray:
        def of_batch(part: BagArray) -> np.ndarray:
            blocks = self._instance_probabilities(part, context)
            return np.hstack([moments(block) for _, block in blocks])

        return self.by_batch(bags, of_batch, axis=1)[..., self._shown_outputs]

    def count_interval(self, bags: BagArray, tails: list[float]) -> np.ndarray:
        link = self.link
        errors = link.offset_errors(self.num_draws)
        usual_shares = expit(logit(link.share) + link.sensitivity * errors)

        def counts_of(part: BagArray) -> np.ndarray:
            projected, is_filled = self.project(part), part.sizes > 0
            smoothed, means, gain = self._smoothed(projected, part.coords)
            instance_blocks = partial(self._draws_around, link.log_odds(means), smoothed, gain)
            counts, used_draws = shares.count_draws(instance_blocks, usual_shares, part)
            bag_probabilities = expit(self._log_odds(projected)[used_draws])
            uniforms = np.random.default_rng(0).random(bag_probabilities.shape)
            is_positive = uniforms < bag_probabilities
            counts[:, is_filled] = is_positive * counts[:, is_filled].clip(1)
            return counts[..., self._shown_outputs]

        return shares.count_interval(counts_of, bags, tails)

    def log_odds_drop(self, bags: BagArray) -> np.ndarray:
        return self.explanation(bags)[2]

    def explanation(self, bags: BagArray) -> np.ndarray:
        def of_batch(part: BagArray) -> np.ndarray:
            rest = np.zeros((part.num_instances, self.num_outputs))
            if not part.num_instances:
                return np.zeros((3, *rest.shape))
            projected = self.with_cached_values(self.project(part))
            log_odds, rest_sizes = self._log_odds(projected), np.repeat(part.sizes - 1, part.sizes)
            for rows, scores in self.scores_without_each(projected):
                rest[rows] = mean_log_odds(self.positive_log_odds(scores, rest_sizes[rows]))
            rest[rest_sizes == 0] = EMPTY_LOG_ODDS
            drop = np.repeat(mean_log_odds(log_odds), projected.sizes, axis=0) - rest
            blocks = self._in_context(projected, part.coords, log_odds)
            return np.concatenate([np.hstack([moments(block) for _, block in blocks]), drop[None]])

        return self.by_batch(bags, of_batch, axis=1)[..., self._shown_outputs]

    def positive_log_odds(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the log odds that bags hold positives, given (draws, bags, outputs) scores."""
        return self.outcome.predict(scores, sizes)

    def positive_probabilities(self, bags: BagArray) -> np.ndarray:
        """Return (bags, outputs): the probability that each non-empty bag holds positives."""
        return self.by_batch(
            bags, lambda part: expit(self._log_odds(self.project(part))).mean(0), 0
        )

    def mean_values(self, bags: BagArray) -> np.ndarray:
        """Return (instances, outputs): the values that the link takes, after any smoothing."""
        return self.by_batch(
            bags, lambda part: self._smoothed(self.project(part), part.coords)[1], 0
        )

    def with_share(
        self, share: np.ndarray, bags: BagArray, values: np.ndarray, bag_probabilities: np.ndarray
    ) -> "PooledClassifier":
        """Move the offsets until the instances' mean probability equals each output's `share`.

        `values` and `bag_probabilities` are the bags' `mean_values` and `positive_probabilities`.
        A share of NaN leaves its output as it is.
        """
        link, sizes = self.link, bags.sizes
        weights = np.repeat(bag_probabilities, sizes, axis=0)
        offset, spreads = link.offset.copy(), link.spreads.copy()

        def share_at(output: int, shift: float) -> float:
            log_odds = link._replace(offset=link.offset + shift).given_positive_bag(values, sizes)
            return float(np.mean(weights[:, output] * expit(log_odds[:, output])))

        for output in np.flatnonzero(np.isfinite(share)).tolist():
            low, high = (share_at(output, end) for end in (-_MAX_SHIFT, _MAX_SHIFT))
            if not low / _SHARE_TOLERANCE <= share[output] <= high * _SHARE_TOLERANCE:
                raise ValueError(
                    f"A share of {share[output]:g} is out of reach: by these bags' own "
                    f"probabilities, from {low:.3g} to {high:.3g} of their instances are positive. "
                    "Give the share among all the instances of the bags that you pass."
                )
            lowest = low + min(low, high - low) / _MARGIN_DIVISOR
            goal = np.clip(share[output], lowest, high - (high - low) / _MARGIN_DIVISOR)
            offset[output] += brentq(
                lambda shift: share_at(output, shift) - goal,  # noqa: B023
                -_MAX_SHIFT,
                _MAX_SHIFT,
                xtol=1e-3,
            )
        spreads[np.isfinite(share), 1] = 0
        calibrated = replace(self, link=link._replace(offset=offset, spreads=spreads))
        # The draws differ in the scale of f, and so would still differ in their shares.
        shifts = np.zeros((self.num_draws, self.num_outputs))
        for _ in range(_SHIFT_STEPS):
            blocks = (
                block
                for part in self.parts(bags)
                for _, block in calibrated._instance_probabilities(part, True)
            )
            totals, squares = sum(np.sum([p, p * p], axis=2, dtype=float) for p in blocks)  # type: ignore[misc]
            slopes = np.maximum(1 - squares / totals, _MIN_SHARE_SLOPE)
            steps = np.log(totals.mean(axis=0) / totals) / slopes
            shifts = shifts + np.isfinite(share) * steps.clip(-1, 1)
            calibrated = replace(calibrated, shifts=shifts - shifts.mean(axis=0))
        return calibrated

    def _instance_probabilities(self, bags: BagArray, context: bool) -> DrawBatches:
        """Yield (draws, instances, outputs) probabilities. Without `context`, bags are ignored."""
        projected = self.project(bags)
        if context and bags.num_instances:
            return self._in_context(projected, bags.coords, self._log_odds(projected))
        smoothed, means, gain = self._smoothed(projected, None)
        link_log_odds = means * self.link.slope + self.link.offset_without_bag
        return self._draws_around(link_log_odds, smoothed, gain)

    def _in_context(
        self, projected: ProjectedBags, coords: np.ndarray | None, bag_log_odds: np.ndarray
    ) -> DrawBatches:
        """Yield the instances' probabilities, given the draws of their bags' log odds."""
        smoothed, means, gain = self._smoothed(projected, coords)
        bag_probabilities = probabilities(bag_log_odds.astype(np.float32))
        owners = np.repeat(range(len(projected.sizes)), projected.sizes)
        link_log_odds = self.link.given_positive_bag(means, projected.sizes)
        for rows, block in self._draws_around(link_log_odds, smoothed, gain):
            yield rows, np.multiply(block, bag_probabilities[:, owners[rows]], out=block)

    def _smoothed(
        self, projected: ProjectedBags, coords: np.ndarray | None
    ) -> tuple[ProjectedBags, np.ndarray, np.ndarray]:
        """Return the bags after any smoothing, the instances' mean values, and their gains."""
        shape = len(projected.functions), self.num_outputs
        gain, lift = np.ones(shape), np.zeros(shape)
        if self.neighbours and coords is not None:
            gain, lift = self.neighbours.scales(coords)
            functions = self.neighbours.smooth(projected.functions, coords, projected.sizes)
            projected = projected._replace(functions=functions)
        means = gain * (projected.functions @ self.mean.coefficients.of_functions.T) + lift
        return projected, means, gain

    def _draws_around(
        self, link_log_odds: np.ndarray, projected: ProjectedBags, gain: np.ndarray
    ) -> DrawBatches:
        """Yield each draw's probabilities, whose means have about the log odds `link_log_odds`."""
        # An empty block comes first, so that callers get the shape even with no instances.
        yield slice(0, 0), np.zeros((self.num_draws, 0, self.num_outputs), "f4")
        means = (projected.functions @ self.mean.coefficients.of_functions.T).astype(np.float32)
        slopes = (gain * self.link.slope).astype(np.float32)
        errors = np.float32(self.link.offset_errors(self.num_draws))
        if self.shifts is not None:
            errors += self.shifts
        for rows, values in self.values(projected):
            values -= means[rows, None]
            values *= slopes[rows, None]
            values += errors
            # The link was fitted to mean values. Widening it by the draws' variance keeps the mean
            # of their probabilities at the link's (MacKay, 1992).
            variances = np.einsum("ido,ido->io", values, values) / self.num_draws
            widened = link_log_odds[rows] * np.sqrt(1 + np.pi / 8 * variances)
            values += widened.astype("f4")[:, None]
            yield rows, probabilities(values).swapaxes(0, 1)

    def _log_odds(self, projected: ProjectedBags) -> np.ndarray:
        return self.positive_log_odds(self.scores(projected), projected.sizes)
