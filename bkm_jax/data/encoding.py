"""Turns the user's columns into finite features, in the same way in training and prediction."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.covariates import Covariate, encode_covariates, learn_covariates
from bkm_jax.data.memory import require_memory
from bkm_jax.data.streamed import Streamed
from bkm_jax.model.thresholds import MEDIAN_SAMPLE_ROWS, SPARSE_ABOVE_CELLS, SPARSE_BELOW_DENSITY
from bkm_jax.model.types import Matrix

# Bytes. Even for sparse features, each model that is kept has a dense offset and scale.
_BYTES_PER_SPARSE_COLUMN = 400
# Bytes. The allowance for each cell of a dense matrix that is about to be made: two float64.
_BYTES_PER_DENSE_CELL = 16


class Encoding(NamedTuple):
    """How missing values, categories and covariates become numbers. Call it on bags to apply it."""

    fill: np.ndarray | None = None
    """(columns,) what replaces a missing value: the median, or 0 in a sparse matrix. It is NaN for
    a column with no values in training, which is ignored. None in a model of format 1."""
    categories: tuple[tuple[int, list[str]], ...] = ()
    """The categorical columns, with their values. Each value gets a 0/1 feature at the end."""
    is_sparse: bool = False
    covariates: tuple[Covariate, ...] = ()

    @classmethod
    def of(cls, bags: BagArray, may_be_sparse: bool) -> "Encoding":
        """Learn the encoding of some training bags."""
        covariates = learn_covariates(bags.covariates)
        features, categories = bags.features, tuple(bags.categories.items())
        if sparse.issparse(features):
            task = f"Scaling {features.shape[1]:,} sparse features"
            remedy = "Drop the empty columns, or use InstanceTransformer(TruncatedSVD(...))."
            require_memory(_BYTES_PER_SPARSE_COLUMN * features.shape[1], task, remedy)
            cells = math.prod(features.shape)
            is_sparse = (
                may_be_sparse
                and cells > SPARSE_ABOVE_CELLS
                and features.nnz < SPARSE_BELOW_DENSITY * cells
            )
            return cls(np.zeros(features.shape[1]), categories, is_sparse, covariates)
        sample = features[:: len(features) // MEDIAN_SAMPLE_ROWS + 1]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            if isinstance(features, Streamed):
                return cls(np.nanmedian(sample, axis=0).astype(float), covariates=covariates)
            fill = np.median(sample, axis=0).astype(float)
            for column in np.unique(bags.not_finite()[1]):
                fill[column] = np.nanmedian(features[:, column])
        return cls(fill, categories, covariates=covariates)

    def check_new(self, bags: BagArray) -> None:
        """Refuse a new bag whose values are all missing, and warn of columns that are."""
        rows, columns, _ = bags.not_finite()
        categorical = [column for column, _ in self.categories]
        width, owners = bags.features.shape[1], bags.owners()
        by_bag = np.bincount(owners[rows], minlength=len(bags))
        by_column = np.bincount(columns, minlength=width)
        if categorical:
            # A category that is missing, or was not seen in training, has a code below zero.
            is_unknown = bags.features[:, categorical] < 0
            by_column[categorical] = is_unknown.sum(axis=0)
            by_bag += np.bincount(owners, is_unknown.sum(axis=1), len(bags)).astype(int)
        if (is_blank := (by_bag == width * bags.sizes) & (bags.sizes > 0)).any():
            problem = "missing or new" if categorical else "missing"
            raise ValueError(
                f"Every value in {bags.name(is_blank.argmax())} is {problem}, so there is nothing "
                "to predict from. Fill them in, or drop the bag."
            )
        was_known = True if self.fill is None else ~np.isnan(self.fill)
        lost = np.flatnonzero((by_column == bags.num_instances) & (by_column > 0) & was_known)
        if len(lost):
            names = [bags.feature_names[at] if bags.feature_names else at for at in lost.tolist()]
            warnings.warn(
                f"In {len(lost)} of the columns ({', '.join(map(repr, names[:8]))}) every value is "
                "missing, or is a category that training never saw. The predictions do without "
                "them, and may be far less accurate. Check their spelling and their source.",
                stacklevel=2,
            )

    def __call__(self, bags: BagArray) -> BagArray:
        """Return the bags with finite features, in the form that training had."""
        covariates = encode_covariates(bags.covariates, self.covariates)
        if isinstance(bags.features, Streamed):
            streamed = replace(bags.features, encode=self._encode_rows)
            return replace(bags, features=streamed, covariates=covariates)
        return replace(bags, features=self._encode_features(bags), covariates=covariates)

    def _encode_features(self, bags: BagArray) -> Matrix:
        features = bags.features
        rows, columns, values = bags.not_finite()
        if self.fill is None and len(rows):
            raise ValueError(
                f"{bags.describe_cell(rows[0], columns[0], values[0])}, and this model was saved "
                "by a release that kept no medians to fill it with. Impute it, or fit the model "
                "again."
            )
        if self.is_sparse:
            features = sparse.csr_array(features)
            parts = np.nan_to_num(features.data), features.indices, features.indptr
            return sparse.csr_array(parts, shape=features.shape)
        if sparse.issparse(features):
            require_memory(
                _BYTES_PER_DENSE_CELL * math.prod(features.shape),
                "Making the sparse features dense",
                "They stay sparse with a named kernel, unless standardize='rank', "
                "kernel_width='per_feature' or distribute is set, or the model was fitted on "
                "dense ones. Or reduce them with InstanceTransformer(TruncatedSVD(...)).",
            )
            features = features.toarray()
        if self.fill is not None and (len(rows) or np.isnan(self.fill).any()):
            features = features.copy()
            features[rows, columns] = self.fill[columns]
            features[:, np.isnan(self.fill)] = 0
        return self._one_hot(features) if self.categories else features

    def _encode_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._encode_features(BagArray(rows, np.array([len(rows)])))

    def _one_hot(self, features: np.ndarray) -> np.ndarray:
        """Drop the categorical columns, and append a 0/1 column for each of their categories."""
        count = sum(len(values) for _, values in self.categories)
        require_memory(
            _BYTES_PER_DENSE_CELL * len(features) * count,
            f"A feature for each of {count:,} categories",
            "Drop any column of ids, or merge the rare categories.",
        )
        numeric = np.delete(features, [column for column, _ in self.categories], axis=1)
        indicators = (features[:, [at]] == np.arange(len(values)) for at, values in self.categories)
        return np.hstack([numeric, *indicators])
