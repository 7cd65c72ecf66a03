"""The `bkm` command on bag files."""

import io
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bkm_jax
from bkm_jax.chains.run import Run
from bkm_jax.cli.settings import from_authors_file

pytestmark = pytest.mark.short_chains

QUICK = shlex.split(
    "-q --min-positive 1 --kernel-width 3 --no-standardize --num-active 16 --num-chains 2 "
    "--num-warmup 30 --num-samples 64"
)


@pytest.fixture
def table(make_bags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bags, y, truth = make_bags()
    ids = ["=1+1", "007", *(f"photo{n}.jpg" for n in range(38))]
    frame = pd.DataFrame(np.concatenate(bags), columns=["u", "v"]).assign(
        bag=np.repeat(ids, 8),
        label=np.repeat(np.where(y, "car", "road"), 8),
        instance_label=np.concatenate(truth).astype(int),
    )
    frame.to_csv("bags.csv", index=False)
    return frame


@pytest.fixture
def model(bkm, table):
    result = bkm("fit", "bags.csv", "-o", "model.bkm", "--pos-label", "car", *QUICK)
    assert result.code == 0 and "r_hat" in result.out and "Saved" in result.err
    return bkm_jax.load("model.bkm")


def test_help_loads_nothing_heavy():
    code = (
        "import sys; from bkm_jax.cli.main import main\n"
        "try: main(['fit', '--help'])\n"
        "except SystemExit: print({'jax', 'numpy', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "--checkpoint" in out and out.endswith("set()\n")


def test_predict(bkm, table, model):
    table[["v", "bag", "u"]].to_csv("new.csv", sep=";", decimal=",", index=False)
    assert bkm("predict", "model.bkm", "new.csv", "-o", "out/bags.csv").code == 0
    written = pd.read_csv("out/bags.csv", dtype={"bag": str})
    assert written["bag"][:2].tolist() == ["'=1+1", "007"]
    expected = model.predict_proba(table, bag_ids="bag")[:, 0]
    np.testing.assert_allclose(written["probability"], expected, atol=1e-6)
    assert written["prediction"].tolist() == model.predict(table, bag_ids="bag").tolist()

    instances = pd.read_csv(io.StringIO(bkm("predict", "model.bkm", "new.csv", "--instances").out))
    assert instances["line"].tolist() == list(range(2, 322))
    assert np.mean((instances["probability"] > 0.5) == table["instance_label"]) > 0.95


def test_evaluate_and_summary(bkm, table, model):
    held_out = bkm("evaluate", "model.bkm", "bags.csv").fields
    assert float(held_out["accuracy"]) > 0.9 and float(held_out["instance_roc_auc"]) > 0.99
    table.assign(patient=np.arange(320) // 32).to_csv("groups.csv", index=False)
    crossed = bkm(
        "evaluate", "model.bkm", "groups.csv", "--group", "patient", "--folds", "10", "-q"
    )
    assert crossed.fields["method"] == "10-fold cross-validation by patient"
    assert crossed.fields["bags"] == "40" and float(crossed.fields["accuracy"]) > 0.9
    assert "classes: car, road (positive: car)" in bkm("summary", "model.bkm").out


def test_ctrl_c_saves_the_draws_so_far_and_the_checkpoint_finishes(bkm, model, monkeypatch):
    command = (
        "fit",
        "bags.csv",
        "-o",
        "model.bkm",
        "--pos-label",
        "car",
        "--checkpoint",
        "ck",
        *QUICK,
    )
    advance = Run.advance

    def interrupted(run, schedule):
        for done in advance(run, schedule):
            if run.num_done > 64:
                signal.raise_signal(signal.SIGINT)
            yield done

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "advance", interrupted)
        result = bkm(*command)
    assert result.code == 130 and "model.bkm.partial" in result.err
    assert bkm_jax.load("model.bkm.partial").posterior_["delta2"].shape == (2, 32)
    assert bkm(*command).code == 0
    np.testing.assert_equal(bkm_jax.load("model.bkm").posterior_, model.posterior_)


def test_laplace_with_ranks_and_a_threshold(bkm, table):
    options = "--inference", "laplace", "--rank", "--threshold", "0.1", "--pos-label", "car"
    result = bkm("fit", "bags.csv", "-o", "model.bkm", *options)
    assert result.code == 0 and "left-out AUC" in result.out and "Sampling" not in result.err
    model = bkm_jax.load("model.bkm")
    assert (model.standardize_, model.supervision_) == ("rank", bkm_jax.NoisyThreshold(0.1))
    assert "accuracy: 1.0" in bkm("evaluate", "model.bkm", "bags.csv").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit bags.csv -o m.bkm --inference vi", "'gibbs', 'laplace'"),
        ("fit bags.csv -o m.bkm --threshold 15", "--threshold must be a share"),
        ("fit bags.csv -o m.bkm --threshold 0.2 --min-positive 2", "neither with --threshold"),
        ("fit bags.csv -o m.bkm --rank --standardize", "not both"),
        ("fit bags.csv -o m.bkm", "Set --pos-label='car'"),
        ("fit bags.csv -o bags.csv", "would be lost"),
        ("fit bags.csv -o .", "is a folder"),
        ("fit bags.csv -o bags.csv/m.bkm", "bags.csv"),
        ("fit none.csv -o m.bkm", "does not exist"),
        ("fit bags.csv -o m.bkm --label-column kind", "'kind'"),
        (
            "fit bags.csv -o m.bkm --pos-label car --min-positive 9",
            "bag '007' for 9.*--min-positive",
        ),
        ("fit bags.csv -o m.bkm --min-positive 1 --fraction 0.3", "not both"),
        ("fit bags.csv -o m.bkm --kernel-width wide", "--kernel-width must be"),
        ("fit bags.csv -o m.bkm --num-chains 0", "--num-chains must be"),
        ("fit bags.csv -o m.bkm --features log", "need images"),
        ("predict bags.csv bags.csv", "not a file saved by bkm_jax"),
        ("predict model.bkm .", "holds several bags"),
        ("localize model.bkm bags.csv -o out", "fitted on bags"),
        ("evaluate model.bkm bags.csv --num-chains 2", "fitted already"),
        ("evaluate bags.csv --folds 50 --pos-label car", "too few bags"),
    ],
)
def test_a_mistake_gets_one_message(bkm, model, command, message):
    result = bkm(*command.split())
    assert result.code != 0 and result.out == "" and result.err.count("Error:") == 1
    assert re.search(message, result.err)


def test_the_authors_parameter_file(tmp_path):
    path = tmp_path / "params"
    path.write_text("Cars\nns: 1000\nlambda: 0.02\na: 1\nb: 50\nepsilon: 0.1\nnc1: 30\nnc2: 0\n")
    model = from_authors_file(path)
    assert (model.kernel_width, model.num_samples, model.standardize) == (50, 1000, True)
    assert model.supervision == bkm_jax.Constraints(30, 0) and model.num_active is None
    assert model.prior == bkm_jax.Prior(a=1, b=50, mu=0.01, nu=0.01, epsilon=0.1)
