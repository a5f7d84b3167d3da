"""Kernels that meet a lazy conjugate or a lazy zero, inside the transforms that watch operators."""

import pytest
import torch
from torch.func import jacfwd
from torch.testing import assert_close

import functx as fx
from tests.paths import only_fast_paths

CONJUGATING = {
    "pinv": torch.linalg.pinv,
    "lstsq": lambda A: torch.linalg.lstsq(A[..., :2], A.sin(), driver="gels").residuals,
}
WRAPPERS = {"checkpoint": fx.checkpoint, "dedup": lambda f: fx.dedup(f, dim=0)}


def matrices():
    return (torch.randn(2, 3, 3, dtype=torch.complex128) + 3 * torch.eye(3))[[0, 1, 0, 0]]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("kernel", CONJUGATING.values(), ids=CONJUGATING)
def test_a_kernel_that_conjugates(wrap, kernel):
    A, w = matrices(), torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    def f(A):
        return w * kernel(A)

    def value_and_gradient(f):
        y = f(A)
        return y, torch.autograd.grad(y.sin().real.sum(), w)

    assert_close(value_and_gradient(wrap(f)), value_and_gradient(f))


@pytest.mark.parametrize("wrap", [fx.checkpoint, fx.dedup])
def test_the_zero_tangent_of_a_constant_is_scaled(wrap):
    x = torch.tensor([1.0, 2.0, 1.0])

    def f(w):
        return wrap(lambda x: (x * w).add_(x, alpha=0.5))(x)

    with only_fast_paths():
        assert_close(jacfwd(f)(torch.tensor(3.0)), x)
