"""The estimator as users meet it."""

import os
import pickle
import signal

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import ndtr
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from tqdm.auto import tqdm

from bkm_jax import BayesianKernelMachine, ConvergenceWarning, GroupStatistics, Prior
from bkm_jax.chains import gibbs_run as chains
from bkm_jax.chains.devices import ONE_DEVICE

pytestmark = pytest.mark.short_chains


@pytest.fixture(scope="module")
def fitted(quick, make_bags):
    return quick().fit(*make_bags()[:2])


def instance_auc(truth, probabilities):
    return roc_auc_score(np.concatenate(truth), np.concatenate(probabilities))


def test_finds_the_instances_that_matter(fitted, make_bags):
    assert instance_auc(make_bags()[2], fitted.instance_proba_) > 0.99
    bags, _, truth = make_bags(seed=1)
    assert instance_auc(truth, fitted.predict_instance_proba(bags)) > 0.99
    assert fitted.inclusion_proba_.sum() == pytest.approx(fitted.posterior_["num_active"].mean())


@pytest.mark.parametrize("size", [1, 8, 300])
def test_the_default_threshold_suits_bags_of_any_size(quick, make_bags, size):
    # The largest of 300 probabilities needs more draws than most tests take.
    fitted = quick(num_samples=500).fit(*make_bags()[:2])
    bags, y, _ = make_bags(size=size, positives=1, seed=2)
    assert fitted.score(bags, y) >= 0.85
    assert fitted.score(iter(bags), y) == fitted.score(bags, y)


def test_far_instances_and_empty_bags_are_negative(fitted):
    bags = [[[50, -50]], [[1e30, 0]], [], np.zeros((0, 2))]
    assert fitted.predict(bags).tolist() == [0, 0, 0, 0]
    assert fitted.predict([[]]).tolist() == [0]
    probabilities = fitted.predict_instance_proba(bags)
    assert probabilities[0][0] < 0.5 and probabilities[2].shape == (0,)


