"""An honest account of how well a model predicts, beside simpler ones."""

from bkm_jax.evaluation.result import Evaluation
from bkm_jax.evaluation.validation import evaluate

__all__ = ["Evaluation", "evaluate"]
