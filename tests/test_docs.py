"""Every Python example in the README and the manual runs."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, run_examples):
    namespace = run_examples(Path(page).stem, PAGES[page])
    if page == "README.md":
        assert namespace["accuracy"] > 0.8


@pytest.mark.parametrize(
    "module",
    [
        *("model.prior", "model.supervision", "io.bag_sequence"),
        *("estimator.machine", "estimator.regressor", "estimator.transformer"),
    ],
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(import_module(f"bkm_jax.{module}"))
    assert attempted and not failed
