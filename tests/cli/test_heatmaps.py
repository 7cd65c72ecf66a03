"""From a folder of slides to scores and heat maps."""

import io
import json
import os
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import bkm_jax
from bkm_jax.plots import plot_heatmap

GRID = np.array(list(np.ndindex(8, 6))) * 256
LESION = (GRID[:, 0] < 512) & (GRID[:, 1] >= 1024)
QUICK = "-q", "--inference", "laplace", "--min-positive", "1", "--kernel-width", "3"


@pytest.fixture
def model(bkm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), ["case_id,slide_id,label"]
    Path("cohort/features_uni").mkdir(parents=True)
    Path("cohort/thumbnails").mkdir()
    for number in range(20):
        with h5py.File(f"cohort/features_uni/s{number}.h5", "w") as file:
            file["features"] = np.float16(
                rng.normal(size=(48, 2)) + 5 * LESION[:, None] * (number % 2)
            )
            file["coords"] = GRID
            file["coords"].attrs.update(level0_width=4096, level0_height=2048)
        Image.new("RGB", (64, 32), "pink").save(f"cohort/thumbnails/s{number}.jpg")
        rows.append(f"p{number // 2},s{number}.svs,{'tumor' if number % 2 else 'normal'}")
    Path("labels.csv").write_text("\n".join(rows))
    assert (
        "positive: tumor" in bkm("fit", "cohort", "--labels", "labels.csv", "-o", "m", *QUICK).out
    )
    return bkm_jax.load("m")


def test_scores_by_patient_and_by_patch(bkm, model):
    fields = bkm("evaluate", "cohort", "--labels", "labels.csv", *QUICK).fields
    assert (
        fields["method"] == "5-fold cross-validation by patient" and fields["roc_auc"] == "1.0000"
    )
    assert len(pd.read_csv(io.StringIO(bkm("predict", "m", "cohort").out))) == 20
    for command in ("predict", "--instances"), ("explain",):
        table = pd.read_csv(io.StringIO(bkm(*command, "m", "cohort/features_uni/s1.h5").out))
        assert table[["x", "y"]].to_numpy().tolist() == GRID.tolist()
        assert table["probability"][LESION].min() > table["probability"][~LESION].max()
    assert "would be lost" in bkm("predict", "m", "cohort", "-o", "cohort/features_uni/s1.h5").err


def test_a_cohort_is_predicted_a_few_slides_at_a_time(bkm, model, monkeypatch):
    slides, read, counts = bkm_jax.read_bags("cohort"), model._read_bags, []
    expected = model.explain(slides), model.predict_proba(slides)
    commands = ("predict",), ("predict", "--instances"), ("explain",)
    tables = [bkm(*command, "m", "cohort").out for command in commands]
    monkeypatch.setattr("bkm_jax.estimator.in_parts._PART_VALUES", 300)
    for command, table in zip(commands, tables, strict=True):
        both = (
            pd.read_csv(io.StringIO(text)) for text in (table, bkm(*command, "m", "cohort").out)
        )
        pd.testing.assert_frame_equal(*both, atol=1e-4)
    monkeypatch.setattr(model, "_read_bags", lambda b, ids: counts.append(len(b)) or read(b, ids))
    pd.testing.assert_frame_equal(model.explain(slides), expected[0], atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(slides), expected[1], atol=1e-5)
    assert (
        list(map(len, model.predict_instance_proba(slides, True))) == [20, 20] and max(counts) <= 4
    )


def test_heatmap(bkm, model):
    slides = "cohort/features_uni/s1.h5", "cohort/features_uni/s2.h5"
    result = bkm("heatmap", "m", *slides, "-o", "maps", "--thumbnail", "cohort/thumbnails")
    assert result.code == 0 and Image.open("maps/s2.png").width > 1000
    tiles = json.loads(Path("maps/s1.geojson").read_text())["features"]
    best = max(tiles, key=lambda tile: tile["properties"]["measurements"]["probability"])
    [ring] = best["geometry"]["coordinates"]
    assert (
        ring[0] in GRID[LESION].tolist()
        and ring[0] == ring[-1]
        and np.ptp(ring, 0).tolist() == [256] * 2
    )
    refused = bkm("heatmap", "m", slides[0], "-o", "maps", "--thumbnail", "maps/s1.png")
    assert "would be lost" in refused.err

    ax = plot_heatmap(model, slides[0], thumbnail="cohort/thumbnails/s1.jpg")
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 4096), (2048, 0))
    assert set(np.argsort(ax.collections[0].get_array())[-4:]) == set(np.flatnonzero(LESION))
    with pytest.raises(ValueError, match="no coordinates"):
        plot_heatmap(model, bkm_jax.Bags([np.zeros((3, 2))]))


def test_a_slide_whose_name_is_not_text(bkm, model):
    os.rename("cohort/features_uni/s1.h5", slide := os.fsdecode(b"cohort/features_uni/$\xe9_$.h5"))
    for command in "predict", "explain":
        assert "\n$\\xe9_$," in bkm(command, "m", "cohort").out
    assert bkm("heatmap", "m", slide, "-o", "maps").code == 0 and len(os.listdir("maps")) == 2


def test_heat_maps_go_past_a_damaged_slide(bkm, model):
    Path("cohort/features_uni/s0.h5").write_bytes(b"not a slide")
    slides = [f"cohort/features_uni/s{number}.h5" for number in (0, 1)]
    result = bkm("heatmap", "m", *slides, "-o", "maps")
    assert result.code == 1 and "Skipped s0.h5" in result.err and "1 of 2 slides" in result.err
    assert sorted(path.name for path in Path("maps").iterdir()) == ["s1.geojson", "s1.png"]
    assert pd.read_csv(io.StringIO(result.out))["positive_share"].tolist() == [
        pytest.approx(LESION.mean(), abs=0.1)
    ]
