"""The paper's model as users meet it, with no chains."""

import arviz
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from bkm_jax import BayesianKernelMachine, Constraints, GroupStatistics, NoisyThreshold, Prior
from bkm_jax.chains import run
from bkm_jax.plots import plot_trace
from bkm_jax.search.candidates import Candidates


def laplace(**settings):
    return BayesianKernelMachine(
        inference="laplace", progress_bar=False, **{"prior": Prior()} | settings
    )


def instance_auc(model, bags, truth):
    return roc_auc_score(np.concatenate(truth), np.concatenate(model.predict_instance_proba(bags)))


@pytest.fixture(scope="module")
def fitted(make_bags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run.Run, "__init__", None)
        return laplace().fit(*make_bags()[:2])


def test_the_instances_of_easy_bags_are_told_apart(fitted, make_bags):
    bags, y, truth = make_bags(seed=1)
    assert fitted.score(bags, y) > 0.95
    found, truth = np.concatenate(fitted.predict_instance_proba(bags)), np.concatenate(truth)
    assert found[truth].mean() > 0.7 and found[~truth].mean() < 0.1
    given, truth = np.concatenate(fitted.instance_proba_), np.concatenate(make_bags()[2])
    assert np.mean((given > 0.5) == truth) > 0.98


def test_spreads_and_intervals_surround_the_predictions(fitted, make_bags):
    bags = make_bags(seed=1)[0]
    probability, (low, high) = fitted.predict_proba(bags)[:, 1], fitted.predict_interval(bags).T
    assert (low <= probability).all() and (probability <= high).all() and (low < high).all()
    _, (spread,) = fitted.predict_instance_proba([[[0, 0], [1.9, 1.9]]], return_std=True)
    assert spread[1] > 2 * spread[0] > 0
    settings, draws = fitted._posterior.settings, fitted._posterior.draws
    points = settings.rank(np.concatenate(bags))
    [(_, values)] = draws.probabilities(settings, points)
    assert np.abs(values.mean(axis=0) - draws.mean(settings, points)).mean() < 0.01


def test_the_summary_names_the_model_and_scores_it(fitted):
    summary = fitted.summary()
    assert summary.attrs["left-out AUC"] > 0.95 and summary.attrs["left-out log loss"] < 0.3
    assert summary.attrs["supervision"] == f"{fitted.supervision_} (chosen)"
    assert "log_likelihood" in arviz.ess(fitted.posterior_) and plot_trace(fitted).lines


def test_what_the_user_sets_holds(make_bags):
    rule, prior = NoisyThreshold(0.1), Prior(epsilon=2.0, mu=60)
    model = laplace(supervision=rule, standardize="rank", prior=prior, pooling="sum", num_active=30)
    assert model.fit(*make_bags()[:2]).chosen_ == ("kernel_width",)
    assert (model.supervision_, model.standardize_, model.pooling_) == (rule, "rank", "sum")
    assert (model.prior_.epsilon, model.prior_.mu, model.inclusion_proba_.sum()) == (2, 60, 30)


@pytest.mark.parametrize("standardize", [True, False, "rank"])
def test_the_chosen_model_can_be_asked_for_again(make_bags, standardize):
    bags, y, _ = make_bags()
    model = laplace(standardize=standardize).fit(bags, y)
    names = "supervision", "standardize", "kernel_width", "pooling", "prior"
    again = laplace(**{name: getattr(model, f"{name}_") for name in names}).fit(bags, y)
    alone, lead, points = again._posterior, model._posterior, np.concatenate(bags)
    assert again.chosen_ == () and again.prior_ == model.prior_
    np.testing.assert_allclose(alone.response(points), lead.response(points), atol=0.01)


@pytest.mark.parametrize(
    "kernel",
    ["laplacian", "cauchy", "polynomial", "linear", lambda a, b: jnp.exp(-jnp.abs(a - b).sum())],
)
def test_every_kernel(make_bags, kernel):
    bags, _, truth = make_bags(seed=1)
    assert instance_auc(laplace(kernel=kernel).fit(*make_bags()[:2]), bags, truth) > 0.98


