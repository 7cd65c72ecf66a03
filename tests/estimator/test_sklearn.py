"""scikit-learn's own checks, with each row of their data as a bag of one instance."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from bkm_jax import BayesianKernelMachine, BayesianKernelRegressor, InstanceTransformer

# Without this, scikit-learn 1.6 cannot import its checks once anndata has brought array_api_compat.
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("SCIPY_ARRAY_API", "1")
    from sklearn.utils import estimator_checks

SETTINGS = {"inference": "laplace", "standardize": True, "num_samples": 4, "progress_bar": False}
OF_ANY = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_get_params_invariance",
    "check_set_params",
    "check_mixin_order",
    "check_valid_tag_types",
]
OF_FITS = [
    "check_estimators_unfitted",
    "check_estimators_fit_returns_self",
    "check_estimators_overwrite_params",
    "check_dont_overwrite_parameters",
    "check_estimators_dtypes",
    "check_estimators_pickle",
    "check_dict_unchanged",
    "check_fit_idempotent",
    "check_fit_check_is_fitted",
    "check_n_features_in",
    "check_pipeline_consistency",
    "check_readonly_memmap_input",
    "check_methods_sample_order_invariance",
    "check_sample_weights_list",
    "check_sample_weights_shape",
    "check_sample_weights_not_overwritten",
    "check_sample_weights_pandas_series",
]
OF_CLASSIFIERS = [
    "check_classifiers_one_label",
    "check_classifiers_regression_target",
    "check_class_weight_classifiers",
    "check_decision_proba_consistency",
    "check_classifiers_multilabel_representation_invariance",
    "check_classifiers_multilabel_output_format_predict",
    "check_classifiers_multilabel_output_format_decision_function",
]
OF_REGRESSORS = ["check_regressors_int", "check_regressors_no_decision_function"]


def as_bags(table):
    return np.asarray(table.toarray() if sparse.issparse(table) else table)[:, None]


class OnRows:
    def _read_bags(self, bags, bag_ids):
        return super()._read_bags(as_bags(bags), bag_ids)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags


class Classifier(OnRows, BayesianKernelMachine):
    def fit(self, X, y, sample_weight=None):
        # The checks call their two classes 1 and 2, and neither is plainly the positive one.
        y = np.asarray(y)
        y = y - 1 if y.ndim == 1 and set(y.tolist()) == {1, 2} else y
        return super().fit(as_bags(X), y, sample_weight=sample_weight)


class Regressor(OnRows, BayesianKernelRegressor):
    def fit(self, X, y, sample_weight=None):
        return super().fit(as_bags(X), y, sample_weight)


@pytest.mark.parametrize("check", OF_ANY)
@pytest.mark.parametrize(
    "model",
    [BayesianKernelMachine(), BayesianKernelRegressor(), InstanceTransformer(StandardScaler())],
)
def test_conventions(model, check):
    getattr(estimator_checks, check)(type(model).__name__, model)


@pytest.mark.parametrize(
    ("kind", "check"),
    [(Classifier, one) for one in OF_FITS + OF_CLASSIFIERS]
    + [(Regressor, one) for one in OF_FITS + OF_REGRESSORS],
)
def test_fits(kind, check):
    getattr(estimator_checks, check)(kind.__name__, kind(kernel_width=8.0, **SETTINGS))
