"""The package as a whole: its names, what importing it does, and how its parts stand."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import functx

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "functx").rglob("*.py"))
PUBLIC = {name: getattr(functx, name) for name in functx.__all__ if name != "plot"}
PUBLIC |= {f"plot.{name}": getattr(functx.plot, name) for name in functx.plot.__all__}
FLOORS = [
    ["_torch"],
    ["_core"],
    ["_effects"],
    ["_portable"],
    ["_vmap"],
    ["_trees", "_segments", "_patches", "_checkpoint"],
    ["_control", "_dedup", "_masked", "_sparse"],
    ["_root"],
    ["_per_sample"],
    ["plot"],
]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms}


def signature(value):
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_released_signatures_stand():
    """Programs rely on these. A line may gain an optional argument, and must lose nothing."""
    released = (ROOT / "tests" / "stored" / "signatures.txt").read_text().splitlines()
    assert [name + signature(value) for name, value in PUBLIC.items()] == released


@pytest.mark.parametrize("name", PUBLIC)
def test_name_is_documented(name):
    assert ">>>" in PUBLIC[name].__doc__
    assert f"::: functx.{name}\n" in (ROOT / "docs" / "reference.md").read_text()


def test_import_is_light_and_changes_nothing():
    program = """
import sys, threading, torch
def state():
    return (
        torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.get_num_threads(),
        torch.is_grad_enabled(), torch.backends.mkldnn.enabled,
        torch.backends.mha.get_fastpath_enabled(), threading.active_count(),
    )
before, loaded = state(), set(sys.modules)
import functx
assert state() == before
heavy = {"matplotlib", "scipy", "transformers", "rustworkx", "sympy", "torch._dynamo"}
assert not heavy & (set(sys.modules) - loaded), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way(path):
    room = path.relative_to(ROOT / "functx").parts[0].removesuffix(".py")
    imported = set(re.findall(r"(?:from|import) functx\.(\w+)", path.read_text())) - {room}
    assert all(FLOOR_OF[other] < FLOOR_OF.get(room, len(FLOORS)) for other in imported)


def test_torch_s_private_api_stays_in_one_package():
    def is_private(dotted):
        return dotted.startswith("torch.") and re.search(r"\._[^_]", dotted)

    found = set()
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
            if any(map(is_private, names)):
                found.add(path.parent.relative_to(ROOT).as_posix())
    assert found == {"functx/_torch"}


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_one_transform_uses_another_through_its_init(path):
    room = path.relative_to(ROOT / "functx").parts[0]
    entered = set(re.findall(r"(?:from|import) functx\.(\w+)\.", path.read_text()))
    assert entered <= {room, "_torch", "_core", "_effects"}
