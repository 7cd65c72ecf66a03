"""No result is mislabelled, mixed with another or written over an input."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bkm_jax
from bkm_jax import BayesianKernelMachine
from bkm_jax.chains.checkpoint import claim
from bkm_jax.cli.main import _with_flags
from bkm_jax.cli.outputs import batch_targets
from bkm_jax.posterior.diagnostics import Summary, warn_of_disagreement

FILES = Path(__file__).parents[1] / "data" / "awkward"
SPLIT = FILES / "split_column.csv"
QUICK = "-q", "--inference", "laplace", "--min-positive", "1", "--kernel-width", "3"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_rows_train_and_test_rows_test(bkm):
    assert "trained on: 20 bags" in bkm("fit", SPLIT, "-o", "m.bkm", *QUICK).out
    for command in ("m.bkm", SPLIT), (SPLIT, *QUICK):
        fields = bkm("evaluate", *command).fields
        assert (fields["method"], fields["bags"]) == ("held out", "20")
    table = pd.read_csv(SPLIT).drop(columns="split").sample(frac=1, random_state=0)
    table.assign(bag=table["bag"] + "-renamed").to_csv("all.csv", index=False)
    method = bkm("evaluate", "m.bkm", "all.csv").fields["method"]
    assert method == "20 of these 40 bags were in training"


@pytest.mark.short_chains
def test_a_model_of_format_1_claims_no_bags_as_held_out(bkm):
    table = pd.read_csv(SPLIT)
    table.assign(label=np.where(table["label"], "car", "empty")).to_csv("cars.csv", index=False)
    method = bkm("evaluate", FILES.parent / "format_1_model.bkm", "cars.csv").fields["method"]
    assert "does not say what it was trained on" in method


def test_a_second_fit_is_kept_out_of_a_checkpoint_until_the_first_is_killed(quick, make_bags):
    code = (
        "from bkm_jax.chains.checkpoint import claim\nwith claim('run'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as first:
        first.stdout.readline()
        for y in make_bags()[1], np.arange(40) % 3:
            with pytest.raises(ValueError, match="Another fit is using the checkpoint run"):
                quick().fit(make_bags()[0], y, checkpoint="run")
        first.kill()
    with claim("run"):
        assert os.listdir("run") == [".lock"]


def test_a_full_disk_is_found_at_the_start(bkm, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    monkeypatch.setattr(BayesianKernelMachine, "fit", None)
    assert "No space left" in bkm("fit", SPLIT, "-o", "m.bkm").err


def test_a_model_that_cannot_be_written_is_kept_elsewhere(bkm, monkeypatch, tmp_path):
    fit = BayesianKernelMachine.fit

    def fit_and_lose_the_folder(*arguments, **options):
        os.rmdir("out")
        return fit(*arguments, **options)

    monkeypatch.setattr(BayesianKernelMachine, "fit", fit_and_lose_the_folder)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = bkm("fit", SPLIT, "-o", "out/m.bkm", *QUICK)
    assert result.code == 1
    assert bkm_jax.load(re.search(r"is in (\S+):", result.err)[1]).n_features_in_ == 2


def test_every_input_of_a_batch_gets_an_output_of_its_own():
    names = [
        "a.jpg",
        "a.png",
        "A.JPG",
        "a.jpg.png",
        "x/a.jpg",
        "n" * 250 + ".png",
        "n" * 249 + ".png",
    ]
    sources = [Path(name) for name in [*names, os.fsdecode(b"caf\xe9.png"), "caf_.png"]]
    for [target] in batch_targets(sources, Path("out"), ["_overlay.png"], []).values():
        target.parent.mkdir(exist_ok=True)
        target.touch(exist_ok=False)
    written = {str(path).encode().lower() for path in Path("out").rglob("*.png")}
    assert len(written) == len(sources)


def test_a_stored_model_gets_a_column_that_is_now_left_out(bkm):
    path = FILES / "bookkeeping.csv"
    table = pd.read_csv(path)
    model = BayesianKernelMachine(inference="laplace", progress_bar=False)
    model.fit(table, "label", bag_ids="bag").save("m.bkm")
    assert (
        "MRN" in model.feature_names_in_ and bkm("predict", "m.bkm", path, "-o", "p.csv").code == 0
    )
    expected = model.predict_proba(table, bag_ids="bag")[:, 1]
    np.testing.assert_allclose(pd.read_csv("p.csv")["probability"], expected)
    with pytest.warns(match="left out"):
        named = bkm_jax.read_bags(path).named_bags()
    np.testing.assert_allclose(model.predict_proba(named)[:, 1], expected)


def test_a_trace_is_not_spelled_as_an_option():
    with pytest.warns(bkm_jax.ConvergenceWarning) as caught:
        summary = Summary({"ess_bulk": 5.0, "r_hat": 2.0}, index=["num_active", "intercept"])
        warn_of_disagreement(summary, (4, 10), True)
    text = _with_flags(str(caught[0].message))
    assert "'num_active'" in text and "--num-active" not in text and "--num-samples=" in text
