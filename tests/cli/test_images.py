"""The `bkm` command on photographs, and the saved recognizer."""

import io
import json
import os
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage import data

import bkm_jax
from bkm_jax.cli import demo
from bkm_jax.cli.data import Dataset
from bkm_jax.cli.demo import compose_scenes
from bkm_jax.cli.main import main
from bkm_jax.cli.options import ModelOptions
from bkm_jax.cli.settings import new_model
from bkm_jax.io import DataFileError
from bkm_jax.vision import ObjectRecognizer

pytestmark = pytest.mark.short_chains

DATA = Path(__file__).parents[1] / "data"
QUICK = shlex.split(
    "-q --features log --num-active 16 --num-chains 1 --num-warmup 20 --num-samples 20"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Scenes in one subfolder a class, a table of them, and a model fitted on the subfolders."""
    root, rows = tmp_path_factory.mktemp("scenes"), []
    for index, (scene, label, mask) in enumerate(
        zip(*compose_scenes(20, range(60), 0), strict=True)
    ):
        name = f"photos/{'face' if label else 'no_face'}/bild_ä{index // 2}.PNG"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene).save(root / name)
        Image.fromarray(mask).save(root / f"mask{index}.png")
        rows.append(
            (
                name,
                "face" if label else "no_face",
                "train" if index < 16 else "test",
                f"mask{index}.png",
            )
        )
    (root / "photos" / ".DS_Store").write_bytes(b"\0")
    pd.DataFrame(rows, columns=["image", "label", "split", "mask"]).to_csv(
        root / "list.csv", index=False
    )
    with pytest.raises(SystemExit) as stop:
        main(["fit", str(root / "photos"), "-o", str(root / "model.bkm"), *QUICK])
    assert not stop.value.code
    return root


def test_predict_and_evaluate(bkm, folder):
    table = pd.read_csv(io.StringIO(bkm("predict", folder / "model.bkm", folder / "photos").out))
    assert np.mean(table["image"].str.split("/").str[0] == table["prediction"]) > 0.8
    regions = bkm(
        "predict", folder / "model.bkm", folder / "photos" / table["image"][0], "--instances"
    )
    assert regions.out.startswith("image,x,y,radius,probability\n") and regions.out.count("\n") > 20
    assert bkm("evaluate", folder / "model.bkm", folder / "photos").fields["images"] == "20"


def test_a_table_trains_on_its_train_rows_and_on_masks_only_if_asked(bkm, folder, monkeypatch):
    calls, fitted = [], bkm_jax.load(folder / "model.bkm")

    def record(recognizer, images, labels, masks=None, **_):
        calls.append((len(images), np.sum(labels == "face"), masks and masks[3].name))
        vars(recognizer).update(vars(fitted))

    monkeypatch.setattr(ObjectRecognizer, "fit", record)
    for extra in [], ["--use-masks"]:
        assert bkm("fit", folder / "list.csv", "-o", folder / "other.bkm", *extra).code == 0
    assert calls == [(16, 8, None), (16, 8, "mask3.png")]
    assert bkm("evaluate", folder / "model.bkm", folder / "list.csv").fields["images"] == "4"


def test_localize_goes_past_a_corrupt_file(bkm, folder, tmp_path):
    broken = folder / "broken.jpg"
    broken.write_bytes(b"not a photograph")
    images = [folder / "photos" / name / "bild_ä0.PNG" for name in ("face", "no_face")]
    result = bkm(
        "localize", folder / "model.bkm", broken, *images, "-o", tmp_path, "--threshold", 0.3
    )
    assert result.code == 1 and "broken.jpg" in result.err
    rows = pd.read_csv(io.StringIO(result.out))
    assert len(set(rows["mask"])) == 2 and Image.open(rows["overlay"][0]).size == (200, 150)
    expected = bkm_jax.load(folder / "model.bkm").localize(images[0]) >= 0.3
    np.testing.assert_array_equal(np.asarray(Image.open(rows["mask"][0])) == 255, expected)


def test_localize_writes_the_boxes_as_csv_and_coco(bkm, folder, tmp_path):
    images = [folder / "photos/face/bild_ä0.PNG", tmp_path / "blank.png"]
    Image.new("RGB", (90, 60), "red").save(images[1])
    result = bkm("localize", folder / "model.bkm", *images, "-o", tmp_path, "--threshold", 0.3)
    expected = bkm_jax.load(folder / "model.bkm").detect(images[0], 0.3)
    assert len(expected) and pd.read_csv(io.StringIO(result.out))["boxes"].tolist() == [
        len(expected),
        0,
    ]
    table = pd.read_csv(tmp_path / "boxes.csv")
    assert set(table["image"]) == {str(images[0])} and set(table["class"]) == {"face"}
    np.testing.assert_allclose(table[["x0", "y0", "x1", "y1", "score"]], expected, atol=1e-4)
    assert Image.open(next(tmp_path.rglob("blank_overlay.png"))).getcolors() == [
        (5400, (255, 0, 0))
    ]

    coco = pytest.importorskip("pycocotools.coco").COCO(tmp_path / "boxes.json")
    assert [(one["width"], one["height"]) for one in coco.loadImgs([1, 2])] == [
        (200, 150),
        (90, 60),
    ]
    found = coco.loadAnns(coco.getAnnIds(imgIds=1, catIds=coco.getCatIds(["face"])))
    sides = expected[:, 2:4] - expected[:, :2]
    assert [one["bbox"] for one in found] == np.hstack([expected[:, :2], sides]).tolist()
    assert len(coco.loadRes(str(tmp_path / "results.json")).anns) == len(expected)

    truth = {
        "info": {},
        "images": [
            {"id": 70 + at, "file_name": f"val/{one.name}"} for at, one in enumerate(images)
        ],
        "categories": [{"id": 4, "name": "car"}, {"id": 9, "name": "Face"}],
        "annotations": [],
    }
    (path := tmp_path / "truth.json").write_text(json.dumps(truth))
    bkm("localize", folder / "model.bkm", *images, "-o", tmp_path, "--ground-truth", path)
    results = type(coco)(path).loadRes(str(tmp_path / "results.json")).anns.values()
    assert {(one["image_id"], one["category_id"]) for one in results} == {(70, 9)}
    path.write_text(json.dumps(truth | {"images": truth["images"][:1]}))
    refused = bkm("localize", folder / "model.bkm", *images, "-o", tmp_path, "--ground-truth", path)
    assert "no one image here is 'blank.png'" in refused.err


def test_a_table_named_like_the_boxes_is_not_replaced(bkm, folder, tmp_path):
    (tmp_path / "boxes.csv").write_text(text := f"image\n{folder}/photos/face/bild_ä0.PNG", "utf-8")
    result = bkm("localize", folder / "model.bkm", tmp_path / "boxes.csv", "-o", tmp_path)
    assert "would be lost" in result.err and (tmp_path / "boxes.csv").read_text("utf-8") == text


def test_a_subfolder_a_class_gives_a_map_a_class(bkm, tmp_path):
    rng, textures = np.random.default_rng(0), {"=a": "brick", "_a": "grass", "text": "text"}
    for name, texture in textures.items():
        (tmp_path / "in" / name).mkdir(parents=True)
        for index, (top, left) in enumerate(rng.integers(90, size=(5, 2))):
            crop = getattr(data, texture)()[top : top + 80, left : left + 100]
            Image.fromarray(crop).save(tmp_path / "in" / name / f"{index}.png")
    model, quick = tmp_path / "model.bkm", ["--features", "log", "--inference", "laplace", "-q"]
    assert bkm("fit", tmp_path / "in", "-o", model, *quick).out.startswith("classes: =a, _a, text")
    scores = bkm("evaluate", model, tmp_path / "in").fields
    assert scores["images"] == "15" and float(scores["accuracy"]) > 0.9
    assert bkm("predict", model, tmp_path / "in").out.startswith("image,prediction,probability_=a")
    assert "probability_text" in bkm("predict", model, tmp_path / "in/text", "--instances").out

    result = bkm("localize", model, tmp_path / "in/text/0.png", "-o", tmp_path / "out")
    rows = pd.read_csv(io.StringIO(result.out))
    assert [Path(one).parent.name for one in rows["mask"]] == ["_a", "_a-2", "text"]
    assert rows["class"].tolist() == ["'=a", "_a", "text"] and rows["object_share"].argmax() == 2


def test_a_recognizer_is_the_same_after_saving(folder, tmp_path):
    scenes = compose_scenes(20, range(60), 0)
    like = bkm_jax.load(folder / "model.bkm")
    recognizer = ObjectRecognizer(**like.get_params(deep=False)).fit(*scenes[:2])
    recognizer.save(tmp_path / "saved")
    loaded = bkm_jax.load(tmp_path / "saved")
    np.testing.assert_array_equal(
        loaded.predict_proba(scenes[0]), recognizer.predict_proba(scenes[0])
    )
    np.testing.assert_array_equal(loaded.localize(scenes[0][0]), recognizer.localize(scenes[0][0]))
    np.testing.assert_equal(loaded.regions_, recognizer.regions_)


def test_an_own_extractor_is_passed_again(folder, tmp_path):
    recognizer = bkm_jax.load(folder / "model.bkm")

    class Own:
        extract = recognizer.features_.extract

    recognizer.features, recognizer.features_ = Own(), Own()
    recognizer.save(tmp_path / "saved")
    with pytest.raises(DataFileError, match="features=..."):
        bkm_jax.load(tmp_path / "saved")
    assert isinstance(bkm_jax.load(tmp_path / "saved", features=Own()).features_, Own)


def test_format_1_still_opens():
    recognizer = bkm_jax.load(DATA / "format_1_recognizer.bkm")
    expected = json.loads((DATA / "format_1_expected.json").read_text())["recognizer"]
    scenes = [np.asarray(Image.open(DATA / name)) for name in expected["images"]]
    np.testing.assert_allclose(recognizer.predict_proba(scenes), expected["proba"], atol=0.03)
    assert recognizer.localize(scenes[0]).shape == scenes[0].shape


def test_demo(bkm, tmp_path, monkeypatch):
    """With half as many scenes, and still no face in both sets."""
    monkeypatch.setattr(
        demo, "compose_scenes", lambda count, faces, seed: compose_scenes(count // 2, faces, seed)
    )
    result = bkm("demo", "-o", tmp_path / "demo.png")
    assert float(result.out.split("Held-out accuracy: ")[1].split()[0]) > 0.8
    assert Image.open(tmp_path / "demo.png").width > 800


def test_no_output_lands_on_a_listed_image_or_mask(bkm, folder, tmp_path):
    image, mask = tmp_path / "street.png", tmp_path / "street_mask.png"
    image.write_bytes((folder / "photos/face/bild_ä0.PNG").read_bytes())
    mask.write_bytes(kept := (folder / "mask1.png").read_bytes())
    (table := tmp_path / "list.csv").write_text("image,label,mask\nstreet.png,face,street_mask.png")
    for command, output in ("localize", tmp_path), ("predict", mask), ("predict", image):
        result = bkm(command, folder / "model.bkm", table, "-o", output)
        assert result.code == 1 and "would be lost" in result.err
    assert mask.read_bytes() == kept and len(list(tmp_path.iterdir())) == 3


def test_a_batch_of_awkward_names_is_localized(bkm, folder, tmp_path):
    names = "a.png", "a.PNG.png", "x/a.png", os.fsdecode(b"caf\xe9.png"), "n" * 250 + ".png"
    (tmp_path / "in/x").mkdir(parents=True)
    for name in names:
        (tmp_path / "in" / name).write_bytes((folder / "photos/face/bild_ä0.PNG").read_bytes())
    result = bkm("localize", folder / "model.bkm", tmp_path / "in", "-o", tmp_path / "out")
    assert result.code == 0 and len(list((tmp_path / "out").rglob("*_mask.png"))) == len(names)
    assert bkm("predict", folder / "model.bkm", tmp_path / "in").out.count("\n") == 1 + len(names)


def test_a_share_alone_is_held_as_loosely_as_suits_the_features():
    images = Dataset(Path("photos"), True, [], [])
    model = new_model(images, ModelOptions(features="dinov2", fraction=0.4)).model
    assert model.supervision == bkm_jax.GroupStatistics(fraction=0.4)


def test_training_boxes_make_all_else_background(bkm, folder, tmp_path):
    table, model = tmp_path / "drawn.csv", tmp_path / "boxed.bkm"
    table.write_text("image;x0;y0;x1;y1\nface\\bild_ä0.PNG;0;0;100;150\n", "utf-8")
    settings = "-q", "--features", "log", "--inference", "laplace", "--boxes", table, "-o", model
    bkm("fit", folder / "photos", *settings)
    recognizer = bkm_jax.load(model)
    is_outside, probabilities = recognizer.regions_[0].x > 101, recognizer.instance_proba_[0]
    assert is_outside.any() and not probabilities[is_outside].any() and probabilities.any()
    table.write_text("image,x0,y0,x1,y1\nbild_ä0.PNG,0,0,100,150\n", "utf-8")
    assert "Put its folder before the name" in bkm("fit", folder / "photos", *settings).err
