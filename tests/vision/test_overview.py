"""The model of whole images that stands beside a recognizer's model of SIFT regions."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from bkm_jax.vision.overview import Overview

PARTS = np.random.default_rng(0).normal(size=(300, 32)).astype(np.float32) / 32**0.5


def images(kinds, seed):
    """Bags of common parts. Each kind but 0 also has eight of its own forty."""
    rng = np.random.default_rng(seed)
    rows = [
        np.r_[rng.integers(120, 300, 20), 40 * kind + rng.integers(40, size=8)] for kind in kinds
    ]
    rows = [own if kind else own[:20] for own, kind in zip(rows, kinds, strict=True)]
    return [PARTS[own] + rng.normal(0, 0.02, (len(own), 32)).astype(np.float32) for own in rows]


def fit(bags, labels, groups=None, class_weight=None):
    like = SimpleNamespace(classes_=np.unique(labels), class_weight=class_weight, random_state=0)
    return Overview.fit(like, bags, labels, groups)


def alone(overview, bags, *shape):
    return 2 * overview.averaged_with(np.zeros((len(bags), *shape)), bags)


@pytest.mark.parametrize("names", [["car", "none"], ["none", "car"]])
def test_its_log_odds_are_those_of_the_second_class(names):
    kinds, names = np.arange(200) % 2, np.array(names)
    scores = alone(fit(images(kinds, 0), names[kinds]), images(kinds, 1))
    assert np.mean((scores > 0) == (names[kinds] == "none")) > 0.95


def test_several_classes_have_a_column_each():
    kinds = np.arange(300) % 3
    scores = alone(fit(images(kinds, 0), kinds), images(kinds, 1), 3)
    assert np.mean(scores.argmax(axis=1) == kinds) > 0.95


def test_copies_in_one_group_do_not_make_it_sure_of_noise():
    bags, labels = images([0] * 80, 0), np.arange(80) % 2
    grouped = fit(bags * 3, np.tile(labels, 3), np.tile(np.arange(80), 3))
    assert np.abs(alone(grouped, images([0] * 80, 1))).mean() < 0.5


@pytest.mark.parametrize(("class_weight", "expected"), [(None, 0.2), ("balanced", 0.5)])
def test_without_a_signal_it_gives_the_weighted_base_rate(class_weight, expected):
    overview = fit(images([0] * 200, 0), np.arange(200) % 5 == 0, class_weight=class_weight)
    assert expit(alone(overview, images([0] * 100, 1))).mean() == pytest.approx(expected, abs=0.05)


def test_a_blank_image_keeps_the_classifiers_score():
    kinds = np.arange(20) % 2
    overview = fit(images(kinds, 0), kinds)
    assert overview.averaged_with(np.array([-7.0]), [PARTS[:0]]).tolist() == [-7]


def test_too_few_groups_to_calibrate_on_give_none():
    kinds = np.arange(20) % 2
    assert fit(images(kinds, 0), kinds, np.arange(20) % 8) is None
