"""`BayesianKernelRegressor`."""

from itertools import product

import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

import bkm_jax
from bkm_jax import BayesianKernelRegressor, Prior
from bkm_jax.posterior.mixing import r_hat_and_ess

POOLS = {"mean": np.mean, "sum": np.sum, "max": np.max, "min": np.min}


def make(pooling, count, seed):
    rng = np.random.default_rng(seed)
    bags = [rng.uniform(-2, 2, (rng.integers(1, 9), 2)) for _ in range(count)]
    values = [10 + np.sin(2 * bag[:, 0]) + bag[:, 1] for bag in bags]
    return bags, np.array([*map(POOLS[pooling], values)]) + rng.normal(0, 0.3, count), values


def regressor(**changes):
    settings = {"inference": "laplace", "standardize": False, "progress_bar": False}
    return BayesianKernelRegressor(**settings | changes)


@pytest.mark.parametrize("pooling", POOLS)
def test_it_finds_the_pooling_the_values_and_the_noise(pooling, tmp_path):
    (bags, y, _), (new, truth, values) = make(pooling, 200, 0), make(pooling, 600, 1)
    regressor().fit(bags, y).save(tmp_path / "model.bkm")
    model = bkm_jax.load(tmp_path / "model.bkm")
    assert model.pooling_ == pooling and model.noise_ == pytest.approx(0.3, abs=0.08)
    low, high = model.predict_interval(new).T
    assert 0.85 <= np.mean((low <= truth) & (truth <= high)) <= 0.95
    table, found = model.explain(new), model.predict_instances(new)
    assert np.median(np.abs(table["value"] - np.concatenate(values))) < 0.3
    own, pool = next(one for one in found if len(one) > 3), POOLS[pooling]
    drops = [pool(own) - pool(np.delete(own, at)) for at in range(len(own))]
    np.testing.assert_allclose(table["drop"][table["value"].isin(own)], drops, atol=1e-9)
    assert model.summary().attrs["left-out R²"] == pytest.approx(model.score(new, truth), abs=0.08)


def test_noise_alone_is_not_fitted():
    bags, rng = make("mean", 240, 0)[0], np.random.default_rng(1)
    y = rng.normal(size=240)
    assert regressor().fit(bags[:120], y[:120]).score(bags[120:], y[120:]) > -0.1


def test_weights_settle_a_contradiction():
    bags, y, _ = make("mean", 40, 0)
    model = regressor(pooling="mean", kernel_width=3.0)
    model.fit(bags * 2, [*y, *(y + 4)], [3] * 40 + [1] * 40, groups=[*range(40)] * 2)
    assert np.mean(model.predict(bags) - y) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, [1, np.nan, 2], "y is nan for bag 1"),
        ({}, list("abc"), "use BayesianKernelMachine"),
        ({}, [2, 2, 2], "not all of one value"),
        ({"pooling": "softmax"}, [1, 2, 3], "pooling must be one of"),
        ({"noise": 0}, [1, 2, 3], "noise must be"),
    ],
)
def test_bad_input_is_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        regressor(**settings).fit(np.ones((3, 2, 2)), y)


def solve(bags, y, new, prior, rule):
    """Sum over all γ, average over the priors of δ², β and b, and integrate the noise out."""
    rng, draws, points = np.random.default_rng(0), 30_000, np.concatenate(bags)
    size, cuts, sums = len(points), np.cumsum([len(bag) for bag in bags]), 0
    psi = np.exp(-cdist(np.vstack([points, new]), points, "sqeuclidean"))
    for gamma in np.array(list(product([False, True], repeat=size))):
        count, columns = gamma.sum(), psi[:, gamma]
        factor = np.linalg.cholesky(
            columns[:size].T @ columns[:size] + prior.epsilon * np.eye(count)
        )
        delta2 = prior.nu / rng.chisquare(prior.mu, draws)
        f = columns @ np.linalg.solve(factor.T, rng.normal(size=(count, draws))) * delta2**0.5
        values = rule.offset + rule.scale * (f + rng.normal(0, prior.intercept_scale, draws))
        *own, at_new = np.split(values, cuts)
        errors = np.column_stack([POOLS[rule.pooling](one, axis=0) for one in own]) - y
        spread = rule.noise**2 * np.eye(len(y))
        marginal = stats.multivariate_t(shape=spread, df=np.inf if rule.is_known else 4)
        weight = special.beta(count + prior.a, size - count + prior.b) * marginal.pdf(errors)
        variance = (4 * rule.noise**2 + np.sum(errors**2, axis=1)) / (4 + len(y) - 2)
        variance = np.full(draws, rule.noise**2) if rule.is_known else variance
        fixed = np.tile([1, count, *gamma], (draws, 1))
        sums = sums + weight @ np.column_stack(
            [fixed, np.log(delta2), variance, at_new.T, at_new.T**2]
        )
    return np.split(sums[1:] / sums[0], [1, 1 + size, 2 + size, 3 + size, 3 + size + len(new)])


@pytest.mark.parametrize(
    ("pooling", "noise"),
    [
        ("mean", None),
        ("sum", 0.5),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("max", None), ("min", 0.5))),
    ],
)
def test_exact_posterior(pooling, noise, tmp_path):
    bags = np.split(np.array([[-2.0], [-1], [-0.6], [0], [0.7], [1.2], [2]]), [2, 3, 6])
    y, new = np.array([1.0, 2.5, 1.7, -0.5]), np.array([[-1.5], [0.3], [2.2]])
    prior = Prior(a=2, b=3, mu=8, nu=16, epsilon=0.3, intercept_scale=0.7)
    model = regressor(pooling=pooling, noise=noise, kernel_width=1.0, prior=prior)
    model.set_params(inference="gibbs", num_chains=8, num_samples=1200).fit(bags, y)
    rule = model._mixture.components[0].settings.supervision
    count, inclusion, log_delta2, variance, mean, square = solve(bags, y, new, prior, rule)
    np.testing.assert_allclose(
        model._mixture.components[0].draws.inclusion(7), inclusion, atol=0.02
    )
    [found], [spread] = model.predict_instances([new], return_std=True)
    np.testing.assert_allclose([found, spread], [mean, np.sqrt(square - mean**2)], atol=0.04)
    traces = model.posterior_
    for trace, expected in (
        (traces["num_active"], count),
        (traces["log_delta2"], log_delta2),
        (traces["noise"] ** 2, variance),
    ):
        error = trace.std() / np.sqrt(r_hat_and_ess(trace[..., None].astype(float))[1][0])
        assert abs(trace.mean() - expected[0]) < 4 * np.hypot(error, 0.003)
    model.save(tmp_path / "model.bkm")
    loaded = bkm_jax.load(tmp_path / "model.bkm")
    assert (loaded.predict(bags) == model.predict(bags)).all()
    assert loaded.summary()["r_hat"]["bag_value"] < 1.05
