"""Tables as people have them: `Bags`, pipelines, gaps, categories, weights and sparse features."""

import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    TunedThresholdClassifierCV,
    cross_val_predict,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bkm_jax
from bkm_jax import Bags, InstanceTransformer, read_bags
from bkm_jax.fit.path import Fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The chains disagree")


@pytest.fixture
def bags(make_frame):
    return Bags.from_frame(make_frame(), bag="id", label="y", group="site")


def test_a_slice_keeps_all_that_is_known_of_its_bags(bags, make_frame):
    table = make_frame()
    for part in bags[5:9], bags[[7, 3]], bags[bags.labels == 1], bags[np.array([2, 4]), ...]:
        numbers = np.array([int(id[1:]) for id in part.ids])
        assert (part.labels == numbers % 2).all() and (part.groups == numbers // 4).all()
        assert part.feature_names == ["u", "v"]
        pd.testing.assert_frame_equal(part[-1], table[table["id"] == part.ids[-1]][["u", "v"]])
        assert (table["id"].iloc[part.rows[0]] == part.ids[0]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bag": "name"}, "no column 'name'"),
        ({"bag": "site", "label": "y"}, "'y' differs between the rows of bag"),
        ({"bag": "id", "features": ["w"]}, "no column 'w'"),
    ],
)
def test_a_frame_that_cannot_be_gathered(arguments, message, make_frame):
    with pytest.raises(ValueError, match=message):
        Bags.from_frame(make_frame(), **arguments)


def test_model_selection(instant, bags, make_frame, tmp_path):
    make_frame().to_csv(tmp_path / "bags.csv", index=False)
    file = read_bags(tmp_path / "bags.csv", bag_column="id", group_column="site")
    for data in bags, file:
        chance = cross_val_predict(instant(), data, data.labels, cv=2, method="predict_proba")
        assert roc_auc_score(data.labels, chance[:, 1]) > 0.95
    search = GridSearchCV(instant(), {"kernel_width": [1e-4, 3.0]}, cv=2).fit(bags, bags.labels)
    assert search.best_params_ == {"kernel_width": 3.0} and search.best_estimator_.score(file) > 0.9
    table = make_frame().drop(columns="site")
    assert instant().fit(table, "y", bag_ids="id").score(table, table["y"], bag_ids="id") > 0.9


def test_groups_reach_the_search(instant, bags, monkeypatch):
    seen, find = [], Fit.modes
    monkeypatch.setattr(
        Fit, "modes", lambda fit: seen.append(len(set(fit.training.groups))) or find(fit)
    )
    pipeline = make_pipeline(InstanceTransformer(StandardScaler()), instant())
    cross_validate(pipeline, bags, bags.labels, groups=bags.groups, cv=GroupKFold(2))
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"groups": bags.groups}
        cross_validate(pipeline, list(bags), bags.labels, params=params, cv=GroupKFold(2))
    assert seen == [5] * 4


def test_a_transformer_sees_all_instances_and_their_bags_labels(bags):
    rows = np.concatenate(list(bags))
    found = InstanceTransformer(PCA(1)).fit(bags).transform(bags)
    np.testing.assert_allclose(np.concatenate(list(found)), PCA(1).fit_transform(rows), atol=1e-9)
    assert found.ids == bags.ids and found.feature_names is None
    noisy = [bag.assign(noise=np.arange(8.0)) for bag in bags]
    chosen = InstanceTransformer(SelectKBest(k=2)).fit_transform(noisy, bags.labels)
    np.testing.assert_array_equal(np.concatenate(chosen), rows)
    by_name = InstanceTransformer(make_column_transformer(("passthrough", ["v"])))
    assert [bag.shape for bag in by_name.fit_transform([bags[0], bags[1][:0]])] == [(8, 1), (0, 1)]


def test_a_missing_value_is_the_training_median(instant, make_bags, tmp_path):
    bags, y, _ = make_bags()
    gaps = np.dstack([bags, np.full((40, 8), np.nan)])
    gaps[::3, 0, 1] = np.nan
    filled = np.where(np.isnan(gaps), [0, np.nanmedian(gaps[..., 1]), 0], gaps)
    instant().fit(gaps, y).save(tmp_path / "model.bkm")
    expected = instant().fit(filled, y).predict_proba(filled)
    assert np.isnan(gaps).sum() == 320 + 14
    # A feature that training never saw is ignored.
    gaps[..., 2] = 1000
    np.testing.assert_allclose(bkm_jax.load(tmp_path / "model.bkm").predict_proba(gaps), expected)


