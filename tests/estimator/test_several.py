"""Several classes, and several labels a bag."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_predict

import bkm_jax
from bkm_jax import Bags

NAMES = np.array(["ant", "bee", "cat"])
PLACES = np.array([[4, 0], [0, 4], [-4, 0]])


def make(present, seed=0):
    """Instance k of a bag is at class k's place if the bag has that class."""
    bags = np.random.default_rng(seed).normal(size=(len(present), 8, 2)) * 0.7
    bags[:, :3] += present[:, :, None] * PLACES[None]
    return bags


def exclusive(count=40, seed=0):
    codes = np.arange(count) % 3
    return make(np.eye(3)[codes], seed), NAMES[codes]


POOLED = {"supervision": "auto", "kernel_width": "auto", "num_active": None}


@pytest.fixture(params=[{}, POOLED], ids=["paper", "pooled"])
def instant(instant, request):
    return partial(instant, **request.param)


@pytest.mark.parametrize(
    "settings",
    [
        {"inference": "laplace", "kernel_width": "auto"},
        {},
        POOLED,
        POOLED | {"inference": "laplace"},
    ],
    ids=["paper's mode", "gibbs", "pooled", "pooled mode"],
)
@pytest.mark.short_chains
def test_classes(settings, quick, tmp_path):
    (bags, y), (new, truth) = exclusive(), exclusive(12, seed=1)
    model = quick(**settings)
    model.fit(bags, y, checkpoint=tmp_path / "run").save(tmp_path / "model.bkm")
    chance = bkm_jax.load(tmp_path / "model.bkm").predict_proba(new)
    np.testing.assert_array_equal(chance, model.predict_proba(new))
    np.testing.assert_allclose(chance.sum(axis=1), 1)
    assert (model.predict(new) == truth).all() and (NAMES[chance.argmax(axis=1)] == truth).all()
    means, spreads = model.predict_instance_proba(new, return_std=True)
    assert [np.argmax(one) for one in means[:3]] == [0, 4, 8] and spreads[0].shape == (8, 3)
    assert model.instance_proba_[1].argmax() == 4
    low, high = np.moveaxis(model.predict_interval(new), 2, 0)
    assert np.all((low <= chance + 1e-9) & (chance <= high + 1e-9) & (low < high))
    assert model.predict_interval(new, of="share").shape == (12, 3, 2)
    np.testing.assert_allclose(model.predict_draws(new).sum(axis=3), np.ones((2, 64, 12)))
    assert model.predict_draws(new, of="instance").shape == (2, 64, 96, 3)
    assert model.summary().index.levels[0].tolist() == NAMES.tolist()
    table = model.explain(new)
    assert (table["class"] == np.repeat(truth, 8)).all()
    assert table.groupby("bag")["log_odds_drop"].idxmax().tolist()[:3] == [0, 9, 18]
    assert (model.explain(new, label="cat")["probability"] == np.vstack(means)[:, 2]).all()
    assert not hasattr(model.fit(bags, y == "ant"), "estimators_")


def test_labels_with_one_that_no_bag_has(instant, tmp_path):
    present = np.random.default_rng(0).random((60, 3)) < [0.5, 0, 0.4]
    bags, y = make(present), pd.DataFrame(present, columns=NAMES)
    instant(class_weight="balanced").fit(bags, y).save(tmp_path / "model.bkm")
    model, new = bkm_jax.load(tmp_path / "model.bkm"), make(present, seed=1)
    assert model.classes_.tolist() == NAMES.tolist() and model.score(new, y) > 0.9
    chance = model.predict_proba(new)
    assert chance[:, 1].max() < 0.01 and chance.sum(axis=1).max() > 1.5
    assert model.predict_instance_proba(new)[0].shape == model.instance_proba_[0].shape == (8, 3)


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_a_class_that_is_absent_from_a_fold(instant):
    bags, y = exclusive()
    data, ants = Bags(list(bags), y), np.flatnonzero(y == "ant")
    test = np.isin(np.arange(40), [*ants, 1, 2])
    folds = [(np.flatnonzero(side), np.flatnonzero(~side)) for side in (~test, test)]
    chance = cross_val_predict(instant(), data, y, cv=folds, method="predict_proba")
    assert chance[[1, 2]].argmax(axis=1).tolist() == [1, 2] and not chance[ants, 0].any()
    assert instant().fit(bags[~test], pd.Categorical(y)[~test]).predict(bags[1:2]) == ["bee"]


def test_instance_labels_have_a_class(instant):
    bags, y = exclusive()
    asked = instant(kernel_width=30.0).fit(bags, y).suggest_labels(4).assign(label=1)
    model = instant().fit(bags, y, instance_labels=asked)
    for bag, position, name in asked[["bag", "position", "class"]].to_numpy():
        assert model.instance_proba_[bag][position, name == NAMES] == 1
    with pytest.raises(ValueError, match="one column a class"):
        instant().fit(bags, y, instance_labels=np.zeros((40, 8)))
