"""From a position, which is standard normal under the prior, to the model's parameters.

A position has a row for each class or label: first the hyperparameters, then the weights of the
basis functions, of the linear terms, and of the bags' features. Functions here take NumPy's
arrays and JAX's alike, with a first axis over rows of positions.
"""

from typing import Any, NamedTuple

import numpy as np

from bkm_jax.outcomes.outcome import ScorePrior
from bkm_jax.pooled.bag_terms import BagTerms
from bkm_jax.pooled.basis import Spectrum

NUM_LINEAR = 3
"""The intercept, the slope on the log of a bag's size, and the offset of known instance labels.
Any covariates follow these."""
SCALE, SHARPNESS, BAG_AMPLITUDES = 0, 1, slice(3, 5)
"""The places of these hyperparameters in a row."""
_NUM_SCALARS = 9

# The prior standard deviations of the three linear terms, in units of the score.
_LINEAR_SPREADS = (5.0, 1.0, 5.0)
# The prior variance along a function is its eigenvalue to a power, of this mean and spread. At 1
# f is a Gaussian process, and below that it is rougher.
_POWER, _POWER_SPREAD = 0.9, 0.3
# The prior spreads of the logs of the scale and of the two bag amplitudes.
_SCALE_SPREAD, _AMPLITUDE_SPREAD = 1.2, 1.0
# The log of the first view's amplitude leads the others' by this. It is that of the ranks, which
# stray least under skewed features.
_FIRST_VIEW_LEAD = 0.5
# The shift's median amplitude, in units of the bag kernel's.
_SHIFT_AMPLITUDE = 2.0
# The median of a sampled sharpness, and the spread of its log. For labels it runs from a mean to a
# maximum. Numbers settle it so well that chains could not cross from a mean to an extreme.
# So the evidence picks the kind of pooling, and only the sharpness of an extreme is sampled.
_SAMPLED_SHARPNESS = {
    "auto": (2.0, 1.0),
    "max": (10.0, 0.7),
    "min": (-10.0, 0.7),
}
# It approaches this and never passes it. A sharper pooling differs little, and needs shorter steps.
_SHARPNESS_CEILING = 40.0
# The least sharpness that is sampled. Nearer to zero, float32 would lose the mean in its rounding.
_LEAST_SHARPNESS = 0.01
# The sharpness of each named pooling. That of a mean only spares a division by zero: see `is_mean`.
_NAMED_SHARPNESS = {"mean": 1e-9, "sum": 1e-9, "max": 60.0, "min": -60.0}
# The prior spread of the power of a bag's size by which its pooled value is multiplied.
_SIZE_POWER_SPREAD = 0.25
# The noise in a bag of typical size has about this median, and seldom a tenth of it. A log-normal
# prior has much of its mass where f passes through every number, and chains would stick there.
_NOISE = 0.6
# For the same reason, the kernel on whole bags comes with noise. In units of the kernel's variance,
# that is so many times its median eigenvalue squared, and no less than the second number. With
# many features that eigenvalue nears 1, and the kernel could pass for all of the noise.
_NUGGET, _LEAST_NUGGET = 1.5, 0.06
# The prior spread of the power of a bag's size by which its noise is multiplied.
_NOISE_POWER_SPREAD = 0.35


class PooledPrior(NamedTuple):
    """The prior, as float32 arrays."""

    log_variances: Any
    """(functions,) the logs of the basis's eigenvalues, less their weighted mean."""
    is_function: Any
    """(functions,) 0 for padding."""
    view_parts: Any
    """(functions, views · functions): the matrices of `Spectrum`, side by side."""
    view_overlaps: Any
    """(views · views, functions): the diagonals of their products, two at a time."""
    amplitude_of: Any
    """(2, bag features), as in `BagTerms`."""
    linear_spreads: Any
    scale: Any
    """Its median and its ceiling."""
    sharpness: Any
    """A fixed part, then the median of a sampled part and the spread of its log."""
    bag_amplitude: Any
    size_power: Any
    """Its mean and its standard deviation."""
    known_noise: Any
    """The scale of the noise if the user gave it, or else 0."""
    nugget: Any
    """The variance of the noise that comes with the kernel on whole bags, in units of its own."""

    @classmethod
    def of(
        cls,
        spectrum: Spectrum,
        bag_terms: BagTerms,
        scores: ScorePrior,
        pooling: str,
        is_sampled: bool,
        uses_size: bool,
        fit_intercept: bool,
        noise: float | None,
        num_covariates: int,
    ) -> "PooledPrior":
        """Return the prior at or around a `pooling`. `noise` is its scale, if that is known."""
        (variances, parts), kernel = spectrum, bag_terms.kernel
        logs = np.log(np.where(variances > 0, variances, 1))
        sampled = _SAMPLED_SHARPNESS.get(pooling) if is_sampled else None
        values = cls(
            log_variances=(logs - logs @ variances / max(variances.sum(), 1e-30)) * (variances > 0),
            is_function=variances > 0,
            view_parts=np.hstack(list(parts)),
            view_overlaps=np.einsum("vkl,ukl->vuk", parts, parts).reshape(-1, len(variances)),
            amplitude_of=bag_terms.amplitude_of,
            linear_spreads=np.r_[
                np.multiply(_LINEAR_SPREADS, [fit_intercept, uses_size, 1]),
                np.full(num_covariates, scores.covariate_spread),
            ],
            scale=(scores.scale, scores.scale_ceiling),
            sharpness=(_LEAST_SHARPNESS, *sampled)
            if sampled
            else (_NAMED_SHARPNESS[pooling], 0, 0),
            bag_amplitude=scores.bag_amplitude,
            size_power=(pooling == "sum", _SIZE_POWER_SPREAD * uses_size),
            known_noise=noise or 0,
            nugget=max(_NUGGET * kernel.median_variance**2, _LEAST_NUGGET) if kernel else 0,
        )
        return cls(*(np.asarray(value, np.float32) for value in values))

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
    """Each field is (rows,) unless it says otherwise."""

    scale: Any
    """s: the prior standard deviation of an instance's value s · f."""
    sharpness: Any
    """r: near 0 the pooling is a mean, and far from it a maximum or a minimum."""
    smoothness: Any
    """The power of a function's eigenvalue that is its prior variance."""
    bag_amplitude: Any
    shift_amplitude: Any
    size_power: Any
    label_slope: Any
    """The log odds of a known instance label, for each unit of the instance's value."""
    log_noise: Any
    noise_power: Any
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
    return bool(np.abs(sharpness).max() < 1e-5)


