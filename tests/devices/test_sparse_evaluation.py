"""Sparse Jacobians of tensors on a device, with a pattern that lives on the CPU."""

import pytest
import torch
from torch.func import jacrev
from torch.testing import assert_close

from functx import jacobian_sparsity, sparse_jacobian
from tests.paths import only_fast_paths


def by_rows(x, cells):
    return x.sin() * x.roll(1)


def by_columns(x, cells):
    return x.sin() * x[0]


def by_elements(x, cells):
    return x.index_add(0, cells.flatten(), x[cells].softmax(1).flatten())


def problem(f, device):
    x, cells = torch.randn(40), torch.randint(40, (3000, 3))
    jacobian = sparse_jacobian(f, jacobian_sparsity(f)(x, cells))
    return jacobian, x.to(device), cells.to(device), jacrev(f)(x, cells)


@pytest.mark.parametrize("f", [by_rows, by_columns, by_elements])
def test_equals_the_cpu(f, device):
    jacobian, x, cells, wanted = problem(f, device)
    with only_fast_paths():
        got = jacobian(x, cells).to_dense()
    assert got.device == x.device
    assert_close(got.cpu(), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.simulated
@pytest.mark.parametrize("f", [by_rows, by_columns, by_elements])
def test_a_pattern_is_uploaded_once(f, device):
    from tests.devices import simulated

    jacobian, x, cells, _ = problem(f, device)
    jacobian(x, cells)
    with simulated.counting() as counts:
        jacobian(x, cells)
    assert counts["uploads"] == 0
    assert counts["syncs"] <= (4 if f is by_columns else 3)


@pytest.mark.simulated
@pytest.mark.parametrize("f", [by_rows, by_columns, by_elements])
def test_also_if_every_call_is_compiled(f, device):
    from tests.devices import simulated

    jacobian, x, cells, wanted = problem(f, device)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: jacobian(x, cells).to_dense(), backend="aot_eager")
    assert_close(compiled(x).cpu(), wanted, rtol=1e-4, atol=1e-4)
    with simulated.counting() as counts:
        compiled(x)
    assert counts["uploads"] == 0


def blocks(device):
    """Two dense blocks, the first scaled by 1e4, and their pattern."""
    matrix = torch.block_diag(1e4 * torch.randn(8, 8), torch.randn(8, 8))
    return matrix.to(device), matrix != 0


@pytest.mark.simulated
def test_under_tf32_a_scaled_block_hides_no_missing_entry(device):
    from tests.devices import simulated

    (matrix, pattern), x = blocks(device), torch.randn(16, 1).to(device)
    matrix[9, 12] = 1.57
    with simulated.tf32():
        sparse_jacobian(lambda x: matrix @ x, pattern)(x)
        pattern[9, 12] = False
        with pytest.raises(ValueError, match="misses an entry in column 12"):
            sparse_jacobian(lambda x: matrix @ x, pattern)(x)


@pytest.mark.simulated
def test_under_tf32_columns_are_not_given_up(device):
    from tests.devices import simulated

    matrix = blocks(device)[0].repeat(3, 1)
    with simulated.tf32(), only_fast_paths():
        got = sparse_jacobian(lambda x: matrix @ x, matrix.cpu() != 0)(matrix[:16, :1]).to_dense()
    assert_close(got.cpu(), matrix.cpu(), rtol=2**-9, atol=0)
