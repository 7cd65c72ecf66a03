"""The pooled model's results for its training bags, whose labels are known."""

from typing import Any, cast

import numpy as np
from scipy.special import expit

from bkm_jax.model.products import in_threads
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.pooled.classifier import PooledClassifier
from bkm_jax.pooled.design import Design
from bkm_jax.pooled.expansion import Target
from bkm_jax.pooled.parameters import Coefficients
from bkm_jax.pooled.posterior import PooledPosterior
from bkm_jax.pooled.scores import bag_scores, log_noise, pool
from bkm_jax.posterior.export import BagDraws

# Values (instances times rows of coefficients) computed at a time, which bounds the memory.
_BLOCK_CELLS = 2**21
# The fewest rows of coefficients in such a block, since each block is a pass over the instances.
_MIN_BLOCK_ROWS = 16
# The draws for ArviZ are thinned to about this number at most, which bounds a saved model's size.
_MAX_DRAWS = 512
# They are thinned further if they would need more values than this, which bounds the time.
_MAX_CELLS = 2**25
# The limit on values never lowers the cap below this number of draws.
_MIN_DRAWS = 128


def given_labels(
    posterior: PooledClassifier, design: Design, truth: np.ndarray, coords: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each instance's probability given its bag's label, and its prototype score.

    Both are (instances, outputs). The prototype score is the instance's share in its bag's pooled
    value, times the bag's label. A bag with no label uses its predicted probability.
    """
    mean = posterior.mean.coefficients
    values = design.values(mean.of_functions)
    pooled, shares = pool(values, mean.sharpness, design.sizes)
    labels = truth
    if np.isnan(truth).any():
        scores = _scores(design, mean, pooled - posterior.mean.centre)
        labels = np.where(
            np.isnan(truth), expit(posterior.outcome.predict(scores, design.sizes)), truth
        )
    labels = np.repeat(labels, design.sizes, axis=0)
    if posterior.neighbours and coords is not None:
        gain, lift = posterior.neighbours.scales(coords)
        values = gain * posterior.neighbours.smooth(values, coords, design.sizes) + lift
    probabilities = labels * expit(posterior.link.given_positive_bag(values, design.sizes))
    return np.where(design.known == UNKNOWN, probabilities, design.known), labels * shares


def bag_draws(
    posterior: PooledPosterior,
    target: Target,
    truth: np.ndarray,
    is_filled: np.ndarray,
    num_chains: int,
) -> list[BagDraws]:
    """Return each output's record for ArviZ. Empty bags, which the design lacks, are negative."""
    design, outputs, outcome = target.design, posterior.num_outputs, posterior.outcome
    max_draws = np.clip(_MAX_CELLS / (len(design.rows) * outputs), _MIN_DRAWS, _MAX_DRAWS)
    stride = int(np.ceil(posterior.num_draws / max_draws))
    chosen = np.arange(posterior.num_draws * outputs).reshape(num_chains, -1, outputs)[:, ::stride]
    coefficients, centres, _ = posterior.draws.take(chosen.ravel())
    scores = _scores(design, coefficients, _pooled(design, coefficients) - centres)
    scores, noise = (
        _by_draw(part, outputs) for part in (scores, log_noise(design.linear, coefficients))
    )
    terms = [
        outcome.log_likelihood(draw_scores, design.targets, draw_noise)
        for draw_scores, draw_noise in zip(scores, noise, strict=True)
    ]
    terms = np.array(terms) * np.isfinite(truth[None, :, :1]) - np.log(getattr(outcome, "unit", 1))
    simulated = cast(Any, outcome).simulate(scores, noise, design.sizes, np.random.default_rng(0))

    def for_all_bags(values: np.ndarray) -> np.ndarray:
        filled = np.zeros((*values.shape[:-1], len(is_filled)), values.dtype)
        filled[..., is_filled] = values
        return filled.reshape(*chosen.shape[:2], -1) if values.ndim > 1 else filled

    return [
        BagDraws(
            stride=stride,
            observed=for_all_bags(truth[:, output]),
            log_likelihood=for_all_bags(terms[..., output % terms.shape[2]].astype(np.float32)),
            predicted=for_all_bags(simulated[..., output]),
        )
        for output in range(outputs)
    ]


def around_mode(
    sample: Target, whole: Design, mode: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and log-likelihoods of (draws, outputs, size) positions around a mode.

    Both are estimated on a `sample` of the bags, which stands for the `whole` design.
    """
    design, outputs = sample.design, len(mode)
    mode_coefficients = sample.coefficients(mode)
    drawn = sample.coefficients(np.concatenate(positions))
    pooled, at_mode = _pooled(design, drawn), _pooled(design, mode_coefficients)
    shift = _pooled(whole, mode_coefficients).mean(axis=0) - at_mode.mean(axis=0)
    centres = pooled.mean(axis=0) + np.tile(shift, len(positions))
    scores = _by_draw(_scores(design, drawn, pooled - centres), outputs)
    mode_scores = _scores(design, mode_coefficients, at_mode - at_mode.mean(axis=0) - shift)
    scores += mode_scores - scores.mean(axis=0)
    noise = log_noise(design.linear, mode_coefficients)
    terms = [
        sample.outcome.log_likelihood(draw_scores, design.targets, noise) for draw_scores in scores
    ]
    return centres, np.sum(design.weights[None] * terms, axis=(1, 2))


def _pooled(design: Design, coefficients: Coefficients) -> np.ndarray:
    """Return (bags, rows of coefficients) pooled values, before any centre is subtracted."""
    size = max(_BLOCK_CELLS // len(design.rows), _MIN_BLOCK_ROWS)

    def of_block(start: int) -> np.ndarray:
        values = design.values(coefficients.of_functions[start : start + size])
        return pool(values, coefficients.sharpness[start : start + size], design.sizes)[0]

    return np.hstack(in_threads(of_block, range(0, len(coefficients.sharpness), size)))


def _scores(design: Design, coefficients: Coefficients, centred: np.ndarray) -> np.ndarray:
    """Return (bags, rows of coefficients) scores, given the centred pooled values."""
    inner = centred + design.bag_features @ np.float32(coefficients.of_bags).T
    return bag_scores(inner, design.linear, coefficients)


def _by_draw(columns: np.ndarray, num_outputs: int) -> np.ndarray:
    """Turn (bags, draws · outputs) into (draws, bags, outputs)."""
    return columns.reshape(len(columns), -1, num_outputs).swapaxes(0, 1)
