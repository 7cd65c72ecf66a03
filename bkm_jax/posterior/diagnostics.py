"""Says what a fit chose, and whether its chains can be trusted."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn import exceptions

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.supervision import Pooled, Supervision
from bkm_jax.posterior.classifier import DrawBatches, Posterior
from bkm_jax.posterior.export import SAMPLE_STATS
from bkm_jax.posterior.mixing import r_hat_and_ess

# The R-hat from which the chains count as disagreeing. A lower limit asks for longer chains.
_MAX_R_HAT = 1.1
# The same limit for the bags' predictions. It is stricter because they are the model's answer.
_MAX_BAG_R_HAT = 1.05
# Effective draws of the bags' predictions that are enough. A mean's Monte Carlo error is then a
# twentieth of its posterior standard deviation.
_TARGET_ESS = 400
# Bags, and likewise instances, whose predictions are diagnosed, over all outputs. More take longer.
_NUM_MONITORED = 256
# The least number of them for each output, so that no output is judged on only a few.
_MIN_MONITORED = 16
# The least number of bags that those instances come from, since a bag's instances are alike.
_MIN_MONITORED_BAGS = 4
# Multiples of `num_samples` that a warning may suggest: the first that looks enough, or the last.
_SUGGESTED_FACTORS = (4, 8, 16, 32)

SummaryRows = dict[str, dict[str, float]]
"""Rows of a `Summary` by name, each with its values by column."""


class ConvergenceWarning(exceptions.ConvergenceWarning):
    """The draws may not represent the posterior; the message says why and what to change."""


class Summary(pd.DataFrame):
    """A table of diagnostics that prints the fit's settings, `attrs`, above itself."""

    _metadata = ["covariates"]  # noqa: RUF012
    attrs: dict[Any, Any]
    covariates: pd.DataFrame | None = None

    def with_overview(self, data: str) -> "Summary":
        """Put the data, the left-out scores, the verdict and any covariates first in `attrs`."""
        lead = {"data": data} | {k: v for k, v in self.attrs.items() if k.startswith("left-out")}
        lead["chains"] = verdict(self)
        if self.covariates is not None:
            measure = self.covariates.columns[0].replace("_", " ")
            for title, (middle, low, high) in self.covariates.iterrows():
                interval = f"90% interval {low:.3g} to {high:.3g}"
                lead[f"{measure} for {title}"] = f"{middle:.3g} ({interval})"
        self.attrs = lead | self.attrs
        return self

    def _heading(self) -> str:
        return "".join(f"{name}: {value}\n" for name, value in self.attrs.items())

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self.to_string(float_format='{:.3f}'.format)}"

    def _repr_html_(self) -> str:
        settings = pd.Series(self.attrs, dtype=object).to_frame().to_html(header=False)
        return settings + self.to_html(float_format="{:.3f}".format)


def verdict(summary: Summary) -> str:
    """Say in a few words whether the chains agree."""
    if summary["r_hat"].isna().all():
        return "none to compare"
    ess = summary["ess_bulk"][_is_bag_row(summary)]
    figures = f"R-hat is at most {summary['r_hat'].max():.2f}"
    if len(ess):
        figures += f", and the bags' predictions have an ESS of {ess.min():.0f}"
    return f"{'agree' if disagreeing(summary).empty else 'disagree'}; {figures}"


