"""Says what a fit chose, and whether its chains can be trusted."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn import exceptions

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.supervision import Pooled, Supervision
from bkm_jax.posterior.classifier import Blocks, Posterior
from bkm_jax.posterior.export import SAMPLE_STATS
from bkm_jax.posterior.mixing import r_hat_and_ess

_MAX_R_HAT = 1.1
_MAX_BAG_R_HAT, _ENOUGH_ESS = 1.05, 400
# Predictions are diagnosed for so many bags and instances over all outputs, and at least so many.
_NUM_WATCHED, _FEWEST_WATCHED = 256, 16
# Those instances come from at least so many bags.
_FEWEST_BAGS = 4

Rows = dict[str, dict[str, float]]


class ConvergenceWarning(exceptions.ConvergenceWarning):
    """The draws may not represent the posterior; the message says why and what to change."""


class Summary(pd.DataFrame):
    """A table of diagnostics that prints the fit's settings, `attrs`, above itself."""

    _metadata = ["covariates"]  # noqa: RUF012
    attrs: dict[Any, Any]
    covariates: Any = None

    def with_lead(self, data: str) -> "Summary":
        """Lead the heading with the data, the left-out scores, the verdict and any covariates."""
        lead = {"data": data} | {k: v for k, v in self.attrs.items() if k.startswith("left-out")}
        lead["chains"] = verdict(self)
        for title, (middle, low, high) in (
            () if (own := self.covariates) is None else own.iterrows()
        ):
            measure = own.columns[0].replace("_", " ")
            lead[f"{measure} for {title}"] = f"{middle:.3g} (90% interval {low:.3g} to {high:.3g})"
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
    ess = summary["ess_bulk"][_is_of_bags(summary)]
    figures = f"R-hat is at most {summary['r_hat'].max():.2f}"
    figures += f", and the bags' predictions have an ESS of {ess.min():.0f}" if len(ess) else ""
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
    predictions: Rows | None,
    chosen: tuple[str, ...],
) -> Summary:
    """Return the diagnostics, headed by the model, its settings and its left-out scores."""
    summary = diagnose(traces, predictions, posterior.is_sampled)
    summary.attrs = posterior.heading(chosen, traces["intercept"].shape)
    summary.attrs |= {f"left-out {name}": round(x, 3) for name, x in posterior.left_out.items()}
    return summary


def summarize_each(summaries: dict[Any, Summary]) -> Summary:
    """Put the summaries of several classes one below another, with a line of heading for each."""
    tables = {name: pd.DataFrame(one.to_dict()) for name, one in summaries.items()}
    joined = Summary(pd.concat(tables, names=["class", None]))
    joined.attrs = {"data": next(iter(summaries.values())).attrs["data"], "chains": verdict(joined)}
    if effects := {k: one.covariates for k, one in summaries.items() if one.covariates is not None}:
        joined.covariates = pd.concat(effects, names=["class", None])
    for name, one in summaries.items():
        shown = (
            key for key in one.attrs if not key.startswith(("candidate", "prior", "data", "chains"))
        )
        joined.attrs[f"class {name}"] = "; ".join(f"{key}: {one.attrs[key]}" for key in shown)
    return joined


def describe_settings(posterior: Posterior) -> dict[str, Any]:
    """Return the supervision, if the model has one, the standardising and the kernel's width."""
    rule, width = posterior.setting("supervision"), posterior.setting("kernel_width")
    if not isinstance(width, str):
        width = np.array2string(np.asarray(width), formatter={"all": "{:.4g}".format}, threshold=8)
    found = {"supervision": rule} if isinstance(rule, Supervision | Pooled) else {}
    return found | {"standardize": posterior.setting("standardize"), "kernel_width": width}


def diagnose(
    traces: dict[str, np.ndarray], predictions: Rows | None = None, is_chain: bool = True
) -> Summary:
    """Tabulate the mean, spread, effective sample size and R-hat of the model's own traces."""
    names = [
        name for name in traces if name not in (*SAMPLE_STATS, "delta2") and traces[name].any()
    ]
    rows = {name: _describe(traces[name].astype(float)[..., None]) for name in names}
    summary = Summary(pd.DataFrame.from_dict(rows | (predictions or {}), orient="index"))
    if not is_chain:
        # Independent draws each count in full, and have no R-hat.
        summary["ess_bulk"], summary["r_hat"] = traces["intercept"].size, np.nan
    return summary


