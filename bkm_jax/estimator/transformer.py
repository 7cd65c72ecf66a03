"""Lets any of scikit-learn's transformers go before a model of bags."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.alignment import per_bag
from bkm_jax.data.bags import from_table, list_bags, stack_rows
from bkm_jax.estimator.types import BagsLike
from bkm_jax.io.bag_sequence import Bags, column_names


class InstanceTransformer(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Fits a transformer on the instances of all bags, and applies it to each bag's.

    `Bags` come out as `Bags`, with their ids, labels and groups; any other sequence as a list.

    Parameters
    ----------
    transformer
        Such as `PCA(50)` or a `ColumnTransformer`. If it learns from labels, each instance has
        its bag's label.

    Attributes
    ----------
    transformer_
        The fitted copy.

    Examples
    --------
    >>> from sklearn.decomposition import PCA
    >>> [bag.shape for bag in InstanceTransformer(PCA(2)).fit_transform([np.eye(3), np.eye(3)[1:]])]
    [(3, 2), (2, 2)]
    """

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    def fit(self, X: BagsLike, y: Any = None) -> Self:
        """Fit a copy of the transformer on the instances of the bags X."""
        _, instances, labels = _stack_with_labels(X, y)
        self.transformer_ = clone(self.transformer).fit(instances, labels)
        return self

    def fit_transform(self, X: BagsLike, y: Any = None) -> Bags | list[Any]:
        """Fit, and return the bags as the transformer's own `fit_transform` leaves them."""
        sizes, instances, labels = _stack_with_labels(X, y)
        transformer = clone(self.transformer)
        result = _split(transformer.fit_transform(instances, labels), sizes, X)
        self.transformer_ = transformer
        return result

    def transform(self, X: BagsLike) -> Bags | list[Any]:
        """Return the transformed bags."""
        check_is_fitted(self)
        sizes, instances = _stack(X)
        return _split(self.transformer_.transform(instances), sizes, X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


def _stack(data: BagsLike) -> tuple[np.ndarray, Any]:
    """Return the bags' sizes, and all instances in one array, DataFrame or sparse matrix."""
    bags = [bag if hasattr(bag, "shape") else np.asarray(bag) for bag in list_bags(data)]
    sizes = np.array([bag.shape[0] for bag in bags])
    return sizes, stack_rows([bag for bag in bags if bag.shape[0]] or bags)


def _stack_with_labels(data: BagsLike, y: Any) -> tuple[np.ndarray, Any, Any]:
    """Return the bags' sizes, their stacked instances, and each instance's bag label or None."""
    data = from_table(data, None)
    sizes, instances = _stack(data)
    y = data.labels if y is None and isinstance(data, Bags) else y
    if y is not None:
        y = np.repeat(per_bag(data, y, "y", columns=True), sizes, axis=0)
    return sizes, instances, y


def _split(instances: Any, sizes: np.ndarray, like: BagsLike) -> Bags | list[Any]:
    """Cut transformed instances into bags again, which are `Bags` if `like` is."""
    if instances.shape[0] != sizes.sum():
        raise ValueError("The transformer must return one row for each instance. Use another.")
    rows = (
        instances.tocsr() if sparse.issparse(instances) else getattr(instances, "iloc", instances)
    )
    bags = [rows[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    if isinstance(like, Bags):
        return replace(like, bags=bags, feature_names=column_names(instances))
    return bags
