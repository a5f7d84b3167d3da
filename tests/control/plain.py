"""The plain spellings, and the stacks of transforms under which samples are masked."""

from types import SimpleNamespace

import pytest
import torch
from torch.func import grad, jacfwd, jacrev
from torch.testing import assert_close

import functx
from functx._core.pytree import flatten, unflatten
from tests.nesting import loop
from tests.paths import only_fast_paths


def cond(pred, true_fn, false_fn, operands=()):
    return true_fn(*operands) if pred else false_fn(*operands)


def while_loop(cond_fn, body_fn, carry):
    while cond_fn(*carry):
        carry = body_fn(*carry)
    return tuple(carry)


def scan(f, carry, xs=None, length=None, reverse=False, checkpoint_every=None):
    columns, skeleton = flatten(xs)
    order, ys = range(len(columns[0]) if length is None else length), {}
    for at in reversed(order) if reverse else order:
        carry, ys[at] = f(carry, unflatten(skeleton, [x[at] for x in columns]))
    stacks = zip(*(flatten(ys[at]).leaves for at in order), strict=True)
    return carry, unflatten(flatten(ys[0]).skeleton, [*map(torch.stack, stacks)])


PLAIN = SimpleNamespace(cond=cond, while_loop=while_loop, scan=scan, checkpoint=lambda f: f)

either_vmap = pytest.mark.parametrize("vmap", [torch.vmap, functx.vmap], ids=["torch", "functx"])


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def total(f):
    return lambda *args: sum(y.sum() for y in flatten(f(*args)).leaves)


def backward(f):
    def gradients(*args):
        args = [x.detach().requires_grad_() for x in args]
        return torch.autograd.grad(total(f)(*args), args, materialize_grads=True)

    return gradients


BOTH = (0, 1)
STACKS = {
    "vmap": lambda over, f: over(f),
    "vmap(grad)": lambda over, f: over(grad(total(f), BOTH)),
    "grad(vmap)": lambda over, f: grad(total(over(f)), BOTH),
    "backward(vmap)": lambda over, f: backward(over(f)),
    "vmap(jacfwd)": lambda over, f: over(jacfwd(f, BOTH)),
    "vmap(jacrev(grad))": lambda over, f: over(jacrev(grad(total(f)), BOTH)),
    "grad(vmap(grad))": lambda over, f: grad(total(over(grad(total(f)))), BOTH),
}


def assert_equals_the_loop(build, w, xs, vmap=torch.vmap, stacks=STACKS):
    """`build(names)` is a function of a shared `w` and a sample, which must keep the fast path."""
    for name in stacks:
        wanted = STACKS[name](lambda g: loop(g, (None, 0)), build(PLAIN))(w, xs)
        with only_fast_paths():
            got = STACKS[name](lambda g: vmap(g, (None, 0)), build(functx))(w, xs)
        assert_close(got, wanted, msg=lambda m, name=name: f"{name}: {m}")
