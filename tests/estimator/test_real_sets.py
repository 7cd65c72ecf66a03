"""Accuracy on real sets, so that a change to a model cannot lower it unseen."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bkm_jax import BayesianKernelMachine, Constraints
from experiments import labels, scoreboard
from experiments.bag_tasks import read_bag_set
from experiments.runner import Runner

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("data_dir")]


@pytest.mark.parametrize(
    ("name", "least", "most_log_loss"),
    [
        ("musk1", {"accuracy": 0.85, "auc": 0.95}, 0.30),
        ("rsna_ich", {"accuracy": 0.90, "auc": 0.965, "instance_ap": 0.845}, 0.22),
    ],
)
def test_the_default_keeps_its_accuracy(name, least, most_log_loss, tmp_path):
    """The bounds are a few bags below the figures of docs/results.md."""
    table = scoreboard.bags(Runner(quick=True, cache=tmp_path), ["default"], [name], None)
    scores = table.loc[(name, "default")]
    assert {key: scores[key] for key in least if scores[key] < least[key]} == {}
    assert scores["log_loss"] < most_log_loss and not scores["warned"]


@pytest.mark.parametrize(
    ("name", "least"),
    [("corel_african", 0.72), ("birds", 0.95), ("colon_nuclei", 0.81), ("reviews", 0.38)],
)
def test_classes_labels_and_numbers(name, least, tmp_path):
    [row] = labels.tasks(Runner(cache=tmp_path), ["laplace"], [name]).to_dict("records")
    assert row["score"] > least
    if labels.TASKS[name] == "numbers":
        assert 0.85 <= row["coverage"] <= 0.95


def test_chains_hold_where_most_instances_are_alike():
    data = read_bag_set("rsna_ich", 5)
    train, test = data.select(data.folds != 0), data.select(data.folds == 0)
    model = BayesianKernelMachine(
        inference="gibbs", random_state=1, num_samples=125, progress_bar=False
    )
    model.fit(train.bags, train.labels)
    assert not model.posterior_["factorization_failed"].any()
    assert model.score(test.bags, test.labels) > 0.75


def test_real_bags_of_very_unequal_size():
    data = read_bag_set("musk2", 10)
    train, test = data.select(data.folds >= 3), data.select(data.folds < 3)
    assert np.ptp([len(bag) for bag in train.bags]) > 500
    model = BayesianKernelMachine(
        Constraints(min_positive_fraction=0.3), num_chains=1, num_warmup=20, num_samples=60
    )
    model.fit(train.bags, train.labels)
    assert roc_auc_score(test.labels, model.decision_function(test.bags)) > 0.75