def test_categories_are_matched_by_value(instant, tmp_path):
    y, names = np.arange(40) % 2, np.random.default_rng(0).choice(["C", "N", "O"], (40, 5))
    names[1::2, 0] = "S"
    table = pd.DataFrame({"atom": names.ravel(), "x": 0.0, "id": np.arange(200) // 5})
    with pytest.raises(ValueError, match=r"\['atom'\].*astype\('category'\)"):
        instant().fit(table, y, bag_ids="id")
    model = instant(kernel_width=1.0).fit(table.astype({"atom": "category"}), y, bag_ids="id")
    model.save(tmp_path / "model.bkm")
    new = pd.DataFrame({"x": 0, "atom": ["S", "N", "Xe", None]})
    for bag in new, new.astype({"atom": pd.CategoricalDtype(["Xe", "S", "N"])}):
        [chance] = bkm_jax.load(tmp_path / "model.bkm").predict_instance_proba([bag])
        assert chance[0] > 0.8 and chance[1] < 0.1 and chance[2] == chance[3]
    assert model.n_features_in_ == 2


def test_a_weight_of_zero_drops_the_bag(instant, bags):
    weights = np.arange(40) % 5 > 0
    by_id = pd.Series(7 * weights, index=bags.ids)
    model, without = instant().fit(bags, sample_weight=by_id), instant().fit(bags[weights])
    np.testing.assert_array_equal(model.predict_proba(bags), without.predict_proba(bags))
    pd.testing.assert_frame_equal(model.explain(bags), without.explain(bags))
    pd.testing.assert_frame_equal(model.suggest_labels(), without.suggest_labels())
    np.testing.assert_array_equal(model.instance_proba_[1], without.instance_proba_[0])
    assert len(model.instance_proba_) == 40 and not model.inclusion_proba_[:8].any()


def test_weights_settle_a_contradiction(instant, make_bags):
    bags, y, _ = make_bags()
    for weights in [20, 1], [1, 20]:
        model = instant().fit(bags + bags[1::2], [*y, *[0] * 20], sample_weight=np.r_[
            np.where(y, weights[0], 1), [weights[1]] * 20
        ])  # fmt: skip
        [[chance]] = model.predict_instance_proba([[[3, 3]]])
        assert chance > 0.5 if weights[0] > 1 else chance < 0.15


def test_remedies_for_a_rare_class(instant, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(1200) % 20 == 0
    bags = rng.normal(size=(1200, 6, 2))
    bags[y, :2] += 1.3
    train, test = (Bags(list(bags[at : at + 600]), y[at : at + 600]) for at in (0, 600))
    plain, balanced = (instant(class_weight=one).fit(train) for one in (None, "balanced"))
    tuned = TunedThresholdClassifierCV(instant(), cv=3).fit(train, train.labels)
    recalls = [recall_score(test.labels, one.predict(test)) for one in (plain, balanced, tuned)]
    assert recalls[0] < 0.4 and min(recalls[1:]) > 0.6
    instant(class_weight={True: 19}).fit(train).save(tmp_path / "model.bkm")
    by_dict = bkm_jax.load(tmp_path / "model.bkm")
    assert by_dict.class_weight == {True: 19}
    np.testing.assert_allclose(by_dict.predict_proba(test), balanced.predict_proba(test), atol=1e-3)


@pytest.mark.parametrize("inference", ["laplace", "gibbs"])
@pytest.mark.short_chains
def test_sparse_features_stay_sparse(inference, quick, make_bags, monkeypatch, tmp_path):
    monkeypatch.setattr("bkm_jax.data.encoding.SPARSE_ABOVE_CELLS", 0)
    bags, y, _ = make_bags()
    dense = quick(inference=inference).fit(bags, y)
    wide = [sparse.csr_matrix(np.pad(bag, ((0, 0), (70, 28)))) for bag in bags]
    quick(inference=inference).fit(wide, y).save(tmp_path / "model.bkm")
    model = bkm_jax.load(tmp_path / "model.bkm")
    assert sparse.issparse(model._posterior.draws.centres)
    found, expected = model.explain(wide), dense.explain(bags)
    assert np.abs(found["probability"] - expected["probability"]).mean() < 0.02
    np.testing.assert_array_equal(model.predict([bag.toarray() for bag in wide]), y)


def test_labels_in_a_doubtful_order_are_warned_of(instant, make_frame):
    table = make_frame().drop(columns="site")
    by_id = table.groupby("id")["y"].first()
    with pytest.warns(UserWarning, match="y is matched.*first appear.*not their sorted"):
        instant().fit(table.drop(columns="y"), by_id.to_numpy(), bag_ids="id")
    for data, y in (table, by_id), (table.drop(columns="y").sort_values("id"), by_id.to_numpy()):
        assert instant().fit(data, y, bag_ids="id").score(table, by_id, bag_ids="id") > 0.9


def test_labels_by_id_are_not_taken_by_position(instant, bags, make_frame):
    by_id = make_frame().groupby("id")["y"].first()
    assert instant().fit(bags, by_id).score(bags) > 0.9
    with pytest.raises(ValueError, match="in the order of the bags"):
        cross_validate(instant(), bags, by_id, cv=2, error_score="raise")


def test_the_label_is_no_feature(instant, make_frame):
    table = make_frame().drop(columns="site")
    assert instant().fit(table, table["y"], bag_ids="id").feature_names_in_.tolist() == ["u", "v"]
    with pytest.warns(UserWarning, match="Column 'y' repeats the label"):
        instant().fit(table, np.where(table["y"], "yes", "no"), bag_ids="id")


def test_swapped_classes_are_warned_of_and_left_alone(instant, bags):
    names = np.where(bags.labels, "active", "inactive")
    model = instant(kernel_width="auto").fit(bags, names)
    with pytest.warns(UserWarning, match="Set pos_label=0"):
        cross_val_predict(model, bags, names, cv=2, method="predict_proba")
    with pytest.warns(UserWarning, match="Set pos_label=0"):
        voting = VotingClassifier([("bkm", model)], voting="soft").fit(bags, names)
    assert voting.estimators_[0].pos_label_ == 1
    with warnings.catch_warnings(action="error"):
        assert voting.set_params(bkm__pos_label=0).fit(bags, names).score(bags, names) > 0.9
