"""Colourings are valid, and as small as the known ones."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.bench_sparse import bratu, rosenbrock
from functx import Sparsity, hessian_sparsity, jacobian_sparsity
from functx._sparse import coloring


def assert_recovers(mask, purpose):
    """Summing lines by colour loses no entry of a matrix with this pattern."""
    matrix = torch.randint(1, 1000, mask.shape)
    matrix = (matrix + matrix.T if purpose == "hessian" else matrix) * mask
    plan = Sparsity(mask)._plan_for(purpose)
    lines = matrix.T if plan.kind == "columns" else matrix
    products = lines.new_zeros(plan.count, plan.width).index_add(0, plan.colors, lines)
    assert_close(products.flatten()[plan.slots], matrix[mask])
    return plan


@settings(max_examples=200)
@given(st.integers(0, 25), st.integers(0, 25), st.floats(0, 0.5), st.integers(0, 2**16))
def test_random_patterns(rows, columns, density, seed):
    torch.manual_seed(seed)
    mask = torch.rand(rows, columns) < density
    assert assert_recovers(mask, "jacobian").count <= assert_recovers(mask, "rows").count
    square = torch.rand(rows, rows) < density / 2
    assert_recovers(square, "hessian")
    symmetric = square | square.T
    assert assert_recovers(symmetric, "hessian").count <= assert_recovers(symmetric, "rows").count


@pytest.mark.parametrize("side", [8, 33, 64])
def test_the_five_point_stencil_takes_five(side):
    assert jacobian_sparsity(bratu)(torch.zeros(side, side)).num_colors == 5


def test_a_large_graph_is_coloured_without_being_built(monkeypatch):
    mask = jacobian_sparsity(bratu)(torch.zeros(12, 12)).to_dense()
    monkeypatch.setattr(coloring, "_MAX_CONFLICTS", 0)
    assert 5 < assert_recovers(mask, "jacobian").count <= 7


def test_the_cheaper_side_is_taken():
    mask = torch.eye(50, dtype=torch.bool)
    mask[0] = True
    for pattern, kind in ((mask, "rows"), (mask.T, "columns")):
        plan = assert_recovers(pattern, "jacobian")
        assert (plan.kind, plan.count) == (kind, 2)


@pytest.mark.parametrize("hub", [0, 5000, -1])
def test_an_arrowhead_takes_two(hub):
    assert hessian_sparsity(lambda x: (x[hub] * x**2).sum())(torch.zeros(10_000)).num_colors == 2


def test_a_chain_takes_three():
    assert hessian_sparsity(rosenbrock)(torch.zeros(2000)).num_colors == 3


def test_blocks_take_their_size():
    assert Sparsity(torch.block_diag(*[torch.ones(4, 7)] * 9).bool()).num_colors == 4
