"""The estimator for bags that have a number."""

import os
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.bag_array import BagArray
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.in_parts import in_parts
from bkm_jax.estimator.intake import Intake
from bkm_jax.estimator.value_fitting import ValueFit
from bkm_jax.model.checks import check_fraction
from bkm_jax.model.kernels import PairFunction
from bkm_jax.model.prior import Prior
from bkm_jax.posterior import export, values
from bkm_jax.search.values import NOISE

# The classifier's arguments that have no meaning here.
_UNUSED = {
    "supervision": None,
    "pos_label": None,
    "class_weight": None,
    "parameter_expansion": False,
    "hamiltonian": True,
    "distribute": None,
}


class BayesianKernelRegressor(RegressorMixin, BagModel):
    """A value for each instance, learned from a number for each bag.

    An instance's value is the sparse sum of kernels of `BayesianKernelMachine`. A bag's number is
    those values pooled, plus Gaussian noise. The pooling, the scaling, the width and the prior
    are chosen on left-out bags, and predictions average the best few models of that pooling.

    Parameters
    ----------
    pooling
        "mean", "sum", "max", "min" or "auto".
    noise
        The noise's standard deviation, if you know it. By default it is learned.
    kernel, kernel_width, prior, num_active, standardize, fit_intercept, inference
        As for `BayesianKernelMachine`, but with no `kernel_width="per_feature"`. The prior is for
        numbers that have been scaled to a mean of 0 and a standard deviation of 1.
    num_chains, num_warmup, num_samples, thinning, pool_size, max_memory, random_state, progress_bar
        Likewise.

    Attributes
    ----------
    noise_
        The standard deviation of a bag's number around its pooled value, from left-out bags.
    pooling_, kernel_width_, standardize_, prior_, chosen_, posterior_
        As for `BayesianKernelMachine`.

    Examples
    --------
    >>> BayesianKernelRegressor(pooling="max").get_params()["pooling"]
    'max'
    """

    def __init__(
        self,
        pooling: str = "auto",
        *,
        noise: float | None = None,
        kernel: str | PairFunction = "gaussian",
        kernel_width: Any = "auto",
        prior: Prior | None = None,
        num_active: int | None = None,
        standardize: bool | str = "auto",
        fit_intercept: bool = True,
        inference: str = "gibbs",
        num_chains: int = 4,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        thinning: int = 1,
        pool_size: int | None = None,
        max_memory: float | None = None,
        random_state: int | None = 0,
        progress_bar: bool = True,
    ) -> None:
        self.pooling = pooling
        self.noise = noise
        self.kernel = kernel
        self.kernel_width = kernel_width
        self.prior = prior
        self.num_active = num_active
        self.standardize = standardize
        self.fit_intercept = fit_intercept
        self.inference = inference
        self.num_chains = num_chains
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.thinning = thinning
        self.pool_size = pool_size
        self.max_memory = max_memory
        self.random_state = random_state
        self.progress_bar = progress_bar

    @property
    def noise_(self) -> float:
        return self._mixture.left_out[NOISE]

    def fit(
        self,
        bags: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        bag_ids: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Draw from the posterior. `y` has a number for each bag, and no bag may be empty.

        The other arguments are those of `BayesianKernelMachine.fit`.
        """
        others = {"bag_ids": bag_ids, "groups": groups, "sample_weight": sample_weight}
        intake = Intake(_UNUSED | self.get_params(deep=False), bags, y, **others)
        labels = {name: one for name, one in intake.inputs.labels.items() if name in others}
        fit = ValueFit(intake, intake.inputs.y, labels)
        result, interrupted = fit.run(checkpoint)
        if result is not None:
            self._keep(result, fit)
        if interrupted:
            raise KeyboardInterrupt
        self._warn_of_chains()
        return self

    @in_parts
    def predict(self, bags: Any, return_std: bool = False, *, bag_ids: Any = None) -> Any:
        """Return each bag's expected number.

        With `return_std`, also return the standard deviation of a new measurement of it, which
        counts the model's doubt and `noise_`.
        """
        checked = self._check_bags(bags, bag_ids)
        mean, variance = values.bag_moments(self._mixture, checked)
        return (mean, np.sqrt(variance + self.noise_**2)) if return_std else mean

    def predict_interval(self, bags: Any, level: float = 0.9, *, bag_ids: Any = None) -> np.ndarray:
        """Return (bags, 2): a central interval that holds a new measurement with that chance."""
        check_fraction("level", level)
        mean, spread = self.predict(bags, return_std=True, bag_ids=bag_ids)
        reach = ndtri((1 + level) / 2) * spread
        return np.column_stack([mean - reach, mean + reach])

    @in_parts
    def predict_instances(self, bags: Any, return_std: bool = False, *, bag_ids: Any = None) -> Any:
        """Return each instance's value, as one array a bag.

        With `return_std`, return a second such list: the posterior standard deviations.
        """
        checked = self._check_bags(bags, bag_ids)
        mean, spread = map(checked.split, values.instance_moments(self._mixture, checked))
        return (mean, spread) if return_std else mean

    @in_parts
    def explain(self, bags: Any, *, bag_ids: Any = None) -> pd.DataFrame:
        """Return a row for each instance, as `BayesianKernelMachine.explain` does.

        `value` and `std` are as from `predict_instances`, and `drop` is how far the bag's pooled
        value would fall without the instance.
        """
        checked = self._check_bags(bags, bag_ids)
        mean, spread = values.instance_moments(self._mixture, checked)
        drop = values.falls(self._mixture, mean, checked)
        return self._explanation(checked, value=mean, std=spread, drop=drop)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, bag_ids: Any = None
    ) -> float:
        """Return R² on the bags X. `y` is as in `fit`."""
        return self._score(r2_score, X, bag_ids, y, sample_weight)

    def to_arviz(self) -> Any:
        """Return the traces, as the groups `posterior` and `sample_stats`."""
        check_is_fitted(self)
        return export.to_arviz(self.posterior_, None)

    def _check_bags(self, bags: Any, bag_ids: Any) -> BagArray:
        checked = super()._check_bags(bags, bag_ids)
        if not checked.sizes.all():
            name = checked.name(checked.sizes.argmin())
            raise ValueError(f"There are no instances in {name}, so it has no value. Drop it.")
        return checked
