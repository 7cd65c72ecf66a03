"""What the estimators of numbers and of risks share: a value for each instance."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.training import Training
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.in_parts import in_parts
from bkm_jax.estimator.types import BagsLike
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.path import Result
from bkm_jax.posterior import export


class ValueModel(BagModel):
    """A model in which a bag's number, or its risk, is pooled from its instances' values."""

    @in_parts
    def predict_instances(
        self, bags: BagsLike, return_std: bool = False, *, bag_ids: Any = None
    ) -> Any:
        """Return each instance's value, as one array a bag.

        With `return_std`, return a second such list: the posterior standard deviations.
        """
        checked = self._encode_bags(bags, bag_ids)
        mean, spread = map(checked.split, self._posterior.value_moments(checked))
        return (mean, spread) if return_std else mean

    @in_parts
    def explain(self, bags: BagsLike, *, bag_ids: Any = None) -> pd.DataFrame:
        """Return a row for each instance, as `BayesianKernelMachine.explain` does.

        `value` and `std` are as from `predict_instances`, and `drop` is how far the bag's expected
        number, or its risk, would fall without the instance.
        """
        checked = self._encode_bags(bags, bag_ids)
        mean, spread = self._posterior.value_moments(checked)
        drop = self._posterior.drop(checked)
        table = self._instance_table(checked, value=mean, std=spread, drop=drop)
        return self._with_kept_columns(table, bags)

    def to_arviz(self) -> Any:
        """Return the draws for ArviZ, as `BayesianKernelMachine.to_arviz` does."""
        check_is_fitted(self)
        return export.to_arviz(self.posterior_, self._bag_draws)

    def _score_draws(self, bags: BagArray) -> np.ndarray:
        return self._posterior.number_draws(bags)[..., None]

    def _encode_bags(self, bags: BagsLike, bag_ids: Any) -> BagArray:
        checked = super()._encode_bags(bags, bag_ids)
        if not checked.sizes.all():
            name = checked.name(checked.sizes.argmin())
            raise ValueError(f"There are no instances in {name}, so it has no value. Drop it.")
        self._warn_of_far_bags(checked)
        return checked

    def _finish_fit(
        self, data: BagData, results: list[Result], training: Training, interrupted: bool
    ) -> Self:
        """Keep the result, if there is one. Then pass on a Ctrl-C, or warn of poor chains."""
        if results:
            self._store_result(results[0], data, training)
            self._store_novelty(data, training.groups, np.zeros((0, 0)))
        if interrupted:
            raise KeyboardInterrupt
        self._warn_of_chains()
        return self
