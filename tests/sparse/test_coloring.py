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
    """Summing rows or columns by colour loses no entry of a matrix with this pattern."""
    matrix = torch.randint(1, 1000, mask.shape)
    matrix = (matrix + matrix.T if purpose == "hessian" else matrix) * mask
    plan = Sparsity(mask)._plan_for(purpose)
    seeded = matrix.T if plan.kind == "columns" else matrix
    products = seeded.new_zeros(plan.count, plan.width).index_add(0, plan.colors, seeded)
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


def bundle_adjustment(cameras, points, views=5, popularity=0.0, shared=0):
    """The Hessian's pattern, for cameras of 9 unknowns, points of 3, and some that all share."""
    chances = torch.arange(1.0, cameras + 1).pow(-popularity).expand(points, cameras)
    seen = torch.eye(cameras + points + 1, dtype=torch.bool)
    seen[cameras:-1, :cameras].scatter_(1, chances.multinomial(views), True)
    seen[-1] = True
    blocks = torch.repeat_interleave(torch.tensor([9] * cameras + [3] * points + [shared]))
    order = blocks[torch.randperm(len(blocks))]
    return (seen | seen.T)[order][:, order]


@pytest.mark.parametrize(
    ("sizes", "options", "count"),
    [
        ((30, 1000), {}, 273),
        ((30, 300), {}, 273),
        ((10, 300), {}, 93),
        ((20, 300), {"popularity": 1.0}, 183),
        ((10, 300), {"shared": 4}, 97),
    ],
)
def test_dense_blocks_take_their_sizes_and_all_small_ones_share(sizes, options, count):
    assert assert_recovers(bundle_adjustment(*sizes, **options), "hessian").count <= count


def test_dense_blocks_that_meet_no_common_small_one_share():
    mask = torch.block_diag(*[bundle_adjustment(4, 40, views=2) for _ in range(5)])
    assert assert_recovers(mask, "hessian").count == 39


@given(st.integers(1, 40), st.floats(0.5, 3), st.integers(0, 2**16))
def test_random_patterns_with_uneven_rows(size, power, seed):
    torch.manual_seed(seed)
    square = torch.rand(size, size) < torch.arange(1.0, size + 1).pow(-power)
    assert_recovers(square | square.T, "hessian")


def test_a_chain_takes_three():
    assert hessian_sparsity(rosenbrock)(torch.zeros(2000)).num_colors == 3


def test_blocks_take_their_size():
    assert Sparsity(torch.block_diag(*[torch.ones(4, 7)] * 9).bool()).num_colors == 4
