"""`BayesianKernelRegressor`."""

import warnings

import numpy as np
import pytest
from scipy import stats

import bkm_jax
from bkm_jax import BayesianKernelRegressor, Prior
from bkm_jax.outcomes.numbers import DEGREES_OF_FREEDOM
from bkm_jax.pooled.basis import Spectrum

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
    np.testing.assert_array_equal(table["value"], np.concatenate(found))
    bag = next(one for one in new if len(one) > 3)
    drops = model.predict([bag]) - model.predict([np.delete(bag, at, 0) for at in range(len(bag))])
    np.testing.assert_allclose(model.explain([bag])["drop"], drops, atol=2e-3)
    assert model.summary().attrs["left-out R²"] == pytest.approx(model.score(new, truth), abs=0.08)


def test_noise_alone_is_not_fitted():
    bags, rng = make("mean", 240, 0)[0], np.random.default_rng(1)
    y = rng.normal(size=240)
    assert regressor().fit(bags[:120], y[:120]).score(bags[120:], y[120:]) > -0.1


def test_weights_settle_a_contradiction():
    bags, y, _ = make("mean", 40, 0)
    model = regressor(pooling="mean", kernel_width=3.0)
    model.fit(bags * 2, [*y, *(y + 4)], [3] * 40 + [1] * 40, groups=[*range(40)] * 2)
    # Under heavy tails the answer lies nearer to the heavier side than the weighted mean does.
    expected = stats.t.fit([0, 0, 0, 4], fdf=DEGREES_OF_FREEDOM)[1]
    assert np.mean(model.predict(bags) - y) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, [1, np.nan, 2], "y is nan for bag 1"),
        ({}, list("abc"), "use BayesianKernelMachine"),
        ({}, [2, 2, 2], "not all of one value"),
        ({"pooling": "softmax"}, [1, 2, 3], "pooling must be one of"),
        ({"prior": Prior()}, [1, 2, 3], "for the paper's model.*Drop"),
        ({"noise": 0}, [1, 2, 3], "noise must be"),
    ],
)
def test_bad_input_is_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        regressor(**settings).fit(np.ones((3, 2, 2)), y)


def test_chains_converge_and_gibbs_is_taken_for_them(tmp_path):
    (bags, y, _), (new, truth, _) = make("max", 100, 0), make("max", 300, 1)
    with warnings.catch_warnings(action="error"):
        model = regressor(inference="gibbs").fit(bags, y)
    summary = model.summary()
    assert summary["ess_bulk"]["bag_value"] >= 400 and "gibbs" not in str(summary).lower()
    assert model.score(new, truth) > 0.8 and model.prior_ is None
    assert model.to_arviz()["log_likelihood"]["y"].shape[2] == 100
    model.save(tmp_path / "model.bkm")
    assert (bkm_jax.load(tmp_path / "model.bkm").predict(new) == model.predict(new)).all()


def test_a_known_noise_stays_fixed():
    assert regressor(noise=0.5).fit(*make("mean", 40, 0)[:2]).noise_ == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_small_bags_that_share_one_number_do_not_take_over_the_fit(seed):
    """As with a share of rare instances, every small bag has exactly 0."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([2, 3, 20, 30], 500)
    bags = [rng.normal(size=(size, 3)) + rng.normal(size=3) * (size > 3) for size in sizes]
    y = np.array([(bag[:, 0].mean() + rng.normal(0, 0.2)) * (len(bag) > 3) for bag in bags])
    model = regressor(pooling="mean").fit(bags[:250], y[:250])
    assert model.score(bags[250:], y[250:]) > 0.72


def test_only_a_flat_spectrum_is_steepened():
    def spectrum(decay):
        return Spectrum(np.r_[np.arange(1, 201.0) ** -decay, 0, 0], np.eye(202)[None])

    flat, steep = spectrum(0.7), spectrum(1.5)
    np.testing.assert_array_equal(steep.steepened(48).variances, steep.variances)
    np.testing.assert_array_equal(flat.steepened(np.inf).variances, flat.variances)
    assert np.exp(stats.entropy(flat.variances)) > 100
    assert 40 < np.exp(stats.entropy(flat.steepened(48).variances)) <= 48
