"""R-hat and effective sample size, by ranks (Vehtari et al., 2021), for many traces at once.

They agree with ArviZ's, which takes a trace at a time and seconds to import. A fit works them
out for hundreds of predictions each time it doubles.
"""

import numpy as np
from scipy import fft
from scipy.special import ndtri
from scipy.stats import rankdata

from bkm_jax.model.thresholds import MANY_CHAINS, MAX_NESTED_DRAWS

# Draws in a chain. With fewer, each half of the chain has no variance.
MIN_DRAWS = 4
# Groups in which many chains start. Nested R-hat compares their means, so it needs several.
_NUM_SUPERCHAINS = 8


def superchains(num_chains: int) -> np.ndarray:
    """Return the group in which each chain starts. With few chains, each is its own group."""
    numbers = np.arange(num_chains)
    return numbers % _NUM_SUPERCHAINS if num_chains >= MANY_CHAINS else numbers


def r_hat_and_ess(traces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the R-hat and the bulk ESS of each trace, given (chains, draws, traces).

    Each chain counts as its two halves, so one chain is enough. A constant trace has no R-hat.
    """
    half = traces.shape[1] // 2
    if traces.shape[1] < MIN_DRAWS:
        return np.full(traces.shape[2], np.nan), np.full(traces.shape[2], np.nan)
    halves = np.moveaxis(np.concatenate([traces[:, :half], traces[:, -half:]]), 2, 0)
    bulk = _normal_scores(halves)
    tails = _normal_scores(np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
    is_nested = len(traces) >= MANY_CHAINS and traces.shape[1] <= MAX_NESTED_DRAWS
    r_hat = _nested_r_hat if is_nested else _r_hat
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.fmax(r_hat(bulk), r_hat(tails)), _ess(bulk)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Replace each trace's values, (traces, chains, draws), by the normal scores of their ranks."""
    ranks = rankdata(values.reshape(len(values), -1), axis=1)
    return ndtri((ranks - 3 / 8) / (ranks.shape[1] + 1 / 4)).reshape(values.shape)


def _variances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each trace's variance within chains, and the estimate of its posterior variance."""
    within = values.var(axis=2, ddof=1).mean(axis=1)
    return within, values.var(axis=2).mean(axis=1) + values.mean(axis=2).var(axis=1, ddof=1)


def _r_hat(values: np.ndarray) -> np.ndarray:
    within, total = _variances(values)
    return np.sqrt(total / within)


def _nested_r_hat(halves: np.ndarray) -> np.ndarray:
    """Return nested R-hat, which compares groups that started together (Margossian et al., 2024).

    It asks whether the chains have forgotten their starts, and does not need long chains.
    """
    groups = np.tile(superchains(halves.shape[1] // 2), 2)
    members = [halves[:, groups == group] for group in range(_NUM_SUPERCHAINS)]
    between = np.var([chains.mean(axis=(1, 2)) for chains in members], axis=0, ddof=1)
    return np.sqrt(1 + between / np.mean([chains.var(axis=(1, 2)) for chains in members], axis=0))


def _ess(values: np.ndarray) -> np.ndarray:
    """Return the effective sample size of each of (traces, chains, draws)."""
    _, chains, draws = values.shape
    size = fft.next_fast_len(2 * draws, real=True)
    within, total = _variances(values)
    spectrum = np.abs(fft.rfft(values - values.mean(axis=2, keepdims=True), size)) ** 2
    covariance = fft.irfft(spectrum.mean(axis=1), size)[:, : draws // 2 * 2] / draws
    correlation = 1 - (within[:, None] - covariance) / total[:, None]
    correlation[:, 0] = 1
    # Geyer's rule sums pairs of neighbouring lags, made monotone, until a pair falls below zero.
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    is_last = np.diff(pairs > 0, axis=1, prepend=True)
    rest = np.sum(np.maximum(correlation[:, ::2], 0) * is_last, axis=1)
    floor = 1 / np.log10(chains * draws)
    autocorrelation_time = np.maximum(2 * pairs.clip(0).sum(axis=1) - 1 + rest, floor)
    return chains * draws / np.where(total > 0, autocorrelation_time, 1)
