"""Mended operators inside functx's own transforms, the compiler and recurrent modules."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.func import functional_call, grad, hessian, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from functx import (
    jacobian_sparsity,
    masked_jacfwd,
    masked_jacrev,
    params_of,
    per_sample_jacrev,
    sparse_jacobian,
    transformable,
    unravel,
)
from tests.paths import only_fast_paths
from tests.portable.cases import CASES

DOUBLE = torch.float64


def differences(f, x, h=1e-5):
    steps = h * torch.eye(len(x), dtype=DOUBLE)
    return torch.stack([f(x + step) - f(x - step) for step in steps], -1) / (2 * h)


MIDDLES = {
    "layer_norm": lambda A: nn.functional.layer_norm(A.flatten(), (4,), A[:1].repeat(1, 2)[0]),
    "slogdet": lambda A: A.slogdet()[1],
    "det": torch.det,
    "solve": lambda A: torch.linalg.solve(A, A[0].cos()),
    "cdist": lambda A: torch.cdist(A, -A),
    "pdist": torch.pdist,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("second", [hessian, lambda f: jacrev(grad(f))], ids=["hessian", "reverse"])
@pytest.mark.parametrize("name", MIDDLES)
def test_parameter_jacobian_of_a_laplacian(name, second):
    def u(w, x):
        return MIDDLES[name]((w.view(2, 2) * x).sin() + 2 * torch.eye(2)).sin().sum()

    def by_differences(w, x):
        return differences(lambda x: jacobian(partial(u, w), x), x, 1e-4).trace()

    w, xs = torch.randn(4, dtype=DOUBLE), torch.randn(2, 2, dtype=DOUBLE) / 2
    got = per_sample_jacrev(lambda w, x: second(partial(u, w))(x).trace())(w, xs)
    wanted = torch.stack([differences(partial(by_differences, x=x), w, 1e-4) for x in xs])
    assert_close(got, wanted, rtol=1e-4, atol=1e-5)


def test_batched_forward_jacobian_of_a_log_determinant():
    A = torch.randn(4, 3, 3, dtype=DOUBLE)
    assert_close(vmap(masked_jacfwd(lambda A: A.slogdet()[1]))(A), A.inverse().mT)


def test_jacobians_of_distances_to_centres():
    centres, x = torch.randn(5, 2, dtype=DOUBLE), torch.randn(3, 2, dtype=DOUBLE)

    def f(centres, x=x):
        return torch.cdist(x.view(-1, 2), centres)

    wanted = jacobian(f, centres)
    assert_close(masked_jacrev(f)(centres), wanted)
    assert_close(per_sample_jacrev(f)(centres, x)[:, 0], wanted)
    assert_close(sparse_jacobian(f)(centres).to_dense(), wanted.view(15, 10))


def of_first_argument(name):
    op, x, *rest = CASES[name]
    rest = [y.detach() if isinstance(y, torch.Tensor) else y for y in rest]
    return lambda x: op(x, *rest), x.detach()


@pytest.mark.parametrize(
    "name",
    [
        *("layer_norm", "batch_norm", "instance_norm", "det", "det, larger", "cdist", "pdist"),
        *("cdist, by a product", "logcumsumexp", "max_unpool", "select_scatter", "interpolate"),
    ],
)
def test_detection_stays_tight(name):
    f, x = of_first_argument(name)
    x = x + torch.rand_like(x) / 10
    wanted = jacobian(transformable(f), x).view(-1, x.numel()) != 0
    if name == "interpolate":  # A pattern also covers the pixels of torch's own backward kernel.
        wanted |= jacobian(f, x).view(-1, x.numel()) != 0
    assert_close(jacobian_sparsity(f)(x).to_dense(), wanted.cpu())


@pytest.mark.parametrize(
    "name",
    [
        *("det, larger", "slogdet", "cdist", "normalize", "grid_sample", "glu"),
        *("embedding_bag, max", "norm", "multi_margin_loss", "soft_margin_loss", "max_unpool"),
    ],
)
@pytest.mark.filterwarnings("ignore:at..frobenius_norm is deprecated")
def test_rules_can_be_traced(name):
    f, x = of_first_argument(name)
    g = transformable(lambda x: (f(x)[1] if name == "slogdet" else f(x)).abs().sum())

    def both_modes(x):
        return grad(g)(x), jvp(g, (x,), (x.cos(),))

    torch.compiler.reset()
    assert_close(torch.compile(both_modes, fullgraph=True, backend="eager")(x), both_modes(x))
    assert_close(make_fx(grad(g))(x)(x + 0.01), grad(g)(x + 0.01))


@pytest.mark.parametrize("name", ["eigh", "eigvals"])
def test_compiled_derivatives_of_a_forward_derivative_of_eigenvalues(name):
    f, x = of_first_argument(name)
    g = transformable(lambda x: f(x).abs().flatten()[:2].prod())

    def along(f):
        return lambda x: jvp(f, (x,), (x.detach().cos(),))[1]

    def second(x):
        return grad(along(g))(x), along(along(g))(x)

    torch.compiler.reset()
    assert_close(torch.compile(second, fullgraph=True, backend="aot_eager")(x), second(x))


def test_a_recurrent_module_does_not_flatten_weights_for_cudnn():
    layer, x = nn.LSTM(2, 3), torch.randn(4, 5, 2)
    params = params_of(layer)
    jacobians = per_sample_jacrev(lambda p, x: functional_call(layer, p, x)[0][-1], flat=True)
    wanted = unravel(jacobians(params, x), params)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.backends.cudnn.is_acceptable", return_value=True) as asked,
        only_fast_paths(),
    ):
        assert_close(unravel(jacobians(params, x), params), wanted)
    assert asked.called
    with pytest.raises(RuntimeError, match="data pointer"):  # Nobody else gets a false address.
        grad(transformable(torch.Tensor.data_ptr))(x)
