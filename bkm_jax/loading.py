"""Opens a saved estimator or recognizer."""

import os
from typing import Any

from bkm_jax.storage.archive import Types, read_archive


def load(path: str | os.PathLike[str], *, kernel: Any = None, features: Any = None) -> Any:
    """Return the estimator or `ObjectRecognizer` that `save` wrote to a file.

    A file holds no code, so opening one runs none.

    Parameters
    ----------
    kernel, features
        Your own kernel function or fitted feature extractor, if the model used one.
    """
    kinds = {"model": _model_types, "recognizer": _recognizer_types}
    return read_archive(path, kinds, {"kernel": kernel, "features": features})


def _model_types() -> Types:
    from bkm_jax.estimator.machine import MODEL_TYPES
    from bkm_jax.estimator.regressor import BayesianKernelRegressor
    from bkm_jax.estimator.survival import BayesianKernelSurvival

    others = BayesianKernelRegressor, BayesianKernelSurvival
    return MODEL_TYPES | {kind.__name__: kind for kind in others}


def _recognizer_types() -> Types:
    from bkm_jax.vision.recognizer import RECOGNIZER_TYPES

    return RECOGNIZER_TYPES
