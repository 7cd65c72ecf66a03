"""The pooled model as users meet it."""

import pickle
import signal
import subprocess
import sys
import warnings
from copy import copy
from dataclasses import replace

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from tqdm.auto import tqdm

import bkm_jax
from bkm_jax import BayesianKernelMachine, Constraints, NoisyThreshold, Pooled, Prior, sampler

SETTINGS = "supervision", "standardize", "kernel_width", "pooling", "prior"


def pooled(**changes):
    return BayesianKernelMachine(**{"progress_bar": False} | changes)


def laplace(**changes):
    return pooled(inference="laplace", **changes)


def instance_auc(model, bags, truth):
    return roc_auc_score(np.concatenate(truth), np.concatenate(model.predict_instance_proba(bags)))


@pytest.fixture(scope="module")
def fitted(make_bags):
    with warnings.catch_warnings(action="error"):
        return pooled().fit(*make_bags()[:2])


@pytest.fixture(scope="module", params=["chains", "laplace"])
def either(request, fitted, make_bags):
    return fitted if request.param == "chains" else laplace().fit(*make_bags()[:2])


def test_the_default_fit_converges_and_says_what_it_is(fitted):
    summary = fitted.summary()
    assert summary["ess_bulk"]["bag_probability"] >= 400 and summary["r_hat"].max() < 1.1
    assert summary.attrs["model"] == "pooled, by Hamiltonian Monte Carlo"
    assert "gibbs" not in str(summary).lower() and summary.attrs["left-out AUC"] > 0.95
    assert summary.attrs["share of the score from the kernel on whole bags"] < 0.3
    assert fitted.supervision_ == Pooled() and fitted.prior_ is None
    assert {"log_likelihood", "intercept", "scale", "sharpness"} <= set(fitted.posterior_)


def test_instances_are_told_apart_at_about_the_right_level(either, make_bags):
    bags, y, truth = make_bags(seed=1)
    truth = np.concatenate(truth)
    for context in True, False:
        found = np.concatenate(either.predict_instance_proba(bags, context=context))
        assert found[truth].mean() > 0.8 and found[~truth].mean() < 0.03
    assert either.score(bags, y) > 0.95
    given, truth = np.concatenate(either.instance_proba_), np.concatenate(make_bags()[2])
    assert np.mean((given > 0.5) == truth) > 0.98 and not either.instance_proba_[0].any()
    np.testing.assert_allclose(either.inclusion_proba_.reshape(40, 8).sum(axis=1), y, atol=1e-4)
    assert either.inclusion_proba_[truth].sum() > 0.8 * y.sum()


