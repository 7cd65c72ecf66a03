"""Every Python example in the README and the manual runs."""

import doctest
import re
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image

from bkm_jax.cli.demo import compose_scenes
from bkm_jax.vision import default_model
from bkm_jax.vision.sift_features import DETECTORS

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S))
}


def make_photos(monkeypatch):
    """Write the README's folder, and shorten its fit to one that the command's tests compile."""
    for index, (scene, label, _) in enumerate(zip(*compose_scenes(20, range(60), 0), strict=True)):
        folder = Path("photos", "car" if label else "no_car")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene).save(folder / f"{index}.png")
    Image.fromarray(scene).save("street.jpg")
    short = partial(default_model, num_active=16, num_chains=1, num_warmup=20, num_samples=20)
    monkeypatch.setattr("bkm_jax.vision.recognizer.default_model", short)
    monkeypatch.setitem(DETECTORS, "combo", DETECTORS["log"])


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "README.md":
        make_photos(monkeypatch)
    namespace = {"__name__": "__main__"}
    for block in PAGES[page]:
        exec(compile(block, page, "exec", dont_inherit=True), namespace)
    if page == "README.md":
        assert namespace["accuracy"] > 0.8


@pytest.mark.parametrize("module", ["model.prior", "model.supervision", "estimator.machine"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(import_module(f"bkm_jax.{module}"))
    assert attempted and not failed
