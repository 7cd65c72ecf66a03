"""Two processes on loopback, against an exact posterior."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def run_pair(split, folder, script="distributed_worker.py"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    worker = Path(__file__).with_name(script)
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
    outputs = [folder / f"{process}.pickle" for process in range(2)]
    processes = [
        subprocess.Popen([sys.executable, worker, port, str(number), split, path], env=environment)
        for number, path in enumerate(outputs)
    ]
    try:
        assert [process.wait(900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return zip(*(pickle.loads(path.read_bytes()) for path in outputs), strict=True)


@pytest.mark.parametrize(
    "split",
    [
        "bags",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("chains", "bags, with jumps")),
    ],
)
@pytest.mark.timeout(1000)
def test_two_processes_reach_the_exact_posterior(split, tmp_path):
    models, messages, (case, _), searches, chains = run_pair(split, tmp_path)
    (shared, summary), (alone, lone_summary) = chains[0]
    np.testing.assert_array_equal(shared, chains[1][0][0])
    np.testing.assert_allclose(shared, alone, atol=0.05)
    errors = 4 * summary["sd"] * np.sqrt(1 / summary["ess_bulk"] + 1 / lone_summary["ess_bulk"])
    assert (np.abs(summary["mean"] - lone_summary["mean"]) < errors).all()
    np.testing.assert_array_equal(searches[0][0], searches[1][0])
    for bags, instances in searches:
        assert np.mean((bags > 0.5) == np.arange(40) % 2) > 0.95
        assert instances[1::2, :2].mean() > 0.7 > 0.1 > instances[:, 2:].mean()
    expected = case["expected"]
    np.testing.assert_equal(models[0].posterior_, models[1].posterior_)
    assert len(set(models[0].posterior_["delta2"][:, 0])) == 40
    # A mistake in one process is raised in both, so that neither waits for ever.
    assert all(message.startswith("In process 0: In bag 0") for message in messages)

    holders = models[:1] if split == "chains" else models
    inclusion = np.concatenate([model.inclusion_proba_ for model in holders])
    labels = np.concatenate([bag for model in holders for bag in model.instance_proba_])
    np.testing.assert_allclose(inclusion, expected["inclusion"], atol=0.02)
    np.testing.assert_allclose(labels, expected["instance_positive"], atol=0.02)
    for model in models:
        (predictive,) = model.predict_instance_proba([case["x_new"]])
        np.testing.assert_allclose(predictive, expected["predictive"], atol=0.02)
    means = models[0].summary()
    for name in "log_delta2", "num_active":
        mean, spread, size = means.loc[name, ["mean", "sd", "ess_bulk"]]
        assert abs(mean - expected[f"mean_{name}"]) < 4 * spread / size**0.5


@pytest.mark.slow
@pytest.mark.parametrize("split", ["bags", "chains"])
@pytest.mark.timeout(1000)
def test_two_processes_freeze_their_centres_as_one_does(split, tmp_path):
    headings, shared, alone = run_pair(split, tmp_path, "frozen_worker.py")
    assert all(one["centres"].startswith("frozen") for one in headings)
    assert headings[0]["chains"].startswith("agree")
    np.testing.assert_array_equal(*shared)
    assert np.abs(shared[0].mean(axis=(0, 1)) - alone[0].mean(axis=(0, 1))).mean() < 0.02
    spreads = [draws[0].std(axis=(0, 1)).mean() for draws in (shared, alone)]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.25)
