"""The estimator for bags that have a time to an event."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.alignment import per_bag
from bkm_jax.data.bags import from_table
from bkm_jax.data.follow_up import read_follow_up
from bkm_jax.estimator.in_parts import in_parts
from bkm_jax.estimator.types import BagsLike
from bkm_jax.estimator.value_model import ValueModel
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.survival import fit_survival
from bkm_jax.model.checks import check_fraction
from bkm_jax.model.kernels import PairFunction
from bkm_jax.model.types import FilePath
from bkm_jax.outcomes.survival import concordance

# Draws × bags × times in one block of survival curves, roughly, which bounds the memory.
_BLOCK_CELLS = 2**23
# Instances in one such block, roughly, for the same reason.
_BLOCK_INSTANCES = 2**15


class BayesianKernelSurvival(ValueModel):
    """A risk for each bag and each instance's part in it, learned from times that may be censored.

    It is the pooled model of `BayesianKernelMachine`, with a bag's score for its log hazard ratio
    in Cox's model.

    Parameters
    ----------
    pooling
        "mean", "max", or "auto" to sample a pooling between the two.
    inference
        "auto" runs Hamiltonian chains, and "laplace" runs none.
    kernel, kernel_width, num_active, standardize
        As for `BayesianKernelMachine`, but with no `kernel_width="per_feature"`.
    num_chains, num_warmup, num_samples, thinning, max_memory, random_state, progress_bar
        As for `BayesianKernelMachine`.

    Attributes
    ----------
    pooling_, kernel_width_, standardize_, chosen_, posterior_
        As for `BayesianKernelMachine`.

    Examples
    --------
    Events come sooner where the first feature is high, and follow-up ends at time 2.

    >>> import pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> bags = rng.normal(size=(80, 4, 2))  # 80 patients of 4 instances
    >>> time = rng.exponential(np.exp(-3 * bags[:, :, 0].mean(axis=1)))
    >>> y = pd.DataFrame({"time": time.clip(max=2), "event": time < 2})
    >>> model = BayesianKernelSurvival(inference="laplace", progress_bar=False).fit(bags, y)
    >>> new_bags = [bags[0] - [1, 0], bags[0] + [1, 0]]
    >>> (model.predict(new_bags) > 0).tolist()  # more risk than a typical patient?
    [False, True]
    >>> (model.predict_survival(new_bags, times=[1]) > 0.5).tolist()  # likely free of it at 1?
    [[True], [False]]
    """

    _covariate_measure = "hazard_ratio"

    def __init__(
        self,
        pooling: str = "auto",
        *,
        kernel: str | PairFunction = "gaussian",
        kernel_width: Any = "auto",
        num_active: int | None = None,
        standardize: bool | str = "auto",
        inference: str = "auto",
        num_chains: int | None = None,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        thinning: int = 1,
        max_memory: float | None = None,
        random_state: int | None = 0,
        progress_bar: bool = True,
    ) -> None:
        self.pooling = pooling
        self.kernel = kernel
        self.kernel_width = kernel_width
        self.num_active = num_active
        self.standardize = standardize
        self.inference = inference
        self.num_chains = num_chains
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.thinning = thinning
        self.max_memory = max_memory
        self.random_state = random_state
        self.progress_bar = progress_bar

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
        """Draw from the posterior. No bag may be empty.

        `y` is a DataFrame with the columns `time` and `event`, or scikit-survival's structured
        array. `event` is 1 where the event was seen at that time, and 0 where follow-up ended
        without it. The other arguments are as in `BayesianKernelMachine.fit`.
        """
        # The fit reads these arguments, which this estimator does not offer.
        fixed = {"prior": None, "pool_size": None, "fit_intercept": False}
        data = BagData(
            self.get_params(deep=False) | fixed,
            bags,
            y,
            checkpoint,
            follow_up=True,
            bag_ids=bag_ids,
            groups=groups,
            sample_weight=sample_weight,
        )
        return self._finish_fit(data, *fit_survival(data, checkpoint))

    @in_parts
    def predict(self, bags: BagsLike, return_std: bool = False, *, bag_ids: Any = None) -> Any:
        """Return each bag's risk: the log of its hazard over that of a typical training bag.

        With `return_std`, also return its posterior standard deviation.
        """
        checked = self._encode_bags(bags, bag_ids)
        mean, spread = self._posterior.bag_moments(checked)
        return (mean, spread) if return_std else mean

    @in_parts
    def predict_interval(
        self, bags: BagsLike, level: float = 0.9, *, bag_ids: Any = None
    ) -> np.ndarray:
        """Return (bags, 2): a central credible interval for each bag's risk."""
        check_fraction("level", level)
        checked = self._encode_bags(bags, bag_ids)
        return self._posterior.interval(checked, [(1 - level) / 2, (1 + level) / 2])

    @in_parts
    def predict_survival(
        self,
        bags: BagsLike,
        times: ArrayLike,
        return_interval: bool = False,
        level: float = 0.9,
        *,
        bag_ids: Any = None,
    ) -> Any:
        """Return (bags, times): the probability that a bag has had no event by each time.

        A curve stays level after the last event in training. With `return_interval`, also return
        (bags, times, 2): central credible intervals of that `level`.
        """
        check_fraction("level", level)
        times = np.atleast_1d(np.asarray(times, float))
        if times.ndim != 1 or not np.all(times >= 0):
            raise ValueError("times must be a list of numbers, 0 or more, in the training's unit.")
        checked, posterior = self._encode_bags(bags, bag_ids), self._posterior
        max_bags = max(_BLOCK_CELLS // (posterior.num_draws * max(len(times), 1)), 1)
        means, ends = [], []
        for part in checked.stretches(_BLOCK_INSTANCES, max_bags):
            draws = posterior.survival_draws(part, times)
            means.append(draws.mean(axis=0, dtype=float))
            if return_interval:
                ends.append(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0))
        if return_interval:
            return np.vstack(means), np.moveaxis(np.hstack(ends), 0, 2)
        return np.vstack(means)

    def score(
        self, X: BagsLike, y: Any = None, sample_weight: Any = None, *, bag_ids: Any = None
    ) -> float:
        """Return Harrell's concordance index on the bags X. `y` is as in `fit`."""
        check_is_fitted(self)
        bags = from_table(X, bag_ids)
        truth = read_follow_up(bags, getattr(bags, "labels", None) if y is None else y)
        weights = None if sample_weight is None else per_bag(bags, sample_weight, "sample_weight")
        return concordance(truth, self.predict(bags), weights)
