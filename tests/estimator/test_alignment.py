"""Labels meet the right bags, and a prediction from nothing is not given in silence."""

from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.preprocessing import TargetEncoder

from bkm_jax import Bags, BayesianKernelMachine, InstanceTransformer, read_bags

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ORDER = np.random.default_rng(0).permutation(40)


def machine(**settings):
    return BayesianKernelMachine(inference="laplace", progress_bar=False, **settings)


@pytest.fixture
def data(make_bags):
    return make_bags()[:2]


def forms(arrays, ids):
    """The same bags as `Bags`, and as a table with `bag_ids`."""
    owners = np.repeat(ids, list(map(len, arrays)))
    return [(Bags(arrays, ids=ids.tolist()), {}), (np.vstack(arrays), {"bag_ids": owners})]


@pytest.mark.parametrize("ids", [ORDER + 100, ORDER + 1, (ORDER + 1).astype(str)])
def test_a_series_is_aligned_by_id(data, ids):
    arrays, y = data
    keyed = pd.Series(y, index=ids.astype(int)).sort_index()
    for bags, more in forms(arrays, ids):
        model = machine().fit(bags, keyed, **more)
        assert model.score(arrays, y) == model.score(bags, keyed, **more) > 0.95


def test_a_transformer_aligns_in_the_same_way(data):
    y = data[1]
    bags = Bags([np.full((3, 1), label) for label in y], ids=ORDER + 100)
    encoder = InstanceTransformer(TargetEncoder(smooth=0))
    encoded = encoder.fit(bags, pd.Series(y, index=bags.ids).sort_index()).transform(bags)
    np.testing.assert_allclose([bag[0, 0] for bag in encoded], y)


def test_an_index_that_could_be_ids_or_positions_is_refused(data):
    arrays, y = data
    keyed = pd.Series(y, index=ORDER).sort_index()
    for bags, more in forms(arrays, ORDER):
        with pytest.raises(ValueError, match="rename_axis"):
            machine().fit(bags, keyed, **more)
        assert machine().fit(bags, keyed.rename_axis("id"), **more).score(arrays, y) > 0.95


def test_slices_of_a_series_are_never_matched_to_the_wrong_bags(data):
    arrays, y = data
    folds, bags = KFold(2, shuffle=True, random_state=0), Bags(arrays, ids=np.arange(1, 41))
    assert cross_val_score(machine(), bags, pd.Series(y), cv=folds).min() > 0.8
    for ids in ORDER, ORDER + 100:
        keyed = pd.Series(y, index=ids).sort_index()
        with pytest.raises(ValueError, match="no value for bag|rename_axis"):
            cross_val_score(machine(), Bags(arrays, ids=ids), keyed, cv=folds, error_score="raise")


def test_bags_with_no_ids_go_by_position(data):
    arrays, y = data
    assert machine().fit(Bags(arrays), pd.Series(y, index=ORDER)).score(arrays, y) > 0.95


def test_an_array_for_unsorted_ids_is_warned_of_unless_the_bags_vouch_for_it(data):
    arrays, y = data
    for bags, more in forms(arrays, ORDER):
        with pytest.warns(UserWarning, match="not their sorted order"):
            machine().fit(bags, y, **more)
    labelled = Bags(arrays, np.where(y, "car", "bus"), ORDER)
    assert machine().fit(labelled, y).score(labelled, y) > 0.95
    with pytest.warns(UserWarning, match="not their sorted order"):
        machine(pos_label=1).fit(labelled, y[np.argsort(ORDER)])


def test_a_bag_of_nothing_but_gaps_is_named(data, tmp_path):
    arrays, y = data
    model, blank = machine().fit(arrays, y), np.full_like(arrays[0], np.nan)
    with h5py.File(tmp_path / "blank.h5", "w") as file:
        file["features"] = blank
    for bags, name in ([arrays[0], blank], "1"), (read_bags(tmp_path), "'blank'"):
        with pytest.raises(ValueError, match=f"Every value in bag {name} is missing"):
            model.predict_proba(bags)


def test_a_column_that_says_nothing_is_named(make_frame):
    table = make_frame().astype({"site": "category"})
    bags = Bags.from_frame(table, "id", "y")
    model = machine().fit(bags)
    for name, value in ("u", np.nan), ("site", "elsewhere"):
        with pytest.warns(UserWarning, match=rf"columns \('{name}'\)"):
            model.predict(replace(bags, bags=[bag.assign(**{name: value}) for bag in bags]))


def test_several_labels_are_scored_by_name(data):
    arrays, y = data
    labels = pd.DataFrame({"a": y, "b": 1 - y, "c": y})
    model = machine().fit(arrays, labels)
    assert model.score(arrays, labels[["b", "c", "a"]]) == model.score(arrays, labels) > 0.9
    with pytest.raises(ValueError, match="'d'"):
        model.score(arrays, labels.rename(columns={"c": "d"}))


def test_a_misspelt_class_weight_is_refused(data):
    arrays, y = data
    with pytest.raises(ValueError, match="'nromal'"):
        machine(class_weight={"tumor": 2, "nromal": 1}).fit(arrays, np.where(y, "tumor", "normal"))


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["inactive", "active"], {}),
        (["bus", "ant"], {"pos_label": "ant", "class_weight": {"ant": 1}}),
    ],
)
def test_cross_val_predict_keeps_the_positive_class_of_bags(data, names, settings):
    arrays, y = data
    bags = Bags(arrays, np.array(names)[y])
    found = cross_val_predict(machine(**settings), bags, bags.labels, cv=2, method="predict_proba")
    expected = cross_val_predict(machine(), arrays, 1 * y, cv=2, method="predict_proba")
    np.testing.assert_allclose(found[:, 0], expected[:, 1], atol=1e-4)
    assert roc_auc_score(y, found[:, 0]) > 0.95
