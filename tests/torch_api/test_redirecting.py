"""The calls that no function mode sees, and what torch keeps of a user's rules."""

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from functx import transformable
from functx._torch.calls import Calls
from functx._torch.functions import registered_rules, under_once_differentiable
from functx._torch.kernels import is_held_elsewhere


@pytest.mark.filterwarnings("ignore:`torch.jit.")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_no_mode_sees_an_old_function_or_a_script():
    class Old(Function):
        forward = staticmethod(lambda ctx, x: x)

    x, seen = torch.ones(()), []
    script = torch.jit.trace(torch.sin, x)
    with Calls(lambda func, args, kwargs: seen.append(func) or func(*args, **kwargs)):
        script(x)
        assert not seen
        with pytest.raises(RuntimeError, match="setup_context"):
            torch.func.grad(Old.apply)(x)
    assert Function.apply.__code__.co_freevars == ("__class__",)


def test_no_mode_sees_set_which_tensor_inherits():
    x, y, seen = torch.ones(2), torch.zeros(3), []
    with Calls(lambda func, args, kwargs: seen.append(func) or func(*args, **kwargs)):
        x.set_(y)
    assert not seen
    assert "set_" not in vars(torch.Tensor)


def test_an_old_function_is_reached_however_torch_defines_apply():
    class Old(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, cotangent: 2 * cotangent)

    before = vars(Function)["apply"]
    assert torch.func.grad(transformable(lambda x: Old.apply(x)))(torch.ones(())) == 2
    assert vars(Function)["apply"] is before


def test_once_differentiable_is_found_under_another_decorator():
    def backward(ctx, cotangent):
        return cotangent

    narrow = torch.amp.custom_bwd(device_type="cpu")
    assert under_once_differentiable(narrow(once_differentiable(backward))) is backward
    assert under_once_differentiable(narrow(backward)) is None


def test_registered_rules_are_found():
    library = torch.library.Library("functx_rules", "FRAGMENT")
    for name, argument in [("one", "Tensor"), ("many", "Tensor[]")]:
        library.define(f"{name}({argument} x) -> Tensor")
        op = getattr(torch.ops.functx_rules, name).default
        assert registered_rules(op) == (None, None)
        torch.library.register_autograd(op, print, setup_context=repr, lib=library)
        assert registered_rules(op) == (repr, print)
    assert registered_rules(torch.ops.aten.sin.default) is None


def test_a_graph_holds_the_constant_that_it_saves():
    def f(x):
        assert not is_held_elsewhere(constant)
        y = x * constant
        assert is_held_elsewhere(constant)
        return y

    constant = torch.tensor(2)
    torch.func.grad(f)(torch.ones(()))
