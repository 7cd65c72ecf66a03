"""Scores, intervals and probabilities that must not flatter, under either model."""

import warnings

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from bkm_jax import BayesianKernelMachine, BayesianKernelRegressor, Prior
from experiments.bag_tasks import bag_file

MODELS = {"pooled": {}, "paper": {"prior": Prior()}}


def laplace(kind=BayesianKernelMachine, **settings):
    return kind(**{"inference": "laplace", "progress_bar": False} | settings)


def left_out(model, name):
    return model.summary().attrs.get(f"left-out {name}")


def noise(seed, size):
    return np.random.default_rng(seed).normal(size=(80, size, 20)), np.arange(80) % 2


@pytest.mark.parametrize("size", [8, pytest.param(40, marks=pytest.mark.medium)])
@pytest.mark.parametrize("model", MODELS)
def test_pure_noise_has_a_left_out_auc_of_a_half(model, size):
    # One such AUC has a standard deviation of about 0.075, and the mean of eight 0.027.
    aucs = [left_out(laplace(**MODELS[model]).fit(*noise(seed, size)), "AUC") for seed in range(8)]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("inference", ["auto", "gibbs"])
@pytest.mark.short_chains
@pytest.mark.medium
def test_chains_report_such_scores_too(inference):
    model = laplace(inference=inference, num_active=16, num_chains=2, num_samples=10, num_warmup=0)
    found = left_out(model.fit(*noise(0, 8)), "AUC")
    settings = MODELS["paper" if inference == "gibbs" else "pooled"]
    assert found == left_out(laplace(num_active=16, **settings).fit(*noise(0, 8)), "AUC")


@pytest.mark.medium
@pytest.mark.parametrize("model", MODELS)
def test_learned_widths_are_learned_again_in_each_refit(model):
    fits = (laplace(kernel_width="per_feature", num_active=32, **MODELS[model]) for _ in range(4))
    aucs = [left_out(one.fit(*noise(seed, 8)), "AUC") for seed, one in enumerate(fits)]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.09)


def weak_signal(count, seed):
    rng = np.random.default_rng(seed)
    bags = rng.normal(size=(count, 6, 30))
    return bags, bags[:, :, :3].mean(axis=(1, 2)) * 4 + rng.normal(0, 0.5, count)


@pytest.fixture(params=["made up", "reviews"])
def halves(request):
    """Training bags and numbers, then new ones."""
    if request.param == "made up":
        return *weak_signal(150, 0), *weak_signal(400, 1)
    request.getfixturevalue("data_dir")
    with np.load(bag_file("reviews")) as stored:
        bags = np.array(np.split(stored["X"], np.flatnonzero(np.diff(stored["bag"])) + 1), object)
        y, is_new = stored["bag_target"], stored["bag_fold"] % 2 == 0
    return list(bags[~is_new]), y[~is_new], list(bags[is_new]), y[is_new]


def test_three_groups_do_not_spoil_a_regressor(halves):
    bags, y, new, truth = halves
    model = laplace(BayesianKernelRegressor).fit(bags, y, groups=np.arange(len(y)) % 3)
    np.testing.assert_allclose(
        model.predict(new), laplace(BayesianKernelRegressor).fit(bags, y).predict(new)
    )
    low, high = model.predict_interval(new).T
    assert 0.83 < np.mean((low <= truth) & (truth <= high)) < 0.96
    assert left_out(model, "R²") < model.score(new, truth) + 0.1


@pytest.mark.parametrize("model", MODELS)
def test_two_groups_do_not_spoil_a_classifier(halves, model):
    bags, y, new, truth = halves
    y, truth, groups = y > np.median(y), truth > np.median(y), np.arange(len(y)) // 2 % 2
    plain, grouped = (laplace(**MODELS[model]).fit(bags, y, groups=g) for g in (None, groups))
    losses = [log_loss(truth, one.predict_proba(new)) for one in (plain, grouped)]
    assert losses[1] == pytest.approx(losses[0], abs=0.01)
    assert left_out(grouped, "AUC") < roc_auc_score(truth, grouped.decision_function(new)) + 0.08
    # With a class to a group, nothing can be learned without either.
    assert left_out(laplace(**MODELS[model]).fit(bags, y, groups=y), "AUC") is None


def means(sizes, seed):
    """Each instance is measured with noise, so a small bag's mean is the less sure."""
    rng = np.random.default_rng(seed)
    bags = [rng.normal(rng.normal(size=2), 0.5, (size, 2)) for size in sizes]
    return bags, np.array([np.mean(bag[:, 0] + rng.normal(0, 1, len(bag))) for bag in bags])


@pytest.mark.parametrize("inference", ["auto", "laplace"])
@pytest.mark.short_chains
def test_one_wild_number_hardly_moves_the_fit_and_is_named(inference):
    (bags, y), (new, truth) = means([12] * 100, 0), means([12] * 300, 1)
    model = laplace(BayesianKernelRegressor, inference=inference, num_samples=40)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The number of")
        clean = model.fit(bags, y).score(new, truth)
    y[17] = -999
    with pytest.warns(UserWarning, match=r"bag 17 \(-999\) is far"):
        model.fit(bags, y)
    assert clean > 0.85 and model.score(new, truth) == pytest.approx(clean, abs=0.01)
    assert model.summary().attrs["wild numbers"] == "bag 17 (-999)"


@pytest.mark.parametrize("inference", ["auto", "laplace"])
@pytest.mark.short_chains
def test_intervals_hold_for_small_and_large_bags_alike(inference):
    model = laplace(BayesianKernelRegressor, inference=inference, num_samples=40)
    model.fit(*means([2, 30] * 150, 0))
    for size in 2, 30:
        new, truth = means([size] * 600, size)
        low, high = model.predict_interval(new).T
        assert 0.85 <= np.mean((low <= truth) & (truth <= high)) <= 0.95


def three_classes():
    rng, codes = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 18, 12])
    bags = rng.normal(size=(2, 60, 6, 2))
    bags[:, :, 0] += np.array([[2.5, 0], [0, 2.5], [-2.5, 0]])[codes]
    return bags[0], codes, bags[1]


@pytest.mark.parametrize("model", MODELS)
def test_an_empty_bag_gets_the_base_rates_of_three_classes(model):
    bags, codes, _ = three_classes()
    fitted = laplace(num_active=16, **MODELS[model]).fit(bags, codes)
    np.testing.assert_allclose(fitted.predict_proba([[], bags[0]])[0], [0.5, 0.3, 0.2], atol=0.01)


def test_a_bag_that_no_class_claims_is_not_given_to_one():
    bags, codes, _ = three_classes()
    bags[:, 0] *= 3
    fitted = laplace(num_active=16, prior=Prior()).fit(bags, codes)
    assert fitted.predict_proba(bags[:, 1:]).max(axis=1).mean() < 0.7


@pytest.mark.parametrize(
    "settings",
    [
        {"inference": "auto", "num_chains": 16, "num_samples": 400},
        {"num_samples": 500},
        {"prior": Prior()},
    ],
    ids=str,
)
@pytest.mark.medium
def test_renaming_classes_moves_no_probability_beyond_sampling_noise(settings):
    (bags, codes, new), order = three_classes(), np.array([2, 0, 1])
    first, second = (
        laplace(**settings).fit(bags, y).predict_proba(new) for y in (codes, order[codes])
    )
    np.testing.assert_allclose(first, second[:, order], atol=0.05)
