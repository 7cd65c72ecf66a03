"""Settings that the estimator chooses for itself."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.multiclass import OneVsRestClassifier

from bkm_jax import Prior
from bkm_jax.estimator.bags import as_bags
from bkm_jax.estimator.pooling import Pooling, calibrate
from bkm_jax.estimator.targets import gather
from bkm_jax.estimator.trials import assign_folds, score
from bkm_jax.estimator.widths import collapsed_log_likelihood
from bkm_jax.sampler.chains import numerics
from bkm_jax.sampler.sweep import start


def auto(quick, **changes):
    settings = dict.fromkeys(["supervision", "kernel_width", "standardize"], "auto")
    return quick(**settings | {"num_warmup": 60} | changes)


def test_a_single_witness_is_found_whatever_the_units(quick, make_bags):
    (bags, y, _), (new, new_y, truth) = make_bags(positives=1), make_bags(positives=1, seed=1)
    units = np.array([1e4, 1e-3])
    model = auto(quick).fit([bag * units for bag in bags], y)
    new = [bag * units for bag in new]
    assert model.supervision_.required_positives(8) <= 2 and model.standardize_
    assert model.score(new, new_y) >= 0.9
    probabilities = np.concatenate(model.predict_instance_proba(new))
    assert np.mean((probabilities > 0.5) == np.concatenate(truth)) > 0.95
    assert str(model.summary()).count("(chosen)") == 4


def test_a_weak_shift_of_every_instance_gets_a_large_share(quick):
    y = np.arange(40) % 2
    bags = np.random.default_rng(0).normal(size=(40, 12, 2)) + 0.7 * y[:, None, None]
    model = auto(quick, kernel_width=3.0, standardize=False).fit(bags, y)
    assert model.supervision_.required_positives(12) > 1 and model.pooling_ != "max"
    assert (model.kernel_width_, model.standardize_) == (3.0, False)
    assert model.chosen_ == ("supervision", "pooling")


def test_fine_structure_gets_a_narrow_kernel(quick):
    points = np.random.default_rng(0).uniform(size=(400, 1, 2))
    y = np.sin(24 * points[:, 0, 0]) > 0
    model = auto(quick, standardize=True).fit(points, y)
    assert model.kernel_width_ < 1 and model.score(points, y) > 0.85


def test_per_feature_widths_ignore_a_useless_feature(quick):
    points = np.random.default_rng(0).normal(size=(400, 1, 2))
    model = quick(kernel_width="per_feature").fit(points, np.abs(points[:, 0, 0]) < 0.6)
    assert model.kernel_width_[1] > 5 * model.kernel_width_[0]


def test_the_collapsed_likelihood_is_eq_25(quick):
    rng = np.random.default_rng(0)
    points, prior = rng.normal(size=(20, 2)), Prior(nu=5, epsilon=0.3)
    with numerics():
        model = quick(kernel_width=1.0, prior=prior, num_active=4)
        problem = model.make_problem(points[:, None], points[:, 0] > 0)
        state = jax.jit(start)(jax.random.key(0, impl="philox4x32"), problem)
        changes = np.array([[0.0, 0], [1, -0.5]])
        found = [float(jax.jit(collapsed_log_likelihood)(c, state, problem)) for c in changes]
    state = jax.device_get(state)

    def dense(change):
        scaled = points * np.exp(-change / 2)
        psi = np.exp(-cdist(scaled, scaled[state.pool.instances[state.pool.active]], "sqeuclidean"))
        kernels = psi @ np.linalg.solve(psi.T @ psi + 0.3 * np.eye(psi.shape[1]), psi.T)
        covariance = np.eye(20) + np.exp(state.log_delta2) * kernels + prior.intercept_scale**2
        return stats.multivariate_normal(cov=covariance).logpdf(state.latent[:20])

    assert np.diff(found) == pytest.approx(np.diff([dense(c) for c in changes]), abs=1e-4)


def test_held_out_groups_stay_whole_and_folds_balanced():
    y, groups = np.arange(48) // 3 % 2, [f"patient {n // 3}" for n in range(48)]
    training = gather(as_bags(np.ones((48, 1, 1))), y, None, groups=groups)
    folds = assign_folds(training, 4, np.random.default_rng(0))
    assert (np.ptp(folds.reshape(16, 3), axis=1) == 0).all()
    assert np.bincount(folds, y).tolist() == [6, 6, 6, 6]


def test_pooling_methods():
    bags, probabilities = as_bags([np.ones((2, 1)), [], np.ones((1, 1))]), np.array([0.2, 0.6, 0.1])
    for method, first in ("max", 0.6), ("mean", 0.4), ("sum", 0.8), ("softmax", 0.5):
        np.testing.assert_allclose(Pooling(method).pool(probabilities, bags), [first, 0, 0.1])


def test_calibration_recovers_a_logistic_curve():
    rng = np.random.default_rng(0)
    level = rng.normal(-2, 1, 5000)
    y = rng.logistic(size=5000) < 2 * level + 3
    pooling, _ = calibrate("max", 1 / (1 + np.exp(-level)), as_bags(np.ones((5000, 1, 1))), y)
    assert (pooling.slope, pooling.offset) == pytest.approx((2, 3), rel=0.1)


def test_bag_size_counts_only_where_it_helps_and_within_the_sizes_seen():
    rng = np.random.default_rng(0)
    sizes, level = rng.integers(2, 40, 600), rng.normal(-1, 1, 600)
    bags = as_bags([np.ones((size, 1)) for size in sizes])
    probabilities = np.repeat(1 / (1 + np.exp(-level)), sizes)
    for weight in 0, 3:
        y = rng.logistic(size=600) < 2 * (level + 1) + weight * np.log(sizes / 16)
        pooling = score(gather(bags, y, None), probabilities, ("mean", "max")).pooling
        assert pooling.size_slope == pytest.approx(weight, rel=0.2)
    at_39, at_9999 = pooling.log_odds(np.full(2, 0.1), np.array([39, 9999]))
    assert at_39 == at_9999


@pytest.mark.parametrize("several", [False, True])
def test_one_vs_rest(quick, several):
    rng, spots = np.random.default_rng(0), np.array([[4, 4], [-4, 4], [0, -5]])
    present = rng.random((45, 3)) < 0.4 if several else np.eye(3, dtype=bool)[np.arange(45) % 3]
    bags = [
        np.concatenate([rng.normal(size=(5 + n % 2, 2)), rng.normal(spots[row], 0.3)])
        for n, row in enumerate(present)
    ]
    y = present if several else np.array(["ash", "elm", "oak"])[present.argmax(axis=1)]
    model = OneVsRestClassifier(quick()).fit(bags, y)
    assert np.mean(model.predict(bags) == y) > 0.95
    assert model.predict_proba(bags).shape == (45, 3)


def test_rare_positives_that_stand_out_by_size_are_found(quick):
    """As in sparse text features: nearly every row is close to zero."""
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    bags = 0.01 * rng.standard_t(3, size=(40, 12, 2))
    angles = rng.uniform(0, 2 * np.pi, 20)
    bags[1::2, 0] = rng.lognormal(size=(20, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    model = auto(quick).fit(bags[:32], y[:32])
    assert model.score(bags[32:], y[32:]) > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_easy_bags_do_not_blur_the_instance_labels(quick, seed):
    """Far too large a share, or far too smooth an f, would classify these bags as well."""
    rng, y = np.random.default_rng(seed), np.arange(40) % 2
    bags, angles = rng.normal(0, 0.8, size=(40, 8, 2)), rng.uniform(0, np.pi, size=(20, 2))
    bags[1::2, :2] = 3 * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    found = np.array(auto(quick).fit(bags, y).instance_proba_[1::2])
    assert found[:, :2].mean() > 0.9 and found[:, 2:].mean() < 0.1


def test_few_labels_get_a_smoother_prior_unless_the_ridge_is_given(quick):
    points = np.random.default_rng(0).normal(size=(320, 2))

    def ridge(num_bags, **changes):
        bags, y = points.reshape(num_bags, -1, 2), np.arange(num_bags) % 2
        return float(quick(**changes).make_problem(bags, y).prior.epsilon)

    assert ridge(10) == pytest.approx(8 * ridge(80))
    assert ridge(40, kernel_width="auto", prior=Prior(epsilon=0.3)) == pytest.approx(0.3)


def test_the_chosen_settings_give_the_same_chains_again(quick, make_bags):
    bags, y, _ = make_bags()
    tuned = auto(quick).fit(bags, y)
    chosen = {name: getattr(tuned, f"{name}_") for name in (*tuned.chosen_, "prior")}
    again = auto(quick, num_active=None, **chosen).fit(bags, y)
    assert again.chosen_ == ()
    np.testing.assert_allclose(again.posterior_["delta2"][:, 0], tuned.posterior_["delta2"][:, 0])