def watch(
    kind: str,
    of_bags: Callable[[BagArray], np.ndarray],
    of_instances: Callable[[BagArray], Blocks],
    shape: tuple[int, int],
    bags: BagArray,
) -> list[Rows]:
    """Return the last two rows of each output's summary, for some of the bags and their instances.

    The functions give draws of a `kind` of prediction. `shape` is the chains and the outputs.
    """
    rng, count = np.random.default_rng(0), max(_NUM_WATCHED // shape[1], _FEWEST_WATCHED)
    bags = bags.select(bags.sizes > 0)
    bags = bags.select(rng.permutation(len(bags)) < count).loaded()
    order = rng.permutation(len(bags))
    enough = max(np.searchsorted(np.cumsum(bags.sizes[order]), 2 * count) + 1, _FEWEST_BAGS)
    few = bags.select(np.isin(np.arange(len(bags)), order[:enough]))
    is_watched = rng.permutation(few.num_instances) < count
    instances = np.hstack([block[:, is_watched[rows]] for rows, block in of_instances(few)])
    values = {f"bag_{kind}": of_bags(bags), f"instance_{kind}": instances}
    return [
        {
            name: _describe(draws[..., output].reshape(shape[0], -1, draws.shape[1]))
            for name, draws in values.items()
        }
        for output in range(shape[1])
    ]


def _describe(traces: np.ndarray) -> dict[str, float]:
    """Of (chains, draws, traces): the mean of the moments, the median ESS and the worst R-hat."""
    r_hat, ess = r_hat_and_ess(traces)
    return {
        "mean": float(traces.mean(dtype=float)),
        "sd": float(traces.std(axis=(0, 1), dtype=float).mean()),
        "ess_bulk": float(np.median(ess)),
        "r_hat": float(np.fmax.reduce(r_hat)),
    }


def share_of_goal(summary: Summary, num_batches: float = 1) -> float:
    """Return about what share the chains have of the draws that they need; 1 or more if enough.

    The ESS grows with the draws, and with further batches of chains. At best, R-hat² − 1 falls as
    the draws grow.
    """
    excess = (summary["r_hat"].to_numpy() ** 2 - 1) / (_limits(summary) ** 2 - 1)
    of_bags = summary["ess_bulk"].to_numpy(float)[_is_of_bags(summary)]
    ess = num_batches * np.min(of_bags, initial=np.inf)
    return min(ess / _ENOUGH_ESS, 1 / np.fmax.reduce(excess, initial=1e-9))


def _is_of_bags(summary: Summary) -> np.ndarray:
    return summary.index.get_level_values(-1).isin(["bag_probability", "bag_value"])


def _limits(summary: Summary) -> np.ndarray:
    return np.where(_is_of_bags(summary), _MAX_BAG_R_HAT, _MAX_R_HAT)


def disagreeing(summary: Summary) -> pd.Series:
    """Return the values of R-hat that are too high."""
    return summary["r_hat"][summary["r_hat"] >= _limits(summary)]


def warn_of_disagreement(summary: Summary, shape: tuple[int, ...], hamiltonian: bool) -> None:
    """Warn if any R-hat is high, for a fit of so many (chains, draws)."""
    if (high := disagreeing(summary)).empty:
        return
    figures = [f"{value:.2f} for {name!r}" for name, value in high.items()]
    text = "The chains disagree" + " (there is one, and its halves do)" * (shape[0] == 1)
    text += f": R-hat is {', '.join(figures)}, so spreads and intervals are rough. "
    if _is_of_bags(summary).any():
        (bag_ess, bag_r_hat), (ess, r_hat) = summary.to_numpy()[-2:, 2:]
        kind = "values" if summary.index[-2] == "bag_value" else "probabilities"
        text += (
            f"Bag {kind} have an R-hat of up to {bag_r_hat:.2f} and a median ESS of "
            f"{bag_ess:.0f}; instance {kind} {r_hat:.2f} and {ess:.0f}. "
        )
    factor = next((one for one in (4, 8, 16) if one * share_of_goal(summary) >= 1), 32)
    remedy = f"et num_samples={factor * shape[1]} and raise num_warmup; summary() has the details."
    text += ("S" if hamiltonian else "Set hamiltonian=True, or s") + remedy
    warnings.warn(text, ConvergenceWarning, stacklevel=5)


def warn_of_trouble(traces: dict[str, np.ndarray]) -> None:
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
