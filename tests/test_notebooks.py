"""The notebooks run, and are stored small and with their pictures."""

import os
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# It forgets all names, the default dtype, and which warnings have been shown.
AFRESH = """
import gc, torch, warnings
torch.set_default_dtype(torch.float32)
warnings.simplefilter("default", UserWarning)
gc.freeze()  # or the reset would walk all that is imported
%reset -f
"""


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.fixture(scope="module")
def kernel():
    """One for all, since starting it takes longer than most notebooks do."""
    environment = {name: x for name, x in os.environ.items() if name != "MPLBACKEND"}
    environment["PYTHONWARNINGS"] = "ignore:`torch.jit.script"  # as in pyproject.toml
    manager = KernelManager()
    manager.start_kernel(env=environment)
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, kernel):
    stored, fresh = (nbformat.read(path, as_version=4) for _ in range(2))
    fresh.cells.insert(0, nbformat.v4.new_code_cell(AFRESH))
    client = NotebookClient(fresh, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    assert path.stat().st_size < 200_000
    for notebook in (stored, fresh):
        assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
        assert not [output.text for output in outputs(notebook) if output.get("name") == "stderr"]
