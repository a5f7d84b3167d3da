"""Every example runs. Each checks its own answer."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = [
    pytest.param(
        path, id=path.stem, marks=[pytest.mark.models] * ("transformers" in path.read_text())
    )
    for path in sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
]


@pytest.mark.parametrize("path", EXAMPLES)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
