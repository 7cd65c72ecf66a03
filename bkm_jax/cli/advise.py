"""`bkm explain` and `bkm suggest`, and the labels that come back from the second."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bkm_jax import load
from bkm_jax.cli.data import Dataset
from bkm_jax.cli.options import ReadOptions
from bkm_jax.cli.outputs import check_output, spare_inputs
from bkm_jax.cli.predict import read_for
from bkm_jax.cli.settings import has_several, has_values, is_recognizer
from bkm_jax.estimator.far_bags import one_warning
from bkm_jax.io.atomic import write_csv
from bkm_jax.io.delimited import read_delimited
from bkm_jax.io.labels import instance_labels
from bkm_jax.io.source import MAX_BYTES, open_source

_ANSWER_COLUMNS = ("bag", "position", "class", "label")


def run_explain(
    model_path: Path, path: Path, output: Path | None, label: str | None, reading: ReadOptions
) -> None:
    model = _load(model_path, output, path, *reading.tables(path))
    data, which = read_for(model, path, reading, read_labels=False), {}
    spare_inputs(filter(None, [output]), data.files)
    if label is not None:
        if not has_several(model):
            raise ValueError("--label is for a model of several classes. Drop it.")
        which["label"] = {str(one): one for one in model.classes_.tolist()}.get(label, label)

    def explain(part: Dataset) -> pd.DataFrame:
        table = model.explain(part.items, **which)
        table = table.rename(columns={"line": "line_kept"})
        table.insert(2, "line", np.concatenate(part.get("lines")))
        return table

    with one_warning():
        write_csv(output or sys.stdout, map(explain, data.parts()))


def run_suggest(model_path: Path, output: Path | None, count: int) -> None:
    if has_values(model := _load(model_path, output)):
        raise ValueError(
            f"{model_path} predicts numbers or risks, and takes no labels of instances."
        )
    write_csv(output or sys.stdout, model.suggest_labels(count))


def read_answers(path: Path, ids: list[str], is_part: bool) -> pd.DataFrame:
    """Read a filled-in table of suggestions. If the bags are part of a file, keep only theirs."""
    text = open_source(path, None, MAX_BYTES).utf8()
    table = read_delimited(path, text, _ANSWER_COLUMNS.__contains__, parse_numbers=False)
    names = ["bag", "position", *{"class"} & set(table.names)]
    answers = pd.DataFrame({name: table.text(table.find(name)).to_pylist() for name in names})
    if (labels := instance_labels(table, table.find("label"))) is None:
        raise table.error("no label is filled in. Write 1 or 0 in the column 'label'.")
    # `write_csv` puts an apostrophe before text that a spreadsheet would take for a formula.
    answers = answers.replace(r"^'(?=\s*[-+=@])", "", regex=True).assign(label=labels)
    return answers[answers["bag"].isin(ids)] if is_part else answers


def _load(path: Path, output: Path | None, *inputs: Path) -> Any:
    if output:
        check_output(output, path, *inputs)
    if is_recognizer(model := load(path)):
        raise ValueError(f"{path} was fitted on images. Use `bkm localize` to see what it found.")
    return model
