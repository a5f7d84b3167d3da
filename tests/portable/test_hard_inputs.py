"""Singular, zero, badly scaled, narrow and wrong arguments."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.functional import jacobian
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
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


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{"size": (82, 94)}, {"scale_factor": (1.3, 7.7)}])
def test_nearest_pixels_of_an_image_with_its_channels_last(options, dtype, channels):
    f = transformable(lambda x: F.interpolate(x, **options))  # linear, so its own derivative
    x = torch.randn(2, 1, 2, 42, channels, dtype=dtype).movedim(-1, 2)
    assert_close(*jvp(f, (x[0],), (x[0],)))
    assert_close(*jvp(vmap(f), (x,), (x,)))


def test_unpooling_overlapping_windows_counts_a_maximum_once():
    def f(x):
        return F.max_unpool1d(*F.max_pool1d(x, 2, 1, return_indices=True), 2, 1).sum()

    assert grad(transformable(f))(torch.tensor([[0.0, 5, 1]])).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last", [False, True])
def test_bags_of_tied_rows_under_vmap(mode, last):
    def f(weight, ids):
        offsets = torch.tensor([0, 3, 3, 5][: 3 + last])
        return F.embedding_bag(ids, weight, offsets, mode=mode, include_last_offset=last)

    weight = torch.tensor([[1.0, 0], [1, 2], [-1, 2]])
    ids = torch.tensor([[2, 1, 0, 0, 0], [0, 2, 1, 2, 1]])
    wanted = torch.stack([jacobian(partial(f, ids=row), weight) for row in ids])
    assert_close(vmap(jacrev(transformable(f)), (None, 0))(weight, ids), wanted)
    assert_close(vmap(transformable(f), (None, 0))(weight, ids)[1], f(weight, ids[1]))


@pytest.mark.parametrize("offsets", [[1, 2], [0, 4]])
def test_bags_refuse_misplaced_offsets(offsets):
    weight = torch.ones(3, 2, requires_grad=True)
    with pytest.raises(ValueError, match="offsets must start at 0 and end by 3"):
        transformable(F.embedding_bag)(torch.arange(3), weight, torch.tensor(offsets))


def test_eigenvalues_under_functionalize_are_right_or_refused():
    f, A = transformable(torch.linalg.eigvalsh), torch.tensor([1.0, 2]).diag()
    assert_close(functionalize(lambda A: jvp(f, (A,), (A,))[1])(A), A.diagonal())
    with pytest.raises(NotImplementedError, match="eig and eigh"):
        functionalize(jacrev(jacfwd(f)))(A)


def test_as_strided_does_not_mix_the_examples_of_a_vmap():
    W, xs = torch.randn(8, 2), torch.randn(3, 2)

    def windows(x, step=1, prepare=Tensor.contiguous):
        y = prepare(W @ x)
        return y.as_strided((3, 2), (2 * (step or y.stride(0)), step or y.stride(0)))

    wanted = torch.stack([windows(x) for x in xs])
    assert not vmap(windows)(xs, prepare=Tensor.detach).allclose(wanted)
    assert_close(vmap(transformable(windows))(xs), wanted)
    assert_close(vmap(transformable(windows))(xs, step=None, prepare=Tensor.detach), wanted)
    with pytest.raises(ValueError, match="as_strided would mix"):
        vmap(transformable(windows))(xs, prepare=Tensor.detach)


@pytest.mark.skipif(not hasattr(torch.linalg, "matrix_sqrth"), reason="this torch lacks it")
@pytest.mark.parametrize("eigenvalues", [[1, 1, 1], [1e-14, 1, 1e14]])
def test_square_root_at_equal_and_at_far_apart_eigenvalues(eigenvalues):
    L = torch.tensor(eigenvalues, dtype=torch.float64)
    f = transformable(lambda t: torch.linalg.matrix_sqrth((L * t).diag()).diagonal())
    assert_close(jacfwd(jacfwd(f))(L.new_ones(())) / L.sqrt(), torch.full_like(L, -1 / 4))


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_as_strided_scatter_into_a_transposed_slice(transform):
    def f(x):  # linear
        return torch.as_strided_scatter((2 * x)[2:8].view(2, 3).T, x[8:], (2,), (3,), 3)

    wanted = torch.stack([f(unit) for unit in torch.eye(10)], -1)
    assert_close(transform(transformable(f))(torch.randn(10)), wanted)
