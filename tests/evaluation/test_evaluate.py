"""Cross-validation beside the baselines, its report, and the command for both."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bkm_jax
from bkm_jax import Bags, BayesianKernelMachine, BayesianKernelRegressor, evaluate
from bkm_jax.chains.devices import OneDevice
from bkm_jax.cli.main import main

LAPLACE = {"inference": "laplace", "num_active": 24, "progress_bar": False}
HOSTILE = "<script>document.title='x'</script>$"


def cohort(count=72):
    """Two bags a patient. A ring of instances tells the label, and the bags' means do not."""
    rng, patient = np.random.default_rng(0), np.arange(count) // 2
    features, y = rng.normal(0, 0.5, (count, 10, 2)), patient % 2
    angles = rng.uniform(0, 2 * np.pi, y.sum())
    features[y == 1, :2] += 4 * np.c_[np.cos(angles), np.sin(angles)][:, None] * [[[1], [-1]]]
    return Bags(
        list(features),
        np.array([f"no {HOSTILE}", HOSTILE])[y],
        ids=[f"{HOSTILE}{n}" for n in range(count)],
        groups=patient,
        sites=patient // 2 % 3,
        covariates=pd.DataFrame({HOSTILE: rng.normal(size=count)}),
    )


BAGS = cohort()


@pytest.fixture(scope="module")
def found():
    return evaluate(BayesianKernelMachine(**LAPLACE), BAGS, folds=3, repeats=2)


def test_scores_follow_from_the_predictions_and_groups_stay_whole(found):
    table = found.predictions
    assert table["bag"].tolist() == 2 * BAGS.ids
    assert table.groupby(["repeat", "group"])["fold"].nunique().max() == 1
    assert (table["fold"][:72].to_numpy() != table["fold"][72:].to_numpy()).any()
    aucs = [
        roc_auc_score(t["label"] == HOSTILE, t["probability"]) for _, t in table.groupby("repeat")
    ]
    scores = found.scores.xs("roc_auc", level="metric")
    assert scores["score"]["model"] == pytest.approx(np.mean(aucs))
    assert (found.scores["low"] <= found.scores["high"]).all() and len(scores) == 4
    assert scores["difference_low"]["linear on bag means"] > 0.1
    assert scores["low"]["covariates alone"] < 0.5 < scores["high"]["covariates alone"]
    assert "beats the baseline 'linear on bag means'" in repr(found)
    assert found.by_site["score"]["model", "roc_auc"] > 0.9 and "sites held out" in repr(found)


def test_a_loss_is_said_and_a_given_split_is_used():
    targets = np.array([bag[:, 0].mean() for bag in BAGS])
    splits = np.resize(["train", "train", "test"], 72)
    file = bkm_jax.io.BagFile(BAGS.bags, targets, lines=[None] * 72, splits=splits)
    poor = BayesianKernelRegressor("max", kernel_width=1e-3, **LAPLACE)
    found = evaluate(make_pipeline(bkm_jax.InstanceTransformer(StandardScaler()), poor), file)
    assert found.predictions["bag"].tolist() == list(range(2, 72, 3))
    assert found.findings[0].startswith("The model loses to the baseline 'linear on bag means'")
    assert "<img" in found._repr_html_()


