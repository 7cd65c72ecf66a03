"""How long a fit runs, what it says of its chains, and the draws that it hands out."""

import warnings

import arviz
import numpy as np
import pytest
from sklearn.base import clone

import bkm_jax
from bkm_jax import BayesianKernelMachine, ConvergenceWarning, GroupStatistics
from bkm_jax.chains.schedule import gibbs_stages
from bkm_jax.posterior.diagnostics import Summary, share_of_goal


@pytest.fixture(scope="module")
def data(make_bags):
    return make_bags()[:2]


@pytest.fixture(scope="module")
def doubled(quick, data):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        return quick(num_samples=None).fit(*data)


def length(model):
    return model.posterior_["num_active"].shape[1]


@pytest.mark.short_chains
def test_a_fit_stops_at_the_first_doubling_that_is_enough(doubled, data):
    assert length(doubled) in (250, 500, 1000)
    bags = doubled.summary().loc["bag_probability"]
    assert bags["r_hat"] < 1.05 and bags["ess_bulk"] >= 400
    half = clone(doubled).set_params(num_samples=length(doubled) // 2).fit(*data)
    summary = half.summary()
    assert summary["ess_bulk"]["bag_probability"] < 400 or summary["r_hat"].max() >= 1.05
    fixed = clone(doubled).set_params(num_samples=length(doubled)).fit(*data)
    np.testing.assert_equal(fixed.posterior_, doubled.posterior_)
    np.testing.assert_array_equal(fixed.predict_proba(data[0]), doubled.predict_proba(data[0]))


def test_the_budget_counts_sweeps():
    def lengths(size, num_samples=None, thinning=1, may_freeze=False):
        stages = gibbs_stages(size, 4, None, num_samples, thinning, may_freeze)
        return [one.num_samples for one in stages]

    assert lengths(500) == [125, 250, 500, 1000, 2000]
    assert lengths(500, thinning=8) == lengths(10**6) == [125, 250]
    assert lengths(500, 7) == [7] and lengths(10**5, may_freeze=True) == [32, 64, 125]


@pytest.mark.short_chains
def test_only_a_large_fit_gives_up_a_budget_that_would_not_do(quick, data, monkeypatch):
    monkeypatch.setattr("bkm_jax.posterior.diagnostics._MAX_R_HAT", 1.00001)
    model = quick(num_samples=None, thinning=4, freeze_centres=False)
    assert length(model.fit(*data)) == 500
    monkeypatch.setattr("bkm_jax.chains.schedule.COSTLY_SWEEP_INSTANCES", 100)
    assert length(model.fit(*data)) == 125


@pytest.mark.parametrize(
    ("ess", "r_hats", "share"),
    [
        (100, [1.0, 1.0], 0.25),
        (800, [0.99, np.nan], 2),
        (800, [1.41**0.5, 1.0], 0.25),
        (800, [1.0, 1.42**0.5], 0.5),
    ],
)
def test_the_draws_needed_follow_the_ess_or_the_worst_r_hat(ess, r_hats, share):
    rows = ["bag_probability", "instance_probability"]
    summary = Summary({"ess_bulk": [ess, 1], "r_hat": r_hats}, index=rows)
    assert share_of_goal(summary) == pytest.approx(share)


@pytest.mark.short_chains
def test_doubling_goes_on_from_a_checkpoint(doubled, data, tmp_path):
    clone(doubled).set_params(num_samples=140).fit(*data, checkpoint=tmp_path)
    for _ in range(2):
        resumed = clone(doubled).fit(*data, checkpoint=tmp_path)
        np.testing.assert_equal(resumed.posterior_, doubled.posterior_)
    with pytest.raises(ValueError, match="hamiltonian=True, not False"):
        clone(doubled).set_params(hamiltonian=False).fit(*data, checkpoint=tmp_path)


def test_the_summary_describes_the_draws_of_the_predictions(doubled, data):
    draws, row = doubled.predict_draws(data[0]), doubled.summary().loc["bag_probability"]
    traces = {str(bag): draws[..., bag] for bag in range(40)}
    r_hat, ess = ([float(one(traces)[k]) for k in traces] for one in (arviz.rhat, arviz.ess))
    assert row["r_hat"] == pytest.approx(max(r_hat), abs=1e-3)
    assert row["ess_bulk"] == pytest.approx(np.median(ess), rel=0.02)


@pytest.mark.short_chains
@pytest.mark.medium
def test_the_move_mixes_predictions_better_and_the_warning_says_so(quick, doubled, data):
    with pytest.warns(
        ConvergenceWarning, match="Bag probabilities.*hamiltonian=True.*samples=2048"
    ):
        quick(hamiltonian=False, num_warmup=0).fit(*data)
    without = quick(hamiltonian=False, num_samples=length(doubled)).fit(*data)
    on, off = (one.summary()["ess_bulk"]["instance_probability"] for one in (doubled, without))
    assert on > 2 * off
    assert not BayesianKernelMachine.paper().hamiltonian


def test_one_chain_warns_by_its_halves(quick, data):
    with pytest.warns(ConvergenceWarning, match="there is one, and its halves do"):
        quick(num_chains=1, num_warmup=0, num_samples=10).fit(*data)


def test_predict_draws(quick, doubled, data):
    bags = [*data[0][:3], np.zeros((0, 2))]
    instances, of_bags = (doubled.predict_draws(bags, of=of) for of in ("instance", "bag"))
    assert instances.shape == (2, length(doubled), 24) and of_bags.shape == (2, length(doubled), 4)
    expected = np.concatenate(doubled.predict_instance_proba(bags))
    np.testing.assert_allclose(instances.mean(axis=(0, 1)), expected, atol=1e-5)
    expected = doubled.predict_proba(bags)[:, 1]
    np.testing.assert_allclose(of_bags.mean(axis=(0, 1)), expected, atol=1e-4)
    flipped = clone(doubled).set_params(pos_label="a").fit(data[0], np.where(data[1], "a", "b"))
    np.testing.assert_allclose(flipped.predict_draws(bags), 1 - of_bags, atol=1e-6)
    assert quick(inference="laplace").fit(*data).predict_draws(bags).shape == (2, 64, 4)
    with pytest.raises(ValueError, match="of must be"):
        doubled.predict_draws(bags, of="share")


@pytest.mark.short_chains
def test_arviz_compares_and_checks_models(quick, doubled, data, tmp_path):
    doubled.save(tmp_path / "model.bkm")
    good = bkm_jax.load(tmp_path / "model.bkm").to_arviz()
    poor = quick(kernel_width=1e-3, num_samples=250).fit(*data).to_arviz()
    assert {"num_active", "log_delta2", "intercept"} <= set(arviz.summary(good).index)
    assert arviz.compare({"poor": poor, "good": good}).index[0] == "good"
    assert len(arviz.loo(good, pointwise=True).pareto_k) == 40
    np.testing.assert_array_equal(good["observed_data"]["y"], data[1])
    assert np.mean(good["posterior_predictive"]["y"].values == data[1]) > 0.8

    # Under "at least one", a bag is negative if all of its instances are.
    none = (1 - doubled.predict_draws(data[0], "instance").astype(float)).reshape(2, -1, 40, 8)
    expected = np.where(data[1], 1 - none.prod(axis=-1), none.prod(axis=-1))
    np.testing.assert_allclose(np.exp(good["log_likelihood"]["y"].values), expected, atol=1e-4)


@pytest.mark.short_chains
@pytest.mark.medium
def test_arviz_simulates_proportions(quick, data):
    shares = data[1] / 4
    found = quick(supervision=GroupStatistics()).fit(data[0], proportions=shares).to_arviz()
    np.testing.assert_array_equal(found["observed_data"]["y"], shares)
    simulated = found["posterior_predictive"]["y"].values.mean(axis=(0, 1))
    np.testing.assert_allclose(simulated, shares, atol=0.15)
