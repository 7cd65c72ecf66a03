"""The whole library against posteriors that were found with no Markov chain."""

import json
from pathlib import Path

import arviz
import numpy as np
import pytest
from scipy import stats

from bkm_jax import BayesianKernelMachine, Constraints, GroupStatistics, Prior

CASES = json.loads((Path(__file__).parents[1] / "data" / "exact_posteriors.json").read_text())
# The stored answers come from importance sampling, and are themselves about this uncertain.
REFERENCE_ERROR = 0.0025


def monte_carlo_error(trace):
    return trace.std() / np.sqrt(float(arviz.ess({"x": trace.astype(float)}, method="mean")["x"]))


@pytest.mark.parametrize("name", CASES)
def test_exact_posterior(name):
    case = CASES[name]
    last, expected = case["bags"][-1], case["expected"]
    if "fraction" in last:
        supervision = GroupStatistics(confidence=last["confidence"])
        labels = {"proportions": [bag.get("fraction", 0) for bag in case["bags"]]}
    else:
        supervision = Constraints(last["min_positive"], last["min_negative"])
        labels = {"y": [bag["label"] for bag in case["bags"]]}
    model = BayesianKernelMachine(
        supervision=supervision,
        kernel_width=case["sigma"],
        prior=Prior(**case["prior"]),
        standardize=False,
        fit_intercept=False,
        num_chains=8,
        num_warmup=50,
        num_samples=1200,
        progress_bar=False,
    )
    known = [bag.get("known") for bag in case["bags"]]
    model.fit([bag["x"] for bag in case["bags"]], instance_labels=known, **labels)

    for found, key in (
        (model.inclusion_proba_, "inclusion"),
        (np.concatenate(model.instance_proba_), "instance_positive"),
        (model.predict_instance_proba([case["x_new"]])[0], "predictive"),
    ):
        np.testing.assert_allclose(found, expected[key], atol=0.02)
    for trace, key in (
        (np.log(model.posterior_["delta2"]), "mean_log_delta2"),
        (model.posterior_["num_active"], "mean_num_active"),
    ):
        error = np.hypot(monte_carlo_error(trace), REFERENCE_ERROR)
        assert abs(trace.mean() - expected[key]) < 4 * error


def test_no_information_gives_back_the_prior(quick):
    """N is far above the pool's size. One known label says nothing, as f is symmetric."""
    features = np.random.default_rng(0).normal(size=(2001, 2))
    prior = Prior(a=20, b=3982, mu=10, nu=10, epsilon=0.5)
    model = quick(
        supervision=Constraints(min_positive=0), prior=prior, num_active=None, num_samples=1500
    )
    model.fit([*features[1:].reshape(-1, 20, 2), features[:1]], [1] * 100 + [0])
    count, exact = model.posterior_["num_active"], stats.betabinom(2001, prior.a, prior.b)
    squares, precision = (count - exact.mean()) ** 2, 1 / model.posterior_["delta2"]
    assert abs(count.mean() - exact.mean()) < 4 * monte_carlo_error(count) < 0.8
    assert abs(squares.mean() - exact.var()) < 4 * monte_carlo_error(squares)
    assert abs(precision.mean() - 1) < 4 * monte_carlo_error(precision)
