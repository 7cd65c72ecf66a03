"""Hands a fit over to ArviZ."""

from typing import Any, NamedTuple

import numpy as np

SAMPLE_STATS = (
    *("num_proposed", "num_flips", "pool_full", "factorization_failed"),
    *("acceptance", "num_leaps"),
)
"""The traces that describe the sampler's work, and not the model."""


class BagDraws(NamedTuple):
    """What the draws say of each training bag's label."""

    stride: int
    """The arrays hold every `stride`-th draw of each chain."""
    observed: np.ndarray
    """(bags,) each bag's number or proportion, or else 1 or 0 for its class. NaN means no label."""
    log_likelihood: np.ndarray
    """(chains, draws, bags) the log-likelihood, with any unknown instance labels summed out."""
    predicted: np.ndarray
    """(chains, draws, bags) simulated values of `observed`."""


def to_arviz(traces: dict[str, np.ndarray], bags: BagDraws | None) -> Any:
    """Return an `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1."""
    import arviz

    stride = bags.stride if bags else 1
    kept = {name: trace[:, ::stride] for name, trace in traces.items()}
    groups: dict[str, Any] = {}
    if statistics := {name: kept.pop(name) for name in SAMPLE_STATS if name in kept}:
        groups["sample_stats"] = statistics
    # ArviZ would take a variable called log_likelihood for the pointwise one.
    if "log_likelihood" in kept:
        kept["label_log_likelihood"] = kept.pop("log_likelihood")
    if not kept["intercept"].any():
        del kept["intercept"]
    groups["posterior"] = kept
    if bags:
        is_binary = np.isin(bags.observed, (0, 1)).all()
        dtype = np.int64 if is_binary and bags.predicted.dtype == bool else float
        groups["log_likelihood"] = {"y": bags.log_likelihood.astype(float)}
        groups["posterior_predictive"] = {"y": bags.predicted.astype(dtype)}
        groups["observed_data"] = {"y": bags.observed.astype(dtype)}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, dims={"y": ["bag"]})
    return arviz.from_dict(groups, dims={"y": ["bag"]})
