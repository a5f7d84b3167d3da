"""`checkpoint` through the nesting harness."""

import pytest
import torch
from torch import nn
from torch.func import functional_call

from functx import checkpoint, transformable
from tests import nesting
from tests.checkpoint.models import Cube, Stack, double


def same(f):
    return f


def elementwise(wrap):
    return wrap(lambda x, w: (x * w).sin() * x)


def closure(wrap):
    return lambda x, w: wrap(lambda x: (x * w).sin() * w)(x)


def trees(wrap):
    def f(tree, *, power, unused):
        a, (b, _) = tree["a"], tree["rest"]
        return {"y": [(a * b).cos() ** power, a], "index": a.argmax(), "constant": a.new_ones(2)}

    return lambda x, w: wrap(f)({"a": x, "rest": (w, None)}, power=2, unused=w)


def nested(wrap):
    def f(x, w):
        inner = wrap(lambda x: (x * w).tanh())
        return wrap(lambda x: inner(inner(x).exp()) * w)(x)

    return f


def custom_function(wrap):
    """Without `transformable`, two forward passes miss the second derivative of its `jvp`."""
    return transformable(lambda x, w: wrap(lambda x: Cube.apply(w) * Cube.apply(x).sin())(x))


def module(wrap):
    model = Stack(wrap, nn.Sequential(nn.Linear(3, 3), nn.Tanh())).double()
    nn.init.ones_(model.blocks[0][0].bias)
    return lambda x, w: functional_call(model, {"blocks.0.0.weight": w.outer(w).sin()}, (x,))


def transforms_inside(wrap):
    def f(x, w):
        slope = torch.func.grad(lambda x: (x * w).sin().sum())
        return wrap(lambda x: torch.vmap(torch.mul)(torch.vmap(slope)(x).T, w))(x)

    return f


def pullback_inside(wrap):
    return lambda x, w: wrap(lambda x: torch.func.vjp(lambda x: (x * w).sin(), x)[1](x.cos())[0])(x)


CASES = [elementwise, closure, trees, nested, custom_function, module, transforms_inside]
CASES += [pullback_inside]


@pytest.mark.parametrize("case", CASES)
def test_nests(case):
    f, plain, args = case(checkpoint), case(same), (double(2, 3), double(3))
    nesting.assert_nests(f, plain, *args, depth=3 if case is closure else 2)
    nesting.assert_each_argument(f, plain, *args)
    if torch.__version__ < "2.13" and case in (transforms_inside, pullback_inside):
        pytest.skip("the rest runs in inference mode, where this torch's own vjp gives zeros")
    nesting.assert_autograd(f, plain, *args)


def test_the_other_laws():
    f, plain, args = closure(checkpoint), closure(same), (double(2, 3), double(3))
    nesting.assert_duals_inside_transforms(f, plain, *args)
    nesting.assert_threads(f, *args)
    nesting.assert_dtypes(f, plain, *args)
    nesting.assert_stays_on_meta(f, *args)
    nesting.assert_finite_differences(f, *args)


@pytest.mark.parametrize("case", [trees, nested, module])
def test_compiles(case):
    nesting.assert_compiles(case(checkpoint), case(same), double(2, 3), double(3), fullgraph=True)
