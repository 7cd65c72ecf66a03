"""Bags that are unlike those in training, the features' effects, and the columns of `explain`."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import bkm_jax
from bkm_jax import Bags, BayesianKernelMachine, BayesianKernelRegressor, NoveltyWarning, Prior
from bkm_jax.cli.main import main

LAPLACE = {"inference": "laplace", "num_active": 48, "progress_bar": False}


def scans(count, seed):
    """A third of the bags have instances that are high on the first feature and low on the next."""
    bags, y = np.random.default_rng(seed).normal(size=(count, 12, 5)), np.arange(count) % 3 == 0
    bags[y, :3, :2] += [3, -2]
    return bags, 1 * y


TRAIN, Y = scans(90, 0)
NEW = scans(150, 1)[0]


@pytest.fixture(scope="module", params=[{}, {"prior": Prior()}], ids=["pooled", "paper"])
def model(request):
    return BayesianKernelMachine(**LAPLACE | request.param).fit(TRAIN, Y)


def test_ordinary_bags_have_an_even_novelty_and_no_warning(model):
    with warnings.catch_warnings(action="error"):
        novelty, _ = model.novelty(NEW), model.predict_proba([*NEW, [], [[0] * 5], NEW[0, :3]])
    assert stats.kstest(novelty, "uniform").statistic < 0.2


@pytest.mark.parametrize(
    "spoil",
    [lambda x: 1000 * x, lambda x: x / 1000, lambda x: x * [1, 1, 1, 1, 100], lambda x: x + 50],
)
def test_bags_in_the_wrong_units_fall_back_with_one_warning(model, spoil, tmp_path):
    bags = Bags([*NEW[:3], *spoil(NEW[:2])], ids=list("abcde"))
    model.save(tmp_path / "model.bkm")
    with pytest.warns(NoveltyWarning, match="of bag 'd', bag 'e' lie far") as caught:
        chance = bkm_jax.load(tmp_path / "model.bkm").predict_proba(bags)[:, 1]
    assert len(caught) == 1 and model.novelty(bags)[3:].min() == 1
    np.testing.assert_allclose(chance[3:], 1 / 3, atol=0.05)
    np.testing.assert_allclose(chance[:3], model.predict_proba(NEW[:3])[:, 1], atol=1e-4)
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(model.predict_draws(bags).mean(axis=(0, 1)), chance, atol=1e-6)
        assert np.ptp(model.predict_interval(bags)[3:], axis=1).min() > 0.7
        assert model.explain(bags[3:])["probability"].max() < 0.25
        assert np.ptp(model.predict_interval(bags, of="share")[3:], axis=1).min() > 0.9


def test_every_kind_of_model_knows_strange_bags():
    classes = BayesianKernelMachine(**LAPLACE).fit(TRAIN, np.arange(90) % 3)
    with pytest.warns(NoveltyWarning):
        np.testing.assert_allclose(classes.predict_proba(NEW[:1] + 99), 1 / 3, atol=0.02)
    with pytest.warns(NoveltyWarning) as caught:
        assert classes.explain(NEW[:3] + 99)["log_odds_drop"].abs().max() < 0.01
    assert len(caught) == 1
    numbers = BayesianKernelRegressor(**LAPLACE).fit(TRAIN, TRAIN[..., 0].mean(axis=1))
    with pytest.warns(NoveltyWarning):
        numbers.predict(NEW[:1] + 99)
    words = [
        sparse.random_array((60, 2000), density=0.02, random_state=n).tocsr() for n in range(41)
    ]
    texts = BayesianKernelMachine(**LAPLACE).fit(words[:40], np.arange(40) % 2)
    with pytest.warns(NoveltyWarning, match="of bag 1 lie"):
        texts.predict([words[40], 100 * words[40]])


def as_table(bags, y):
    table = pd.DataFrame(np.concatenate(bags), columns=["up", "down", "a", "b", "c"])
    owners = table.index // bags.shape[1]
    return table.assign(bag=owners, label=y[owners], name=[f"=atom {n}" for n in table.index])


def test_effects_have_the_right_order_and_signs():
    table = as_table(TRAIN, Y).assign(kind=pd.Categorical(np.resize(list("uvwxy"), 1080)))
    bags = Bags.from_frame(table, "bag", "label", keep=["name"])
    model = BayesianKernelMachine(**LAPLACE).fit(bags)
    effects = model.feature_effects(bags)
    assert effects.index[:2].tolist() == ["up", "down"] and np.isnan(effects.effect["kind"])
    assert effects.effect_low["up"] > 0 > effects.effect_high["down"]
    assert (effects.importance_low <= effects.importance_high).all()
    assert effects.effect[["a", "b", "c"]].abs().max() < effects.effect["up"] / 2
    pd.testing.assert_frame_equal(model.feature_effects(bags, "up"), effects[:1])
    with pytest.raises(ValueError, match=r"no features \['name'\]"):
        model.feature_effects(bags, ["name"])


def test_effects_of_numbers_are_in_their_units_and_classes_have_their_own():
    means = TRAIN.mean(axis=1)
    model = BayesianKernelRegressor(**LAPLACE).fit(TRAIN, 10 * means[:, 2] - 5 * means[:, 3])
    np.testing.assert_allclose(
        model.feature_effects(TRAIN).effect[[2, 3, 4]], [10, -5, 0], atol=1.5
    )
    model = BayesianKernelMachine(**LAPLACE).fit(TRAIN, np.array(list("xyz"))[np.arange(90) % 3])
    assert model.feature_effects(TRAIN).loc["x"].index[0] == 0


def test_a_fragment_that_every_bag_has_is_not_the_top_driver():
    rng = np.random.default_rng(0)
    fragments, y = rng.random((40, 24)) < 0.3, np.arange(300) % 2
    members = [
        np.r_[0, [1] * active, rng.choice(range(2, 40), rng.integers(3, 9), replace=False)]
        for active in y
    ]
    bags = [1.0 * fragments[own.astype(int)] for own in members]
    table = BayesianKernelMachine(**LAPLACE).fit(bags, y).explain(bags)
    for column in "log_odds_drop", "probability":
        top = table["position"][table.groupby("bag")[column].idxmax()].to_numpy()
        assert (top[y == 1] == 1).all() and np.mean(top[y == 0] == 0) < 0.1


def test_the_command_keeps_columns_and_says_how_sure_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, data in ("train", (TRAIN, Y)), ("new", (NEW[:3] * [[[1]], [[1]], [[500]]], Y)):
        as_table(*data).assign(at=lambda t: t.index % 12).to_csv(f"{name}.csv", index=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*arguments, "--keep", "name", "--coords", "at"])
        assert not stop.value.code, capsys.readouterr().err
        return capsys.readouterr().err

    run("fit", "train.csv", "-o", "model.bkm", "--inference", "laplace", "--num-active", "48")
    assert bkm_jax.load("model.bkm").n_features_in_ == 5
    assert run("predict", "model.bkm", "new.csv", "-o", "bags.csv").count("bag '2' lie far") == 1
    table = pd.read_csv("bags.csv")
    assert (table.low <= table.probability).all() and (table.probability <= table.high).all()
    assert table.novelty[2] == 1 and table.probability[2] == pytest.approx(1 / 3, abs=0.03)
    for command in ["explain"], ["predict", "--instances"]:
        run(*command, "model.bkm", "new.csv", "-o", "rows.csv")
        assert pd.read_csv("rows.csv").loc[13, ["name", "x"]].tolist() == ["'=atom 13", 1]
