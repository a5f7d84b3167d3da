"""The notebooks run, and are stored small and with their pictures."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:`torch.jit.script")  # as in pyproject.toml
    stored = nbformat.read(path, as_version=4)
    fresh = NotebookClient(nbformat.read(path, as_version=4), timeout=600).execute()
    assert path.stat().st_size < 200_000
    for notebook in (stored, fresh):
        assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
        assert not [output.text for output in outputs(notebook) if output.get("name") == "stderr"]
