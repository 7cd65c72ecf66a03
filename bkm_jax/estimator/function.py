"""A fitted model's prediction for one bag, as a pure JAX function.

`decision_function` works on many bags at a time in NumPy, in place and in blocks. This is the same
arithmetic in a form that can be traced, and a test checks that the two agree.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr
from jax.typing import ArrayLike
from scipy import sparse

from bkm_jax.data.encoding import Encoding
from bkm_jax.model.settings import Ranks, Scaling
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.grades import Grades
from bkm_jax.outcomes.numbers import Numbers
from bkm_jax.pooled.parameters import is_mean
from bkm_jax.pooled.posterior import PooledPosterior
from bkm_jax.pooled.regressor import PooledValues
from bkm_jax.pooled.scores import bag_scores, log_noise
from bkm_jax.pooled.views import KernelSum
from bkm_jax.posterior.classifier import Classifier, Posterior
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.posterior.pooling import FLOOR
from bkm_jax.posterior.several import OneVersusRest, Several
from bkm_jax.storage.average import AverageOfClassifiers


def as_function(
    posterior: Posterior | Classifier, encoding: Encoding, num_features: int
) -> Callable[..., Array]:
    """Return a function of (instances, features) and a mask, with a value for each output."""
    if encoding.covariates:
        raise ValueError("as_function takes a bag's features alone. Fit without the covariates.")
    if encoding.categories:
        raise ValueError(
            "as_function needs features that are numbers. Encode the categories first."
        )

    def function(features: ArrayLike, mask: ArrayLike | None = None) -> Array:
        features = jnp.asarray(features, jnp.result_type(float))
        if features.ndim != 2 or features.shape[1] != num_features or not len(features):
            raise ValueError(
                f"Expected one bag of shape (instances, {num_features}) but got {features.shape}. "
                "Use jax.vmap for several."
            )
        mask = jnp.ones(len(features), bool) if mask is None else jnp.asarray(mask, bool)
        if (fill := encoding.fill) is not None:
            is_gap = jnp.isnan(features) | np.isnan(fill)[None] | ~mask[:, None]
            features = jnp.where(is_gap, np.nan_to_num(fill)[None], features)
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return _predict(posterior, features, mask)

    return function


@singledispatch
def _predict(posterior: Posterior | Classifier, features: Array, mask: Array) -> Array:
    """Return (outputs,): the log odds, or a number or risk. Each kind of posterior has a rule."""
    raise ValueError("This kind of model from release 2 has no such function. Fit it again.")


@_predict.register
def _predict_pooled(posterior: PooledPosterior, features: Array, mask: Array) -> Array:
    draws = _pooled_draws(posterior, features, mask)
    return draws.mean(axis=0) if isinstance(posterior, PooledValues) else _mean_log_odds(draws)


@_predict.register
def _predict_paper(posterior: PaperPosterior, features: Array, mask: Array) -> Array:
    draws, pooling = posterior.draws, posterior.pooling
    columns = posterior.kernel(
        _dense(draws.centres),
        _points(posterior.settings.ranks, posterior.settings.scaling, features),
    )
    responses = draws.coefficients.toarray() @ columns + draws.intercepts[:, None].astype("f4")
    proba = ndtr(responses).mean(axis=0) if posterior.is_sampled else ndtr(responses.mean(axis=0))
    proba, size = jnp.where(mask, proba, 0), mask.sum()
    pooled = {
        "max": proba.max(),
        "softmax": proba @ proba / (proba.sum() + 1e-15),
        "mean": proba.sum() / size,
        "sum": proba.sum(),
    }[pooling.method]
    link = jnp.log(FLOOR + pooled * (1 - 2 * FLOOR))
    link -= 0 if pooling.method == "sum" else jnp.log(FLOOR + (1 - pooled) * (1 - 2 * FLOOR))
    size_term = pooling.size_slope * jnp.log(jnp.clip(size, *pooling.size_range))
    return (pooling.slope * link + pooling.offset + size_term)[None]


@_predict.register
def _predict_average(posterior: AverageOfClassifiers, features: Array, mask: Array) -> Any:
    return sum(
        weight * _predict_paper(model, features, mask) for weight, model in posterior.bag_models()
    )


@_predict.register
def _predict_several(posterior: Several, features: Array, mask: Array) -> Array:
    if isinstance(posterior, OneVersusRest) and (
        posterior.is_exclusive or type(posterior) is not OneVersusRest
    ):
        raise ValueError("Each class has a model of its own. Use estimators_[k].as_function().")
    outputs = jnp.concatenate([_predict(model, features, mask) for model in posterior.models])
    return jnp.asarray(posterior.base_rates).at[np.flatnonzero(posterior.is_modelled)].set(outputs)


def _pooled_draws(posterior: PooledPosterior, features: Array, mask: Array) -> Array:
    """Return (draws, outputs): log odds, or numbers."""
    basis, size = posterior.basis, mask.sum()
    coefficients, centre, missed = posterior.columns
    points = [_points(view.ranks, view.scaling, features) for view in basis.views]
    columns = jnp.hstack(
        [_kernel_sum(posterior, *pair) for pair in zip(basis.columns, points, strict=True)]
    )
    functions = (columns - basis.column_means) @ basis.projection
    means = functions.mean(axis=0, where=mask[:, None])
    if is_mean(coefficients.sharpness):
        inner = coefficients.of_functions @ means
    else:
        values = functions @ coefficients.of_functions.T * coefficients.sharpness
        inner = (logsumexp(values, 0, where=mask[:, None]) - jnp.log(size)) / coefficients.sharpness
    bag_features, missed_spread = _bag_features(posterior, points[0], means, mask)
    weights = coefficients.of_bags[:, : len(bag_features)]
    inner += weights @ bag_features + missed_spread * missed - centre
    scores = bag_scores(inner[None], posterior.size_scale(size[None]), coefficients)
    scores = scores.reshape(-1, 1, posterior.num_outputs)
    if posterior.mode is not None:
        scores = posterior.outcome.around_mode(scores[-1], scores[:-1] - scores[:-1].mean(axis=0))
    if isinstance(posterior.outcome, Grades):
        noise = log_noise(posterior.size_scale(size[None]), posterior.draws.coefficients)
        return jnp.asarray(posterior.outcome.log_odds(scores, noise.T[..., None]))[:, 0]
    if isinstance(outcome := posterior.outcome, Numbers):
        return outcome.offset * (size if outcome.is_sum else 1) + outcome.unit * scores[:, 0]
    scores = scores[:, 0]
    if isinstance(outcome, Classes):
        # A class's log odds are against all the other classes together.
        scores -= logsumexp(scores[:, None] + jnp.log(1 - jnp.eye(posterior.num_outputs)), axis=2)
    shown = getattr(posterior, "shown", None)
    return scores if shown is None else scores[:, shown, None]


def _bag_features(
    posterior: PooledPosterior, points: Array, means: Array, mask: Array
) -> tuple[Array, Array | int]:
    """Return the features of the whole-bag terms, and the bag kernel's spread that they miss."""
    kernel, shift = posterior.bag_terms[:2]
    features = [jnp.zeros(0)]
    missed_spread: Array | int = 0
    if kernel:
        summaries = (
            points.mean(0, where=mask[:, None]),
            points.max(0, initial=-np.inf, where=mask[:, None]),
        )
        # A model of sparse features has no kernel on their maxima.
        pairs = zip(kernel.columns, summaries, strict=False)
        values = sum(
            _kernel_sum(posterior, kernels, summary[None])[0] for kernels, summary in pairs
        )
        features.append((values - kernel.column_means) @ kernel.projection)
        variance = kernel.height - 2 * jnp.mean(values) + kernel.column_means.mean()
        missed_variance = variance - features[-1] @ features[-1] - kernel.left_over
        missed_spread = jnp.sqrt(jnp.maximum(missed_variance, 1e-12))
    if shift:
        features.append((means - shift.mean) @ shift.projection)
    return jnp.concatenate(features), missed_spread


def _kernel_sum(posterior: PooledPosterior, kernels: KernelSum, points: Array) -> Any:
    """Return (points, centres): the sum of the kernels of each width, times their amplitudes."""
    centres = _dense(kernels.centres)
    return sum(
        amplitude * posterior.kernel(centres / root, points / root).T
        for amplitude, root in zip(
            *map(np.float32, (kernels.amplitudes, kernels.widths**0.5)), strict=True
        )
    )


def _points(ranks: Ranks | None, scaling: Scaling, features: Array) -> Array:
    """Rank and scale the features, as they were in training."""
    return scaling(features if ranks is None else ranks.traced(features))


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _mean_log_odds(draws: Array) -> Array:
    """Return the log odds of the mean probability, given (draws, outputs) log odds."""
    return logsumexp(jax.nn.log_sigmoid(draws), 0) - logsumexp(jax.nn.log_sigmoid(-draws), 0)
