import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, vmap

from functx._torch.constants import while_tracing
from functx._torch.running import derivative_count
from functx._torch.tracing import (
    calls_builtin_abs,
    calls_traced,
    reads_earlier_tensors,
    steps_traced,
)


def test_the_front_end_shows_which_steps_read_earlier_ones():
    def f(x):
        first = steps_traced()
        a = x.sin()
        last = steps_traced()
        b = x.cos()
        before = reads_earlier_tensors(first, last, last)
        return a + b, last - first, before, reads_earlier_tensors(first, last, last)

    assert torch.compile(f, backend="eager", fullgraph=True)(torch.ones(2))[1:] == (1, False, True)


def test_the_built_in_abs_is_told_from_the_method():
    def f(x):
        first = steps_traced()
        a = x.abs() + torch.abs(x) + abs(-2)
        before = calls_builtin_abs(first)
        b = abs(x)
        return a + b, before, calls_builtin_abs(first), calls_builtin_abs(steps_traced())

    found = torch.compile(f, backend="eager", fullgraph=True)(torch.ones(2))
    assert found[1:] == (False, True, False)


def test_the_transforms_that_are_being_traced_are_running():
    def f(x):
        return (x * x * derivative_count()).sum()

    def both(x):
        return grad(f)(x), jacfwd(vmap(grad(f)))(x).sum(0)

    found = torch.compile(both, backend="eager", fullgraph=True)(torch.ones(2))
    assert [x.tolist() for x in found] == [[2, 2], [4, 4]]


def test_the_graph_holds_the_arguments_of_calls_that_no_mode_is_shown():
    @while_tracing
    def described(start):
        return [(f.__name__, args[1], tuple(y.shape)) for f, args, _, y in calls_traced(start)]

    def f(x):
        start = steps_traced()
        return F.pad(x, (3, 0))[9:], described(start)

    found = torch.compile(f, backend="eager", fullgraph=True)(torch.ones(2))[1]
    assert found == [("pad", (3, 0), (5,)), ("getitem", slice(9, None), (0,))]
