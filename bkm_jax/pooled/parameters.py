"""From a position, which is standard normal under the prior, to the model's parameters.

A position has a row for each class or label: first the hyperparameters, then the weights of the
basis functions, of the linear terms, and of the bags' features. Functions here take NumPy's
arrays and JAX's alike, with a first axis over rows of positions.
"""

from typing import Any, NamedTuple

import numpy as np

from bkm_jax.model.types import AnyArray
from bkm_jax.outcomes.outcome import ScorePrior
from bkm_jax.pooled.bag_terms import BagTerms
from bkm_jax.pooled.basis import Spectrum

NUM_LINEAR = 3
"""The intercept, the slope on the log of a bag's size, and the offset of known instance labels.
Any covariates follow these."""

# The places of some hyperparameters in a row of a position.
SCALE = 0
SHARPNESS = 1
BAG_AMPLITUDES = slice(3, 5)
# The hyperparameters that come before the views' amplitudes.
_NUM_SCALARS = 9

# The vague prior standard deviation of the intercept and of the known labels' offset, in units of
# the score.
_OFFSET_STD = 5.0
# The prior variance along a function is its eigenvalue to a power, the smoothness. This is the
# power's prior mean. At 1, f is a Gaussian process, and below that it is rougher.
_SMOOTHNESS_MEAN = 0.9
# The prior standard deviation of that power, which allows values on either side of 1.
_SMOOTHNESS_STD = 0.3
# The prior standard deviation of log s: a factor of about 3 either way.
_LOG_SCALE_STD = 1.2
# The prior standard deviation of the logs of the bag kernel's and the shift's amplitudes.
_LOG_AMPLITUDE_STD = 1.0
# The prior mean of the first view's log amplitude, where the other views have 0. The first view is
# the ranks, which suffer least from skewed features.
_FIRST_VIEW_LEAD = 0.5
# The shift's median amplitude, in units of the bag kernel's.
_SHIFT_AMPLITUDE = 2.0
# The median of a sampled sharpness, and the standard deviation of its log. For labels it runs from
# a mean to a maximum. Numbers determine it so well that chains could not cross from a mean to an
# extreme. So the evidence picks their pooling, and only an extreme's sharpness is sampled.
_SAMPLED_SHARPNESS = {
    "auto": (2.0, 1.0),
    "max": (10.0, 0.7),
    "min": (-10.0, 0.7),
}
# The soft limit of a sampled sharpness. A sharper pooling differs little, and needs shorter steps.
_SHARPNESS_CEILING = 40.0
# The fixed part of a sampled sharpness. Nearer to zero, float32 would lose the mean in rounding.
_MIN_SHARPNESS = 0.01
# The sharpness of each named pooling. A mean's is not 0 only to avoid dividing by zero.
_NAMED_SHARPNESS = {"mean": 1e-9, "sum": 1e-9, "max": 60.0, "min": -60.0}
# A sharpness below this counts as a mean. It lies between a named mean's and `_MIN_SHARPNESS`.
_MAX_MEAN_SHARPNESS = 1e-5
# The prior standard deviation of p, the power of a bag's size that multiplies its pooled value. It
# keeps p well short of the 1 that would make a sum.
_SIZE_POWER_STD = 0.25
# Roughly the median scale of the noise in a bag of typical size, in units of the score.
_NOISE = 0.6
# For a standard normal z, the log of the noise's variance moves by slope · z − bend ·
# softplus(−z)². This is the slope.
_NOISE_SLOPE = 0.8
# The bend makes the noise seldom a tenth of its median. A log-normal prior would have much of its
# mass where f passes through every number, and chains would stick there.
_NOISE_BEND = 0.25
# For the same reason, the bag kernel comes with noise. In units of the kernel's variance, that is
# this factor times its median eigenvalue squared. With many features that eigenvalue nears 1, and
# the kernel could otherwise pass for all of the noise.
_NUGGET_FACTOR = 1.5
# The floor on that noise, in the same units, for a kernel whose median eigenvalue is small.
_MIN_NUGGET = 0.06
# The prior standard deviation of the power of a bag's size that multiplies its noise. A mean of
# independent errors would have a power of −½, and their sum ½.
_NOISE_POWER_STD = 0.35
# The soft limit of that power, either way. Where small bags share one number, such as a count of 0,
# the likelihood grows without end as their noise shrinks, and the fit would neglect all other bags.
_MAX_NOISE_POWER = 0.6