def test_prediction_is_the_average_over_draws(fitted):
    points = np.random.default_rng(0).normal(1, 2, (700, 2))
    settings, draws = fitted._posterior.settings, fitted._posterior.draws
    columns = np.exp(-cdist(draws.centres, settings.scaling(points), "sqeuclidean"))
    expected = ndtr(draws.coefficients @ columns + draws.intercepts[:, None])
    (mean,), (spread,) = fitted.predict_instance_proba([points], return_std=True)
    np.testing.assert_allclose(mean, expected.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(spread, expected.std(axis=0), atol=1e-4)


def test_intervals(fitted, make_bags):
    bags, _, truth = make_bags(size=60, positives=20, seed=3)
    probability = fitted.predict_proba(bags)[:, 1]
    (low, high), (inner_low, inner_high) = (fitted.predict_interval(bags, p).T for p in (0.95, 0.5))
    assert (low <= probability + 1e-6).all() and (probability <= high + 1e-6).all()
    assert (high - low).mean() > (inner_high - inner_low).mean() > 0
    low, high = fitted.predict_interval(bags, of="share").T
    share = np.mean(truth, axis=1)
    assert np.mean((low <= share) & (share <= high)) > 0.8 and (high - low).max() < 0.3


def test_a_positive_class_that_sorts_first(quick, fitted, make_bags):
    bags, y, _ = make_bags()
    names = np.where(y, "car", "empty")
    model = quick(pos_label="car").fit(bags, names)
    assert model.classes_.tolist() == ["car", "empty"] and model.pos_label_ == "car"
    np.testing.assert_allclose(model.predict_proba(bags), fitted.predict_proba(bags)[:, ::-1])
    np.testing.assert_allclose(
        model.predict_interval(bags), 1 - fitted.predict_interval(bags)[:, ::-1]
    )
    assert model.score(bags, names) > 0.9
    assert cross_val_score(model, bags, names, cv=6, scoring="roc_auc").min() > 0.9


def test_seed_clone_and_pickle(fitted, make_bags):
    bags, y, _ = make_bags()
    expected = fitted.predict_proba(bags)
    for twin in clone(fitted).fit(bags, y), pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_array_equal(twin.predict_proba(bags), expected)
    other = clone(fitted).set_params(random_state=1).fit(bags, y)
    assert (other.posterior_["delta2"] != fitted.posterior_["delta2"]).all()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(bags)
    with pytest.raises(ValueError, match="bag 0 but the model was fitted on 2"):
        fitted.predict([np.ones((2, 3))])


def test_grid_search_on_ragged_bags_compiles_nothing_new(quick, make_bags):
    # "At least one" has a closed form and a program of its own, so this fit asks for two as well.
    bags, y, _ = make_bags()
    quick().fit(bags, y, min_positive=y * 2)
    bags, y, _ = make_bags(num_bags=50)
    bags = [np.concatenate([bag, -np.ones((index % 3, 2))]) for index, bag in enumerate(bags)]
    run_chunk = ONE_DEVICE.compile(chains._run_chunk, donate=(0,))
    compiled, settings = run_chunk._cache_size(), dict(jax.config.values)
    search = GridSearchCV(quick(), {"kernel_width": [1e-5, 3.0]}, cv=3)
    search.fit(bags, y, min_positive=y * 2)
    assert search.best_params_ == {"kernel_width": 3.0}
    assert run_chunk._cache_size() == compiled
    assert dict(jax.config.values) == settings


def test_proportions(quick, make_bags):
    bags, truth = [], []
    for positives in range(1, 7):
        some, _, labels = make_bags(num_bags=12, positives=positives, seed=positives)
        bags, truth = bags + some[1::2], truth + labels[1::2]
    shares = np.mean(truth, axis=1)
    model = quick(supervision=GroupStatistics(confidence=100)).fit(bags, proportions=shares)
    points = np.concatenate(bags)[:, None]
    assert np.mean(model.predict(points) == np.concatenate(truth)) > 0.97

    def closeness(fitted, held_out, _):
        found = [one.mean() for one in fitted.predict_instance_proba(held_out)]
        true = [shares[[bag is other for other in bags].index(True)] for bag in held_out]
        return 1 - np.abs(np.subtract(found, true)).max()

    splits, params = ShuffleSplit(2, test_size=3, random_state=0), {"proportions": shares}
    scores = cross_val_score(model, bags, np.ones(36), cv=splits, params=params, scoring=closeness)
    assert scores.min() > 0.9


def test_thinning_keeps_every_other_draw(quick, fitted, make_bags):
    thinned = quick(thinning=2, num_samples=32).fit(*make_bags()[:2])
    np.testing.assert_array_equal(
        thinned.posterior_["delta2"], fitted.posterior_["delta2"][:, 1::2]
    )


@pytest.mark.medium
def test_own_kernel_without_parameter_expansion(quick, make_bags):
    bags, y, truth = make_bags()
    model = quick(kernel=lambda a, b: jnp.exp(-jnp.abs(a - b).sum()), parameter_expansion=False)
    assert instance_auc(truth, model.fit(bags, y).predict_instance_proba(bags)) > 0.99


VAGUE = Prior(a=1, mu=0.01, nu=0.01, epsilon=0.01)
AWKWARD = {
    "duplicate rows": lambda bag: np.round(bag / 2),
    "a constant column": lambda bag: np.column_stack([bag[:, 0], np.full(len(bag), 0.1)]),
    "identical rows": np.ones_like,
    "a huge offset": lambda bag: bag + 1e9,
    "separable": lambda bag: np.where(bag.sum(axis=1, keepdims=True) > 4.5, bag + 20, bag),
}


@pytest.mark.parametrize("prior", [None, VAGUE])
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_fits(quick, make_bags, case, prior):
    bags, y, _ = make_bags()
    bags = [AWKWARD[case](bag) for bag in bags]
    model = quick(prior=prior, standardize=True, pool_size=48).fit(bags, y)
    assert all(np.isfinite(trace).all() for trace in model.posterior_.values())
    assert not model.posterior_["factorization_failed"].any()
    assert np.isfinite(model.predict_proba(bags)).all()
    if case == "identical rows":
        np.testing.assert_allclose(model.predict_proba(bags), 0.5, atol=0.05)
    else:
        assert model.score(bags, y) >= 0.8


def test_pure_noise_reaches_no_centres(quick):
    rng = np.random.default_rng(0)
    bags = rng.normal(size=(120, 3, 2))
    model = quick(prior=VAGUE, num_active=10, num_samples=400).fit(bags, rng.random(120) < 0.5)
    assert model.posterior_["num_active"].min() == 0
    assert all(np.isfinite(trace).all() for trace in model.posterior_.values())
    assert np.abs(model.predict_proba(bags) - 0.5).mean() < 0.1


@pytest.mark.medium
def test_the_pool_grows_in_warm_up_or_says_that_it_filled(quick):
    rng = np.random.default_rng(0)
    # Each centre reaches one of 100 tight bags, so the data asks for far more than the prior's 16.
    bags, y = np.repeat(10 * rng.normal(size=(100, 1, 2)), 4, axis=1), np.arange(100) % 2
    prior = Prior(a=1, mu=100, nu=3000, epsilon=0.01, ceiling=60)
    model = quick(kernel_width=0.01, prior=prior, num_warmup=80)
    assert model.fit(bags, y, min_positive=4 * y).posterior_["num_active"].max() > 48
    with pytest.warns(ConvergenceWarning, match="pool of centres was full.*pool_size"):
        model.set_params(pool_size=48).fit(bags, y, min_positive=4 * y)


def test_summary_and_arviz(fitted):
    summary = fitted.summary()
    assert summary.loc["num_active", "r_hat"] == pytest.approx(
        float(arviz.rhat(fitted.posterior_)["num_active"]), rel=1e-12
    )
    assert "pooling: max (chosen)" in str(summary) and "kernel_width: 3\n" in str(summary)
    assert {"delta2", "num_proposed", "log_likelihood"} <= set(
        arviz.summary(fitted.posterior_).index
    )
    apart = pickle.loads(pickle.dumps(fitted))
    apart.posterior_["log_likelihood"][0] += 1000
    with pytest.warns(ConvergenceWarning, match="R-hat is .* for 'log_likelihood'"):
        apart.summary()


def test_ctrl_c_keeps_the_draws_so_far(quick, fitted, make_bags, monkeypatch, capsys):
    update = tqdm.update

    def interrupt_late(bar, count):
        update(bar, count)
        if bar.total and bar.n >= 2 * 64:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(tqdm, "update", interrupt_late)
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = quick(num_samples=2000, progress_bar=True)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*make_bags()[:2])
    kept = model.posterior_["delta2"]
    np.testing.assert_array_equal(kept, fitted.posterior_["delta2"][:, :32])
    assert model.score(*make_bags()[:2]) > 0.9
    assert "Sampling" in capsys.readouterr().err


def test_the_papers_preset(make_bags):
    model = BayesianKernelMachine.paper(num_active=16, num_chains=2, progress_bar=False)
    bags, y, _ = make_bags(num_bags=20, size=16, positives=15)
    model.set_params(num_samples=64).fit(bags, y)
    assert 320 * model.prior_.a / (model.prior_.a + model.prior_.b) == pytest.approx(16)
    sums = [probabilities.sum() for probabilities in model.predict_instance_proba(bags)]
    assert np.argsort(sums).tolist() == np.argsort(model.decision_function(bags)).tolist()
