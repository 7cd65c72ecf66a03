"""Interrupted, extended and memory-bound fits."""

import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from bkm_jax import Constraints, GroupStatistics
from bkm_jax.chains import memory
from bkm_jax.sampler.problem import SweepPlan

# Fits with a checkpoint after every chunk, and kills itself at its n-th rename or just after it.
DOOMED = """
import os, pickle, signal, sys
from bkm_jax.chains import checkpoint

job, folder, countdown = sys.argv[1], sys.argv[2], float(sys.argv[3])
checkpoint._MIN_SECONDS, checkpoint._WRITING_SHARE = 0, float("inf")
rename = os.replace

def rename_and_die(source, target):
    global countdown
    countdown -= str(target).endswith(".bkm")
    if countdown >= 0:
        rename(source, target)
    if countdown <= 0:
        os.kill(os.getpid(), signal.SIGKILL)

os.replace = rename_and_die
model, bags, y = pickle.load(open(job, "rb"))
model.fit(bags, y, checkpoint=folder)
"""


def assert_same_fit(model, other, bags):
    np.testing.assert_equal(model.posterior_, other.posterior_)
    np.testing.assert_equal(model.instance_proba_, other.instance_proba_)
    np.testing.assert_array_equal(model.predict_proba(bags), other.predict_proba(bags))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.medium
@pytest.mark.short_chains
def test_killed_fits_resume_to_the_same_draws(quick, make_bags, tmp_path):
    bags, y, _ = make_bags()
    job, folder = tmp_path / "job.pickle", tmp_path / "checkpoint"
    job.write_bytes(pickle.dumps((quick(), bags, y)))
    # Killed in warm-up, in the middle of a write, and among the kept draws.
    for countdown in 2, 1.5, 2:
        command = [sys.executable, "-c", DOOMED, job, folder, str(countdown)]
        assert subprocess.run(command, timeout=200).returncode == -signal.SIGKILL
    assert_same_fit(quick().fit(bags, y, checkpoint=folder), quick().fit(bags, y), bags)
    assert sorted(path.name for path in folder.iterdir()) == [".lock", "chains-0.bkm", "plan.bkm"]


@pytest.mark.short_chains
def test_a_finished_chain_is_extended(quick, make_bags, tmp_path):
    bags, y, _ = make_bags()
    quick(num_samples=21).fit(bags, y, checkpoint=tmp_path)
    assert_same_fit(quick().fit(bags, y, checkpoint=tmp_path), quick().fit(bags, y), bags)
    with pytest.raises(ValueError, match="past num_samples=21.*at least 64"):
        quick(num_samples=21).fit(bags, y, checkpoint=tmp_path)


@pytest.mark.short_chains
def test_the_search_is_stored_and_not_run_again(quick, make_bags, tmp_path, monkeypatch):
    bags, y, _ = make_bags()
    model = quick(supervision="auto", kernel_width="auto", standardize="rank", inference="gibbs")
    whole = clone(model).fit(bags, y)
    clone(model).set_params(num_samples=21).fit(bags, y, checkpoint=tmp_path)
    monkeypatch.setattr("bkm_jax.fit.paper.choose", None)
    with pytest.raises(TypeError, match="not callable"):
        clone(model).fit(bags, y)
    assert_same_fit(model.fit(bags, y, checkpoint=tmp_path), whole, bags)


@pytest.mark.short_chains
def test_other_data_or_settings_are_refused(quick, make_bags, tmp_path):
    bags, y, _ = make_bags()
    first = quick(random_state=None).fit(bags, y, checkpoint=tmp_path)
    for changes, data, message in (
        ({}, (bags, 1 - y), "other bags or labels"),
        ({}, ([bags[0] + 1e-9, *bags[1:]], y), "other bags or labels"),
        ({"kernel_width": 4}, (bags, y), "kernel_width=3, not 4"),
        ({"supervision": Constraints(2)}, (bags, y), "min_positive=1.*not.*min_positive=2"),
    ):
        with pytest.raises(ValueError, match=message):
            quick(random_state=None, **changes).fit(*data, checkpoint=tmp_path)
    assert_same_fit(quick(random_state=None).fit(bags, y, checkpoint=tmp_path), first, bags)


@pytest.mark.short_chains
def test_little_memory_runs_fewer_chains_at_a_time(quick, make_bags, tmp_path):
    bags, y, _ = make_bags()
    shared, each, *_ = memory.gibbs_need((320, 2), SweepPlan.of(16, None, True, True), 4 * 64)
    model = quick(num_chains=4, max_memory=shared + 3 * each).fit(bags, y, checkpoint=tmp_path)
    assert len(list(tmp_path.glob("chains-*"))) == 2
    assert model.posterior_["delta2"].shape == (4, 64)
    assert len(set(model.posterior_["delta2"][:, 0])) == 4 and model.score(bags, y) > 0.9


def test_too_little_memory_is_refused_with_the_numbers(quick, make_bags):
    bags, y, _ = make_bags()
    with pytest.raises(ValueError, match=r"320 instances.*GB of memory but 0.0001 GB.*num_active"):
        quick(max_memory=1e5).fit(bags, y)
    with pytest.raises(ValueError, match="sparse features dense needs about.*TruncatedSVD"):
        quick(standardize="rank").fit([sparse.csr_array((10**6, 10**6))] * 2, [0, 1])
    with pytest.raises(ValueError, match="sparse features needs about.*empty columns"):
        quick().fit([sparse.csr_array((10, 10**11))] * 2, [0, 1])


@pytest.mark.parametrize("supervision", [Constraints(5000), GroupStatistics(0.1, 10_000)])
@pytest.mark.medium
@pytest.mark.short_chains
def test_a_bag_of_50_000(quick, supervision):
    rng = np.random.default_rng(0)
    truth = rng.random(50_000) < 0.1
    slide, healthy = rng.normal(size=(50_000, 2)) + 4 * truth[:, None], rng.normal(size=(5000, 2))
    model = quick(supervision=supervision, num_chains=1, num_samples=10).fit(
        [slide, healthy], [1, 0]
    )
    assert roc_auc_score(truth, model.instance_proba_[0]) > 0.99
    assert model.instance_proba_[0].mean() == pytest.approx(0.1, abs=0.01)
