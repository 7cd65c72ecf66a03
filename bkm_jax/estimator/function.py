"""A fitted model's prediction for one bag, as a pure JAX function.

`decision_function` works on many bags at a time in NumPy, in place and in blocks. This is the same
arithmetic in a form that can be traced, and a test holds the two to each other.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr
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
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.posterior.pooling import FLOOR
from bkm_jax.posterior.several import OneVersusRest, Several
from bkm_jax.storage.average import AverageOfClassifiers


def as_function(posterior: Any, encoding: Encoding, num_features: int) -> Callable[..., Array]:
    """Return a function of (instances, features) and a mask, with a value for each output."""
    if encoding.covariates:
        raise ValueError("as_function takes a bag's features alone. Fit without the covariates.")
    if encoding.categories:
        raise ValueError(
            "as_function needs features that are numbers. Encode the categories first."
        )

    def function(features: Any, mask: Any = None) -> Array:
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
def _predict(posterior: Any, features: Array, mask: Array) -> Array:
    """Return the log odds of each output, or a regressor's number."""
    raise ValueError("This kind of model from release 2 has no such function. Fit it again.")


@_predict.register
def _of_pooled(posterior: PooledPosterior, features: Array, mask: Array) -> Array:
    draws = _draws(posterior, features, mask)
    return draws.mean(axis=0) if isinstance(posterior, PooledValues) else _mean_log_odds(draws)


@_predict.register
def _of_paper(posterior: PaperPosterior, features: Array, mask: Array) -> Array:
    draws, pooling = posterior.draws, posterior.pooling
    columns = posterior.kernel(
        _dense(draws.centres),
        _points(posterior.settings.ranks, posterior.settings.scaling, features),
    )
    responses = draws.coefficients.toarray() @ columns + draws.intercepts[:, None].astype("f4")
    chances = ndtr(responses).mean(axis=0) if posterior.is_sampled else ndtr(responses.mean(axis=0))
    chances, size = jnp.where(mask, chances, 0), mask.sum()
    pooled = {
        "max": chances.max(),
        "softmax": chances @ chances / (chances.sum() + 1e-15),
        "mean": chances.sum() / size,
        "sum": chances.sum(),
    }[pooling.method]
    link = jnp.log(FLOOR + pooled * (1 - 2 * FLOOR))
    link -= 0 if pooling.method == "sum" else jnp.log(FLOOR + (1 - pooled) * (1 - 2 * FLOOR))
    sized = pooling.size_slope * jnp.log(jnp.clip(size, *pooling.size_range))
    return (pooling.slope * link + pooling.offset + sized)[None]


@_predict.register
def _of_average(posterior: AverageOfClassifiers, features: Array, mask: Array) -> Any:
    return sum(weight * _of_paper(one, features, mask) for weight, one in posterior.bag_models())


@_predict.register
def _of_several(posterior: Several, features: Array, mask: Array) -> Array:
    if isinstance(posterior, OneVersusRest) and (
        posterior.is_exclusive or type(posterior) is not OneVersusRest
    ):
        raise ValueError("Each class has a model of its own. Use estimators_[k].as_function().")
    outputs = jnp.concatenate([_predict(model, features, mask) for model in posterior.models])
    return jnp.asarray(posterior.base_rates).at[np.flatnonzero(posterior.is_modelled)].set(outputs)


def _draws(posterior: PooledPosterior, features: Array, mask: Array) -> Array:
    """Return (draws, outputs): log odds, or numbers."""
    basis, (coefficients, centre, missed), size = posterior.basis, posterior.columns, mask.sum()
    points = [_points(view.ranks, view.scaling, features) for view in basis.views]
    columns = jnp.hstack(
        [_sum(posterior, *pair) for pair in zip(basis.columns, points, strict=True)]
    )
    functions = (columns - basis.column_means) @ basis.projection
    means = functions.mean(axis=0, where=mask[:, None])
    if is_mean(coefficients.sharpness):
        inner = coefficients.of_functions @ means
    else:
        values = functions @ coefficients.of_functions.T * coefficients.sharpness
        inner = (logsumexp(values, 0, where=mask[:, None]) - jnp.log(size)) / coefficients.sharpness
    of_bags, unseen = _bag_features(posterior, points[0], means, mask)
    inner += coefficients.of_bags[:, : len(of_bags)] @ of_bags + unseen * missed - centre
    scores = bag_scores(inner[None], posterior.size_scale(size[None]), coefficients)
    scores = scores.reshape(-1, 1, posterior.num_outputs)
    if posterior.mode is not None:
        scores = posterior.outcome.around_mode(scores[-1], scores[:-1] - scores[:-1].mean(axis=0))
    if isinstance(posterior.outcome, Grades):
        noise = log_noise(posterior.size_scale(size[None]), posterior.draws.coefficients)
        return posterior.outcome.log_odds(scores, noise.T[..., None])[:, 0]
    if isinstance(outcome := posterior.outcome, Numbers):
        return outcome.offset * (size if outcome.is_sum else 1) + outcome.unit * scores[:, 0]
    scores = scores[:, 0]
    if isinstance(outcome, Classes):
        scores -= logsumexp(scores[:, None] + jnp.log(1 - jnp.eye(posterior.num_outputs)), axis=2)
    shown = getattr(posterior, "shown", None)
    return scores if shown is None else scores[:, shown, None]


def _bag_features(
    posterior: PooledPosterior, points: Array, means: Array, mask: Array
) -> tuple[Array, Any]:
    """Return the features of the terms for the whole bag, and the spread that those miss."""
    (kernel, shift), found = posterior.bag_terms[:2], [jnp.zeros(0)]
    unseen: Any = 0
    if kernel:
        summaries = (
            points.mean(0, where=mask[:, None]),
            points.max(0, initial=-np.inf, where=mask[:, None]),
        )
        # A model of sparse features has no kernel on their maxima.
        pairs = zip(kernel.columns, summaries, strict=False)
        values = sum(_sum(posterior, kernels, summary[None])[0] for kernels, summary in pairs)
        found.append((values - kernel.column_means) @ kernel.projection)
        whole = kernel.height - 2 * jnp.mean(values) + kernel.column_means.mean()
        unseen = jnp.sqrt(jnp.maximum(whole - found[-1] @ found[-1] - kernel.left_over, 1e-12))
    if shift:
        found.append((means - shift.mean) @ shift.projection)
    return jnp.concatenate(found), unseen


def _sum(posterior: PooledPosterior, kernels: KernelSum, points: Array) -> Any:
    """Return (points, centres)."""
    centres = _dense(kernels.centres)
    return sum(
        amplitude * posterior.kernel(centres / root, points / root).T
        for amplitude, root in zip(
            *map(np.float32, (kernels.amplitudes, kernels.widths**0.5)), strict=True
        )
    )


def _points(ranks: Ranks | None, scaling: Scaling, features: Array) -> Array:
    return scaling(features if ranks is None else ranks.traced(features))


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _mean_log_odds(draws: Array) -> Array:
    return logsumexp(jax.nn.log_sigmoid(draws), 0) - logsumexp(jax.nn.log_sigmoid(-draws), 0)
