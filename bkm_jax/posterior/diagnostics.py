"""Says what a fit chose, and whether its chains can be trusted."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import exceptions

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.measurement import Measurement
from bkm_jax.posterior.mixing import r_hat_and_ess
from bkm_jax.posterior.mixture import Component, Posterior

_WATCHED = ("log_likelihood", "log_delta2", "num_active", "intercept", "noise")
_MAX_R_HAT = 1.1
_MAX_BAG_R_HAT, _ENOUGH_ESS = 1.05, 400
_NUM_WATCHED = 256

Rows = dict[str, dict[str, float]]


class ConvergenceWarning(exceptions.ConvergenceWarning):
    """The draws may not represent the posterior; the message says why and what to change."""


class Summary(pd.DataFrame):
    """A table of diagnostics that prints the fit's settings, `attrs`, above itself."""

    def _heading(self) -> str:
        return "".join(f"{name}: {value}\n" for name, value in self.attrs.items())

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self.to_string(float_format='{:.3f}'.format)}"

    def _repr_html_(self) -> str:
        settings = pd.Series(self.attrs, dtype=object).to_frame().to_html(header=False)
        return settings + self.to_html(float_format="{:.3f}".format)


def posterior_from(record: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the scalar traces of the chains' records."""
    traces = {name: values for name, values in record.items() if values.ndim == 2}
    flags = {
        name: values.astype(np.int8) for name, values in traces.items() if values.dtype == bool
    }
    # With no centres, a vague prior lets δ² pass the largest float. log_delta2 is never cut.
    return {"delta2": np.exp(np.minimum(traces["log_delta2"], 300))} | traces | flags


def summarize(
    mixture: Posterior,
    posterior: dict[str, np.ndarray],
    predictions: Rows | None,
    chosen: tuple[str, ...],
) -> Summary:
    """Return the diagnostics, headed by the leading model's settings and the models kept."""
    lead = mixture.components[0]
    summary = diagnose(posterior, predictions, is_chain := lead.draws.delta2 is None)
    for name, value in _settings(lead).items():
        summary.attrs[name] = f"{value}{' (chosen)' if name in chosen else ''}"
    prior = {name: value for name, value in vars(lead.settings.prior).items() if value is not None}
    summary.attrs["prior"] = ", ".join(f"{name}={value:.4g}" for name, value in prior.items())
    chains, draws = posterior["num_active"].shape
    around = f"{chains * draws} from Laplace's approximation"
    summary.attrs["draws"] = f"{chains} chains of {draws}" if is_chain else around
    summary.attrs |= {f"left-out {name}": round(x, 3) for name, x in mixture.left_out.items()}
    if mixture.num_candidates > 1:
        summary.attrs["search"] = (
            f"{len(mixture.components)} kept of {mixture.num_candidates} candidates"
        )
        for number, one in enumerate(mixture.components, 1):
            settings = ", ".join(f"{k}={v}" for k, v in _settings(one).items())
            summary.attrs[f"candidate {number}"] = (
                f"weight {one.weight:.3f}, for instances {one.instance_weight:.3f}; {settings}, "
                f"epsilon={one.settings.prior.epsilon:.3g}, nu={one.settings.prior.nu:.3g}"
            )
    return summary


def summarize_each(summaries: dict[Any, Summary]) -> Summary:
    """Put the summaries of several classes one below another, with a line of heading for each."""
    tables = {name: pd.DataFrame(one.to_dict()) for name, one in summaries.items()}
    joined = Summary(pd.concat(tables, names=["class", None]))
    for name, one in summaries.items():
        shown = (key for key in one.attrs if not key.startswith(("candidate", "prior")))
        joined.attrs[f"class {name}"] = "; ".join(f"{key}: {one.attrs[key]}" for key in shown)
    return joined


def _settings(one: Component) -> dict[str, Any]:
    width, sized = np.asarray(one.settings.kernel_width), bool(one.pooling.size_slope)
    rule = one.settings.supervision
    return ({} if isinstance(rule, Measurement) else {"supervision": rule}) | {
        "standardize": one.settings.standardize,
        "kernel_width": np.array2string(width, formatter={"all": "{:.4g}".format}, threshold=8),
        "pooling": one.pooling.method + ", with the bag's size" * sized,
    }


def diagnose(
    posterior: dict[str, np.ndarray], predictions: Rows | None = None, is_chain: bool = True
) -> Summary:
    """Tabulate the mean, spread, effective sample size and R-hat of the main traces."""
    traces = {name: posterior[name].astype(float) for name in _WATCHED if name in posterior}
    if not traces["intercept"].any():
        del traces["intercept"]
    rows = {name: _describe(trace[..., None]) for name, trace in traces.items()}
    summary = Summary(pd.DataFrame.from_dict(rows | (predictions or {}), orient="index"))
    if not is_chain:
        # Independent draws each count in full, and have no R-hat.
        summary["ess_bulk"], summary["r_hat"] = posterior["num_active"].size, np.nan
    return summary


def watch(
    lead: Component,
    num_chains: int,
    bags: BagArray,
    kind: str = "probability",
    of_bags: Callable[..., np.ndarray] = lambda lead, bags: expit(lead.bag_draws(bags)),
    of_instances: Callable[..., np.ndarray] = Component.instance_draws,
) -> Rows:
    """Return the last two rows of the summary, for a sample of these bags and their instances."""
    rng = np.random.default_rng(0)
    bags = bags.select(bags.sizes > 0)
    bags = bags.select(rng.permutation(len(bags)) < _NUM_WATCHED)
    instances = bags.features[rng.permutation(bags.num_instances)[:_NUM_WATCHED]]
    values = {f"bag_{kind}": of_bags(lead, bags), f"instance_{kind}": of_instances(lead, instances)}
    return {
        name: _describe(one.reshape(num_chains, -1, one.shape[1])) for name, one in values.items()
    }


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
    ess = num_batches * summary["ess_bulk"].iloc[-2]
    return min(ess / _ENOUGH_ESS, 1 / np.fmax.reduce(excess, initial=1e-9))


def _limits(summary: Summary) -> np.ndarray:
    return np.where(summary.index.str.startswith("bag_"), _MAX_BAG_R_HAT, _MAX_R_HAT)


def warn_of_disagreement(summary: Summary, shape: tuple[int, ...], hamiltonian: bool) -> None:
    """Warn if any R-hat is high, for a fit of so many (chains, draws)."""
    if (high := summary["r_hat"][summary["r_hat"] >= _limits(summary)]).empty:
        return
    figures = [f"{value:.2f} for {name!r}" for name, value in high.items()]
    text = "The chains disagree" + " (there is one, and its halves do)" * (shape[0] == 1)
    text += f": R-hat is {', '.join(figures)}, so spreads and intervals are rough. "
    if summary.index[-2].startswith("bag_"):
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


def warn_of_trouble(posterior: dict[str, np.ndarray]) -> None:
    """Warn of a full pool or a failed factorisation."""
    for flag, message in (
        (
            "pool_full",
            "The pool of centres was full in {:.1%} of the kept sweeps, which cuts off the "
            "posterior of their number. Raise pool_size or num_warmup, or lower num_active.",
        ),
        (
            "factorization_failed",
            "A Cholesky factorisation failed in {:.1%} of the kept sweeps, which were skipped in "
            "part. Raise Prior.epsilon, and check that the kernel gives finite values.",
        ),
    ):
        if flag in posterior and posterior[flag].any():
            warnings.warn(message.format(posterior[flag].mean()), ConvergenceWarning, stacklevel=4)
