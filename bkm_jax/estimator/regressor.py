"""The estimator for bags that have a number."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from bkm_jax.estimator.in_parts import in_parts
from bkm_jax.estimator.types import BagsLike
from bkm_jax.estimator.value_model import ValueModel
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.numbers import fit_numbers
from bkm_jax.model.checks import check_fraction
from bkm_jax.model.kernels import PairFunction
from bkm_jax.model.prior import Prior
from bkm_jax.model.types import FilePath


class BayesianKernelRegressor(RegressorMixin, ValueModel):
    """A value for each instance, learned from a number for each bag.

    It is the pooled model of `BayesianKernelMachine`. A bag's number is its instances' values,
    pooled, plus terms for the whole bag and heavy-tailed noise that may depend on its size.

    Parameters
    ----------
    pooling
        "mean", "sum", "max" or "min". With "auto" the evidence picks one of the four, and the
        sharpness of a maximum or a minimum is sampled.
    noise
        The noise's standard deviation, if you know it. By default it is learned.
    inference
        "auto" runs Hamiltonian chains, and so does "gibbs". "laplace" runs none.
    fit_intercept
        With False, a typical bag's number is held at the mean of the training numbers.
    prior, pool_size
        These are for the paper's model, and must be None.
    kernel, kernel_width, num_active, standardize
        As for `BayesianKernelMachine`, but with no `kernel_width="per_feature"`.
    num_chains, num_warmup, num_samples, thinning, max_memory, random_state, progress_bar
        As for `BayesianKernelMachine`.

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
    Each bag's number is the mean of a value that is never seen: here, an instance's first feature.

    >>> bags = np.random.default_rng(0).uniform(size=(60, 5, 2))  # 60 bags of 5 instances
    >>> y = bags[:, :, 0].mean(axis=1)
    >>> model = BayesianKernelRegressor("mean", inference="laplace", progress_bar=False)
    >>> model.fit(bags[:50], y[:50]).score(bags[50:], y[50:]) > 0.9  # R² on new bags
    True
    >>> new_bag = [[0.2, 0.5], [0.8, 0.5]]
    >>> model.predict([new_bag]).round(1).tolist()
    [0.5]
    >>> model.predict_instances([new_bag])[0].round(1).tolist()
    [0.2, 0.8]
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
        bags: BagsLike,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        bag_ids: Any = None,
        checkpoint: FilePath | None = None,
    ) -> Self:
        """Draw from the posterior. `y` has a number for each bag, and no bag may be empty.

        The other arguments are as in `BayesianKernelMachine.fit`.
        """
        data = BagData(
            self.get_params(deep=False),
            bags,
            y,
            checkpoint,
            bag_ids=bag_ids,
            groups=groups,
            sample_weight=sample_weight,
        )
        return self._finish_fit(data, *fit_numbers(data, checkpoint))

    @in_parts
    def predict(self, bags: BagsLike, return_std: bool = False, *, bag_ids: Any = None) -> Any:
        """Return each bag's expected number.

        With `return_std`, also return the standard deviation of a new measurement of it, which
        includes both the posterior's uncertainty and the noise.
        """
        checked = self._encode_bags(bags, bag_ids)
        mean, spread = self._posterior.bag_moments(checked)
        return (mean, spread) if return_std else mean

    @in_parts
    def predict_interval(
        self, bags: BagsLike, level: float = 0.9, *, bag_ids: Any = None
    ) -> np.ndarray:
        """Return (bags, 2): a central interval for a new measurement, of probability `level`."""
        check_fraction("level", level)
        tails = [(1 - level) / 2, (1 + level) / 2]
        checked = self._encode_bags(bags, bag_ids)
        return self._posterior.interval(checked, tails)

    def score(
        self, X: BagsLike, y: Any = None, sample_weight: Any = None, *, bag_ids: Any = None
    ) -> float:
        """Return R² on the bags X. `y` is as in `fit`."""
        return self._score("r2_score", X, bag_ids, y, sample_weight)
