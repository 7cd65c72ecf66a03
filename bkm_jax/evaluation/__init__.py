"""Scores of a model on held-out bags, with intervals, beside simple baselines."""

from bkm_jax.evaluation.result import Evaluation
from bkm_jax.evaluation.validation import evaluate

__all__ = ["Evaluation", "evaluate"]
