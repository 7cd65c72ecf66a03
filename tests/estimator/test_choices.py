"""Settings that a fit chooses: under the paper's model, unless a test says otherwise."""

import numpy as np
import pytest
from sklearn.multiclass import OneVsRestClassifier

from bkm_jax import Prior


def auto(quick, **changes):
    settings = dict.fromkeys(["supervision", "kernel_width", "standardize"], "auto")
    return quick(**settings | {"num_warmup": 60, "inference": "gibbs"} | changes)


@pytest.mark.short_chains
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


@pytest.mark.short_chains
@pytest.mark.medium
def test_a_weak_shift_of_every_instance_gets_a_large_share(quick):
    y = np.arange(40) % 2
    bags = np.random.default_rng(0).normal(size=(40, 12, 2)) + 0.7 * y[:, None, None]
    model = auto(quick, kernel_width=3.0, standardize=False).fit(bags, y)
    assert model.supervision_.required_positives(12) > 1 and model.pooling_ != "max"
    assert (model.kernel_width_, model.standardize_) == (3.0, False)
    assert model.chosen_ == ("supervision", "pooling")


@pytest.mark.short_chains
@pytest.mark.medium
def test_fine_structure_gets_a_narrow_kernel(quick):
    points = np.random.default_rng(0).uniform(size=(400, 1, 2))
    y = np.sin(24 * points[:, 0, 0]) > 0
    model = auto(quick, standardize=True, num_active=None).fit(points, y)
    assert model.kernel_width_ < 1 and model.score(points, y) > 0.85


@pytest.mark.short_chains
@pytest.mark.medium
def test_per_feature_widths_ignore_a_useless_feature(quick):
    points = np.random.default_rng(0).normal(size=(400, 1, 2))
    model = quick(kernel_width="per_feature").fit(points, np.abs(points[:, 0, 0]) < 0.6)
    assert model.kernel_width_[1] > 5 * model.kernel_width_[0]


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.short_chains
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


@pytest.mark.short_chains
def test_rare_positives_that_stand_out_by_size_are_found(quick):
    """As in sparse text features: nearly every row is close to zero."""
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    bags = 0.01 * rng.standard_t(3, size=(40, 12, 2))
    angles = rng.uniform(0, 2 * np.pi, 20)
    bags[1::2, 0] = rng.lognormal(size=(20, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    model = auto(quick).fit(bags[:32], y[:32])
    assert model.score(bags[32:], y[32:]) > 0.85


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.short_chains
def test_easy_bags_do_not_blur_the_instance_labels(quick, seed):
    """Far too large a share, or far too smooth an f, would classify these bags as well."""
    rng, y = np.random.default_rng(seed), np.arange(40) % 2
    bags, angles = rng.normal(0, 0.8, size=(40, 8, 2)), rng.uniform(0, np.pi, size=(20, 2))
    bags[1::2, :2] = 3 * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    found = np.array(auto(quick, inference="auto").fit(bags, y).instance_proba_[1::2])
    assert found[:, :2].mean() > 0.9 and found[:, 2:].mean() < 0.1


@pytest.mark.parametrize("width", [3.0, "auto"])
def test_a_given_ridge_is_kept(quick, make_bags, width):
    problem = quick(kernel_width=width, prior=Prior(epsilon=0.3)).make_problem(*make_bags()[:2])
    assert float(problem.prior.epsilon) == pytest.approx(0.3)


@pytest.mark.short_chains
def test_the_chosen_settings_give_the_same_chains_again(quick, make_bags):
    bags, y, _ = make_bags()
    tuned = auto(quick).fit(bags, y)
    chosen = {name: getattr(tuned, f"{name}_") for name in (*tuned.chosen_, "prior")}
    again = auto(quick, num_active=None, **chosen).fit(bags, y)
    assert again.chosen_ == ()
    np.testing.assert_allclose(again.posterior_["delta2"][:, 0], tuned.posterior_["delta2"][:, 0])
