"""The fit to a number for each bag."""

import warnings
from dataclasses import replace

import numpy as np

from bkm_jax.data.gathering import gather_values
from bkm_jax.data.training import Training
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.parameters import PAPER
from bkm_jax.fit.path import Folder, Result
from bkm_jax.fit.pooled import PooledFit
from bkm_jax.model.types import FilePath
from bkm_jax.outcomes.numbers import Numbers

# Multiples of `Numbers.unit`, the labels' spread. A label this far from its prediction is reported
# as an outlier. A lower limit would also report honest values in a heavy tail.
_OUTLIER_SPREADS = 8.0
# Bags. At most this many outliers are named, to keep the warning short.
_MAX_NAMED = 5


def fit_numbers(data: BagData, folder: Folder) -> tuple[list[Result], Training, bool]:
    """Fit a regressor. Return its results, the training bags, and whether Ctrl-C came.

    There is one result, or none if Ctrl-C came before the first draw.
    """
    training = gather_values(data.bags, data.inputs.y, **data.inputs.labels).with_class_weights(
        None
    )
    outcome = Numbers.of(training.values, training.bags.sizes, is_sum=False)
    fit = PooledFit(data, outcome, [training], [training])
    if data.model_name == PAPER and folder is not None:
        return [_result_from_format_2(fit, folder)], training, False
    results, interrupted = fit.run(folder)
    return [_with_outliers(result, training, outcome) for result in results], training, interrupted


def _with_outliers(result: Result, training: Training, outcome: Numbers) -> Result:
    """Warn of numbers that the fit has all but ignored, and name their bags in the summary."""
    values, posterior = training.values, result.posterior
    is_far = np.abs(values - outcome.offset) > _OUTLIER_SPREADS / 2 * outcome.unit
    if not is_far.any():
        return result
    errors = values[is_far] - posterior.bag_moments(training.bags.select(is_far).loaded())[0]
    outliers = np.flatnonzero(is_far)[np.abs(errors) > _OUTLIER_SPREADS * outcome.unit]
    if not len(outliers):
        return result
    named = ", ".join(
        f"{training.bags.name(bag)} ({values[bag]:g})" for bag in outliers[:_MAX_NAMED]
    )
    if len(outliers) > _MAX_NAMED:
        named += f" and {len(outliers) - _MAX_NAMED} more"
    warnings.warn(
        f"The number of {named} is far from all that the other bags suggest, and has next to no "
        "weight in the fit. Correct it, or drop the bag if it stands for a missing value.",
        stacklevel=5,
    )
    findings = posterior.findings | {"wild numbers": named}
    return result._replace(posterior=replace(posterior, findings=findings))


def _result_from_format_2(fit: PooledFit, folder: FilePath) -> Result:
    """Return the draws that a regressor's checkpoint of format 2 holds, without running more."""
    from bkm_jax.chains.checkpoint import claim
    from bkm_jax.storage.old_checkpoints import regressor_of_format_2

    # The checkpoint records its number of chains, and the default of format 2 was four.
    fit.default_chains = 4
    with claim(folder):
        checkpoint = fit.open_checkpoint(folder)
        plan, record = checkpoint.read_plan(), checkpoint.read_record()
    assert plan
    warnings.warn(
        f"The checkpoint in {folder} holds a regressor of version 0.2, whose chains cannot be "
        "extended. The model has the draws that it holds. Use an empty folder for a new fit.",
        stacklevel=4,
    )
    return Result(*regressor_of_format_2(plan.modes, record, fit.training))
