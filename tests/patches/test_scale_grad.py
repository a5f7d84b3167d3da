import pytest
import torch
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from functx import scale_grad
from tests import nesting
from tests.patches import plain

INF = torch.inf


def test_is_lawful():
    x = torch.randn(2, 3, dtype=torch.float64)
    scale = torch.tensor([0.5, -2.0, 0.0], dtype=torch.float64)
    nesting.assert_lawful(scale_grad, plain.scale_grad, x, scale, fullgraph=True, finite_diff=False)


def test_a_hessian_is_scaled_on_both_sides():
    x, scale = torch.tensor([1.0, 2.0]), torch.tensor([2.0, 3.0])
    for second in (hessian, lambda f: jacfwd(jacfwd(f)), lambda f: jacrev(jacrev(f))):
        assert second(lambda x: scale_grad(x, scale).prod())(x).tolist() == [[0, 6], [6, 0]]


@pytest.mark.parametrize("wrap", [lambda f: f, functionalize], ids=["eager", "arithmetic"])
@pytest.mark.parametrize("scale", [0.25, 0.0, -3.0])
def test_special_values_come_through(wrap, scale):
    x = torch.tensor([-0.0, 0.0, 1e-45, 3e38, torch.nan] + [INF, -INF] * (scale >= 0))
    f = wrap(lambda x: scale_grad(x, scale))
    y, pull = torch.func.vjp(f, x)
    assert_close(y, x, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(y.signbit(), x.signbit())
    assert pull(torch.ones_like(x))[0].tolist() == [scale] * len(x)
    assert torch.func.jvp(f, (x,), (torch.ones_like(x),))[1].tolist() == [scale] * len(x)


def test_what_arithmetic_cannot_express_is_refused_when_compiled():
    x = torch.tensor([INF], requires_grad=True)
    y = scale_grad(x, -1.0)
    assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (INF, -1)
    torch.compiler.reset()
    with pytest.raises(ValueError, match=r"not negative where x is infinite, got -1\.0"):
        torch.compile(scale_grad, fullgraph=True, backend="aot_eager")(x, -1.0)


def test_python_scales_keep_their_precision():
    x = torch.ones(2, dtype=torch.float64)
    assert grad(lambda x: scale_grad(x, 0.1).sum())(x).tolist() == [0.1, 0.1]
    assert grad(lambda x: scale_grad(x, [0.1, 0.3]).sum())(x).tolist() == [0.1, 0.3]
    tiny = grad(lambda x: 1024 * scale_grad(x, 2.0**-30))(torch.tensor(1.0).half())
    assert tiny.item() == 2.0**-20


def test_plain_backward_through_a_batch_of_scales():
    x = torch.ones(2, requires_grad=True)
    y = vmap(scale_grad, (None, 0))(x, torch.tensor([1.0, 10.0]))
    assert torch.autograd.grad(y, x, torch.tensor([[1.0, 2], [3, 4]]))[0].tolist() == [31, 42]


@pytest.mark.parametrize("wrap", [lambda f: f, functionalize], ids=["eager", "arithmetic"])
def test_complex_values(wrap):
    x = torch.tensor([1 + 2j])
    assert_close(grad(wrap(lambda x: scale_grad(x, 3).abs().square().sum()))(x), 6 * x)


def test_a_changing_python_scale_compiles():
    torch.compiler.reset()
    f = grad(lambda x, scale: scale_grad(x, scale).sum())
    compiled = torch.compile(f, fullgraph=True, backend="aot_eager")
    for scale in (0.1, -0.2, 0.3):
        assert compiled(torch.ones(1, dtype=torch.float64), scale).item() == scale


def test_an_exported_program_keeps_the_scale():
    class Reversal(torch.nn.Module):
        def forward(self, x):
            return scale_grad(x, -2.0).sum()

    x = torch.ones(2, requires_grad=True)
    program = torch.export.export(Reversal(), (torch.ones(2),)).module()
    assert torch.autograd.grad(program(x), x)[0].tolist() == [-2, -2]


def test_bad_scales():
    with pytest.raises(ValueError, match=r"broadcast to the shape \(3,\)"):
        scale_grad(torch.ones(3), torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"broadcast to the shape \(3,\)"):
        vmap(scale_grad)(torch.ones(2, 3), torch.ones(2, 2))
    with pytest.raises(TypeError, match="scale must be real"):
        scale_grad(torch.ones(3), 1j)
    with pytest.raises(TypeError, match="scale must be a tensor"):
        scale_grad(torch.ones(3), None)
