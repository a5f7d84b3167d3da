"""Bins and segments."""

import warnings

import torch

from benchmarks.harness import Side, Work, case
from functx._segments import bincount


def with_gradient(f, x: torch.Tensor, cotangent: torch.Tensor) -> Side:
    """A side that runs `f` forward and backward."""
    x = x.detach().requires_grad_()

    def side():
        y = f(x)
        return y.detach(), *torch.autograd.grad(y, x, cotangent)

    return side


@case(
    "`bincount`: 4M weights, 1,000 bins, forward and backward",
    target=1.2,
    against="`scatter_reduce`",
)
def weighted_bincount(scale: int) -> Work:
    ids, weights = torch.randint(1000, (4_000_000 * scale,)), torch.randn(4_000_000 * scale)
    zeros, cotangent = torch.zeros(1000), torch.randn(1000)

    def side(f):
        return with_gradient(f, weights, cotangent)

    return Work(
        side(lambda w: bincount(ids, w, length=1000)),
        {
            "`scatter_reduce`": side(lambda w: zeros.scatter_reduce(0, ids, w, "sum")),
            "`index_add`": side(lambda w: zeros.index_add(0, ids, w)),
        },
    )


@case("`vmap(bincount)`: 8192 × 128 ids, 64 bins", target=15)
def batched_bincount(scale: int) -> Work:
    ids = torch.randint(64, (8192 * scale, 128))

    def looped():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(lambda row: torch.bincount(row, minlength=64))(ids)

    return Work(
        lambda: torch.vmap(lambda row: bincount(row, length=64))(ids),
        {"`vmap(torch.bincount)`": looped},
    )
