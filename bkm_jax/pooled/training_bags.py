"""What a posterior of the pooled model says of the bags that it learned from."""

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

# Values are worked out for about so many instances and draws at a time.
_BLOCK_CELLS = 2**21
# ArviZ gets at most so many draws, and fewer if they would pass over so many values, down to the
# last number.
_MOST_DRAWS, _MOST_CELLS, _FEWEST_DRAWS = 512, 2**25, 128


def given_labels(
    posterior: PooledClassifier, design: Design, truth: np.ndarray, coords: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return (instances, outputs) twice: the probability of being positive, and a prototype score.

    That score is an instance's share in the pooled value of a positive bag, and 0 in the others.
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
    chances = labels * expit(posterior.link.given_positive_bag(values, design.sizes))
    return np.where(design.known == UNKNOWN, chances, design.known), labels * shares


def bag_draws(
    posterior: PooledPosterior,
    target: Target,
    truth: np.ndarray,
    is_filled: np.ndarray,
    num_chains: int,
) -> list[BagDraws]:
    """Return each output's record for ArviZ. Empty bags, which the design lacks, are negative."""
    design, outputs, outcome = target.design, posterior.num_outputs, posterior.outcome
    most = np.clip(_MOST_CELLS / (len(design.rows) * outputs), _FEWEST_DRAWS, _MOST_DRAWS)
    stride = int(np.ceil(posterior.num_draws / most))
    chosen = np.arange(posterior.num_draws * outputs).reshape(num_chains, -1, outputs)[:, ::stride]
    coefficients, centres, _ = posterior.draws.take(chosen.ravel())
    scores = _scores(design, coefficients, _pooled(design, coefficients) - centres)
    scores, noise = (
        _by_draw(part, outputs) for part in (scores, log_noise(design.linear, coefficients))
    )
    terms = [
        outcome.log_likelihood(*row)
        for row in zip(scores, [design.targets] * len(scores), noise, strict=True)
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
    some: Target, whole: Design, mode: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and log-likelihoods of (draws, outputs, size) positions around a mode.

    Both are estimated on `some` bags, which stand for the `whole`.
    """
    design, outputs = some.design, len(mode)
    middle, drawn = some.coefficients(mode), some.coefficients(np.concatenate(positions))
    pooled, at_mode = _pooled(design, drawn), _pooled(design, middle)
    shift = _pooled(whole, middle).mean(axis=0) - at_mode.mean(axis=0)
    centres = pooled.mean(axis=0) + np.tile(shift, len(positions))
    scores = _by_draw(_scores(design, drawn, pooled - centres), outputs)
    scores += _scores(design, middle, at_mode - at_mode.mean(axis=0) - shift) - scores.mean(axis=0)
    noise = log_noise(design.linear, middle)
    terms = [some.outcome.log_likelihood(own, design.targets, noise) for own in scores]
    return centres, np.sum(design.weights[None] * terms, axis=(1, 2))


def _pooled(design: Design, coefficients: Coefficients) -> np.ndarray:
    """Return (bags, rows of coefficients), before any centre is taken off."""
    size = max(_BLOCK_CELLS // len(design.rows), 16)

    def of_block(start: int) -> np.ndarray:
        values = design.values(coefficients.of_functions[start : start + size])
        return pool(values, coefficients.sharpness[start : start + size], design.sizes)[0]

    return np.hstack(in_threads(of_block, range(0, len(coefficients.sharpness), size)))


def _scores(design: Design, coefficients: Coefficients, centred: np.ndarray) -> np.ndarray:
    inner = centred + design.bag_features @ np.float32(coefficients.of_bags).T
    return bag_scores(inner, design.linear, coefficients)


def _by_draw(columns: np.ndarray, num_outputs: int) -> np.ndarray:
    """Turn (bags, draws · outputs) into (draws, bags, outputs)."""
    return columns.reshape(len(columns), -1, num_outputs).swapaxes(0, 1)
