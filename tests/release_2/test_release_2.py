"""What release 2 stored, and the examples that it published. Later changes leave these alone."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import bkm_jax
from bkm_jax.vision import DinoV2
from bkm_jax.vision.transformer import load_network
from tests.release_2.cases import FILES, MODELS, SHORT, make_data, outputs_of, settings_of

SETTINGS = json.loads((FILES / "settings.json").read_text())
OUTPUTS = dict(np.load(FILES / "outputs.npz"))
PAGES = sorted(Path(__file__).parent.glob("pages/*.txt"))


def assert_settings(model, name):
    found, stored = settings_of(model), dict(SETTINGS[name])
    assert stored.pop("summary").items() <= found.pop("summary").items()
    # A NumPy scalar is stored as a plain number.
    assert found == {key: re.sub(r"np\.float64\((.*?)\)", r"\1", v) for key, v in stored.items()}


def assert_outputs(model, name, new):
    for key, found in outputs_of(model, new).items():
        np.testing.assert_allclose(found, OUTPUTS[f"{name}.{key}"], atol=2e-4, err_msg=key)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.short_chains
def test_a_model_gives_what_it_gave(name, saved_again, tmp_path):
    model = bkm_jax.load(FILES / f"{name}.bkm")
    if saved_again:
        model.save(tmp_path / "again.bkm")
        model = bkm_jax.load(tmp_path / "again.bkm")
    assert_outputs(model, name, make_data(MODELS[name][0])[2])
    assert_settings(model, name)


@pytest.mark.parametrize("name", ["sift", "dinov2"])
def test_a_recognizer_gives_what_it_gave(name):
    if name == "dinov2":
        try:
            load_network(DinoV2().weights)
        except (ImportError, OSError) as error:
            pytest.skip(f"needs the pretrained weights: {error}")
    recognizer, scenes = bkm_jax.load(FILES / f"{name}.bkm"), list(OUTPUTS["scenes"])
    # OpenCV's rounding, and so a few regions, differ between processors.
    np.testing.assert_allclose(
        recognizer.predict_proba(scenes), OUTPUTS[f"{name}.proba"], atol=0.03
    )
    regions = recognizer.predict_regions(scenes[:1])[0][1]
    assert regions.mean() == pytest.approx(OUTPUTS[f"{name}.regions"].mean(), abs=0.01)
    assert np.abs(recognizer.localize(scenes[0])[::5, ::5] - OUTPUTS[f"{name}.map"]).mean() < 0.02


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint_in_warmup"])
@pytest.mark.short_chains
def test_a_checkpoint_goes_on_with_the_model_that_it_holds(name, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    bags, labels, new = make_data("binary")
    model = bkm_jax.BayesianKernelMachine(**SHORT | {"num_samples": 48})
    model.fit(bags, **labels, checkpoint=folder)
    assert_settings(model, name)
    held = OUTPUTS.get(f"{name}.held", np.zeros((2, 0)))
    assert model.posterior_["delta2"].shape == (2, 48)
    np.testing.assert_allclose(model.posterior_["delta2"][:, : held.shape[1]], held)
    assert np.abs(model.predict_proba(new) - OUTPUTS[f"{name}.proba"]).mean() < 0.02


@pytest.mark.short_chains
def test_a_checkpoint_of_several_classes_goes_on_to_the_classes_not_begun(tmp_path):
    folder = shutil.copytree(FILES / (name := "checkpoint_of_classes"), tmp_path / name)
    bags, labels, new = make_data("classes")
    model = bkm_jax.BayesianKernelMachine(**SHORT | {"num_samples": 48})
    model.fit(bags, **labels, checkpoint=folder)
    assert_settings(model, name)
    held = OUTPUTS[f"{name}.held"]
    np.testing.assert_allclose(model.estimators_[0].posterior_["delta2"][:, : held.shape[1]], held)
    assert all(one.posterior_["delta2"].shape == (2, 48) for one in model.estimators_)
    assert np.mean(model.predict_proba(new).argmax(1) == OUTPUTS[f"{name}.proba"].argmax(1)) > 0.9


@pytest.mark.short_chains
def test_a_checkpoint_of_a_regressor_gives_the_model_that_it_holds(tmp_path):
    folder = shutil.copytree(FILES / (name := "checkpoint_of_regressor"), tmp_path / name)
    bags, labels, new = make_data("number")
    model = bkm_jax.BayesianKernelRegressor(**SHORT | {"num_samples": 48})
    with pytest.warns(UserWarning, match="cannot be extended"):
        model.fit(bags, **labels, checkpoint=folder)
    np.testing.assert_allclose(model.posterior_["delta2"], OUTPUTS[f"{name}.held"])
    assert_outputs(model, f"{name}.interrupted", new)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.short_chains
@pytest.mark.medium
def test_the_examples_run(page, run_examples):
    namespace = run_examples(page.stem, page.read_text("utf-8").split("# ---\n"))
    assert namespace.get("accuracy", 1) > 0.8