@pytest.mark.parametrize("settings", [{}, {"inference": "laplace"}, {"inference": "gibbs"}])
@pytest.mark.parametrize("num_classes", [2, 3])
@pytest.mark.short_chains
def test_every_answer_comes_from_the_same_draws(settings, num_classes, make_bags):
    bags, y, _ = make_bags(num_bags=42)
    if num_classes == 3:
        y = y * (1 + np.arange(42) // 22)
        bags = [bag * (-1 if label == 2 else 1) for bag, label in zip(bags, y, strict=True)]
    model = pooled(num_active=16, num_chains=2, num_samples=40, **settings).fit(bags, y)
    new = [*bags[:4], bags[1][:1], np.zeros((0, 2)), 0.6 * bags[1]]
    draws, chances = model.predict_draws(new), model.predict_proba(new)
    chances = chances if num_classes == 3 else chances[:, 1]
    np.testing.assert_allclose(draws.mean(axis=(0, 1)), chances, atol=1e-4)
    low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    ends = np.stack([np.minimum(low, chances), np.maximum(high, chances)], axis=-1)
    np.testing.assert_allclose(model.predict_interval(new), ends, atol=0.02)
    instances = model.predict_draws(new, of="instance")
    mean, spread = map(np.concatenate, model.predict_instance_proba(new, return_std=True))
    np.testing.assert_allclose(
        [instances.mean((0, 1)), instances.std((0, 1))], [mean, spread], atol=1e-4
    )
    table = model.explain(new, **({"label": 1} if num_classes == 3 else {}))
    np.testing.assert_allclose(
        table["probability"], mean.reshape(len(mean), -1)[:, num_classes - 2], atol=1e-5
    )


def test_a_drop_is_the_change_without_that_instance(either, make_bags):
    bag = make_bags(seed=1)[0][1]
    for own in bag, bag[:2], np.vstack([bag, bag]), bag[:1]:
        rests = [np.delete(own, at, axis=0) for at in range(len(own))]
        expected = either.decision_function([own]) - either.decision_function(rests)
        np.testing.assert_allclose(either.explain([own])["log_odds_drop"], expected, atol=0.02)


def test_a_drop_under_a_mean(make_bags):
    bags, y = make_bags(seed=1)[:2]
    model = BayesianKernelMachine(pooling="mean", inference="laplace", progress_bar=False)
    test_a_drop_is_the_change_without_that_instance(model.fit(bags, y), make_bags)


def test_a_prediction_does_not_depend_on_how_the_work_is_cut(either, make_bags, monkeypatch):
    bags = [*make_bags(seed=1)[0][:5], np.random.default_rng(0).normal(1, 2, (300, 2))]
    expected = either.explain(bags)
    monkeypatch.setattr("bkm_jax.pooled.posterior._BLOCK_CELLS", 1)
    monkeypatch.setattr("bkm_jax.pooled.posterior._BATCH_INSTANCES", 10)
    np.testing.assert_allclose(
        either.explain(bags).to_numpy(float), expected.to_numpy(float), atol=0.01
    )


def test_fitted_settings_ask_for_the_same_model_again(either, make_bags):
    bags, y, _ = make_bags()
    again = clone(either).set_params(**{name: getattr(either, f"{name}_") for name in SETTINGS})
    np.testing.assert_array_equal(
        again.fit(bags, y).predict_proba(bags), either.predict_proba(bags)
    )


def test_saving_and_pickling(either, make_bags, tmp_path):
    bags = make_bags(seed=1)[0]
    either.save(tmp_path / "model.bkm")
    for twin in bkm_jax.load(tmp_path / "model.bkm"), pickle.loads(pickle.dumps(either)):
        assert twin.explain(bags).equals(either.explain(bags))
        assert str(twin.summary()) == str(either.summary())


def test_modes_and_predictions_need_no_jax(fitted, tmp_path):
    fitted.save(tmp_path / "model.bkm")
    code = """
import sys, numpy as np, bkm_jax
bags = np.random.default_rng(0).normal(size=(12, 3, 2))
bkm_jax.load(sys.argv[1]).explain(bags)
bkm_jax.BayesianKernelMachine(inference="laplace").fit(bags, np.arange(12) % 2)
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.bkm"], check=True)


def test_arviz_gets_each_bags_likelihood(fitted, make_bags):
    (bags, y, _), data = make_bags(), fitted.to_arviz()
    # A training bag has no part of the bags' kernel that the model has not seen.
    model, draws = copy(fitted), fitted._posterior.draws
    model._posterior = replace(fitted._posterior, draws=draws._replace(missed=0 * draws.missed))
    found, draws = data["log_likelihood"]["y"].values, model.predict_draws(bags)
    draws = draws[:, :: draws.shape[1] // found.shape[1]]
    np.testing.assert_allclose(np.exp(found), np.where(y, draws, 1 - draws), atol=0.01)
    total = data["posterior"]["label_log_likelihood"].values
    np.testing.assert_allclose(found.sum(axis=2), total, atol=0.03)
    assert len(arviz.loo(data, pointwise=True).pareto_k) == 40


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({"supervision": NoisyThreshold()}, {}),
        ({"prior": Prior()}, {}),
        ({"pool_size": 32}, {}),
        ({"pooling": "softmax"}, {}),
        ({"pooling": "sum"}, {}),
        ({"fit_intercept": False}, {}),
        ({"hamiltonian": False}, {}),
        ({"parameter_expansion": False}, {}),
        ({}, {"min_positive": np.arange(40) % 2}),
        ({}, {"proportions": np.arange(40) % 2 / 4}),
    ],
    ids=str,
)
def test_any_part_of_the_papers_model_asks_for_it(settings, labels, make_bags):
    bags, y, _ = make_bags()
    model = laplace(kernel_width=3.0, standardize=False, num_active=16, **settings)
    assert model.fit(bags, y, **labels).summary().attrs["model"] == "the paper's"
    if "supervision" not in settings:
        with pytest.raises(ValueError, match=f"Only the paper's.*{next(iter(settings | labels))}"):
            model.set_params(supervision=Pooled()).fit(bags, y, **labels)


def test_gibbs_is_refused_for_the_pooled_model(make_bags):
    with pytest.raises(ValueError, match="Only the paper's model has inference='gibbs'"):
        pooled(supervision=Pooled(), inference="gibbs").fit(*make_bags()[:2])


@pytest.mark.parametrize(("pooling", "sharpness"), [("max", 60), ("mean", 1e-9)])
def test_what_the_user_sets_stays_fixed(pooling, sharpness, make_bags):
    model = laplace(pooling=pooling, standardize="rank", kernel_width=0.3, num_active=20)
    basis = model.fit(*make_bags()[:2])._posterior.basis
    [view], [kernels] = basis.views, basis.columns
    assert view.ranks and len(kernels.centres) == 20 and kernels.widths.tolist() == [1]
    np.testing.assert_allclose(view.scaling.scale**2, 0.3)
    np.testing.assert_allclose(model.posterior_["sharpness"], sharpness)
    assert (model.pooling_, model.standardize_, model.kernel_width_) == (pooling, "rank", 0.3)
    assert model.chosen_ == ("supervision",)


@pytest.mark.parametrize(
    "kernel",
    ["laplacian", "cauchy", "polynomial", "linear", lambda a, b: jnp.exp(-jnp.abs(a - b).sum())],
)
def test_every_kernel(make_bags, kernel, tmp_path):
    bags, _, truth = make_bags(seed=1)
    laplace(kernel=kernel).fit(*make_bags()[:2]).save(tmp_path / "model.bkm")
    assert instance_auc(bkm_jax.load(tmp_path / "model.bkm", kernel=kernel), bags, truth) > 0.98


def test_per_feature_widths_ignore_a_useless_feature():
    points = np.random.default_rng(0).normal(size=(400, 1, 2))
    model = laplace(kernel_width="per_feature").fit(points, np.abs(points[:, 0, 0]) < 0.6)
    assert model.kernel_width_[1] > 5 * model.kernel_width_[0] and model.standardize_ is True


def test_the_kernel_on_whole_bags_learns_what_no_instance_holds():
    """A bag is positive if it holds one of two kinds of instance, and not both."""
    rng = np.random.default_rng(0)
    bags, kinds = rng.normal(0, 0.3, (300, 5, 2)), rng.random((300, 2)) < 0.5
    bags[:, [0, 1], [0, 1]] += 3 * kinds
    model = laplace().fit(bags[:200], (y := kinds[:, 0] ^ kinds[:, 1])[:200])
    assert model.score(bags[200:], y[200:]) > 0.9
    assert model.summary().attrs["share of the score from the kernel on whole bags"] > 1 / 3


def test_known_instance_labels_teach_what_bags_cannot():
    """Two kinds of instance always come together, and only the first is positive."""
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    bags, known = rng.normal(0, 0.5, (40, 6, 2)), np.full((40, 6), np.nan)
    bags[1::2, :2] += [[3, 0], [0, 3]]
    known[1:20:2, :2] = 1, 0
    [found] = laplace().fit(bags, y, known).predict_instance_proba(bags[-1:])
    assert found[0] > 0.7 and found[1] < 0.3


@pytest.mark.short_chains
def test_weights_enter_the_chains(make_bags):
    bags, y, _ = make_bags()
    twice, weights = bags + bags[1::2], np.r_[np.where(y, 4, 2.5), np.ones(20)]
    model = pooled(num_samples=30).fit(twice, [*y, *[0] * 20], sample_weight=weights)
    assert model.predict_proba(bags[1::2])[:, 1].mean() == pytest.approx(0.8, abs=0.06)


@pytest.mark.short_chains
def test_sparse_features_stay_sparse(make_bags, monkeypatch, tmp_path):
    monkeypatch.setattr("bkm_jax.data.encoding.SPARSE_ABOVE_CELLS", 0)
    bags, y, truth = make_bags()
    wide = [sparse.csr_matrix(np.pad(bag, ((0, 0), (70, 28)))) for bag in bags]
    pooled(num_samples=20).fit(wide, y).save(tmp_path / "model.bkm")
    model = bkm_jax.load(tmp_path / "model.bkm")
    assert sparse.issparse(model._posterior.basis.columns[0].centres)
    assert instance_auc(model, wide, truth) > 0.99
    expected = model.decision_function(wide[1:2]) - model.decision_function([wide[1][1:]])
    assert model.explain(wide[1:2])["log_odds_drop"][0] == pytest.approx(expected[0], abs=0.02)


@pytest.mark.parametrize(
    ("bags", "y"),
    [
        ([[[0.0]], [[1.0]]], [0, 1]),
        (np.ones((12, 3, 2)), np.arange(12) % 2),
        ([[], [[0, 1]], [[0, 2]], [[5, 5], [0, 1]]], [0, 0, 0, 1]),
        (1e9 + np.arange(48.0).reshape(12, 2, 2), np.arange(12) > 5),
        (1e-20 * np.arange(48.0).reshape(12, 2, 2), np.arange(12) > 5),
    ],
)
@pytest.mark.parametrize("settings", [{"inference": "laplace"}, {"num_samples": 20}], ids=str)
@pytest.mark.short_chains
def test_tiny_and_degenerate_data(bags, y, settings):
    model = pooled(**settings).fit(bags, y)
    assert np.isfinite(model.predict_interval(bags)).all() and str(model.summary())
    assert roc_auc_score(y, model.decision_function(bags)) >= 0.5
    assert np.isfinite(model.explain([*bags, np.multiply(bags[-1], 1e30)])["probability"]).all()


def test_swapped_classes_are_warned_of(make_bags):
    bags, y, _ = make_bags(num_bags=80, size=16, positives=1)
    with pytest.warns(UserWarning, match="Set pos_label=0"):
        laplace().fit(bags, 1 - y)


@pytest.mark.short_chains
def test_a_checkpoint_goes_on_to_the_same_draws(make_bags, tmp_path, monkeypatch):
    (bags, y, _), update = make_bags(), tqdm.update
    whole = pooled(num_samples=30).fit(bags, y)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for sweeps in 10, 40:

        def interrupt(bar, count, sweeps=sweeps):
            update(bar, count)
            if bar.total and bar.n >= 16 * sweeps:
                signal.raise_signal(signal.SIGINT)

        model = pooled(num_samples=25, progress_bar=True)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(tqdm, "update", interrupt)
            model.fit(bags, y, checkpoint=tmp_path)
        monkeypatch.setattr("bkm_jax.fit.pooled.find_modes", None)
    assert model.score(bags, y) > 0.9 and model.posterior_["scale"].shape[1] < 25
    resumed = pooled(num_samples=30).fit(bags, y, checkpoint=tmp_path)
    np.testing.assert_equal(resumed.posterior_, whole.posterior_)
    assert resumed.explain(bags).equals(whole.explain(bags))
    with pytest.raises(ValueError, match="made with model='pooled', not 'paper'"):
        pooled(inference="gibbs").fit(bags, y, checkpoint=tmp_path)


@pytest.mark.short_chains
def test_little_memory_runs_fewer_chains_at_a_time(make_bags, tmp_path):
    bags, y, _ = make_bags()
    model = pooled(num_samples=20, max_memory=5e5).fit(bags, y, checkpoint=tmp_path)
    assert len(list(tmp_path.glob("chains-*"))) == 2 and model.posterior_["scale"].shape == (16, 20)
    for inference in "auto", "laplace":
        with pytest.raises(ValueError, match="on 320 instances needs about"):
            pooled(max_memory=1e5, inference=inference).fit(bags, y)


@pytest.mark.short_chains
def test_own_chains(fitted, make_bags):
    bags, y, _ = make_bags()
    assert isinstance(pooled(num_active=16).make_problem(bags, y), sampler.Problem)
    problem = (model := pooled(supervision=Pooled())).make_problem(bags, y)

    def chain(key):
        def move(state, key):
            state, info = bkm_jax.step(key, state, problem)
            return state, (info, sampler.draw(state, problem))

        keys = jax.random.split(key, 101)
        return jax.lax.scan(move, bkm_jax.init(keys[0], problem), keys[1:])[1]

    info, draws = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), 8))
    model.fit(bags, y, draws=jax.tree.map(lambda values: values[:, 20:], draws))
    assert info.acceptance.mean() > 0.6 and model.posterior_["scale"].shape == (8, 80)
    np.testing.assert_allclose(model.predict_proba(bags), fitted.predict_proba(bags), atol=0.05)
    with pytest.raises(ValueError, match="made for the other model"):
        pooled(supervision=Constraints()).fit(bags, y, draws=draws)
    with pytest.raises(ValueError, match="other settings"):
        pooled(supervision=Pooled(), pooling="max").fit(bags, y, draws=draws)


def test_vmap_over_problems(make_bags):
    bags, y, _ = make_bags()
    problem = pooled(supervision=Pooled(), num_active=16).make_problem(bags, y)
    both = jax.tree.map(lambda values: jnp.stack([values, values]), problem)
    key = jax.random.key(0)
    together = jax.jit(jax.vmap(bkm_jax.init, (None, 0)))(key, both)
    alone = jax.jit(bkm_jax.init)(key, problem)
    np.testing.assert_allclose(together.log_likelihood, float(alone.log_likelihood), rtol=1e-3)
