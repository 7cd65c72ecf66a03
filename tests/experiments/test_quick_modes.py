"""The experiments run in their quick modes, and their tables show what so little data can."""

from importlib import import_module

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bkm_jax.vision import DinoV2
from bkm_jax.vision.transformer import load_network
from experiments import clinical, instances, labels, photographs, picture, scoreboard, slides
from experiments.benchmarks import gpu_check, mixing
from experiments.runner import Runner


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def require_dinov2():
    try:
        load_network(DinoV2().weights)
    except (ImportError, OSError) as error:
        pytest.skip(f"needs the pretrained weights: {error}")


def table_of(cache, name):
    return pd.read_csv(cache / "quick" / f"{name}.csv", index_col=0)


def ranks_the_points(table):
    scores = table.drop(columns="truth")
    return scores[table["truth"] == 1].min() > scores[table["truth"] == 0].max()


PAPER = {
    "fig3": ranks_the_points,
    "table2": lambda table: table.loc["graz_bikes", "combo"] > 0.7,
    "fig11": lambda table: table["auc"].mean() > 0.5,
    "fig12": lambda table: table.loc["combo"].mean() > table.drop("combo").mean(axis=1),
    "fig16": lambda table: table.groupby("known")["test_auc"].mean().diff().iloc[-1] > 0.05,
    "fig19": lambda table: table.set_index("field").loc["default CRF", "auc"] > 0.7,
    "expansion": lambda table: table.groupby(level=0)["log_delta2"].nunique() == 2,
    "chain_length": lambda table: 0.8 < table.loc[300, "correlation"] < 1,
}
SCOREBOARD = {
    "bags": lambda table: table.loc[table["method"] == "default", "accuracy"] > 0.8,
    "steadiness": lambda table: table["value"].filter(like="correlation") > 0.95,
    "proportions": lambda table: table["instance_accuracy"] > 0.85,
}
LABELS = {
    "tasks": lambda table: (table["score"] > 0.5) & (table["coverage"] > 0.8),
    "suggestions": lambda table: table["suggested"] > table["none"] + 0.1,
    "shares": lambda table: table.loc[0.3] > 0.8,
}


CLINICAL = {
    "cohorts": lambda table: table["model"] > 0.3,
    "coverage": lambda table: table["curves"] > 0.6,
    "shuffled": lambda table: table["covers_a_half"].sum() >= 1,
}


def assert_holds(claim, table):
    assert np.size(claim(table)) and np.all(claim(table)), table.to_string()


@pytest.mark.parametrize("name", CLINICAL)
def test_survival_and_grades(name, cache, data_dir):
    clinical.main([name, "--quick", "--inference", "laplace", "--cache", str(cache)])
    assert_holds(CLINICAL[name], table_of(cache, f"clinical_{name}"))


def test_instance_probabilities(cache, data_dir):
    instances.main(["levels", "shift", "--quick", "--cache", str(cache)])
    assert_holds(
        lambda t: (t["ap"] > 0.87) & (t["brier"] < 0.5), table_of(cache, "instances_levels")
    )
    assert_holds(lambda t: t["log_loss"] < 0.5, table_of(cache, "instances_shift"))


@pytest.mark.parametrize("name", PAPER)
@pytest.mark.short_chains
def test_the_papers_results(name, cache, request):
    if name != "fig3":
        request.getfixturevalue("data_dir")
    import_module(f"experiments.paper.{name}").main(["--quick", "--cache", str(cache)])
    assert_holds(PAPER[name], table_of(cache, name))
    assert (cache / "quick" / f"{name}.png").exists() == name.startswith("fig")


@pytest.mark.parametrize(
    "part", ["bags", "steadiness", pytest.param("proportions", marks=pytest.mark.slow)]
)
def test_the_scoreboard(part, cache, data_dir):
    scoreboard.main([part, "--quick", "--cache", str(cache)])
    assert_holds(SCOREBOARD[part], table_of(cache, f"scoreboard_{part}"))


def test_the_photographs(cache, data_dir):
    require_dinov2()
    photographs.main(["dinov2", "--quick", "--cache", str(cache)])
    scores = ["accuracy", "regions alone", "default CRF", "learned CRF"]
    assert_holds(lambda table: table[scores] > 0.6, table_of(cache, "photographs"))


@pytest.mark.slow
def test_the_readmes_picture_shows_boxes(cache, data_dir):
    require_dinov2()
    picture.main(["--quick", "--cache", str(cache)])
    pixels = np.asarray(Image.open(cache / "quick" / "people.png").convert("RGB"))
    assert (np.abs(pixels - (0, 255, 255)) < 80).all(axis=2).sum() > 500


@pytest.mark.slow
@pytest.mark.parametrize("part", ["rates", "effort", "convergence"])
def test_the_mixing_benchmarks(part, cache, data_dir):
    mixing.main([part, "--quick", "--cache", str(cache)])
    values = pd.read_csv(cache / "quick" / f"mixing_{part}.csv").select_dtypes("number")
    assert np.isfinite(values).all(axis=None) and (values.iloc[:, 0] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("part", LABELS)
def test_other_kinds_of_label(part, cache, data_dir):
    labels.main([part, "--quick", "--cache", str(cache)])
    assert_holds(LABELS[part], table_of(cache, f"labels_{part}"))


@pytest.mark.slow
def test_a_larger_cohort_is_measured(cache, tmp_path, make_bags):
    bags, y, _ = make_bags()
    for number, bag in enumerate(bags):
        with h5py.File(tmp_path / f"s{number}.h5", "w") as file:
            file["features"], file["coords"] = bag, np.arange(16).reshape(8, 2)
    names = {"case_id": np.arange(40) // 2, "slide_id": [f"s{number}" for number in range(40)]}
    pd.DataFrame(names | {"label": y}).to_csv(tmp_path / "labels.csv", index=False)
    slides.main([str(tmp_path), "scale", "--quick", "--cache", str(cache)])
    table = pd.read_csv(cache / "quick" / "slides_scale.csv")
    assert table["slides"].tolist() == [40] * 3 + [80] * 3 and (table["peak_gb"] > 0).all()


@pytest.mark.slow
def test_the_gpu_check_prints_its_table(capsys):
    gpu_check.main(["--bags", "4", "--chains", "4"])
    header, *rows = capsys.readouterr().out.splitlines()[-3:]
    assert "ess_a_second" in header and all(float(row.split()[-1]) > 0 for row in rows)


def test_a_finished_step_is_not_run_again(tmp_path):
    assert Runner(cache=tmp_path).step("a/b", lambda: 1) == 1
    assert Runner(cache=tmp_path).step("a/b", lambda: 2) == 1
    assert Runner(quick=True, cache=tmp_path).step("a/b", lambda: 3) == 3
