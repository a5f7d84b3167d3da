"""Singular, zero, badly scaled, narrow and wrong arguments."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

from functx import transformable
from tests.portable.cases import CASES


@pytest.mark.parametrize("size", [2, 3, 4, 6])
def test_det_at_zero_and_at_a_matrix_of_ones(size):
    def along_the_identity(t, A):
        return torch.det(A + t * torch.eye(size))

    second = grad(grad(transformable(along_the_identity)))
    t, ones = torch.zeros((), dtype=torch.float64), torch.ones(size, size, dtype=torch.float64)
    assert_close(float(second(t, 0 * ones)), 2.0 * (size == 2))  # of t ** n
    assert_close(float(second(t, ones)), {2: 2.0, 3: 6.0}.get(size, 0.0))  # of t ** (n-1) * (t + n)


def test_det_of_a_badly_scaled_matrix():
    scales = torch.logspace(-40, 40, 5, dtype=torch.float64)
    A = torch.randn(5, 5, dtype=torch.float64)
    wanted = A.det() * A.inverse().T / scales[:, None]
    assert_close(grad(transformable(torch.det))(scales[:, None] * A), wanted, rtol=1e-9, atol=0)


def test_a_singular_matrix_keeps_its_value_and_its_error():
    A = torch.ones(3, 3)
    assert jvp(transformable(torch.logdet), (A,), (A,))[0] == -math.inf
    with pytest.raises(torch.linalg.LinAlgError):
        jvp(transformable(torch.linalg.solve), (A, A), (A, A))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_norms_of_tiny_huge_and_zero_vectors(scale):
    x = torch.tensor([3.0, -4.0])
    assert_close(jacfwd(transformable(torch.std))(x * scale), grad(torch.std)(x) * (scale != 0))
    assert_close(jacfwd(transformable(torch.norm))(x * min(scale, 1)), x / 5 * (scale != 0))


def test_layer_norm_far_from_zero_and_of_a_constant():
    x = torch.stack([1e4 + torch.randn(64), torch.ones(64)]).requires_grad_()
    wanted = F.layer_norm(x.double(), (64,)).float()
    assert_close(transformable(F.layer_norm)(x, (64,)), wanted, rtol=0, atol=2e-3)


def test_eigenvalues_that_repeat_have_a_gradient_under_forward_mode():
    def f(A, t):
        return torch.linalg.eigvalsh(A).sum() * t

    assert_close(jacfwd(grad(transformable(f)), 1)(torch.eye(3), torch.ones(())), torch.eye(3))


@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_advance_once(layer):
    ours, theirs = (layer(3, affine=True, track_running_stats=True) for _ in range(2))
    x = torch.randn(4, 3, 5)
    assert_close(transformable(ours)(x), theirs(x), rtol=0, atol=0)
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "attention", "cdist", "hardsigmoid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torch_s_type(name, dtype):
    op, *args = CASES[name]
    args = [x.to(dtype) if getattr(x, "dtype", None) == torch.float64 else x for x in args]
    with torch.autocast("cpu"):
        assert_close(transformable(op)(*args), op(*args), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.tensor([[0, -math.inf, 2, 1]])},
        {"attn_mask": causal_lower_right(3, 4)},
        {"dropout_p": 0.5},
    ],
    ids=["causal", "additive", "bias object", "dropout"],
)
def test_options_of_attention(options):
    query, (key, value) = torch.randn(2, 4, 3, 5), torch.randn(2, 2, 2, 4, 5)

    def attend():
        torch.manual_seed(1)
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)

    assert_close(transformable(attend)(), attend())


def test_bad_arguments_are_refused():
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        transformable(F.layer_norm)(x, (3,), torch.ones(1))
    with pytest.raises(RuntimeError, match="same number of columns"):
        transformable(torch.cdist)(x, x[:, :1])
    with pytest.raises(RuntimeError, match="one dtype"):
        transformable(F.scaled_dot_product_attention)(x, x, x.double())
    with pytest.raises(ValueError, match=r"var must not be negative, got -1"):
        vmap(transformable(F.gaussian_nll_loss))(x, x, -x)


def test_empty_arguments():
    for f in (lambda x: F.layer_norm(x, (3,)), F.pdist, lambda x: x.logcumsumexp(0)):
        assert jacrev(transformable(lambda x, f=f: f(x).sum()))(torch.ones(0, 3)).shape == (0, 3)


def test_applying_it_twice_changes_nothing():
    def f(x):
        return F.layer_norm(x, (3,)).det()

    x = torch.randn(3, 3, dtype=torch.float64)
    twice = transformable(hessian(transformable(f)))
    assert_close(twice(x), hessian(transformable(f))(x), rtol=0, atol=0)
