"""What the classifier, the regressor and the survival model have in common."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.alignment import per_bag
from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.bags import as_bags, from_table
from bkm_jax.data.encoding import Encoding
from bkm_jax.data.training import Training
from bkm_jax.estimator.card import card
from bkm_jax.estimator.effects import feature_effects
from bkm_jax.estimator.far_bags import single_novelty_warning
from bkm_jax.estimator.in_parts import in_parts, parts
from bkm_jax.estimator.types import BagsLike
from bkm_jax.fit.bag_data import BagData, BagIds
from bkm_jax.fit.path import Result
from bkm_jax.io.bag_sequence import Bags
from bkm_jax.model.checks import check_fraction
from bkm_jax.model.kernels import PairFunction
from bkm_jax.model.spec import CHOOSABLE
from bkm_jax.model.types import AnyArray, FilePath
from bkm_jax.posterior import diagnostics, export
from bkm_jax.posterior.novelty import Novelty
from bkm_jax.storage.archive import user_kernels, write_archive
from bkm_jax.storage.records import POSTERIOR_TYPES

if TYPE_CHECKING:
    import jax

# The largest log ratio that a covariate's row can show. Beyond about 709, exp overflows float64.
_MAX_LOG_RATIO = 700

FITTED_TYPES = POSTERIOR_TYPES | {"Roll": BagIds}
"""The classes within a stored model, by the names of their records."""


def fitted_setting(name: str) -> Any:
    """Return a fitted attribute that can be passed back to the estimator as the argument `name`."""
    return property(lambda self: self._posterior.setting(name))


class BagModel(BaseEstimator):
    """The base of all estimators: it holds a fit's posterior, and encodes new bags for it."""

    # With metadata routing on, groups reach the refits without being asked for.
    __metadata_request__fit: ClassVar = {"groups": True}

    kernel: str | PairFunction
    inference: str
    n_features_in_: int
    posterior_: dict[str, np.ndarray]
    _posterior: Any
    _bag_ids: BagIds
    _covariate_measure = "odds_ratio"
    # A model stored in format 1 has none of these.
    _encoding = Encoding()
    _predictions: diagnostics.SummaryRows | None = None
    _bag_draws: export.BagDraws | None = None
    # A model stored in format 1 or 2 lacks this.
    _novelty: Novelty | None = None

    standardize_ = fitted_setting("standardize")
    kernel_width_ = fitted_setting("kernel_width")
    prior_ = fitted_setting("prior")
    pooling_ = fitted_setting("pooling")

    def save(self, path: FilePath) -> None:
        """Write the fitted model to one file, for `bkm_jax.load`."""
        check_is_fitted(self)
        kernels = (member._posterior.kernel.function for member in self._class_estimators())
        # A user's subclass is stored under the name of the library class that it extends.
        stored = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("bkm_jax."))
        types = FITTED_TYPES | {stored.__name__: type(self)}
        write_archive(path, "model", self, types, user_kernels(self.kernel, *kernels))

    def summary(self) -> diagnostics.Summary:
        """Return a DataFrame of R-hat and effective sample sizes, headed by the settings used.

        The rows that begin with `bag_` and `instance_` stand for the predictions on up to 256
        training bags and instances: they have the worst R-hat, the median ESS and the average
        mean and sd.

        The heading, which is also in `attrs`, describes the data, gives the scores of refits on the
        bags that they left out, and says whether the chains agree. Any covariates have a line
        each, and a table in the attribute `covariates`. Warns with `ConvergenceWarning` if the
        chains disagree.
        """
        check_is_fitted(self)
        summary = diagnostics.summarize(
            self._posterior, self.posterior_, self._predictions, self.chosen_
        )
        self._warn_of_disagreement(summary)
        if self._encoding.covariates:
            summary.covariates = self._covariate_table()
        return summary.with_overview(self._data_text())

    @in_parts
    def novelty(self, bags: BagsLike, *, bag_ids: Any = None) -> np.ndarray:
        """Return, for each bag, the share of the training bags that are less strange than it.

        Bags that resemble the training bags are spread evenly from 0 to 1. A model that was saved
        by version 0.2 or earlier kept nothing to compare with, and gives NaN.
        """
        checked = self._encode_bags(bags, bag_ids)
        return self._novelty(checked)[0] if self._novelty else np.full(len(checked), np.nan)

    def feature_effects(
        self,
        bags: BagsLike,
        features: Sequence[Any] | None = None,
        level: float = 0.9,
        *,
        bag_ids: Any = None,
    ) -> pd.DataFrame:
        """Return how much each feature matters to these bags' predictions, and in which direction.

        Parameters
        ----------
        features
            The features' names, or their column numbers if they have no names; by default all.
        level
            The posterior probability inside the intervals.

        Returns
        -------
        DataFrame
            A row for each feature, the most important first; or for each class and feature.
            `importance` is how far a bag's log odds of being positive, or its number, move on
            average when the feature is shuffled among the instances. `effect` is how far they rise
            when the feature rises by one standard deviation; a category has none. The columns that
            end in `_low` and `_high` are their intervals.
        """
        check_fraction("level", level)
        raw_bags = self._read_bags(bags, bag_ids)
        tables = feature_effects(
            lambda sample: self._score_draws(self._encoding(sample)), raw_bags, features, level
        )
        if len(tables) == 1:
            return tables[0]
        return pd.concat(tables, keys=self.classes_.tolist(), names=["class"])

    def as_function(self) -> "Callable[..., jax.Array]":
        """Return a pure function of one bag, which JAX's `jit`, `vmap` and `grad` accept.

        It takes an (instances, features) array, with the columns in the order of training, and
        returns what `decision_function` would, or a regressor's `predict`. Bags of unequal sizes
        can be padded for `vmap`: pass a boolean mask of the true instances as a second argument.
        """
        from bkm_jax.estimator.function import as_function

        check_is_fitted(self)
        predict = as_function(self._posterior, self._encoding, self.n_features_in_)
        return lambda features, mask=None: self._as_decision(predict(features, mask))

    def _as_decision(self, values: AnyArray) -> Any:
        """Turn the posterior's (..., outputs) values into what the estimator returns."""
        return values[..., 0]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _repr_html_(self) -> Callable[[], str]:
        return (lambda: card(self)) if self.__sklearn_is_fitted__() else super()._repr_html_

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if self.__sklearn_is_fitted__():
            return {"text/html": card(self), "text/plain": repr(self)}
        return super()._repr_mimebundle_(**options)

    def _data_text(self) -> str:
        """Describe the training data, for the first line of the summary."""
        count = np.sum(self._class_estimators()[0]._bag_ids.is_kept)
        text = f"{count:,} bags, {self.n_features_in_:,} features"
        names = ", ".join(dict.fromkeys(covariate.name for covariate in self._encoding.covariates))
        return f"{text}, and {names}" if names else text

    def _covariate_table(self) -> pd.DataFrame:
        """Return each covariate's ratio, or its effect on a number, with a 90% interval."""
        posterior, covariates = self._posterior, self._encoding.covariates
        effects = posterior.covariate_draws()[..., getattr(posterior, "shown", 0) or 0]
        effects = effects / np.array([[covariate.scale for covariate in covariates]])
        rows = np.quantile(effects, [0.5, 0.05, 0.95], axis=0).T
        if self._covariate_measure.endswith("ratio"):
            rows = np.exp(rows.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
        titles = [covariate.title for covariate in covariates]
        return pd.DataFrame(rows, titles, [self._covariate_measure, "low", "high"])

    def _class_estimators(self) -> list[Any]:
        """Return the estimator of each modelled class, or this one if it has a single output."""
        return [self]

    def _score_draws(self, bags: BagArray) -> np.ndarray:
        """Return (draws, bags, outputs): the log odds, or the numbers."""
        raise NotImplementedError

    def _encode_bags(self, bags: BagsLike, bag_ids: Any) -> BagArray:
        """Return new bags in memory, checked and encoded as the training bags were."""
        raw_bags = self._read_bags(bags, bag_ids).loaded()
        self._encoding.check_new(raw_bags)
        return self._encoding(raw_bags)

    def _warn_of_far_bags(self, bags: BagArray) -> bool:
        """Warn of bags that lie far outside the training data. Return whether there are any."""
        far = np.flatnonzero(self._novelty(bags)[1] < 1 if self._novelty else [])
        with single_novelty_warning() as names:
            names += [f"bag {id!r}" for id in bags.index[far].tolist()]
        return len(far) > 0

    def _read_bags(self, bags: BagsLike, bag_ids: Any) -> BagArray:
        """Return new bags with the training columns, but not yet encoded."""
        check_is_fitted(self)
        names, categories = getattr(self, "feature_names_in_", None), self._encoding.categories
        return as_bags(from_table(bags, bag_ids), names, self.n_features_in_, dict(categories))

    def _count_seen(self, bags: BagsLike) -> int | None:
        """Return how many of these bags were in training, or None for a model of format 1."""
        if (seen := self._class_estimators()[0]._bag_ids.fingerprints) is None:
            return None
        fingerprints = [self._encode_bags(part, None).fingerprints() for part in parts(bags)]
        return int(np.isin(np.concatenate(fingerprints), seen).sum())

    def _score(self, metric: str, bags: Any, bag_ids: Any, y: Any, weights: Any) -> float:
        """Compare the predictions with labels and weights given in any form that `fit` takes."""
        # This import is slow, and a process that only predicts is spared it.
        from sklearn import metrics

        if y is None and isinstance(bags, Bags):
            y = bags.labels
        if y is None:
            raise ValueError("score needs labels: pass y, or Bags that have labels.")
        check_is_fitted(self)
        y = bags[y] if isinstance(y, str) else y
        bags = from_table(bags, bag_ids)
        predicted = self.predict(bags)
        y = per_bag(bags, self._in_class_order(y), "y", columns=True)
        weights = None if weights is None else per_bag(bags, weights, "sample_weight")
        return float(getattr(metrics, metric)(y, predicted, sample_weight=weights))

    def _in_class_order(self, y: Any) -> Any:
        """Put the columns of several labels in the order of `classes_`, by their names."""
        names = np.asarray(getattr(self, "classes_", [])).tolist()
        if not isinstance(y, pd.DataFrame) or y.shape[1] == 1:
            return y
        if set(names) == set(y.columns):
            return y[names]
        if all(isinstance(name, str) for name in (*names, *y.columns)):
            raise ValueError(
                f"y has the labels {list(y.columns)}, but the model {names}. Use those."
            )
        return y

    def _store_input(self, data: BagData) -> None:
        """Forget any earlier fit, and note the features and encoding of the new one."""
        # Meta-estimators keep private attributes of their own here while a fit runs.
        earlier = [name for name in vars(self) if name.endswith("_") and name[0] != "_"]
        for name in *earlier, "_posterior", "_predictions", "_bag_draws", "_bag_ids", "_novelty":
            self.__dict__.pop(name, None)
        bags = data.inputs.bags
        self.n_features_in_, self._encoding = bags.features.shape[1], data.encoding
        if bags.feature_names is not None:
            self.feature_names_in_ = np.array(bags.feature_names, object)
        self.chosen_ = tuple(filter(data.spec.is_open, CHOOSABLE))

    def _store_result(self, result: Result, data: BagData, training: Training) -> None:
        """Set the fitted attributes from the result for one output."""
        self._store_input(data)
        self._posterior, self.posterior_ = result.posterior, result.traces
        self._predictions, self._bag_draws = result.predictions, result.bag_draws
        self._bag_ids = data.bag_ids(training.first, result.posterior.centre_instances)

    def _store_novelty(self, data: BagData, groups: np.ndarray, labels: np.ndarray) -> None:
        """Keep what `novelty` needs. With several processes, only the first one's bags count."""
        self._novelty = data.processes.all_gather(lambda: Novelty.of(data.bags, groups, labels))[0]

    def _warn_of_chains(self) -> None:
        if self._posterior.is_sampled:
            diagnostics.warn_of_sampler_failures(self.posterior_)
            self._warn_of_disagreement(diagnostics.diagnose(self.posterior_, self._predictions))

    def _warn_of_disagreement(self, table: diagnostics.Summary) -> None:
        shape = self.posterior_["intercept"].shape
        diagnostics.warn_of_disagreement(table, shape, getattr(self, "hamiltonian", True))

    def _instance_table(self, bags: BagArray, **columns: np.ndarray) -> pd.DataFrame:
        """Tabulate each instance's bag and position, the `columns`, and its nearest centre."""
        nearest, owners = self._posterior.nearest_centre(bags.features), bags.owners()
        position = np.arange(bags.num_instances) - bags.starts[owners]
        prototype = {
            "prototype_bag": np.append(self._bag_ids.centre_bags, [None])[nearest],  # type: ignore[arg-type]
            "prototype_position": np.append(self._bag_ids.centre_positions, -1)[nearest],
        }
        names = {"bag": bags.index[owners], "position": position}
        return pd.DataFrame(names | columns | prototype).infer_objects()

    def _with_kept_columns(self, table: pd.DataFrame, bags: BagsLike) -> pd.DataFrame:
        """Insert the instances' coordinates and kept columns after `bag` and `position`."""
        columns = bags._instance_columns() if isinstance(bags, Bags) else {}
        for index, (name, values) in enumerate(columns.items(), 2):
            table.insert(index, f"{name}_kept" if name in table else name, values)
        return table
