"""What `vmap` means, and ways to see how it got there."""

import pytest
import torch
from torch.testing import assert_close

from functx import vmap
from tests.nesting import loop
from tests.paths import only_fast_paths


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def looped(f, *args, in_dims=0):
    return loop(f, in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args))(*args)


def counted(f):
    """`f`, which counts its runs in `.runs`."""

    def counting(*args, **kwargs):
        counting.runs += 1
        return f(*args, **kwargs)

    counting.runs = 0
    return counting


def one_at_a_time(match=""):
    return pytest.warns(UserWarning, match=f"vmap ran the samples one at a time.*{match}")


def with_gradients(mapped, args):
    """The result, and two orders of its derivatives by `.backward()`."""
    args = [x.clone().requires_grad_() if x.is_floating_point() else x for x in args]
    leaves, y = [x for x in args if x.requires_grad], mapped(*[x.clone() for x in args])
    found, loss = [y], (y * torch.arange(y.numel()).view(y.shape).cos()).sin().sum()
    for _ in range(2):
        loss = loss + 0 * sum(x.square().sum() for x in leaves)
        found.append(torch.autograd.grad(loss, leaves, create_graph=True))
        loss = sum(x.sin().sum() for x in found[-1])
    return found


def assert_equals_the_loop(f, *args, in_dims=0, runs=None):
    """With no fall to the loop, and in at most `runs` runs of `f` where nothing is recorded."""
    counting = counted(f)
    with only_fast_paths():
        assert_close(vmap(counting, in_dims)(*args), looped(f, *args, in_dims=in_dims))
        assert runs is None or counting.runs <= runs
        got = with_gradients(vmap(f, in_dims), args)
    assert_close(got, with_gradients(lambda *a: looped(f, *a, in_dims=in_dims), args))