class PooledPrior(NamedTuple):
    """The prior's constants, as float32 arrays of NumPy or JAX."""

    log_variances: Any
    """(functions,) the logs of the basis's eigenvalues, less their weighted mean."""
    is_function: Any
    """(functions,) 0 for padding."""
    view_parts: Any
    """(functions, views · functions): the matrices of `Spectrum`, side by side."""
    view_overlaps: Any
    """(views · views, functions): the diagonal of the product of each pair of those matrices."""
    amplitude_of: Any
    """(2, bag features), as in `BagTerms`."""
    linear_spreads: Any
    """(3 + covariates,) the standard deviations of the linear terms; 0 switches a term off."""
    scale: Any
    """(2,) the median of s, and the ceiling on s and on the two bag amplitudes."""
    sharpness: Any
    """(3,) a fixed part of r, then the median of a sampled part and the spread of its log."""
    bag_amplitude: Any
    """The median amplitude of the bag kernel."""
    size_power: Any
    """(2,) the mean and the standard deviation of p."""
    known_noise: Any
    """The scale of the noise if the user gave it, or else 0."""
    nugget: Any
    """The variance of the noise that comes with the bag kernel, over the kernel's variance."""

    @classmethod
    def of(
        cls,
        spectrum: Spectrum,
        bag_terms: BagTerms,
        score_prior: ScorePrior,
        pooling: str,
        is_sampled: bool,
        uses_size: bool,
        fit_intercept: bool,
        noise: float | None,
        num_covariates: int,
    ) -> "PooledPrior":
        """Return the prior at or around a `pooling`. `noise` is the noise's scale, if known."""
        variances, parts = spectrum
        kernel = bag_terms.kernel
        logs = np.log(np.where(variances > 0, variances, 1))
        sampled = _SAMPLED_SHARPNESS.get(pooling) if is_sampled else None
        sharpness = (_MIN_SHARPNESS, *sampled) if sampled else (_NAMED_SHARPNESS[pooling], 0, 0)
        prior = cls(
            log_variances=(logs - logs @ variances / max(variances.sum(), 1e-30)) * (variances > 0),
            is_function=variances > 0,
            view_parts=np.hstack(list(parts)),
            view_overlaps=np.einsum("vkl,ukl->vuk", parts, parts).reshape(-1, len(variances)),
            amplitude_of=bag_terms.amplitude_of,
            linear_spreads=np.r_[
                _OFFSET_STD * fit_intercept,
                score_prior.size_slope_spread * uses_size,
                _OFFSET_STD,
                np.full(num_covariates, score_prior.covariate_spread),
            ],
            scale=(score_prior.scale, score_prior.scale_ceiling),
            sharpness=sharpness,
            bag_amplitude=score_prior.bag_amplitude,
            size_power=(pooling == "sum", _SIZE_POWER_STD * uses_size),
            known_noise=noise or 0,
            nugget=max(_NUGGET_FACTOR * kernel.median_variance**2, _MIN_NUGGET) if kernel else 0,
        )
        return cls(*(np.asarray(field, np.float32) for field in prior))

    @property
    def num_functions(self) -> int:
        return len(self.log_variances)

    @property
    def num_hyperparameters(self) -> int:
        return _NUM_SCALARS + self.view_parts.shape[1] // self.num_functions

    @property
    def size(self) -> int:
        """The length of a row of a position."""
        num_weights = self.num_functions + len(self.linear_spreads) + self.amplitude_of.shape[1]
        return self.num_hyperparameters + num_weights


class Hyperparameters(NamedTuple):
    """The hyperparameters on their natural scales. Each field is (rows,) unless stated."""

    scale: Any
    """s: the prior standard deviation of an instance's value s · f."""
    sharpness: Any
    """r: near 0 the pooling is a mean, and far from it a maximum or a minimum."""
    smoothness: Any
    """The power of a function's eigenvalue that is its prior variance."""
    bag_amplitude: Any
    shift_amplitude: Any
    size_power: Any
    """p: the power of a bag's size that multiplies its pooled value and bag terms."""
    label_slope: Any
    """The log odds of a known instance label, for each unit of the instance's value."""
    log_noise: Any
    noise_power: Any
    """The power of a bag's size that multiplies its noise."""
    view_amplitudes: Any
    """(rows, views), with a mean square of 1."""
    spreads: Any
    """(rows, weights): the factor from each weight to its coefficient."""


class Coefficients(NamedTuple):
    """All that a score depends on. Each field is (rows,) unless it says otherwise."""

    of_functions: Any
    """(rows, functions). They give an instance's *value*, s · f, in units of the score."""
    of_linear: Any
    """(rows, 3 + covariates)"""
    of_bags: Any
    """(rows, bag features)"""
    sharpness: Any
    """r / s, which acts on values as r does on f."""
    size_power: Any
    log_noise: Any
    noise_power: Any


