"""The estimator for bags that have a number."""

import os
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from bkm_jax.estimator.in_parts import in_parts
from bkm_jax.estimator.valued import ValueModel
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.numbers import fit_numbers
from bkm_jax.model.checks import check_fraction
from bkm_jax.model.kernels import PairFunction
from bkm_jax.model.prior import Prior


class BayesianKernelRegressor(RegressorMixin, ValueModel):
    """A value for each instance, learned from a number for each bag.

    It is the pooled model of `BayesianKernelMachine`. A bag's number is its instances' values,
    pooled, plus terms for the whole bag and heavy-tailed noise that may depend on its size.

    Parameters
    ----------
    pooling
        "mean", "sum", "max" or "min". With "auto" the evidence picks one of those, and the
        sharpness of a maximum or a minimum is sampled.
    noise
        The noise's standard deviation, if you know it. By default it is learned.
    inference
        "auto" runs Hamiltonian chains, and "gibbs" is taken for that. "laplace" runs none.
    fit_intercept
        With False, a typical bag's number is held at the mean of the training numbers.
    prior, pool_size
        These are for the paper's model, and must be None.
    kernel, kernel_width, num_active, standardize
        As for `BayesianKernelMachine`, but with no `kernel_width="per_feature"`.
    num_chains, num_warmup, num_samples, thinning, max_memory, random_state, progress_bar
        Likewise.

    Attributes
    ----------
    noise_
        The standard deviation of a bag's number around its expected one, in a bag of typical size.
    pooling_
        The kind of pooling that was given or picked.
    kernel_width_, standardize_, prior_, chosen_, posterior_
        As for `BayesianKernelMachine`.

    Examples
    --------
    >>> BayesianKernelRegressor(pooling="max").get_params()["pooling"]
    'max'
    """

    _covariate_measure = "effect"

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
        inference: str = "auto",
        num_chains: int | None = None,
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
        return self._posterior.noise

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
        data = BagData(self.get_params(deep=False), bags, y, checkpoint, **others)
        return self._fitted(data, *fit_numbers(data, checkpoint))

    @in_parts
    def predict(self, bags: Any, return_std: bool = False, *, bag_ids: Any = None) -> Any:
        """Return each bag's expected number.

        With `return_std`, also return the standard deviation of a new measurement of it, which
        counts the model's doubt and the noise.
        """
        checked = self._check_bags(bags, bag_ids)
        mean, spread = self._posterior.bag_moments(checked)
        return (mean, spread) if return_std else mean

    @in_parts
    def predict_interval(self, bags: Any, level: float = 0.9, *, bag_ids: Any = None) -> np.ndarray:
        """Return (bags, 2): a central interval that holds a new measurement with that chance."""
        check_fraction("level", level)
        tails = [(1 - level) / 2, (1 + level) / 2]
        checked = self._check_bags(bags, bag_ids)
        return self._posterior.interval(checked, tails)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, bag_ids: Any = None
    ) -> float:
        """Return R² on the bags X. `y` is as in `fit`."""
        return self._score("r2_score", X, bag_ids, y, sample_weight)
