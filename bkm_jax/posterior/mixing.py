"""R-hat and effective sample size, by ranks (Vehtari et al., 2021), for many traces at once.

They agree with ArviZ's, which takes a trace at a time and seconds to import. A fit works them
out for hundreds of predictions each time it doubles.
"""

import numpy as np
from scipy import fft
from scipy.special import ndtri
from scipy.stats import rankdata

from bkm_jax.model.thresholds import MANY_CHAINS

MIN_DRAWS = 4
_NUM_SUPERCHAINS, _MOST_SHORT = 8, 32


def superchains(num_chains: int) -> np.ndarray:
    """Return the group in which each chain starts. A few chains each start alone."""
    numbers = np.arange(num_chains)
    return numbers % _NUM_SUPERCHAINS if num_chains >= MANY_CHAINS else numbers


def r_hat_and_ess(traces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both for each of (chains, draws, traces). A constant trace has no R-hat.

    Each chain counts as its two halves, so one chain is enough.
    """
    half = traces.shape[1] // 2
    if traces.shape[1] < MIN_DRAWS:
        return np.full(traces.shape[2], np.nan), np.full(traces.shape[2], np.nan)
    halves = np.moveaxis(np.concatenate([traces[:, :half], traces[:, -half:]]), 2, 0)
    bulk = _normal_scores(halves)
    tails = _normal_scores(np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
    is_nested = len(traces) >= MANY_CHAINS and traces.shape[1] <= _MOST_SHORT
    r_hat = _nested_r_hat if is_nested else _r_hat
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.fmax(r_hat(bulk), r_hat(tails)), _ess(bulk)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    ranks = rankdata(values.reshape(len(values), -1), axis=1)
    return ndtri((ranks - 3 / 8) / (ranks.shape[1] + 1 / 4)).reshape(values.shape)


def _variances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variance within chains, and the estimate of the posterior's."""
    within = values.var(axis=2, ddof=1).mean(axis=1)
    return within, values.var(axis=2).mean(axis=1) + values.mean(axis=2).var(axis=1, ddof=1)


def _r_hat(values: np.ndarray) -> np.ndarray:
    within, whole = _variances(values)
    return np.sqrt(whole / within)


def _nested_r_hat(halves: np.ndarray) -> np.ndarray:
    """Compare the groups that started together (Margossian et al., 2024).

    That asks whether the chains have forgotten their starts, and not that each be long.
    """
    groups = np.tile(superchains(halves.shape[1] // 2), 2)
    members = [halves[:, groups == group] for group in range(_NUM_SUPERCHAINS)]
    between = np.var([one.mean(axis=(1, 2)) for one in members], axis=0, ddof=1)
    return np.sqrt(1 + between / np.mean([one.var(axis=(1, 2)) for one in members], axis=0))


def _ess(values: np.ndarray) -> np.ndarray:
    _, chains, draws = values.shape
    size, (within, whole) = fft.next_fast_len(2 * draws, real=True), _variances(values)
    spectrum = np.abs(fft.rfft(values - values.mean(axis=2, keepdims=True), size)) ** 2
    covariance = fft.irfft(spectrum.mean(axis=1), size)[:, : draws // 2 * 2] / draws
    correlation = 1 - (within[:, None] - covariance) / whole[:, None]
    correlation[:, 0] = 1
    # Geyer's rule: sums of neighbouring lags, held from rising, up to the first below zero.
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    is_last = np.diff(pairs > 0, axis=1, prepend=True)
    rest = np.sum(np.maximum(correlation[:, ::2], 0) * is_last, axis=1)
    time = np.maximum(2 * pairs.clip(0).sum(axis=1) - 1 + rest, 1 / np.log10(chains * draws))
    return chains * draws / np.where(whole > 0, time, 1)
