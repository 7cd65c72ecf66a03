"""The whole library against posteriors that were found with no Markov chain."""

import json
from itertools import product
from pathlib import Path

import arviz
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

from bkm_jax import BayesianKernelMachine, Constraints, GroupStatistics, NoisyThreshold, Prior

CASES = json.loads((Path(__file__).parents[1] / "data" / "exact_posteriors.json").read_text())
# The stored answers come from importance sampling, and are themselves about this uncertain.
REFERENCE_ERROR = 0.0025


def monte_carlo_error(trace):
    return trace.std() / np.sqrt(float(arviz.ess({"x": trace.astype(float)}, method="mean")["x"]))


@pytest.fixture(
    params=[
        "with the move",
        "without",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("with jumps", "with jumps, as on a GPU", "without, as on a GPU")
        ),
    ]
)
def hamiltonian(request, monkeypatch):
    monkeypatch.setenv("BKM_GPU_FORMS", str(int("GPU" in request.param)))
    if "jumps" in request.param:
        monkeypatch.setattr("bkm_jax.sampler.problem.JUMPS_ABOVE_INSTANCES", 0)
    return "without" not in request.param


def model_of(case, supervision, hamiltonian):
    return BayesianKernelMachine(
        supervision=supervision,
        kernel_width=case["sigma"],
        prior=Prior(**case["prior"]),
        standardize=False,
        fit_intercept=False,
        hamiltonian=hamiltonian,
        num_chains=8,
        num_warmup=50,
        num_samples=1200,
        progress_bar=False,
    )


@pytest.mark.parametrize("name", CASES)
def test_exact_posterior(name, hamiltonian):
    case = CASES[name]
    last, expected = case["bags"][-1], case["expected"]
    if "fraction" in last:
        supervision = GroupStatistics(confidence=last["confidence"])
        labels = {"proportions": [bag.get("fraction", 0) for bag in case["bags"]]}
    else:
        supervision = Constraints(last["min_positive"], last["min_negative"])
        labels = {"y": [bag["label"] for bag in case["bags"]]}
    model = model_of(case, supervision, hamiltonian)
    known = [bag.get("known") for bag in case["bags"]]
    model.fit([bag["x"] for bag in case["bags"]], instance_labels=known, **labels)
    assert_matches(model, case, expected)


def solve_noisy_case(case, labels, known):
    """Sum over all γ and all instance labels, and average over the prior of δ² and β."""
    rng, prior, draws = np.random.default_rng(0), case["prior"], 4000
    points = np.concatenate([bag["x"] for bag in case["bags"]])
    psi = np.exp(-cdist(np.vstack([points, case["x_new"]]), points, "sqeuclidean") / case["sigma"])
    patterns, sums = np.array(list(product([0, 1], repeat=3))), 0
    for gamma in np.array(list(product([False, True], repeat=9))):
        count, columns = gamma.sum(), psi[:, gamma]
        factor = np.linalg.cholesky(columns[:9].T @ columns[:9] + prior["epsilon"] * np.eye(count))
        delta2 = prior["nu"] / rng.chisquare(prior["mu"], draws)
        beta = np.linalg.solve(factor.T, rng.normal(size=(count, draws))) * delta2**0.5
        chance = special.ndtr(columns @ beta).T
        weight, positive = special.beta(count + prior["a"], 9 - count + prior["b"]), []
        for own, label, given in zip(np.split(chance[:, :9], 3, 1), labels, known, strict=True):
            # The threshold is half of three instances, and s² = 0.1 + (0.2 × 3)².
            says = special.ndtr((2 * label - 1) * (patterns.sum(axis=1) - 1.5) / 0.46**0.5)
            says *= ((patterns == given) | np.isnan(given)).all(axis=1)
            joint = np.where(patterns, own[:, None], 1 - own[:, None]).prod(axis=2) * says
            weight = weight * joint.sum(axis=1)
            positive.append(joint @ patterns / (joint.sum(axis=1, keepdims=True) + 1e-300))
        fixed = np.tile([1, count, *gamma], (draws, 1))
        sums = sums + weight @ np.column_stack([fixed, np.log(delta2), *positive, chance[:, 9:]])
    parts = np.split(sums[1:] / sums[0], [1, 10, 11, 20])
    keys = "mean_num_active", "inclusion", "mean_log_delta2", "instance_positive", "predictive"
    return dict(zip(keys, parts, strict=True))


def test_a_noisy_threshold_with_positives_in_a_negative_bag(hamiltonian):
    case, labels = CASES["constraints"], [0, 0, 1]
    known = np.full((3, 3), np.nan)
    known[1, 1] = 1
    expected = solve_noisy_case(case, labels, known)
    assert expected["instance_positive"][:3].max() > 0.3
    model = model_of(case, NoisyThreshold(0.5, noise=0.2), hamiltonian)
    assert_matches(model.fit([bag["x"] for bag in case["bags"]], labels, known), case, expected)


def assert_matches(model, case, expected):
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


@pytest.mark.short_chains
@pytest.mark.medium
def test_no_information_gives_back_the_prior(quick, hamiltonian):
    """N is far above the pool's size. One known label says nothing, as f is symmetric."""
    features = np.random.default_rng(0).normal(size=(2001, 2))
    prior = Prior(a=20, b=3982, mu=10, nu=10, epsilon=0.5)
    model = quick(
        supervision=Constraints(min_positive=0), prior=prior, num_active=None, num_samples=2500
    )
    model.set_params(hamiltonian=hamiltonian)
    model.fit([*features[1:].reshape(-1, 20, 2), features[:1]], [1] * 100 + [0])
    count, exact = model.posterior_["num_active"], stats.betabinom(2001, prior.a, prior.b)
    squares, precision = (count - exact.mean()) ** 2, 1 / model.posterior_["delta2"]
    assert abs(count.mean() - exact.mean()) < 4 * monte_carlo_error(count) < 0.6
    assert abs(squares.mean() - exact.var()) < 4 * monte_carlo_error(squares)
    assert abs(precision.mean() - 1) < 4 * monte_carlo_error(precision)