@pytest.mark.parametrize(
    "kind", ["proportions", "counts", "some labels", "only labels", "one bag", "share", "paper"]
)
def test_every_kind_of_label(make_bags, kind):
    bags, y, truth = make_bags()
    some = [own if index < 10 else None for index, own in enumerate(truth)]
    model, labels = {
        "proportions": (laplace(), {"proportions": y / 4}),
        "counts": (laplace(), {"y": y, "min_positive": 2 * y, "min_negative": 6 * y}),
        "some labels": (laplace(), {"y": y, "instance_labels": some}),
        "only labels": (laplace(), {"instance_labels": some}),
        "one bag": (laplace(), {"instance_labels": [np.concatenate(truth)]}),
        "share": (laplace(supervision=GroupStatistics(0.25)), {"y": y}),
        "paper": (
            BayesianKernelMachine.paper(supervision=Constraints(2), inference="laplace"),
            {"y": y},
        ),
    }[kind]
    model.fit([np.concatenate(bags)] if kind == "one bag" else [*bags], **labels)
    new, _, new_truth = make_bags(seed=1)
    assert instance_auc(model, new, new_truth) > 0.99
    assert np.mean((np.concatenate(model.instance_proba_) > 0.5) == np.concatenate(truth)) > 0.96


def test_positives_in_negative_bags_call_for_a_threshold():
    rng = np.random.default_rng(0)
    y = np.arange(120) % 2
    truth = rng.random((120, 12)) < np.where(y, 0.75, 0.25)[:, None]
    model = laplace().fit(rng.normal(size=(120, 12, 2)) + 4 * truth[..., None], y)
    assert model.supervision_ != Constraints() and model.summary().attrs["left-out AUC"] > 0.95
    assert roc_auc_score(truth.ravel(), np.concatenate(model.instance_proba_)) > 0.9


def test_negative_bags_known_to_be_pure_rule_out_a_threshold(make_bags, monkeypatch):
    bags, y, _ = make_bags()
    tried, screen = set(), Candidates.screen

    def watched(bench, candidates, *samples):
        tried.update(type(one.supervision) for one in candidates)
        return screen(bench, candidates, *samples)

    monkeypatch.setattr(Candidates, "screen", watched)
    known = list(np.where(y[:, None], np.nan, np.zeros(len(bags[0]))))
    laplace(standardize=True).fit(bags, y, known)
    assert tried == {Constraints}
    known[np.argmin(y)][:] = np.nan
    laplace(standardize=True).fit(bags, y, known)
    assert tried == {Constraints, NoisyThreshold}


def test_near_copies_of_a_bag_are_left_out_with_it():
    rng = np.random.default_rng(0)
    groups = np.arange(120) // 4
    bags = rng.normal(size=(30, 3, 6))[groups] + rng.normal(0, 0.01, (120, 3, 6))
    aucs = [
        laplace().fit(bags, groups % 2, groups=g).summary().attrs["left-out AUC"]
        for g in (None, groups)
    ]
    assert aucs[0] > 0.95 and aucs[1] < 0.75


def test_rare_positives_in_rare_bags_survive_sampling(monkeypatch):
    monkeypatch.setattr("bkm_jax.search.candidates.SCREEN_SAMPLE_INSTANCES", 3000)
    monkeypatch.setattr("bkm_jax.search.candidates.HALVE_SCREEN_ABOVE_INSTANCES", 1000)
    rng, y = np.random.default_rng(0), np.arange(400) % 25 == 0
    bags, truth = rng.normal(size=(2, 400, 40, 4)), np.zeros((400, 40), bool)
    truth[y, 0] = True
    bags[:, truth] += 3
    model = laplace().fit(bags[0], y)
    assert (
        average_precision_score(truth.ravel(), np.ravel(model.predict_instance_proba(bags[1])))
        > 0.9
    )
    assert model.predict_proba(bags[1])[:, 1].mean() == pytest.approx(0.04, abs=0.02)


@pytest.mark.parametrize(
    ("bags", "y"),
    [
        ([[[0.0]], [[1.0]]], [0, 1]),
        (np.ones((12, 3, 2)), np.arange(12) % 2),
        ([[], [[0, 1]], [[0, 2]], [[5, 5], [0, 1]]], [0, 0, 0, 1]),
        (1e9 + np.arange(48.0).reshape(12, 2, 2), np.arange(12) > 5),
        (1e-20 * np.arange(48.0).reshape(12, 2, 2), np.arange(12) > 5),
    ],
)
def test_tiny_and_degenerate_data(bags, y):
    model = laplace().fit(bags, y)
    assert np.isfinite(model.predict_interval(bags)).all() and str(model.summary())
    assert roc_auc_score(y, model.decision_function(bags)) >= 0.5


def test_too_little_memory_is_refused(make_bags):
    with pytest.raises(ValueError, match="modes on 320 instances needs about"):
        laplace(max_memory=1e5).fit(*make_bags()[:2])
