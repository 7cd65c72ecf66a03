"""The `bkm` command on classes, labels and numbers, and its explanations and suggestions."""

import io
import shlex

import numpy as np
import pandas as pd
import pytest

import bkm_jax

FIT = shlex.split("-q --inference laplace --kernel-width 3 --no-standardize --pooling max")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, codes = np.random.default_rng(0), np.arange(45) % 3
    points = rng.normal(size=(45, 4, 2)) * 0.6
    points[:, 0] += np.array([[4, 0], [0, 4], [-4, 0]])[codes]
    by_bag = pd.DataFrame({"bag": [f"-{n}a" for n in range(45)], "top": points[..., 1].max(axis=1)})
    by_bag = by_bag.assign(kind=np.array(["ant", "bee", "cat"])[codes], w=1.0 * (by_bag.index > 0))
    by_bag = by_bag.assign(east=1 * (codes == 0), flat=1 * (codes != 1))
    frame = by_bag.loc[by_bag.index.repeat(4)].reset_index(drop=True)
    frame[["u", "v"]], frame["atom"] = points.reshape(-1, 2), rng.choice(["C", "N"], 180)
    frame.loc[5, "u"] = np.nan
    frame.to_csv("bags.csv", index=False)
    return frame


@pytest.fixture
def run(bkm):
    def run(line, *more):
        result = bkm(*line.split(), *more)
        assert result.code == 0, result.err
        return result

    return run


def csv(result):
    return pd.read_csv(io.StringIO(result.out))


@pytest.mark.parametrize(
    ("flags", "columns", "score"),
    [
        ("--label-column kind", "prediction probability_ant probability_bee", "accuracy"),
        ("--label-columns east,flat", "prediction_flat probability_east", "mean_roc_auc"),
        ("--target-column top", "prediction std low high", "r2"),
    ],
)
def test_each_kind_goes_through_every_command(run, flags, columns, score):
    read = f"bags.csv --feature-columns u,v {flags}"
    run(f"fit {read} -o model.bkm --categorical-columns atom --weight-column w", *FIT)
    assert bkm_jax.load("model.bkm").feature_names_in_.tolist() == ["u", "v", "atom"]
    assert set(csv(run("predict model.bkm bags.csv"))) >= {"bag", *columns.split()}
    assert csv(run("predict model.bkm bags.csv --instances"))["line"].tolist() == [*range(2, 182)]
    table = csv(run("explain model.bkm bags.csv"))
    assert table["line"].tolist() == [*range(2, 182)] and "'-0a" not in set(table["prototype_bag"])
    assert float(run(f"evaluate model.bkm {read}").fields[score]) > 0.9
    assert float(run(f"evaluate {read} --folds 2", *FIT).fields[score]) > 0.85
    assert "left-out" in run("summary model.bkm").out


def test_suggestions_come_back_as_labels(run, bkm):
    fit = "fit bags.csv -o model.bkm --feature-columns u,v --label-column flat"
    run(f"{fit} --class-weight balanced", *FIT)
    run("suggest model.bkm -n 5 -o ask.csv")
    assert "no label is filled in" in bkm(*fit.split(), "--instance-labels", "ask.csv").err
    (asked := pd.read_csv("ask.csv").assign(label=1)).to_csv("ask.csv", index=False)
    run(f"{fit} --instance-labels ask.csv", *FIT)
    found = np.array(bkm_jax.load("model.bkm").instance_proba_)
    assert found[asked["bag"].str[2:-1].astype(int), asked["position"]] == pytest.approx([1] * 5)


def test_options_for_the_other_kind_are_refused(bkm):
    fit = "fit", "bags.csv", "-o", "model.bkm", "--feature-columns", "u,v"
    assert "is for classes" in bkm(*fit, "--target-column", "top", "--min-positive", 2).err
    assert "--target-column" in bkm(*fit, "--label-column", "east", "--noise", 2).err
    assert "--target-column" in bkm(*fit, "--label-column", "top").err
