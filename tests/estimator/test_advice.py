"""`explain` and `suggest_labels`."""

from pathlib import Path

import numpy as np
import pytest

import bkm_jax
from bkm_jax import Bags
from bkm_jax.posterior.suggestions import most_uncertain


@pytest.fixture
def bags(make_frame):
    return Bags.from_frame(make_frame(), "id", "y", features=["u", "v"])


@pytest.mark.parametrize("pooling", ["max", "softmax", "mean", "sum", "auto"])
def test_the_drop_is_that_of_a_bag_without_the_instance(pooling, instant, make_bags):
    bags, y, _ = make_bags()
    bags = [np.vstack([bag, bags[0][: index % 5]]) for index, bag in enumerate(bags)]
    model = instant(pooling=pooling, standardize="auto").fit(bags, y)
    new = [bags[1], bags[2], bags[3][:0], bags[3][:1], np.array([[3.0, 3], [3, 3]])]
    rests = [np.delete(bag, at, axis=0) for bag in new for at in range(len(bag))]
    table = model.explain(new)
    expected = model.decision_function(new)[table["bag"]] - model.decision_function(rests)
    np.testing.assert_allclose(table["log_odds_drop"], expected, atol=1e-3)


def test_instances_and_prototypes_go_by_their_ids(instant, bags):
    model = instant().fit(bags)
    table, by_id = model.explain(bags[::-1]), dict(zip(bags.ids, bags, strict=True))
    assert table["bag"].unique().tolist() == bags.ids[::-1]
    means, spreads = model.predict_instance_proba(bags[::-1], return_std=True)
    np.testing.assert_array_equal(
        table[["probability", "std"]].T,
        np.hstack([*map(np.vstack, zip(means, spreads, strict=True))]),
    )
    centres = np.concatenate(list(bags))[model.inclusion_proba_ > 0]
    for row in table[::17].itertuples():
        own = by_id[row.bag].to_numpy()[row.position]
        nearest = centres[np.sum((centres - own[None]) ** 2, axis=1).argmin()]
        assert (by_id[row.prototype_bag].to_numpy()[row.prototype_position] == nearest).all()


def test_a_model_of_release_1_explains_and_refuses_gaps():
    files = Path(__file__).parents[1] / "release_1" / "files"
    model, bags = bkm_jax.load(files / "auto.bkm"), np.load(files / "outputs.npz")["bags"]
    is_centre = model.inclusion_proba_ > 0
    table = model.explain(bags)[is_centre]
    assert (table[["bag", "position"]].to_numpy() == table.iloc[:, -2:].to_numpy()).all()
    with pytest.raises(ValueError, match="kept no medians"):
        model.predict(bags[:1] * np.array([[[1, 1, np.nan]]]))


def test_random_suggestions_reach_the_likeliest_positives_of_large_bags():
    chance, owners = np.tile(np.linspace(0.3, 0.8, 100), 20), np.repeat(np.arange(20), 100)
    rows, _ = most_uncertain(chance[:, None], owners, 100, at_random=True)
    # These rows hold a sixth of the variance.
    assert 0.08 < np.mean(chance[rows] > 0.7) < 0.26
    assert len(set(owners[rows])) == 20


def test_suggestions_are_doubtful_and_can_be_answered(instant, bags):
    model = instant(kernel_width=30.0).fit(bags)
    asked, place = model.suggest_labels(10), {id: at for at, id in enumerate(bags.ids)}
    chance = np.array(model.instance_proba_)
    doubt = asked["probability"] * (1 - asked["probability"])
    assert doubt.mean() > 2 * np.mean((chance * (1 - chance))[chance > 0])
    assert len(asked.drop_duplicates(["bag", "position"])) == 10
    assert bags.labels[asked["bag"].map(place)].all()
    asked["label"] = [1] * 9 + [None]
    model.fit(bags, instance_labels=asked)
    found = np.array(model.instance_proba_)[asked["bag"].map(place), asked["position"]]
    assert (found == 1).tolist() == [True] * 9 + [False]
    assert model.suggest_labels(1000).merge(asked[:9], on=["bag", "position"]).empty