@pytest.mark.parametrize(
    ("labels", "metric"),
    [
        (BAGS.groups % 2 + 2 * (BAGS.groups % 4 == 0), "accuracy"),
        (pd.DataFrame({"a": BAGS.groups % 2, "b": 1 - BAGS.groups % 2}), "mean_roc_auc"),
        (
            pd.Categorical(BAGS.groups % 2 * (1 + BAGS.groups % 4 // 2), ordered=True),
            "quadratic_kappa",
        ),
    ],
)
def test_each_kind_of_label_has_its_metric(labels, metric):
    bags = replace(BAGS, labels=labels, sites=None, covariates=None, _num_classes=0)
    found = evaluate(BayesianKernelMachine(**LAPLACE), bags, folds=2)
    assert found.scores.index[0] == ("model", metric) and found.scores["score"].iloc[0] > 0.35
    assert metric in found._repr_html_()


@pytest.mark.short_chains
def test_the_folds_share_one_compiled_program(monkeypatch):
    shapes, put = set(), OneDevice.put

    def note(self, trees, *rest, **others):
        if hasattr(problem := trees[0], "bag_features"):
            shapes.add((problem.functions.shape, problem.bag_features.shape, problem.mode.shape))
        return put(self, trees, *rest, **others)

    monkeypatch.setattr(OneDevice, "put", note)
    rng = np.random.default_rng(0)
    bags = [rng.normal(size=(size, 3)) for size in rng.integers(2, 15, 80)]
    model = BayesianKernelMachine(num_active=16, num_samples=8, num_warmup=2, progress_bar=False)
    assert len(evaluate(model, bags, np.arange(80) % 2).chains) == 5 and len(shapes) == 1


@pytest.mark.medium
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_opens_in_a_browser_and_text_stays_text(found, tmp_path):
    found.save_report(page := tmp_path / "report.html")
    assert not re.search(r'(src|href)="(?!data:)', page.read_text("utf-8"))
    probe = "<script>onload = () => document.body.id = document.images[0].naturalWidth</script>"
    page.write_text(page.read_text("utf-8") + probe, "utf-8")
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    flags = [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    command = ["chromium", *flags, "--dump-dom", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>Evaluation</title>" in shown and shown.count("<script>") == 1
    assert 'id="1170"' in shown and "&lt;script&gt;document.title='x'&lt;/script&gt;$" in shown


@pytest.mark.short_chains
def test_a_fitted_model_shows_a_card():
    model = BayesianKernelMachine(num_active=16, num_samples=8, num_warmup=2, progress_bar=False)
    assert "polyline" not in model._repr_mimebundle_()["text/html"]
    page = model.fit(BAGS)._repr_mimebundle_()["text/html"]
    assert page.count("<polyline") == 4 and "<script>" not in page and "72 bags" in page
    assert list(model.summary().attrs)[:4] == [
        "data",
        "left-out AUC",
        "left-out log loss",
        "chains",
    ]


@pytest.fixture
def bkm(tmp_path, monkeypatch, capsys):
    """Run the command beside a cohort whose patients with a lesion die sooner."""
    monkeypatch.chdir(tmp_path)
    rng, count = np.random.default_rng(0), 48
    lesion = np.arange(count) % 3
    features = (
        rng.normal(size=(count, 12, 3)) + 3 * (np.arange(12) < 3 * lesion[:, None])[..., None]
    )
    (tmp_path / "slides").mkdir()
    for number, own in enumerate(features):
        with h5py.File(f"slides/P{number:02}_1.h5", "w") as file:
            file["features"], file["coords"] = own, 256 * np.array(list(np.ndindex(4, 3)))
    clinical = pd.DataFrame(
        {
            "patient": [f"P{number:02}" for number in range(count)],
            "months": (60 * rng.exponential(np.exp(-2.0 * lesion))).round(1),
            "vital_status": np.resize(["Dead", "Dead", "Dead", "Alive"], count),
            "censorship": np.resize([0, 0, 0, 1], count),
            "age": ["[Not Available]", *rng.integers(40, 80, count - 1)],
            "sex": np.resize(["male", "Female", "female", "MALE", "male"], count),
            "hospital": np.arange(count) // 12,
            "grade": np.array(["Low", "mid", "HIGH"])[lesion],
        }
    )
    clinical.to_csv("clinical.csv", index=False)
    table = pd.DataFrame(np.concatenate(features), columns=list("uvw"))
    table.join(clinical.loc[table.index // 12].reset_index(drop=True)).to_csv(
        "rows.csv", index=False
    )

    def run(line, code=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == code, err
        return out + err

    return run


SOURCES = [
    "slides --labels clinical.csv",
    "rows.csv --bag-column patient --feature-columns u,v,w",
]
QUICK = "--inference laplace --num-active 24 -q"


@pytest.mark.parametrize("source", SOURCES)
def test_survival_through_the_command(bkm, source):
    times = f"{source} --time-column months --covariates age,sex {QUICK} --event-column"
    assert "does 1 mean" in bkm(f"fit {times} censorship -o model.bkm", code=1)
    shown = bkm(f"fit {times} censorship --event-value 0 -o model.bkm")
    assert "36 events" in shown and "hazard ratio for sex: male against Female" in shown
    bkm(f"predict model.bkm {source} -o risks.csv")
    risks = pd.read_csv("risks.csv")
    assert risks["risk"][2::3].min() > risks["risk"][::3].mean() and (risks.low < risks.high).all()
    bkm(f"explain model.bkm {source} -o why.csv")
    bkm("heatmap model.bkm slides/P01_1.h5 -o maps")
    with open("maps/P01_1.geojson") as file:
        parts = [tile["properties"]["measurements"]["risk"] for tile in json.load(file)["features"]]
    assert np.mean(parts[:3]) > np.mean(parts[3:])
    shown = bkm(f"evaluate {times} vital_status --site hospital --folds 2 --report report.html")
    assert float(re.search(r"^concordance: (.*)", shown, re.M)[1]) > 0.65
    assert "concordance by site, covariates alone" in shown
    with open("report.html", encoding="utf-8") as file:
        assert "Kaplan-Meier" in file.read()


@pytest.mark.parametrize("source", SOURCES)
def test_grades_through_the_command(bkm, source):
    grades = f"{source} --label-column grade"
    assert "lacks the labels" in bkm(f"fit {grades} --order low,mid -o model.bkm", code=1)
    bkm(f"fit {grades} --order low,mid,high {QUICK} -o model.bkm")
    bkm(f"predict model.bkm {source} -o grades.csv")
    table = pd.read_csv("grades.csv")
    assert table.columns[2:5].tolist() == [f"probability_{n}" for n in ("low", "mid", "high")]
    assert np.mean(table["prediction"] == np.resize(["low", "mid", "high"], 48)) > 0.9
    assert "quadratic_kappa: " in bkm(f"evaluate model.bkm {grades} --predictions held.csv")
    assert len(pd.read_csv("held.csv")) == 48
