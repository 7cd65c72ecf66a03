"""Accuracy on real sets, so that a change to a model cannot lower it unseen."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

from bkm_jax import Bags, BayesianKernelMachine, BayesianKernelRegressor, Constraints
from experiments import labels
from experiments.bag_tasks import bag_file, read_bag_set
from experiments.runner import Runner

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("data_dir")]


@pytest.mark.parametrize(
    ("name", "num_folds", "least", "most_log_loss"),
    [
        ("musk1", 10, {"accuracy": 0.85, "auc": 0.95}, 0.30),
        ("rsna_ich", 5, {"accuracy": 0.90, "auc": 0.965, "instance_ap": 0.845}, 0.22),
    ],
)
@pytest.mark.filterwarnings("error::bkm_jax.ConvergenceWarning")
def test_the_default_keeps_its_accuracy(name, num_folds, least, most_log_loss):
    data, found = read_bag_set(name, num_folds), []
    for fold in range(num_folds):
        train, test = data.select(data.folds != fold), data.select(data.folds == fold)
        model = BayesianKernelMachine(progress_bar=False).fit(train.bags, train.labels)
        instances = map(
            np.concatenate, (test.instance_labels, model.predict_instance_proba(test.bags))
        )
        found.append((test.labels, model.predict_proba(test.bags)[:, 1], *instances))
    y, chance, truth, own = map(np.concatenate, zip(*found, strict=True))
    scores = {"accuracy": np.mean((chance > 0.5) == y), "auc": roc_auc_score(y, chance)}
    if "instance_ap" in least:
        scores["instance_ap"] = average_precision_score(truth[truth >= 0], own[truth >= 0])
    assert {key: scores[key] for key in least if scores[key] < least[key]} == {}
    assert log_loss(y, chance) < most_log_loss


@pytest.mark.parametrize(
    ("name", "least"),
    [("corel_african", 0.72), ("birds", 0.95), ("colon_nuclei", 0.81), ("reviews", 0.38)],
)
def test_classes_labels_and_numbers(name, least, tmp_path):
    [row] = labels.tasks(Runner(cache=tmp_path), ["laplace"], [name]).to_dict("records")
    assert row["score"] > least


@pytest.mark.parametrize("name", ["colon_nuclei", "reviews"])
def test_intervals_for_numbers_cover(name, tmp_path):
    """Each half is held out in turn. On 50 bags alone, a quarter of exact models would fail."""
    halves, is_inside = labels.read_halves(Runner(cache=tmp_path), name, "numbers"), []
    for train, test in halves, halves[::-1]:
        model = BayesianKernelRegressor(inference="laplace", progress_bar=False).fit(train)
        low, high = model.predict_interval(test).T
        is_inside.extend((low <= test.labels) & (test.labels <= high))
    assert 0.85 <= np.mean(is_inside) <= 0.95


def test_chains_hold_where_most_instances_are_alike():
    data = read_bag_set("rsna_ich", 5)
    train, test = data.select(data.folds != 0), data.select(data.folds == 0)
    model = BayesianKernelMachine(
        inference="gibbs", random_state=1, num_samples=125, progress_bar=False
    )
    model.fit(train.bags, train.labels)
    assert not model.posterior_["factorization_failed"].any()
    assert model.score(test.bags, test.labels) > 0.75


@pytest.mark.short_chains
def test_real_bags_of_very_unequal_size():
    data = read_bag_set("musk2", 10)
    train, test = data.select(data.folds >= 3), data.select(data.folds < 3)
    assert np.ptp([len(bag) for bag in train.bags]) > 500
    model = BayesianKernelMachine(
        Constraints(min_positive_fraction=0.3), num_chains=1, num_warmup=20, num_samples=60
    )
    model.fit(train.bags, train.labels)
    assert roc_auc_score(test.labels, model.decision_function(test.bags)) > 0.75


def test_a_share_is_not_taken_for_a_sum():
    """On this half the evidence for a sum is a nat higher, and a sum's R² would be 0.62."""
    with np.load(bag_file("colon_nuclei")) as stored:
        cuts = np.flatnonzero(np.diff(stored["bag"])) + 1
        bags = Bags(np.split(stored["X"], cuts), stored["bag_target"])
    is_test = np.random.default_rng(3).permutation(len(bags)) % 2 == 1
    model = BayesianKernelRegressor(inference="laplace", progress_bar=False).fit(bags[~is_test])
    assert model.pooling_ == "mean" and model.score(bags[is_test]) > 0.75