def is_mean(sharpness: np.ndarray) -> bool:
    """Say whether the pooling is a plain mean, which is then taken with no exponentials."""
    return bool(np.abs(sharpness).max() < _MAX_MEAN_SHARPNESS)


def hyperparameters(position: AnyArray, prior: PooledPrior) -> Hyperparameters:
    """Return the hyperparameters at (rows, size) positions."""
    xp = position.__array_namespace__()
    scale, sharpness, smoothness, kernel, shift, size_power, label_slope, noise, noise_power = (
        position[:, index] for index in range(_NUM_SCALARS)
    )

    def capped(median: AnyArray, log_factor: AnyArray) -> AnyArray:
        """Return median · exp(log_factor), bent so that it stays below the ceiling."""
        return 1 / (xp.exp(-log_factor) / median + 1 / prior.scale[1])

    scale = capped(prior.scale[0], _LOG_SCALE_STD * scale)
    sampled = prior.sharpness[1] * xp.exp(prior.sharpness[2] * sharpness)
    sharpness = prior.sharpness[0] + sampled / (1 + xp.abs(sampled) / _SHARPNESS_CEILING)

    views = position[:, _NUM_SCALARS : prior.num_hyperparameters]
    views = xp.exp(views + _FIRST_VIEW_LEAD * xp.eye(1, views.shape[1], dtype=views.dtype))
    views = views / xp.sqrt(xp.mean(views**2, axis=1, keepdims=True))
    smoothness = _SMOOTHNESS_MEAN + _SMOOTHNESS_STD * smoothness
    # Each function's relative standard deviation. It is rescaled below, so that the instances'
    # values have the standard deviation s under any smoothness and view amplitudes.
    profile = xp.exp(smoothness[:, None] / 2 * prior.log_variances[None]) * prior.is_function[None]
    view_pairs = xp.reshape(views[:, :, None] * views[:, None, :], (len(views), -1))
    variance = xp.sum(profile**2 * (view_pairs @ prior.view_overlaps), axis=1) + 1e-12
    kernel = capped(prior.bag_amplitude, _LOG_AMPLITUDE_STD * kernel)
    shift = capped(prior.bag_amplitude * _SHIFT_AMPLITUDE, _LOG_AMPLITUDE_STD * shift)
    log_noise_factor = _NOISE_SLOPE * noise - _NOISE_BEND * xp.logaddexp(0, -noise) ** 2
    noise_variance = _NOISE**2 * xp.exp(log_noise_factor)
    noise_variance += prior.nugget * kernel**2
    noise_power = _MAX_NOISE_POWER * xp.tanh(_NOISE_POWER_STD / _MAX_NOISE_POWER * noise_power)
    spreads = (
        profile * (scale / xp.sqrt(variance))[:, None],
        xp.broadcast_to(prior.linear_spreads, (len(views), len(prior.linear_spreads))),
        kernel[:, None] * prior.amplitude_of[:1] + shift[:, None] * prior.amplitude_of[1:],
    )
    return Hyperparameters(
        scale=scale,
        sharpness=sharpness,
        smoothness=smoothness,
        bag_amplitude=kernel,
        shift_amplitude=shift,
        size_power=prior.size_power[0] + prior.size_power[1] * size_power,
        label_slope=xp.exp(label_slope),
        log_noise=xp.log(xp.where(prior.known_noise > 0, prior.known_noise**2, noise_variance)) / 2,
        noise_power=xp.where(prior.known_noise > 0, 0, noise_power),
        view_amplitudes=views,
        spreads=xp.concat(spreads, axis=1),
    )


def unpack(position: AnyArray, prior: PooledPrior) -> tuple[Hyperparameters, Coefficients]:
    """Return the hyperparameters and the coefficients at (rows, size) positions."""
    xp, hyper = position.__array_namespace__(), hyperparameters(position, prior)
    weights, num_functions = position[:, prior.num_hyperparameters :], prior.num_functions
    by_view = xp.split(
        weights[:, :num_functions] @ prior.view_parts, hyper.view_amplitudes.shape[1], axis=1
    )
    mixed = sum(hyper.view_amplitudes[:, view, None] * part for view, part in enumerate(by_view))
    linear_and_bags = weights[:, num_functions:] * hyper.spreads[:, num_functions:]
    return hyper, Coefficients(
        of_functions=mixed * hyper.spreads[:, :num_functions],
        of_linear=linear_and_bags[:, : len(prior.linear_spreads)],
        of_bags=linear_and_bags[:, len(prior.linear_spreads) :],
        sharpness=hyper.sharpness / hyper.scale,
        size_power=hyper.size_power,
        log_noise=hyper.log_noise,
        noise_power=hyper.noise_power,
    )
