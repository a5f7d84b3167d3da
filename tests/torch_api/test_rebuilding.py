"""The compiler's variables can be turned back into the objects that they stand for."""

import functools
from typing import NamedTuple

import torch
from torch import nn
from torch.func import grad

from functx._torch.constants import while_tracing
from functx._torch.rebuilding import NotRealError, outside_the_trace, rebuilt
from functx._torch.running import in_transform

FOUND = []


class Pair(NamedTuple):
    first: object
    second: object


@while_tracing
def _keep():
    try:
        FOUND.append(rebuilt("value", "free"))
    except NotRealError as error:
        FOUND.append(error)
    FOUND.append(outside_the_trace(lambda: (torch.compiler.is_compiling(), in_transform())))


def keep(value, free=None):
    _keep()


def traced(f, *args):
    FOUND.clear()
    torch.compiler.reset()
    torch.compile(f, backend="eager", fullgraph=True)(*args)
    assert FOUND[1] == (False, False)
    return FOUND[0]


def test_inputs_are_the_real_ones_in_every_container():
    def f(x, model):
        keep({"pair": Pair(x, [model, 2.5]), 3: (model.forward, functools.partial(max, x, key=1))})
        return x + 1

    x, model = torch.ones(2), nn.Linear(2, 2)
    found = traced(f, x, model)
    assert found["pair"].first is x
    assert found["pair"].second == [model, 2.5]
    method, bound = found[3]
    assert method == model.forward
    assert (bound.func, bound.args[0] is x, bound.keywords) == (max, True, {"key": 1})


def test_a_function_that_the_trace_has_made_runs():
    def f(x):
        def power(n, base=2, *, start=1):
            return x * start if n == 0 else base * power(n - 1)

        keep(power)
        return x + 1

    assert traced(f, torch.ones(2))(3).tolist() == [8, 8]


def test_a_computed_tensor_is_made_up_only_if_it_is_free_or_differentiated():
    def free(x):
        y = x.double().expand(3, 2)
        keep(y, [y])
        return y

    def constant(x):
        keep(y := x.sin(), [])
        return y

    def differentiated(x):
        return constant(x).sum()

    x = torch.ones(2)
    found = traced(free, x)
    assert (type(found), found.shape, found.dtype) == (torch.Tensor, (3, 2), torch.float64)
    assert isinstance(traced(constant, x), NotRealError)
    assert traced(grad(differentiated), x).shape == (2,)
