"""A rule takes every spelling of an argument that torch does."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian
from torch.func import grad, jacfwd, jacrev
from torch.testing import assert_close

from functx import transformable
from tests.portable.cases import fixed

aten, ids = torch.ops.aten, torch.tensor
Y, W, KERNEL = fixed(3, 3), fixed(2, 3, 3), fixed(3, 1, 2)
LSTM = {"params": [fixed(4, 3), fixed(4, 1)], "has_biases": False, "num_layers": 1}
LSTM |= {"dropout": 0.0, "train": True, "bidirectional": False, "hx": [fixed(1, 1, 1)] * 2}
NORM = {"weight": None, "bias": None, "running_mean": None, "running_var": None}

CALLS = {
    "NumPy dim": lambda x: x.std(np.int64(1)),
    "NumPy dims": lambda x: torch.linalg.vector_norm(x, np.float32(3), [np.int32(0)]),
    "tensor dim": lambda x: x.std(dim=ids(1), keepdims=True),
    "tensor dims": lambda x: torch.linalg.norm(x, dim=(ids(0), ids(1))),
    "dim of a Python function": lambda x: x.norm(dim=[ids(1)]) + F.normalize(x, dim=np.int64(0)),
    "NumPy shape": lambda x: F.layer_norm(x, (np.int64(3),)),
    "NumPy size": lambda x: F.interpolate(x[None], np.int64(4)),
    "tensor size": lambda x: F.interpolate(x[None], [ids(4)]),
    "NumPy output_padding": lambda x: F.conv_transpose1d(x, KERNEL, None, 2, 0, np.int64(1)),
    "tensor output_padding": lambda x: F.conv_transpose1d(
        x, KERNEL, output_padding=ids(1), stride=2
    ),
    "input1": lambda x: F.bilinear(weight=W, input2=Y, input1=x),
    "anchor": lambda x: torch.triplet_margin_loss(negative=Y, anchor=x, positive=Y.T, margin=9.0),
    "NumPy's names": lambda x: torch.logaddexp(x2=x, x1=Y) + torch.prod(a=x, axis=0),
    "ATen's own x2": lambda x: F.pairwise_distance(x2=x, x1=Y, keepdim=True),
    "sections": lambda x: torch.tensor_split(x, tensor_indices_or_sections=ids([2]))[0],
    "lstm": lambda x: torch.lstm(input=x[:, None], batch_first=False, **LSTM)[0],
    "packed lstm": lambda x: torch.lstm(batch_sizes=ids([1, 1, 1]), data=x, **LSTM)[0],
    "batch_norm": lambda x: torch.batch_norm(
        cudnn_enabled=False, eps=0.1, momentum=0.5, training=True, input=x, **NORM
    ),
    "an overload": lambda x: aten.std.correction(x, keepdim=True, dim=[0]),
    "a gap": lambda x: torch.linalg.matrix_norm(x, keepdim=True) + x.std(1, keepdim=True),
}


@pytest.mark.parametrize("f", CALLS.values(), ids=CALLS)
def test_a_spelling(f):
    x = Y.cos()
    first = lambda x: jacobian(f, x, create_graph=True)  # noqa: E731
    steps = 1e-6 * torch.eye(9, dtype=x.dtype).view(9, 3, 3)
    second = torch.stack([first(x + h) - first(x - h) for h in steps], -1) / 2e-6
    assert_close(jacfwd(transformable(f))(x), first(x))
    got = jacrev(jacfwd(transformable(f)))(x).flatten(-2)
    assert_close(got, second, rtol=1e-5, atol=1e-6)


def test_a_call_that_fits_no_overload_gets_torch_s_error():
    with pytest.raises(TypeError, match="invalid combination of arguments"):
        jacfwd(transformable(lambda x: torch.std(x, dims=0)))(Y)


def test_the_compiler_hands_over_a_python_function_s_arguments_as_they_were_spelled():
    def f(x):
        y = nn.Upsample(scale_factor=1.7)(F.layer_norm(input=x, normalized_shape=[5]))
        counts = x.square() * x.new_tensor([0, 1, 2, 3, 4])
        return y.sin().sum() + F.poisson_nll_loss(x, counts, True, True)

    x = torch.randn(1, 2, 5, dtype=torch.float64)
    torch.compiler.reset()
    got = torch.compile(grad(transformable(f)), backend="eager", fullgraph=True)(x)
    steps = 1e-6 * torch.eye(10, dtype=torch.float64).view(10, 1, 2, 5)
    wanted = torch.stack([f(x + step) - f(x - step) for step in steps]) / 2e-6
    assert_close(got.flatten(), wanted, rtol=1e-6, atol=1e-6)
