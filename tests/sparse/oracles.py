"""The plain spellings: dense matrices, and their nonzeros over many points."""

import torch

from functx._core.pytree import flatten


def dense_jacobian(f, x):
    """`[m, n]`, by one backward pass per output."""

    def flat(x):
        return torch.cat([leaf.flatten() for leaf in flatten(f(x.clone())).leaves])

    return torch.autograd.functional.jacobian(flat, x).view(-1, x.numel())


def dense_hessian(f, x):
    """`[n, n]`, by one backward pass per input."""
    return torch.autograd.functional.hessian(lambda x: f(x.clone()), x).view(x.numel(), x.numel())


def point(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ever_nonzero(dense, f, shape, until=None, points=400):
    """Where `dense(f, x)` is nonzero at any of many points, stopping once all of `until` is."""
    seen = False
    for count in range(points):
        seen = seen | (dense(f, point(*shape) * (1 + count % 3)).abs() > 1e-13)
        if count >= 3 and (until is None or seen[until].all()):
            break
    return seen


def filled(mask, values):
    """The dense matrix that has `values` `[..., nnz]` where `mask` is true."""
    return values[..., mask.flatten().cumsum(0) - 1].unflatten(-1, mask.shape) * mask
