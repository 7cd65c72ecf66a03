"""Survival, grades and covariates."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import cross_val_score

import bkm_jax
from bkm_jax import Bags, BayesianKernelMachine, BayesianKernelRegressor, BayesianKernelSurvival
from bkm_jax.data.inputs import read_inputs
from bkm_jax.data.sites import site_weights
from bkm_jax.outcomes.grades import Grades
from bkm_jax.outcomes.survival import Survival, concordance

SMALL = {"num_active": 32, "progress_bar": False}
LAPLACE = SMALL | {"inference": "laplace"}


def patients(count, seed, signal=1.5):
    """Bags in which a few instances add to the risk, as age and stage do; and the true risks."""
    rng = np.random.default_rng(seed)
    features, is_ill = rng.normal(size=(count, 6, 2)), rng.random(count) < 0.5
    features[is_ill, :2] += 3 * (signal > 0)
    known = pd.DataFrame(
        {"age": rng.normal(60, 10, count), "stage": rng.choice(["I", "II"], count)}
    )
    risks = signal * is_ill + 0.05 * (known["age"] - 60) + 0.7 * (known["stage"] == "II")
    death, end = rng.exponential(np.exp(-risks)), rng.exponential(1.5, count)
    labels = pd.DataFrame({"time": np.ceil(20 * np.minimum(death, end)) / 20, "event": death < end})
    return Bags(list(features), labels, covariates=known), risks.to_numpy()


(TRAIN, _), (TEST, RISKS) = patients(240, 0), patients(150, 1)


def efron(scores, times, events):
    total = 0
    for time in np.unique(times[events]):
        dying, risks = events & (times == time), np.exp(scores)
        shares = np.arange(dying.sum()) / dying.sum()
        total += scores[dying].sum()
        total -= np.log(risks[times >= time].sum() - shares * risks[dying].sum()).sum()
    return total


def test_the_likelihood_is_efrons_in_numpy_and_in_jax():
    truth, outcome = TRAIN.labels.to_numpy(float), Survival()
    scores, ones = np.random.default_rng(0).normal(size=(240, 1)), np.ones((240, 1))
    targets = outcome.targets(truth, ones, ones)
    expected = efron(scores[:, 0], truth[:, 0], truth[:, 1] == 1)
    assert outcome.log_likelihood(scores, targets, None).sum() == pytest.approx(expected)
    total = jax.value_and_grad(lambda s, t: outcome.log_likelihood(s, t, None).sum())
    value, gradient = total(*(np.float32(np.pad(a, ((0, 9), (0, 0)))) for a in (scores, targets)))
    assert value == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(
        gradient[:240], outcome.derivatives(scores, targets, None)[0], atol=1e-4
    )


@pytest.mark.parametrize("seed", range(4))
def test_concordance_counts_pairs(seed):
    rng = np.random.default_rng(seed)
    times, events, risks, weights = rng.integers([[9], [2], [3 + 20 * seed], [4]], size=(4, 40))
    right = total = 0
    for i, j in itertools.permutations(range(40), 2):
        if events[i] and (times[i] < times[j] or (times[i] == times[j] and not events[j])):
            total += (weight := weights[i] * weights[j])
            right += weight * (1 + np.sign(risks[i] - risks[j])) / 2
    assert concordance(np.c_[times, events], risks, weights) == pytest.approx(right / total)


@pytest.fixture(scope="module", params=[SMALL, LAPLACE], ids=["chains", "laplace"])
def survival(request):
    return BayesianKernelSurvival(**request.param).fit(TRAIN)


def test_risks_curves_and_the_instances_behind_them(survival, tmp_path):
    assert survival.score(TEST) > concordance(TEST.labels.to_numpy(float), RISKS) - 0.02
    times = [0, 0.1, 0.3, 0.8]
    curves, ends = survival.predict_survival(TEST, times, return_interval=True)
    truth = np.exp(-np.outer(np.exp(RISKS), times))
    assert np.abs(curves - truth).mean() < 0.05 and (curves[:, 0] == 1).all()
    assert np.mean((ends[..., 0] <= truth) & (truth <= ends[..., 1])) > 0.8
    table = survival.explain(TEST)
    is_telling = np.concatenate(TEST).sum(axis=1) > 4.5
    assert table["value"][is_telling].mean() > table["value"][~is_telling].mean() + 1
    survival.save(tmp_path / "model.bkm")
    loaded = bkm_jax.load(tmp_path / "model.bkm")
    np.testing.assert_array_equal(loaded.predict_survival(TEST, times), curves)
    assert "hazard ratio for stage: II against I" in str(loaded.summary())
    assert "left-out C" in loaded._repr_html_()


def test_with_no_signal_the_hazard_ratios_are_those_of_coxs_model():
    bags = patients(300, 2, signal=0)[0]
    rows = np.c_[bags.covariates["age"] - 60, bags.covariates["stage"] == "II"].astype(float)
    times, events = bags.labels["time"].to_numpy(), bags.labels["event"].to_numpy()
    expected = minimize(lambda weights: -efron(rows @ weights, times, events), [0, 0]).x
    found = BayesianKernelSurvival(**LAPLACE).fit(bags).summary().covariates
    np.testing.assert_allclose(np.log(found["hazard_ratio"]), expected, rtol=0.06)


def test_a_structured_array_is_the_same_as_a_table():
    y = np.rec.fromarrays([TRAIN.labels["event"], TRAIN.labels["time"]], names="Status,Days")
    model = BayesianKernelSurvival(**LAPLACE)
    expected = model.fit(list(TRAIN), TRAIN.labels).predict(list(TEST))
    np.testing.assert_array_equal(model.fit(list(TRAIN), y).predict(list(TEST)), expected)
    np.testing.assert_allclose(
        jax.vmap(model.as_function())(np.array(TEST[:3].bags)), expected[:3], atol=0.01
    )
    assert cross_val_score(model, list(TRAIN), y, cv=2).min() > 0.6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y.rename(columns={"event": "censored"}), "does 1 mean that the event was seen"),
        (lambda y: y.assign(event=y.event + 1), "Which is the event"),
        (lambda y: y.assign(event=False), "two events"),
        (lambda y: y.assign(time=-y.time), "time of bag 0"),
        (lambda y: y.assign(event="unknown"), "event of bag 0"),
        (lambda y: y["time"], "a time and an event"),
    ],
)
def test_unclear_follow_up_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        BayesianKernelSurvival().fit(TRAIN, change(TRAIN.labels))


@pytest.mark.parametrize("kind", [BayesianKernelMachine, BayesianKernelRegressor])
def test_other_estimators_point_to_the_right_one(kind):
    with pytest.raises(ValueError, match="Use BayesianKernelSurvival"):
        kind().fit(TRAIN)


NAMES = ["low", "mid", "high", "extreme"]


def graded(count, seed):
    bags, risks = patients(count, seed, signal=3)
    noisy = risks + np.random.default_rng(seed).logistic(size=count)
    codes = np.searchsorted([0.5, 2.2, 4], noisy)
    return replace(bags, labels=pd.Categorical.from_codes(codes, NAMES, ordered=True)), risks


def test_the_slopes_of_grades_are_their_likelihoods():
    outcome = Grades.of(grades := np.arange(12) % 4, np.ones(12), 4)
    scores, noise = np.random.default_rng(0).normal(size=(2, 12, 1)) / 2
    targets = outcome.targets(grades[:, None], None, None)
    low, own, high = (outcome.log_likelihood(scores + h, targets, noise) for h in (-1e-3, 0, 1e-3))
    np.testing.assert_allclose(
        outcome.derivatives(scores, targets, noise)[0], (high - low) / 2e-3, 1e-3
    )
    chances = expit(outcome.log_odds(scores[None], noise[None]))[0]
    np.testing.assert_allclose(chances.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(np.log(chances[range(12), grades]), own[:, 0], atol=1e-5)


@pytest.mark.parametrize("settings", [SMALL, LAPLACE], ids=["chains", "laplace"])
def test_grades_keep_their_order(settings, tmp_path):
    (train, _), (test, risks) = graded(300, 3), graded(200, 4)
    BayesianKernelMachine(**settings).fit(train).save(tmp_path / "model.bkm")
    model = bkm_jax.load(tmp_path / "model.bkm")
    chances, below = model.predict_proba(test), expit([-99, 0.5, 2.2, 4, 99] - risks[:, None])
    assert model.classes_.tolist() == NAMES and np.abs(chances - np.diff(below)).mean() < 0.05
    np.testing.assert_allclose(model.predict_draws(test).mean(axis=(0, 1)), chances, atol=1e-6)
    assert (
        cohen_kappa_score(test.labels, model.predict(test), labels=NAMES, weights="quadratic")
        > 0.55
    )
    assert model.predict_interval(test).shape == (200, 4, 2)
    assert model.predict_interval(test, of="share").shape == (200, 2)
    table, is_telling = model.explain(test), np.concatenate(test).sum(axis=1) > 4.5
    assert table["probability"][is_telling].mean() > 3 * table["probability"][~is_telling].mean()
    low, high = model.summary().covariates.loc["age", ["low", "high"]]
    assert low < np.exp(0.05) < high and model.feature_effects(test)["effect"].min() > 0


def test_two_ordered_classes_need_no_positive_one():
    y = pd.Categorical.from_codes(1 * (RISKS > 1), ["mild", "grave"], ordered=True)
    model = BayesianKernelMachine(**LAPLACE).fit(TEST, y)
    assert model.classes_.tolist() == ["mild", "grave"] and model.pos_label_ == "grave"
    assert np.mean((model.predict_proba(TEST)[:, 1] > 0.5) == (RISKS > 1)) > 0.9


def test_covariates_serve_every_outcome_with_gaps_and_new_categories():
    bags, risks = patients(400, 5)
    bags = replace(bags, covariates=bags.covariates.mask(np.arange(800).reshape(-1, 2) % 37 == 0))
    model = BayesianKernelRegressor(**LAPLACE).fit(bags, risks + np.resize([0.1, -0.1, 0], 400))
    effects = model.summary().covariates["effect"]
    np.testing.assert_allclose(effects[["age", "stage: II against I"]], [0.05, 0.7], rtol=0.1)
    new = Bags([TEST[0]] * 3, covariates=pd.DataFrame({"stage": ["I", "IV", "II"], "age": 60}))
    assert np.all(np.diff(model.predict(new)) > 0.2)
    with pytest.raises(ValueError, match=r"covariates \['age', 'stage'\], which these bags lack"):
        model.predict(list(new))
    classes = BayesianKernelMachine(**LAPLACE).fit(bags, np.searchsorted([0.4, 1.8], risks))
    assert classes.summary().covariates.loc[(2, "stage: II against I"), "low"] > 1
    with pytest.raises(ValueError, match="neither the paper's model"):
        BayesianKernelMachine(inference="gibbs").fit(bags, risks > 1)


def test_covariates_go_with_their_bags_by_id():
    table = pd.DataFrame({"id": list("bbac"), "x": 0.0, "age": [2, 2, 1, 3], "place": list("uuvu")})
    bags = Bags.from_frame(table, "id", covariates="age", site="place")
    assert bags[1:].covariates["age"].tolist() == [1, 3] and bags.feature_names == ["x"]
    by_id = pd.DataFrame({"age": [1, 2, 3, 4]}, list("abcd"))
    assert replace(bags, covariates=by_id).covariates["age"].tolist() == [2, 1, 3]
    with pytest.raises(ValueError, match="unclear which row"):
        Bags(bags.bags, ids=[2, 0, 1], covariates=pd.DataFrame({"age": [1, 2, 3]}))


def test_a_site_with_one_label_counts_as_one_bag():
    sites = np.repeat(list("abcd"), [40, 4, 8, 36])
    np.testing.assert_allclose(site_weights(sites, np.arange(88) % 2), 1)
    for y in sites < "c", np.where(sites < "c", "yes", "no"), np.c_[sites < "c", sites > "b"]:
        totals = pd.Series(site_weights(sites, y)).groupby(sites).sum()
        np.testing.assert_allclose(totals, 1)


def test_a_bag_of_weight_zero_does_not_count_towards_its_site():
    sites, weights = np.repeat(list("ab"), [8, 4]), np.repeat([0, 1], [4, 8])
    bags = Bags(list(np.ones((12, 2, 2))), 1 * (sites == "a"), sites=sites)
    inputs = read_inputs(bags, None, False, sample_weight=weights)
    np.testing.assert_allclose(inputs.labels["sample_weight"], 0.25)


def test_bags_whose_ids_are_shuffled_numbers_keep_their_own_columns(tmp_path):
    ids = np.random.default_rng(0).permutation(240)
    own = TRAIN.labels.join(TRAIN.covariates).assign(bag=ids).loc[np.repeat(range(240), 6)]
    table = own.assign(**dict(zip("uv", np.concatenate(TRAIN).T, strict=True)))
    table.to_csv(tmp_path / "rows.csv", index=False)
    columns = {
        "time_column": "time",
        "event_column": "event",
        "covariate_columns": ["age", "stage"],
    }
    expected = BayesianKernelSurvival(**LAPLACE).fit(TRAIN).predict(TRAIN)
    for bags in (
        Bags.from_frame(table, "bag", ["time", "event"], covariates=["age", "stage"]),
        bkm_jax.read_bags(tmp_path / "rows.csv", **columns),
    ):
        found = BayesianKernelSurvival(**LAPLACE).fit(bags).predict(bags)
        np.testing.assert_allclose(found, expected, atol=0.01)
