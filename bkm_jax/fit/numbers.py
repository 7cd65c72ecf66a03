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
from bkm_jax.outcomes.numbers import Numbers

# A number is wild if it lies so many of the numbers' usual spreads from what was expected of it.
_WILD = 8.0
# So many such bags are named.
_MOST_NAMED = 5


def fit_numbers(data: BagData, folder: Folder) -> tuple[list[Result], Training, bool]:
    """Return the one result, unless Ctrl-C came too soon; the bags; and whether Ctrl-C came."""
    training = gather_values(data.bags, data.inputs.y, **data.inputs.labels).weighed(None)
    outcome = Numbers.of(training.values, training.bags.sizes, is_sum=False)
    fit = PooledFit(data, outcome, [training], [training])
    if data.model_name == PAPER and folder is not None:
        return [_held_in_format_2(fit, folder)], training, False
    results, interrupted = fit.run(folder)
    return [_with_wild_bags(result, training, outcome) for result in results], training, interrupted


def _with_wild_bags(result: Result, training: Training, outcome: Numbers) -> Result:
    """Warn of numbers that the fit has all but ignored, and name their bags in the summary."""
    values, posterior = training.values, result.posterior
    is_far = np.abs(values - outcome.offset) > _WILD / 2 * outcome.unit
    if not is_far.any():
        return result
    errors = values[is_far] - posterior.bag_moments(training.bags.select(is_far).loaded())[0]
    if not len(wild := np.flatnonzero(is_far)[np.abs(errors) > _WILD * outcome.unit]):
        return result
    named = ", ".join(f"{training.bags.name(bag)} ({values[bag]:g})" for bag in wild[:_MOST_NAMED])
    named += f" and {len(wild) - _MOST_NAMED} more" * (len(wild) > _MOST_NAMED)
    warnings.warn(
        f"The number of {named} is far from all that the other bags suggest, and has next to no "
        "weight in the fit. Correct it, or drop the bag if it stands for a missing value.",
        stacklevel=5,
    )
    findings = posterior.findings | {"wild numbers": named}
    return result._replace(posterior=replace(posterior, findings=findings))


def _held_in_format_2(fit: PooledFit, folder: Folder) -> Result:
    from bkm_jax.chains.checkpoint import claim
    from bkm_jax.storage.old_checkpoints import regressor_of_format_2

    assert folder is not None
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