def hyperparameters(position: Any, prior: PooledPrior) -> Hyperparameters:
    """Return the hyperparameters at some rows of positions."""
    xp = position.__array_namespace__()
    scale, sharpness, power, kernel, shift, size, slope, noise, noise_power = (
        position[:, index] for index in range(_NUM_SCALARS)
    )

    def capped(median: Any, log_factor: Any) -> Any:
        return 1 / (xp.exp(-log_factor) / median + 1 / prior.scale[1])

    scale = capped(prior.scale[0], _SCALE_SPREAD * scale)
    sampled = prior.sharpness[1] * xp.exp(prior.sharpness[2] * sharpness)
    sharpness = prior.sharpness[0] + sampled / (1 + xp.abs(sampled) / _SHARPNESS_CEILING)

    views = position[:, _NUM_SCALARS : prior.num_hyperparameters]
    views = xp.exp(views + _FIRST_VIEW_LEAD * xp.eye(1, views.shape[1], dtype=views.dtype))
    views = views / xp.sqrt(xp.mean(views**2, axis=1, keepdims=True))
    power = _POWER + _POWER_SPREAD * power
    profile = xp.exp(power[:, None] / 2 * prior.log_variances[None]) * prior.is_function[None]
    pairs = xp.reshape(views[:, :, None] * views[:, None, :], (len(views), -1))
    variance = xp.sum(profile**2 * (pairs @ prior.view_overlaps), axis=1) + 1e-12
    kernel = capped(prior.bag_amplitude, _AMPLITUDE_SPREAD * kernel)
    shift = capped(prior.bag_amplitude * _SHIFT_AMPLITUDE, _AMPLITUDE_SPREAD * shift)
    noise_variance = _NOISE**2 * xp.exp(0.8 * noise - 0.25 * xp.logaddexp(0, -noise) ** 2)
    noise_variance += prior.nugget * kernel**2
    spreads = (
        profile * (scale / xp.sqrt(variance))[:, None],
        xp.broadcast_to(prior.linear_spreads, (len(views), len(prior.linear_spreads))),
        kernel[:, None] * prior.amplitude_of[:1] + shift[:, None] * prior.amplitude_of[1:],
    )
    return Hyperparameters(
        scale=scale,
        sharpness=sharpness,
        smoothness=power,
        bag_amplitude=kernel,
        shift_amplitude=shift,
        size_power=prior.size_power[0] + prior.size_power[1] * size,
        label_slope=xp.exp(slope),
        log_noise=xp.log(xp.where(prior.known_noise > 0, prior.known_noise**2, noise_variance)) / 2,
        noise_power=xp.where(prior.known_noise > 0, 0, _NOISE_POWER_SPREAD * noise_power),
        view_amplitudes=views,
        spreads=xp.concat(spreads, axis=1),
    )


def unpack(position: Any, prior: PooledPrior) -> tuple[Hyperparameters, Coefficients]:
    """Return the hyperparameters and the coefficients at some rows of positions."""
    xp, hyper = position.__array_namespace__(), hyperparameters(position, prior)
    weights, count = position[:, prior.num_hyperparameters :], prior.num_functions
    by_view = xp.split(
        weights[:, :count] @ prior.view_parts, hyper.view_amplitudes.shape[1], axis=1
    )
    mixed = sum(hyper.view_amplitudes[:, view, None] * part for view, part in enumerate(by_view))
    others = weights[:, count:] * hyper.spreads[:, count:]
    return hyper, Coefficients(
        of_functions=mixed * hyper.spreads[:, :count],
        of_linear=others[:, : len(prior.linear_spreads)],
        of_bags=others[:, len(prior.linear_spreads) :],
        sharpness=hyper.sharpness / hyper.scale,
        size_power=hyper.size_power,
        log_noise=hyper.log_noise,
        noise_power=hyper.noise_power,
    )
