"""Opens a saved estimator or recognizer."""

from collections.abc import Callable
from typing import Any

from bkm_jax.model.types import FilePath
from bkm_jax.storage.archive import Types, read_archive


def load(path: FilePath, *, kernel: Callable[..., Any] | None = None, features: Any = None) -> Any:
    """Return the estimator or `ObjectRecognizer` that `save` wrote to a file.

    A file holds no code, so opening one runs none.

    Parameters
    ----------
    kernel, features
        Your own kernel function or fitted feature extractor, if the model used one.
    """
    # Only the classes for the file's kind are imported, so a model of bags loads no vision code.
    kinds = {"model": _model_types, "recognizer": _recognizer_types}
    return read_archive(path, kinds, {"kernel": kernel, "features": features})


def _model_types() -> Types:
    from bkm_jax.estimator.machine import MODEL_TYPES
    from bkm_jax.estimator.regressor import BayesianKernelRegressor
    from bkm_jax.estimator.survival import BayesianKernelSurvival

    estimators = BayesianKernelRegressor, BayesianKernelSurvival
    return MODEL_TYPES | {cls.__name__: cls for cls in estimators}


def _recognizer_types() -> Types:
    from bkm_jax.vision.recognizer import RECOGNIZER_TYPES

    return RECOGNIZER_TYPES