def traces_of(record: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the scalar traces of the Gibbs chains' records."""
    traces = {name: values for name, values in record.items() if values.ndim == 2}
    flags = {
        name: values.astype(np.int8) for name, values in traces.items() if values.dtype == bool
    }
    # With no centres, a vague prior lets δ² pass the largest float. log_delta2 is never cut.
    return {"delta2": np.exp(np.minimum(traces["log_delta2"], 300))} | traces | flags


def summarize(
    posterior: Posterior,
    traces: dict[str, np.ndarray],
    predictions: SummaryRows | None,
    chosen: tuple[str, ...],
) -> Summary:
    """Return the diagnostics, headed by the model, its settings and its left-out scores."""
    summary = diagnose(traces, predictions, posterior.is_sampled)
    summary.attrs = posterior.heading(chosen, traces["intercept"].shape)
    summary.attrs |= {f"left-out {name}": round(x, 3) for name, x in posterior.left_out.items()}
    return summary


def summarize_classes(summaries: dict[Any, Summary]) -> Summary:
    """Stack the summaries of several classes, with a line of heading for each class."""
    tables = {name: pd.DataFrame(summary.to_dict()) for name, summary in summaries.items()}
    joined = Summary(pd.concat(tables, names=["class", None]))
    joined.attrs = {"data": next(iter(summaries.values())).attrs["data"], "chains": verdict(joined)}
    hidden, effects = ("candidate", "prior", "data", "chains"), {}
    for name, summary in summaries.items():
        shown = (key for key in summary.attrs if not key.startswith(hidden))
        joined.attrs[f"class {name}"] = "; ".join(f"{key}: {summary.attrs[key]}" for key in shown)
        if summary.covariates is not None:
            effects[name] = summary.covariates
    if effects:
        joined.covariates = pd.concat(effects, names=["class", None])
    return joined


def describe_settings(posterior: Posterior) -> dict[str, Any]:
    """Return the supervision, if the model has one, the standardising and the kernel's width."""
    rule, width = posterior.setting("supervision"), posterior.setting("kernel_width")
    if not isinstance(width, str):
        width = np.array2string(np.asarray(width), formatter={"all": "{:.4g}".format}, threshold=8)
    described = {"supervision": rule} if isinstance(rule, Supervision | Pooled) else {}
    return described | {"standardize": posterior.setting("standardize"), "kernel_width": width}


def diagnose(
    traces: dict[str, np.ndarray], predictions: SummaryRows | None = None, is_chain: bool = True
) -> Summary:
    """Tabulate the mean, spread, ESS and R-hat of the model's traces, then add `predictions`."""
    names = [
        name for name in traces if name not in (*SAMPLE_STATS, "delta2") and traces[name].any()
    ]
    rows = {name: _statistics(traces[name].astype(float)[..., None]) for name in names}
    summary = Summary(pd.DataFrame.from_dict(rows | (predictions or {}), orient="index"))
    if not is_chain:
        # Independent draws each count in full, and have no R-hat.
        summary["ess_bulk"], summary["r_hat"] = traces["intercept"].size, np.nan
    return summary


def diagnose_predictions(
    kind: str,
    of_bags: Callable[[BagArray], np.ndarray],
    of_instances: Callable[[BagArray], DrawBatches],
    shape: tuple[int, int],
    bags: BagArray,
) -> list[SummaryRows]:
    """Diagnose the predictions for a sample of the bags and of their instances.

    The result holds the last two rows of each output's summary. `of_bags` and `of_instances` give
    draws of a `kind` of prediction, "probability" or "value". `shape` is (chains, outputs).
    """
    num_chains, num_outputs = shape
    rng, count = np.random.default_rng(0), max(_NUM_MONITORED // num_outputs, _MIN_MONITORED)
    bags = bags.select(bags.sizes > 0)
    bags = bags.select(rng.permutation(len(bags)) < count).loaded()
    order = rng.permutation(len(bags))
    num_bags = max(
        np.searchsorted(np.cumsum(bags.sizes[order]), 2 * count) + 1, _MIN_MONITORED_BAGS
    )
    sources = bags.select(np.isin(np.arange(len(bags)), order[:num_bags]))
    is_chosen = rng.permutation(sources.num_instances) < count
    instances = np.hstack([block[:, is_chosen[rows]] for rows, block in of_instances(sources)])
    values = {f"bag_{kind}": of_bags(bags), f"instance_{kind}": instances}
    return [
        {
            name: _statistics(draws[..., output].reshape(num_chains, -1, draws.shape[1]))
            for name, draws in values.items()
        }
        for output in range(num_outputs)
    ]


def _statistics(traces: np.ndarray) -> dict[str, float]:
    """Summarise (chains, draws, traces) by its mean, mean sd, median ESS and worst R-hat."""
    r_hat, ess = r_hat_and_ess(traces)
    return {
        "mean": float(traces.mean(dtype=float)),
        "sd": float(traces.std(axis=(0, 1), dtype=float).mean()),
        "ess_bulk": float(np.median(ess)),
        "r_hat": float(np.fmax.reduce(r_hat)),
    }


def share_of_goal(summary: Summary, num_batches: float = 1) -> float:
    """Estimate the share of the needed draws that the chains have. It is 1 or more if enough.

    The ESS is taken to grow in proportion to the draws and to `num_batches` of chains, and
    R-hat² − 1 to fall in inverse proportion to the draws.
    """
    excess = (summary["r_hat"].to_numpy() ** 2 - 1) / (_r_hat_limits(summary) ** 2 - 1)
    bag_ess = summary["ess_bulk"].to_numpy(float)[_is_bag_row(summary)]
    ess = num_batches * np.min(bag_ess, initial=np.inf)
    return min(ess / _TARGET_ESS, 1 / np.fmax.reduce(excess, initial=1e-9))


def _is_bag_row(summary: Summary) -> np.ndarray:
    """Mark the rows that describe the bags' predictions."""
    return summary.index.get_level_values(-1).isin(["bag_probability", "bag_value"])


def _r_hat_limits(summary: Summary) -> np.ndarray:
    return np.where(_is_bag_row(summary), _MAX_BAG_R_HAT, _MAX_R_HAT)


def disagreeing(summary: Summary) -> pd.Series:
    """Return the values of R-hat that are too high."""
    return summary["r_hat"][summary["r_hat"] >= _r_hat_limits(summary)]


def warn_of_disagreement(summary: Summary, shape: tuple[int, ...], hamiltonian: bool) -> None:
    """Warn if any R-hat is too high. `shape` is the fit's (chains, draws)."""
    if (high := disagreeing(summary)).empty:
        return
    figures = [f"{value:.2f} for {name!r}" for name, value in high.items()]
    text = "The chains disagree"
    if shape[0] == 1:
        text += " (there is one, and its halves do)"
    text += f": R-hat is {', '.join(figures)}, so spreads and intervals are rough. "
    if _is_bag_row(summary).any():
        (bag_ess, bag_r_hat), (ess, r_hat) = summary.to_numpy()[-2:, 2:]
        kind = "values" if summary.index[-2] == "bag_value" else "probabilities"
        text += (
            f"Bag {kind} have an R-hat of up to {bag_r_hat:.2f} and a median ESS of "
            f"{bag_ess:.0f}; instance {kind} {r_hat:.2f} and {ess:.0f}. "
        )
    share = share_of_goal(summary)
    enough = (factor for factor in _SUGGESTED_FACTORS if factor * share >= 1)
    num_samples = next(enough, _SUGGESTED_FACTORS[-1]) * shape[1]
    text += "Set" if hamiltonian else "Set hamiltonian=True, or set"
    text += f" num_samples={num_samples} and raise num_warmup; summary() has the details."
    warnings.warn(text, ConvergenceWarning, stacklevel=5)


def warn_of_sampler_failures(traces: dict[str, np.ndarray]) -> None:
    """Warn of a full pool or a failed factorisation."""
    for flag, message in (
        (
            "pool_full",
            "The pool of centres was full in {:.1%} of the kept sweeps, which cuts off the "
            "posterior of their number. Raise pool_size or num_warmup, or lower num_active.",
        ),
        (
            "factorization_failed",
            "A Cholesky factorisation failed in {:.1%} of the kept sweeps, which skipped a "
            "flip or began the chain afresh. "
            "Raise Prior.epsilon, and check that the kernel gives finite values.",
        ),
    ):
        if flag in traces and traces[flag].any():
            warnings.warn(message.format(traces[flag].mean()), ConvergenceWarning, stacklevel=4)
