"""The notebooks run from top to bottom, and are saved with their pictures."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def count_pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    saved = count_pictures(notebook)
    assert '"stderr"' not in path.read_text("utf-8"), "a warning was saved, with its local path"
    assert not any("execution" in cell.metadata for cell in notebook.cells), "timestamps were saved"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_pictures(notebook) == saved > 0
