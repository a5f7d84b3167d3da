"""Detection through kernels that only other devices have, each given a stand-in on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from functx import jacobian_sparsity
from tests.devices.cells import CELLS, gru_cell, lstm_cell
from tests.sparse.oracles import dense_jacobian, ever_nonzero, point

aten = torch.ops.aten


def linear_backward(x, grad, weight, _):
    rows = grad.flatten(0, -2)
    return grad @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)


def max_pool2d_backward(grad, x, *window):
    size, stride, padding, dilation, ceil = *window, *([], [0, 0], [1, 1], False)[len(window) - 1 :]
    window = size, stride, padding, dilation, ceil
    indices = aten.max_pool2d_with_indices(x, *window)[1]
    return aten.max_pool2d_with_indices_backward(grad, x, *window, indices)


def cudnn_batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(x, grad, weight, *rest):
    return aten.native_batch_norm_backward(grad, x, weight, *rest[:4], True, rest[4], [True] * 3)


@pytest.fixture(autouse=True)
def _stand_ins():
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in CELLS.items():
        library.impl(name, kernel, "CPU")
    for kernel in (linear_backward, max_pool2d_backward):
        library.impl(kernel.__name__, kernel, "CPU")
    yield
    library._destroy()


def with_backward(forward, backward):
    """`forward`, differentiated by one fused kernel as it is on MPS."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Fused.apply


def of_parts(f, *shapes):
    """`f` as a function of one vector, and that vector's shape."""
    sizes = [torch.Size(shape).numel() for shape in shapes]
    return lambda x: f(*map(torch.Tensor.view, x.split(sizes), shapes)), (sum(sizes),)


def assert_tight(fused, plain, *shapes):
    (fused, shape), (plain, _) = of_parts(fused, *shapes), of_parts(plain, *shapes)
    found = jacobian_sparsity(fused)(point(*shape)).to_dense()
    assert_close(found, ever_nonzero(dense_jacobian, plain, shape, found))


def test_linear_backward():
    fused = with_backward(F.linear, lambda g, x, w, _: aten.linear_backward(x, g, w, [True] * 3))
    assert_tight(fused, F.linear, (2, 2, 3), (4, 3), (4,))


def test_max_pool2d_backward():
    def plain(x):
        return F.max_pool2d(x, 2, 1)

    fused = with_backward(plain, lambda g, x: aten.max_pool2d_backward(g, x, [2, 2], [1, 1]))
    assert_tight(fused, plain, (1, 2, 3, 3))


@pytest.mark.parametrize("kept", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_lstm_cell(kept):
    sides = [lambda *a, f=f: f(*a)[kept] for f in (aten._thnn_fused_lstm_cell, lstm_cell)]
    assert_tight(*sides, (3, 8), (3, 8), (3, 2), (8,), (8,))


def test_gru_cell():
    sides = [lambda *a, f=f: f(*a)[0] for f in (aten._thnn_fused_gru_cell, gru_cell)]
    assert_tight(*sides, (3, 6), (3, 6), (3, 2), (6,), (6,))


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_cudnn_batch_norm_updates_its_statistics_once():
    x, weight, bias = point(3, 2), point(2), point(2)
    got, wanted = ([torch.zeros(2).double(), torch.ones(2).double()] for _ in range(2))
    F.batch_norm(x, *wanted, weight, bias, True, 0.1)
    library = torch.library.Library("aten", "IMPL")
    try:
        for kernel in (cudnn_batch_norm, cudnn_batch_norm_backward):
            library.impl(kernel.__name__, kernel, "CPU")
        detect = jacobian_sparsity(
            lambda x: aten.cudnn_batch_norm(x, weight, bias, *got, True, 0.1, 1e-5)[0]
        )
        found = detect(x)
    finally:
        library._destroy()
    assert_close(got, wanted)
    assert_close(found.to_dense(), torch.eye(2).repeat(3, 3).bool())
