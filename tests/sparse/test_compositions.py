"""Random compositions of operations: the pattern holds elsewhere, and the values are right."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import hessian, jacrev
from torch.testing import assert_close

from functx import hessian_sparsity, jacobian_sparsity, sparse_hessian, sparse_jacobian

SHAPE = (4, 5)


def written(a, b, mask, index):
    out = a.clone()
    out[1:3].mul_(b[:2]).T[2] = 0
    out[index[0, :1]] += b[3]
    return out


# Each takes two earlier results, a fixed mask and fixed indices, and keeps the shape.
STEPS = [
    lambda a, b, mask, index: a.sin(),
    lambda a, b, mask, index: a.relu(),
    lambda a, b, mask, index: a * b,
    lambda a, b, mask, index: a - b[1],
    lambda a, b, mask, index: a / (2 + b[:, :1].cos()),
    lambda a, b, mask, index: a * mask,
    lambda a, b, mask, index: a * b.detach(),
    lambda a, b, mask, index: torch.where(mask, a, b),
    lambda a, b, mask, index: torch.where(b > 0, a, 0),
    lambda a, b, mask, index: torch.maximum(a, b.flip(0) + 0.1),
    lambda a, b, mask, index: a.T.reshape(SHAPE),
    lambda a, b, mask, index: a.roll(1, 1),
    lambda a, b, mask, index: a.triu(),
    lambda a, b, mask, index: torch.cat([a[2:], b[:2]]),
    lambda a, b, mask, index: torch.stack([a, b], -1).flatten(1)[:, 3:8],
    lambda a, b, mask, index: F.pad(a[1:-1, 1:], (1, 0, 2, 0)),
    lambda a, b, mask, index: F.pad(a[:, 2:], (1, 1), "reflect"),
    lambda a, b, mask, index: a[index[:, 0]],
    lambda a, b, mask, index: a.gather(0, index),
    lambda a, b, mask, index: a.scatter_add(1, index[:2, :2], b[:2, :2]),
    lambda a, b, mask, index: a.index_add(0, index[0, :2], b[:2]),
    lambda a, b, mask, index: a * b[:, :2].sum(1, keepdim=True),
    lambda a, b, mask, index: a + b[:2].max(0).values,
    lambda a, b, mask, index: a.cumsum(0),
    lambda a, b, mask, index: a.softmax(0),
    lambda a, b, mask, index: a.masked_fill(mask.triu(1), -torch.inf).softmax(1),
    lambda a, b, mask, index: a[:, :2] @ b[:2],
    lambda a, b, mask, index: mask[:, :4].double() @ a,
    lambda a, b, mask, index: F.conv2d(a[None], mask[None, None, :3, :3].double(), padding=1)[0],
    lambda a, b, mask, index: F.conv1d(a[:, None], b[None, None, 0, :3], padding=1)[:, 0],
    lambda a, b, mask, index: F.avg_pool1d(a, 3, 1, 1),
    lambda a, b, mask, index: F.max_pool2d(a[None], (3, 1), 1, (1, 0))[0],
    written,
]
programs = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 5)), min_size=2, max_size=6
)
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")  # in torch's own ops


def compose(program):
    fixed = [(torch.rand(SHAPE) < 0.4, torch.randint(4, SHAPE)) for _ in program]

    def f(x):
        results = [x]
        for (step, other), constants in zip(program, fixed, strict=True):
            results.append(STEPS[step](results[-1], results[other % len(results)], *constants))
        return results[-1]

    return f


def compare(f, detect, sparse, dense):
    # The pattern comes from a point full of zeros and ties.
    pattern = detect(f)(torch.randint(2, SHAPE).double())
    for _ in range(3):
        x = torch.randn(SHAPE, dtype=torch.float64)
        wanted = dense(f)(x).view(20, 20)
        assert not wanted[~pattern.to_dense()].any()
        assert_close(sparse(f, pattern)(x).to_dense(), wanted, rtol=1e-10, atol=1e-10)


@settings(max_examples=150)
@given(programs, st.integers(0, 2**16))
def test_jacobians(program, seed):
    torch.manual_seed(seed)
    compare(compose(program), jacobian_sparsity, sparse_jacobian, jacrev)


@settings(max_examples=100)
@given(programs, st.integers(0, 2**16))
def test_hessians(program, seed):
    torch.manual_seed(seed)
    f, kept = compose(program), torch.rand(SHAPE) < 0.3

    compare(lambda x: f(x)[kept].cos().sum(), hessian_sparsity, sparse_hessian, hessian)
