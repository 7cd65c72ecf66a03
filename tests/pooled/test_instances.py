"""The level of instance probabilities, the doubt about it, calibration, shares and neighbours."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import bkm_jax
from bkm_jax import Bags, BayesianKernelMachine
from bkm_jax.patches import PatchMap
from bkm_jax.plots import plot_reliability
from bkm_jax.pooled.neighbours import mean_of_neighbours


def laplace(**changes):
    return BayesianKernelMachine(inference="laplace", num_active=48, progress_bar=False, **changes)


def overlapping(count, share, seed, every=2, size=40):
    """Bags whose positives lie 1.5 from the negatives on both of two features."""
    rng, y = np.random.default_rng(seed), np.arange(count) % every == every - 1
    truth = (rng.random((count, size)) < share) & y[:, None]
    features = rng.normal(size=(count, size, 2)) + 1.5 * truth[..., None]
    return Bags(list(features), 1 * y, instance_labels=list(1.0 * truth))


def flat(model, bags, **options):
    return np.concatenate(model.predict_instance_proba(bags, **options))


TRAIN, TEST = overlapping(60, 0.3, 0), overlapping(100, 0.3, 1)
TRUTH = np.concatenate(TEST.instance_labels)


@pytest.fixture(scope="module")
def fitted():
    return laplace().fit(TRAIN)


@pytest.fixture
def model(fitted):
    return deepcopy(fitted)


def share_ends(model):
    return np.quantile(model.predict_draws(TEST, of="instance").mean(axis=2), [0.05, 0.95])


def test_the_level_is_about_right_and_its_doubt_is_owned(fitted):
    chance, (low, high) = flat(fitted, TEST), share_ends(fitted)
    assert np.mean((chance - TRUTH) ** 2) / TRUTH.var() < 0.5
    assert low < TRUTH.mean() < high and 1.5 < high / low < 5
    draws = fitted.predict_draws(TEST, of="instance")
    np.testing.assert_allclose(draws.mean(axis=(0, 1)), chance, atol=1e-5)
    ax = plot_reliability(fitted, TEST)
    assert np.abs(np.subtract(*ax.collections[-1].get_offsets().T)).mean() < 0.12


def test_suggested_labels_narrow_the_share_and_leave_the_bags_alone(model, fitted, tmp_path):
    asked = model.suggest_labels(60)
    asked["label"] = [TRAIN.instance_labels[b][at] for b, at in asked[["bag", "position"]].values]
    low, high = share_ends(model.calibrate(TRAIN, asked))
    assert (low + high) / 2 == pytest.approx(TRUTH.mean(), abs=0.06)
    assert high - low < 0.85 * np.ptp(share_ends(fitted))
    np.testing.assert_array_equal(model.predict_proba(TEST), fitted.predict_proba(TEST))
    assert model.suggest_labels(60).merge(asked, on=["bag", "position"]).empty
    once = flat(model, TEST)
    model.calibrate(TRAIN, asked).save(tmp_path / "model.bkm")
    np.testing.assert_allclose(flat(bkm_jax.load(tmp_path / "model.bkm"), TEST), once, atol=1e-6)


def test_labels_of_new_bags_can_overrule_the_mixture(model):
    strict = [1.0 * (own * bag.sum(axis=1) > 3.5) for bag, own in zip(TEST, TEST.instance_labels)]  # noqa: B905
    chance = flat(model.calibrate(TEST, strict), TEST)
    assert chance.mean() == pytest.approx(np.mean(strict), rel=0.2)


@pytest.mark.parametrize("share", [0.05, 0.25])
def test_a_known_share_is_met(model, share):
    low, high = share_ends(model.calibrate(TEST, share=share))
    assert flat(model, TEST).mean() == pytest.approx(share, rel=0.1) and high / low < 1.6


def test_each_of_several_classes_is_calibrated():
    labels = pd.DataFrame({"a": TRAIN.labels, "b": np.arange(60) % 3 == 0})
    bags = [bag + [0, -5] * np.c_[np.arange(40) < 8] * b for bag, b in zip(TRAIN, labels.b)]  # noqa: B905
    model = laplace().fit(bags, labels)
    before = flat(model, bags).mean(axis=0)
    after = flat(model.calibrate(bags, share={"a": 0.06}), bags).mean(axis=0)
    np.testing.assert_allclose(after, [0.06, before[1]], rtol=0.1)
    np.testing.assert_allclose(flat(model.estimators_[0], bags).mean(), after[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs instance_labels or a share"),
        ({"share": 30}, "0.3 for 30%"),
        ({"share": "most"}, "between 0 and 1"),
        ({"share": 0.95}, "out of reach"),
        ({"instance_labels": [None] * 60}, "No instance has a label"),
        ({"instance_labels": [[1]] * 60}, "1 values for the 40"),
    ],
)
def test_mistakes_in_calibrating_are_explained(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.calibrate(TRAIN, **arguments)


@pytest.mark.parametrize("given", ["instance_labels", "proportions"])
def test_share_intervals_hold_when_shares_shift(given):
    train = overlapping(60, np.linspace(0.15, 0.45, 60)[:, None], 0, every=1)
    known = train.instance_labels
    model = laplace().fit(list(train), **{given: np.mean(known, 1) if given[0] == "p" else known})
    for share in 0.1, 0.7:
        test = overlapping(150, share, 2, every=1)
        (low, high), truth = (
            model.predict_interval(test, of="share").T,
            np.mean(test.instance_labels, 1),
        )
        assert np.mean((low <= truth) & (truth <= high)) > 0.82 and np.mean(high - low) < 0.35


def with_lesions(count, seed, side):
    """Bags on a line or a square, whose faint positives lie together."""
    rng, coords = np.random.default_rng(seed), np.array(list(np.ndindex(*side)))
    reach = 2.3 if len(side) == 2 else 6
    middles = coords[rng.integers(len(coords), size=count)]
    y = np.arange(count) % 2
    truth = (np.linalg.norm(coords[None] - middles[:, None], axis=2) < reach) * y[:, None]
    features = rng.normal(size=(count, len(coords), 2)) + 1.2 * truth[..., None]
    return Bags(list(features), y, instance_labels=list(truth), coords=[coords] * count)


@pytest.mark.parametrize("side", [(8, 8), (64,)])
def test_neighbours_help_where_they_mean_something(side, tmp_path):
    train, test = with_lesions(60, 0, side), with_lesions(40, 1, side)
    model, truth = laplace().fit(train), np.concatenate(test.instance_labels)
    placed, plain = flat(model, test), flat(model, list(test))
    assert average_precision_score(truth, placed) > average_precision_score(truth, plain) + 0.08
    assert placed.mean() == pytest.approx(truth.mean(), rel=0.4)
    mixed = replace(test, coords=[None, *test.coords[1:]])
    np.testing.assert_allclose(flat(model, mixed), np.r_[plain[:64], placed[64:]], atol=1e-4)
    np.testing.assert_allclose(
        flat(model, test, context=False), flat(model, list(test), context=False)
    )
    model.save(tmp_path / "model.bkm")
    np.testing.assert_allclose(
        bkm_jax.load(tmp_path / "model.bkm").explain(test).probability, placed
    )

    rng = np.random.default_rng(0)
    shuffled = laplace().fit(replace(train, coords=[rng.permutation(c) for c in train.coords]))
    np.testing.assert_allclose(flat(shuffled, test), plain, atol=1e-5)


def test_a_heat_map_is_smoothed_unless_that_is_turned_off():
    model, slide = laplace().fit(with_lesions(60, 0, (8, 8))), with_lesions(2, 1, (8, 8))[[1]]
    np.testing.assert_allclose(PatchMap.of(model, slide).probability, flat(model, slide))
    np.testing.assert_allclose(PatchMap.of(model, slide, False).probability, flat(model, [*slide]))


def test_neighbours_stay_in_their_bags_and_ties_count():
    coords = np.array([[0.0], [1], [2], [3], [4], [np.nan], [2]])
    expected = np.eye(7)
    expected[:5, :5] = 0
    for row, near in enumerate([(1, 2), (0, 2), (1, 3), (2, 4), (2, 3)]):
        expected[row, near] = 0.5
    np.testing.assert_array_equal(
        mean_of_neighbours(coords, np.array([6, 0, 1])).toarray(), expected
    )
    border = mean_of_neighbours(np.array(list(np.ndindex(5, 5))), np.array([25]))[[2]].toarray()
    np.testing.assert_array_equal(border.reshape(5, 5), border.reshape(5, 5)[:, ::-1])


def test_wrong_coordinates_are_named():
    with pytest.raises(ValueError, match=r"coords of bag 0 have the shape \(3, 1\)"):
        laplace().fit(replace(TRAIN, coords=[np.arange(3)] * 60))
    table = pd.DataFrame({"bag": [0, 0], "u": [1, 2], "place": ["left", "right"]})
    with pytest.raises(ValueError, match="one or two columns of numbers"):
        Bags.from_frame(table, "bag", coords="place")
