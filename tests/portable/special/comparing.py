"""A function at a special point, against a spelling by hand that has none."""

from functools import cache, partial

import torch
from torch.func import jacfwd, jacrev, vmap
from torch.testing import assert_close

from functx import transformable

TRANSFORMS = {
    "r": jacrev,
    "f": jacfwd,
    "a": lambda f: partial(torch.autograd.functional.jacobian, f, create_graph=True),
    "v": lambda f: lambda t: vmap(f)(t.repeat(2, 1)).mean(0),
}


def run(stack, f):
    """The derivative at zero that a stack of transforms gives, spelled outermost first."""
    for letter in reversed(stack):
        f = TRANSFORMS[letter](f)
    return f(T([0.0, 0.0])).detach()


def T(values):
    return torch.tensor(values, dtype=torch.float64)


def moving(f, *points):
    """`f` as a function of two numbers, each of which moves every argument away from its point."""

    def moved(t):
        arguments = []
        for at, x in enumerate(points):
            steps = torch.arange(2 * x.numel(), dtype=t.dtype).view(*x.shape, 2) + 1 + at
            arguments.append(x + (steps.sin() * t.expm1()).sum(-1))
        y = f(*arguments).flatten()
        return (y * torch.arange(len(y)).cos()).sum().sin()

    return moved


def assert_true(f, plain, *points, stacks):
    @cache
    def wanted(stack):
        return run(stack, moving(plain, *points))

    for stack in stacks:
        truth = wanted("a" * len(stack.replace("v", "")))
        assert truth.isfinite().all(), "the spelling by hand has a special point too"
        got = run(stack, transformable(moving(f, *points)))
        assert_close(got, truth, msg=lambda text, stack=stack: f"{stack}: {text}")


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")
