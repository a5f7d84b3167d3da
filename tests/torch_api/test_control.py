"""What masked control flow, and the catching of torch's own, rely on."""

import inspect

import torch
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from functx._torch import higher_order
from functx._torch.control import back_at, has_values, may_be_view, one_sample, writes_to_its_first
from functx._torch.intercepting import intercepting
from functx._torch.settings import eager_stance
from functx._torch.substituting import level_of
from functx._torch.trees import torch_pytree


def test_one_sample_of_some_vmaps():
    x = torch.randn(2, 3, 4, 5)

    def picked(positions):
        return vmap(vmap(vmap(lambda x: one_sample(x, positions), 1), 0), 3)(x)

    assert_close(picked({2: 1}), x[1:].permute(3, 0, 2, 1).expand(5, 2, 4, 3))
    assert_close(picked({1: 4, 3: 2}), x[None, :, None, :, 2, 4].expand(5, 2, 4, 3))


def test_suspended_transforms_wrap_nothing():
    def outer(x):
        def inner(y):
            with back_at(1):
                assert level_of(x * 2) == 1
            assert level_of(x * 2) == 2
            return y

        return grad(inner)(x)

    grad(outer)(torch.ones(()))


def test_only_a_real_trace_hides_values():
    x, seen = torch.ones(()), []
    make_fx(lambda x: seen.append(has_values(x)))(x)
    with intercepting(lambda op, args, kwargs: op(*args, **kwargs), as_trace=True):
        seen.append(has_values(x))
    assert [*seen, has_values(x), has_values(x.to("meta"))] == [False, True, True, False]


def test_schemas_tell_views_and_writes():
    assert all(map(may_be_view, ["reshape", "unbind", "to", "add_", "__getitem__"]))
    assert all(map(writes_to_its_first, ["add_", "copy_", "__iand__", "__iadd__", "__setitem__"]))
    assert not any(may_be_view(name) or writes_to_its_first(name) for name in ("add", "sin", ""))


def test_the_operator_of_a_loop_knows_the_structure_of_the_carry():
    class Catching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not higher_order.while_loop_operator:
                return func(*args, **kwargs or {})
            return torch_pytree.tree_unflatten(args[2], higher_order.structure_of_carry(args[1]))

    carry = ({"x": torch.ones(2)}, [torch.ones(())])
    torch.compiler.reset()
    with eager_stance(), Catching():
        assert_close(torch.while_loop(bool, tuple, carry), (carry, ()))


def test_the_exchanged_code_takes_the_same_arguments_and_spares_other_callers():
    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    def state():
        return [(f.__code__, [*inspect.signature(f).parameters]) for f in functions]

    functions = torch.cond, torch.while_loop
    before = state()
    higher_order.redirect_control_flow(Mode)
    try:
        assert [names for _, names in state()] == [names for _, names in before]
        assert torch.cond(True, abs, int, -torch.ones(1)) == 1  # functx's wants a tuple.
        with Mode():
            assert torch.while_loop(bool, lambda text: (text[1:],), ["ab"]) == ("",)
    finally:
        higher_order.redirect_control_flow(None)
    assert state() == before
