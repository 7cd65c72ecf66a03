"""Every Python example in the README and the manual runs."""

import doctest
import re
import shlex
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

from bkm_jax.cli.main import main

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
        *("", ".io", ".plots", ".sampler", ".vision"),
        *(".vision.boxes", ".vision.localization", ".vision.metrics", ".vision.plots"),
    ],
)
def test_every_public_name_has_an_example_on_the_api_page(module):
    home = import_module(f"bkm_jax{module}")
    own = [k for k, v in vars(home).items() if getattr(v, "__module__", "") == home.__name__]
    public = {name for name in getattr(home, "__all__", own) if not name.startswith("_")}
    assert public and public <= set(re.findall(r"\w+", "".join(PAGES["api.md"])))


def test_the_commands_for_slides_run(run_examples, capsys):
    run_examples("slides", PAGES["slides.md"][:1])
    page = (ROOT / "docs/slides.md").read_text("utf-8")
    for line in re.search(r"```console\n(.*?)```", page, re.S)[1].splitlines():
        with pytest.raises(SystemExit) as end:
            main(shlex.split(line)[1:])
        assert not end.value.code
    assert "roc_auc: 1.0000" in capsys.readouterr().out
    assert len(pd.read_csv("scores.csv")) == 20 and Path("maps/slide_1.png").exists()


@pytest.mark.parametrize(
    "module",
    [
        *("model.prior", "model.supervision", "io.bag_sequence"),
        *(
            "estimator.machine",
            "estimator.regressor",
            "estimator.survival",
            "estimator.transformer",
            "evaluation.validation",
        ),
    ],
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(import_module(f"bkm_jax.{module}"))
    assert attempted and not failed
