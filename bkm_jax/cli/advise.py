"""`bkm explain` and `bkm suggest`, and the reader of suggestions that were filled in."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from bkm_jax import load
from bkm_jax.cli.data import Dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.outputs import check_output, refuse_overwriting
from bkm_jax.cli.predict import read_for_model
from bkm_jax.cli.settings import has_several, has_values, is_recognizer
from bkm_jax.estimator.base import BagModel
from bkm_jax.estimator.far_bags import single_novelty_warning
from bkm_jax.io.atomic import write_csv
from bkm_jax.io.delimited import read_delimited
from bkm_jax.io.labels import instance_labels
from bkm_jax.io.source import MAX_BYTES, open_source

_LABEL_COLUMNS = ("bag", "position", "class", "label")


def run_explain(
    model_path: Path, path: Path, output: Path | None, label: str | None, reading: ReadOptions
) -> None:
    model = _load_bag_model(model_path, output, path, *reading.tables(path))
    data = read_for_model(model, path, reading, read_labels=False)
    refuse_overwriting(filter(None, [output]), data.files)
    arguments = {}
    if label is not None:
        if not has_several(model):
            raise ValueError("--label is for a model of several classes. Drop it.")
        arguments["label"] = {str(name): name for name in model.classes_.tolist()}.get(label, label)

    def explain(part: Dataset) -> pd.DataFrame:
        table = model.explain(part.items, **arguments)
        table = table.rename(columns={"line": "line_kept"})
        table.insert(2, "line", np.concatenate(part.get("lines")))
        return table

    with single_novelty_warning():
        write_csv(output or sys.stdout, map(explain, data.parts()))


def run_suggest(model_path: Path, output: Path | None, count: int) -> None:
    model = _load_bag_model(model_path, output)
    if has_values(model):
        raise ValueError(
            f"{model_path} predicts numbers or risks, and takes no labels of instances."
        )
    write_csv(output or sys.stdout, model.suggest_labels(count))


def read_instance_labels(path: Path, ids: list[str], is_part: bool) -> pd.DataFrame:
    """Read a filled-in table of suggestions. With `is_part`, keep only the rows of bags `ids`."""
    text = open_source(path, None, MAX_BYTES).utf8()
    table = read_delimited(path, text, _LABEL_COLUMNS.__contains__, parse_numbers=False)
    names = ["bag", "position", "class"] if "class" in table.names else ["bag", "position"]
    answers = pd.DataFrame({name: table.text(table.find(name)).to_pylist() for name in names})
    if (labels := instance_labels(table, table.find("label"))) is None:
        raise table.error("no label is filled in. Write 1 or 0 in the column 'label'.")
    # `write_csv` puts an apostrophe before text that a spreadsheet would take for a formula.
    answers = answers.replace(r"^'(?=\s*[-+=@])", "", regex=True).assign(label=labels)
    return answers[answers["bag"].isin(ids)] if is_part else answers


def _load_bag_model(path: Path, output: Path | None, *inputs: Path) -> BagModel:
    """Check that `output` can be written, and load a model of bags."""
    if output:
        check_output(output, path, *inputs)
    model = load(path)
    if is_recognizer(model):
        raise ValueError(f"{path} was fitted on images. Use `bkm localize` to see what it found.")
    return model
