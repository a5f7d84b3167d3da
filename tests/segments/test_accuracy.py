"""A long segment of float32 loses no more digits than `torch.sum` does."""

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from functx import bincount, segment_reduce, segment_softmax

N = 10**5  # Added one after another, so many lose three to four digits.
RUNNERS = {
    "eager": lambda f: f,
    "vmap": lambda f: lambda x: vmap(f)(x[None])[0],
    "compiled": lambda f: torch.compile(f, fullgraph=True, backend="eager"),
    "compiled vmap": lambda f: lambda x: RUNNERS["compiled"](vmap(f))(x[None])[0],
}


def ids_of(count):
    """One long segment among many short ones."""
    return torch.cat([torch.zeros(count - 50, dtype=torch.int64), torch.arange(1, 51)])


def assert_accurate(f, x):
    wanted = f(x.to(torch.promote_types(x.dtype, torch.float64)))
    assert_close(f(x), wanted.to(x.dtype), rtol=1e-6, atol=0)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("shape", [(5000,), (N,), (N, 2), (2**15, 16)], ids=str)
def test_sums(shape, runner):
    torch.compiler.reset()
    ids = ids_of(shape[0])
    assert_accurate(
        RUNNERS[runner](lambda x: segment_reduce(x, ids, "sum", 51)), torch.full(shape, 0.1)
    )


@pytest.mark.parametrize("reduce", ["mean", "var", "std", "logsumexp"])
def test_what_is_made_of_sums(reduce):
    x = torch.tensor([0.1, 0.7]).repeat(N // 2)
    assert_accurate(lambda x: segment_reduce(x, ids_of(N), reduce), x)


def test_other_layouts_and_types():
    ids, x = ids_of(N), torch.full((2, N), 0.1)
    assert_accurate(lambda x: segment_reduce(x, ids, dim=1), x)
    assert_accurate(lambda x: segment_reduce(x, ids.expand(2, N), dim=1), x)
    assert_accurate(lambda x: bincount(ids, x, ignore_index=3), x)
    assert_accurate(lambda x: bincount(ids, x), x * (1 + 1j))
    assert_accurate(lambda x: segment_softmax(x, ids), torch.tensor([0.1, 0.7]).repeat(N // 2))


def test_the_sums_in_a_backward_pass():
    ids, x = ids_of(N), torch.zeros(N)

    def by_autograd(x):
        (first,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
        return torch.autograd.grad((0.1 * first).sum(), x)[0]

    def loss(x):
        return segment_reduce(x, ids).square().sum()

    assert_accurate(by_autograd, x)
    assert_accurate(grad(lambda x: (0.1 * grad(loss)(x)).sum()), x.detach())
