"""A compiled call gets the checks of an eager one."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

import functx
from functx import clipped_grad, params_of, per_sample_jacrev, sparse_jacobian
from tests.paths import only_fast_paths


def compiled(f, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", fullgraph=fullgraph)


def assert_refused(f, *args, match):
    with pytest.raises(RuntimeError, match=match):
        compiled(f)(*args)
    with pytest.raises(ValueError, match=match):
        compiled(f, fullgraph=False)(*args)


def test_a_function_that_calls_the_model_itself():
    model, x = nn.Linear(3, 1), torch.randn(5, 3)

    def outside(params, x):
        return model(x).sum() + params["weight"].square().sum()

    def inside(params, x):
        scale = x.mean()
        return clipped_grad(lambda p, x: scale * outside(p, x), 1.0)(params, 2 * x)

    copies = {name: p + 1 for name, p in params_of(model).items()}
    assert_refused(clipped_grad(outside, 1.0), params_of(model), x, match="its own parameter")
    assert_refused(inside, copies, x, match="its own parameter")


def test_a_module_that_mixes_its_samples():
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    model = Centred(3, 1)
    jacobian = per_sample_jacrev(model)
    assert_refused(
        lambda p, x: jacobian(p, x.tanh()), params_of(model), torch.randn(5, 3), match="mixes"
    )


def test_it_leaves_no_trace():
    model, x, calls = nn.Sequential(nn.Dropout(), nn.Linear(3, 1)), torch.randn(5, 3), []

    def f(params, x):
        calls.append(1)
        return functional_call(model, params, x).sum()

    step = compiled(clipped_grad(f, 1.0, randomness="different"))
    found = []
    for _ in range(2):
        torch.manual_seed(1)
        with only_fast_paths():
            found.append(step(params_of(model), x))
    assert_close(*found)
    assert calls == [1, 1]


def coupled(x, weight):
    return x * x + weight * x.roll(1)


def test_a_tiny_entry_and_one_that_is_zero_with_a_derivative():
    x, zero = torch.rand(6) + 1, torch.tensor(0.0)
    jacobian = sparse_jacobian(coupled, functx.jacobian_sparsity(coupled)(x, zero))
    assert_refused(lambda x, w: jacobian(2 * x, w).values, x, zero + 1e-9, match="misses an entry")
    slope = grad(lambda w: jacobian(x, w).values.sum())
    assert_refused(slope, zero, match="misses an entry")
    assert_close(compiled(lambda x, w: jacobian(x, 2 * w).values)(x, zero), 2 * x)
