"""What a fitted classifier can say about bags."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.memory import host_memory, require_memory
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.in_parts import in_parts
from bkm_jax.estimator.types import BagsLike
from bkm_jax.model.checks import check_choice, check_count, check_fraction
from bkm_jax.model.types import AnyArray
from bkm_jax.pooled.classifier import PooledClassifier
from bkm_jax.pooled.graded import PooledGrades
from bkm_jax.posterior.classifier import Classifier
from bkm_jax.posterior.novelty import FarBagFallback
from bkm_jax.posterior.several import Several
from bkm_jax.posterior.suggestions import most_uncertain

# Bytes that `predict_draws` allows for one draw of a bag: a float64, and its temporary copies.
_BYTES_PER_BAG_DRAW = 32
# Bytes for one draw of an instance, which is a float32.
_BYTES_PER_INSTANCE_DRAW = 4


class BagPredictor(ClassifierMixin, BagModel):
    """The prediction methods of `BayesianKernelMachine`.

    Each takes bags in any form that `fit` does. Results for a table with `bag_ids` come in the
    order in which the ids first appear. With several classes, every result that is not a label
    gains an axis for them, after the axis of the bags or instances. With grades only the results
    for bags do, and an instance has one probability: that it is of the kind that raises a grade.
    """

    classes_: np.ndarray
    instance_proba_: list[np.ndarray]
    estimators_: list[Any]
    _positive_index: int

    @property
    def _has_several(self) -> bool:
        """Whether there are more than two unordered classes, or several labels."""
        return isinstance(self._posterior, Several)

    @property
    def _has_grades(self) -> bool:
        return isinstance(self._posterior, PooledGrades)

    @property
    def _has_columns(self) -> bool:
        """Whether a bag has a result for each class."""
        return self._has_several or self._has_grades

    def predict(self, bags: BagsLike, *, bag_ids: Any = None) -> np.ndarray:
        """Return each bag's most probable class, or for several labels a row of 0 and 1.

        With grades it returns the grade that serves the quadratic kappa best. That may lie further
        from the mean grade than the most probable grade does.
        """
        return self._as_labels(self.decision_function(bags, bag_ids=bag_ids))

    def _as_labels(self, scores: np.ndarray) -> np.ndarray:
        """Turn the results of `decision_function` into those of `predict`."""
        if self._has_grades:
            return self.classes_[self._posterior.decide(expit(scores))]
        if not self._has_several:
            return self.classes_[(scores > 0).astype(int)]
        is_exclusive = self._posterior.is_exclusive
        return self.classes_[scores.argmax(axis=1)] if is_exclusive else 1 * (scores > 0)

    def predict_proba(self, bags: BagsLike, *, bag_ids: Any = None) -> np.ndarray:
        """Return each bag's probability of each class in `classes_`, shaped (bags, classes)."""
        return self._as_proba(self.decision_function(bags, bag_ids=bag_ids))

    def _as_proba(self, log_odds: np.ndarray) -> np.ndarray:
        """Turn the results of `decision_function` into those of `predict_proba`."""
        return expit(log_odds if self._has_columns else np.column_stack([-log_odds, log_odds]))

    @in_parts
    def decision_function(self, bags: BagsLike, *, bag_ids: Any = None) -> np.ndarray:
        """Return each bag's log odds of `classes_[1]`, or of each of several classes."""
        checked = self._encode_bags(bags, bag_ids)
        return self._as_decision(self._posterior_for(checked).log_odds(checked))

    def score(
        self, X: BagsLike, y: Any = None, sample_weight: Any = None, *, bag_ids: Any = None
    ) -> float:
        """Return the accuracy on the bags X. `y` is as in `fit`."""
        return self._score("accuracy_score", X, bag_ids, y, sample_weight)

    @in_parts
    def predict_instance_proba(
        self, bags: BagsLike, return_std: bool = False, *, context: bool = True, bag_ids: Any = None
    ) -> Any:
        """Return each instance's probability of being positive, as one array a bag.

        Parameters
        ----------
        return_std
            Whether to return a second such list: the posterior standard deviations.
        context
            Whether an instance of the pooled model draws on its bag's own probability, and on any
            neighbours. Under the paper's model (eq. 12) each is always judged alone.
        """
        checked = self._encode_bags(bags, bag_ids)
        posterior = self._posterior_for(checked)
        if not return_std:
            return checked.split(self._drop_output_axis(posterior.instance_mean(checked, context)))
        moments = self._drop_output_axis(posterior.instance_moments(checked, context))
        return tuple(map(checked.split, moments))

    @in_parts
    def predict_interval(
        self, bags: BagsLike, level: float = 0.9, *, of: str = "probability", bag_ids: Any = None
    ) -> np.ndarray:
        """Return a central credible interval for each bag, shaped (bags, 2).

        Parameters
        ----------
        level
            The posterior probability inside the interval.
        of
            "probability" for the bag's probability of `classes_[1]`, as in `predict_proba`;
            "share" for the share of its instances that are positive (0 in an empty bag).
        """
        check_fraction("level", level)
        check_choice("of", of, ("probability", "share"))
        if of == "probability":
            return self._decision_and_interval(bags, level, bag_ids)[1]
        checked = self._encode_bags(bags, bag_ids)
        counts = self._posterior_for(checked).count_interval(checked, _tails(level)).mT
        ends = self._drop_output_axis(counts / np.maximum(checked.sizes, 1)[:, None, None])
        return ends.mT if ends.ndim == 3 else ends

    @in_parts
    def _decision_and_interval(
        self, bags: BagsLike, level: float = 0.9, bag_ids: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `decision_function` and `predict_interval`, from one pass over the draws."""
        checked = self._encode_bags(bags, bag_ids)
        log_odds = self._posterior_for(checked).log_odds_with_interval(checked, _tails(level))
        scores = self._as_decision(log_odds.mT)
        ends = np.sort(expit(scores[:, 1:]), axis=1)
        return scores[:, 0], ends.mT if ends.ndim == 3 else ends

    def predict_draws(self, bags: BagsLike, of: str = "bag", *, bag_ids: Any = None) -> np.ndarray:
        """Return the probabilities under each draw, shaped (chain, draw, bag or instance).

        Their means are `predict_proba` and `predict_instance_proba`. Several classes of the paper's
        model have as many draws as the shortest chains.

        Parameters
        ----------
        of
            "bag" for each bag's probability of `classes_[1]`; "instance" for each instance's of
            being positive, bag after bag.
        """
        check_choice("of", of, ("bag", "instance"))
        checked = self._encode_bags(bags, bag_ids)
        # (members, 2): the chains and draws of each.
        shapes = np.array(
            [member.posterior_["intercept"].shape for member in self._class_estimators()]
        )
        total = shapes.prod(1).sum()
        width = len(checked) if of == "bag" else checked.num_instances
        require_memory(
            (_BYTES_PER_BAG_DRAW if of == "bag" else _BYTES_PER_INSTANCE_DRAW) * width * total,
            f"Keeping {total:,} draws for each of {width:,} {of}s",
            "Pass fewer bags at a time.",
            host_memory(),
        )
        if of == "bag":
            draws = expit(self._as_decision(self._posterior_for(checked).log_odds_draws(checked)))
        else:
            blocks = self._posterior_for(checked).instance_draws(checked)
            draws = self._drop_output_axis(np.hstack([block for _, block in blocks]))
        num_chains = shapes[:, 0].min()
        return draws.reshape(num_chains, len(draws) // num_chains, *draws.shape[1:])

    @in_parts
    def explain(self, bags: BagsLike, *, label: Any = None, bag_ids: Any = None) -> pd.DataFrame:
        """Return a row for each instance, bag after bag, that says what it adds to its bag.

        Parameters
        ----------
        label
            With several classes, the one to explain; by default each bag's most probable.

        Returns
        -------
        DataFrame
            `bag` is the bag's id, or its number, and `position` counts from 0 within it. Any
            coordinates follow as `x` and `y`, and then any columns that the `Bags` kept.
            `probability` and `std` are as from `predict_instance_proba`. `log_odds_drop` is how
            far the bag's log odds of being positive would fall without the instance.
            `prototype_bag` and `prototype_position` name the nearest of the training instances
            that stand for the kernel's centres. With several classes, `class` names the class
            explained, and the log odds are of that class against the rest.
        """
        checked = self._encode_bags(bags, bag_ids)
        if not self._has_several:
            if label is not None:
                raise ValueError("label is for several classes. With two, drop it.")
            return self._with_kept_columns(self._explain(checked, 0), bags)
        names = self.classes_.tolist()
        modelled = [index for index, member in enumerate(self.estimators_) if member is not None]
        if label is None:
            log_odds = self._posterior_for(checked).log_odds(checked)
            chosen = np.array(modelled)[log_odds[:, modelled].argmax(axis=1)]
        else:
            check_choice("label", label, [names[index] for index in modelled])
            chosen = np.full(len(checked), names.index(label))
        parts = []
        for index in np.unique(chosen):
            part = self._explain(checked.select(chosen == index), index)
            part.insert(2, "class", names[index])
            parts.append(part.set_axis(np.flatnonzero((chosen == index)[checked.owners()])))
        return self._with_kept_columns(pd.concat(parts).sort_index().reset_index(drop=True), bags)

    def suggest_labels(self, n: int = 20) -> pd.DataFrame:
        """Name up to `n` training instances whose labels would teach the model much.

        Returns
        -------
        DataFrame
            `bag`, `position`, `probability` and an empty `label`, and with several classes
            `class`. Fill in 1 or 0, and pass it to `calibrate` or `fit` as `instance_labels`.
            Instances whose labels are known, or follow from their bags', are never named.
        """
        check_is_fitted(self)
        check_count("n", n, 1)
        sizes = np.array([len(bag) for bag in self.instance_proba_])
        proba = np.concatenate(self.instance_proba_).reshape(sizes.sum(), -1)
        owners = np.repeat(np.arange(len(sizes)), sizes)
        first = self._class_estimators()[0]
        is_modelled = [member is not None for member in getattr(self, "estimators_", [self])]
        is_pooled = isinstance(first._posterior, PooledClassifier)
        # A probability of zero leaves no doubt, which rules out dropped bags and classes.
        eligible = proba * np.outer(first._bag_ids.is_kept[owners], is_modelled)
        rows, columns = most_uncertain(eligible, owners, n, at_random=is_pooled)
        position = rows - (np.cumsum(sizes) - sizes)[owners[rows]]
        table = {"bag": first._bag_ids.ids[owners[rows]], "position": position}
        if self._has_several:
            table["class"] = self.classes_[columns]
        table |= {"probability": proba[rows, columns], "label": np.full(len(rows), np.nan)}
        return pd.DataFrame(table).infer_objects()

    def _class_estimators(self) -> list[Any]:
        if self._has_several:
            return [member for member in self.estimators_ if member is not None]
        return [self]

    def _drop_output_axis(self, values: np.ndarray) -> np.ndarray:
        """Drop the last axis, which is over the outputs, unless there are several classes."""
        return values if self._has_several else values[..., 0]

    def _as_decision(self, log_odds: AnyArray) -> Any:
        """Turn (..., outputs) log odds into decisions: with two classes, those of `classes_[1]`."""
        if self._has_columns:
            return log_odds
        return log_odds[..., 0] if self._positive_index else -log_odds[..., 0]

    def _score_draws(self, bags: BagArray) -> np.ndarray:
        if self._has_grades:
            return self._posterior.positive_log_odds(
                self._posterior.scores(self._posterior.project(bags)), bags.sizes
            )
        return self._posterior.log_odds_draws(bags)

    def _posterior_for(self, bags: BagArray, output: int | None = None) -> Classifier:
        """Return the posterior, or that of one class.

        If any bags lie far outside the training data, this warns, and wraps the posterior so that
        their probabilities fall back towards the base rate.
        """
        member = self.estimators_[output] if self._has_several and output is not None else self
        if not (self._novelty and self._warn_of_far_bags(bags)):
            return member._posterior
        rates = np.atleast_1d(np.concatenate(member.instance_proba_).mean(axis=0))
        labels = self._novelty.labels[:, slice(None) if output is None else [output]]
        novelty = self._novelty._replace(labels=labels)
        return FarBagFallback(member._posterior, novelty, rates)

    def _explain(self, bags: BagArray, output: int) -> pd.DataFrame:
        """Return the table of `explain` for one class."""
        posterior = self._posterior_for(bags, output)
        member = getattr(self, "estimators_", [self])[output]
        mean, std, drop = posterior.explanation(bags)[..., 0]
        return member._instance_table(bags, probability=mean, std=std, log_odds_drop=drop)


def _tails(level: float) -> list[float]:
    """Return the quantiles at the ends of a central interval."""
    return [(1 - level) / 2, (1 + level) / 2]
