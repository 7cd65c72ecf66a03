"""What release 1 stored. Later changes leave these alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bkm_jax
from bkm_jax.vision import DinoV2
from bkm_jax.vision.transformer import load_network

FILES = Path(__file__).with_name("files")
SETTINGS = json.loads((FILES / "settings.json").read_text())
OUTPUTS = dict(np.load(FILES / "outputs.npz"))
MODELS = [name for name in SETTINGS if not name.startswith("checkpoint")]


def assert_settings(model, name):
    for key, value in SETTINGS[name].items():
        # A checkpoint does not hold its prior, which is worked out again, in float32.
        if key != "summary" and not (key == "prior_" and name.startswith("checkpoint")):
            assert repr(getattr(model, key)) == value
    assert model.summary().attrs["prior"] == SETTINGS[name]["summary"]["prior"]
    np.testing.assert_allclose(model.kernel_width_, OUTPUTS[f"{name}.kernel_width_"])


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.short_chains
def test_a_model_gives_what_it_gave(name, saved_again, tmp_path):
    model, new = bkm_jax.load(FILES / f"{name}.bkm"), OUTPUTS["new"]
    if saved_again:
        model.save(tmp_path / "again.bkm")
        model = bkm_jax.load(tmp_path / "again.bkm")
    mean, spread = model.predict_instance_proba(new, return_std=True)
    for key, found in {
        "proba": model.predict_proba(new),
        "instances": mean,
        "spreads": spread,
        "interval": model.predict_interval(new),
        "share": model.predict_interval(new, of="share"),
        "instance_proba_": model.instance_proba_,
        "inclusion_proba_": model.inclusion_proba_,
        "delta2": model.posterior_["delta2"],
    }.items():
        np.testing.assert_allclose(found, OUTPUTS[f"{name}.{key}"], atol=1e-4, err_msg=key)
    assert_settings(model, name)
    assert SETTINGS[name]["summary"].items() <= model.summary().attrs.items()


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
    assert len(recognizer.regions_) == len(recognizer.instance_proba_) == 12


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint_in_warmup"])
@pytest.mark.short_chains
def test_a_checkpoint_resumes_with_its_settings_and_draws(name, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    model = bkm_jax.BayesianKernelMachine(num_active=12, num_chains=2, num_warmup=40)
    held = OUTPUTS.get(f"{name}.held", np.zeros((2, 0)))
    for count in 48, 60:
        model.set_params(num_samples=count).fit(OUTPUTS["bags"], OUTPUTS["y"], checkpoint=folder)
        assert_settings(model, name)
        assert model.posterior_["delta2"].shape == (2, count)
        np.testing.assert_allclose(model.posterior_["delta2"][:, : held.shape[1]], held)
        held = model.posterior_["delta2"]
    assert np.abs(model.predict_proba(OUTPUTS["new"]) - OUTPUTS[f"{name}.proba"]).mean() < 0.05
