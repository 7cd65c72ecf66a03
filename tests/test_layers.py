"""Imports point one way."""

import re
from pathlib import Path

import pytest

LAYERS = [
    *["io", "model", "data", "outcomes", "posterior", "pooled", "sampler", "search"],
    *["storage", "chains", "fit", "estimator", "evaluation", "vision", "cli"],
]
SOURCE = Path(__file__).parents[1] / "bkm_jax"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    text = "".join(path.read_text("utf-8") for path in (SOURCE / layer).rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) bkm_jax\.(\w+)", text, re.M))
    assert layer in imported and not imported & set(LAYERS[LAYERS.index(layer) + 1 :])
