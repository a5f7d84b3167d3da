"""A user's `autograd.Function` under stacks with two forward passes."""

from itertools import permutations

import pytest
import torch
from torch.autograd import Function
from torch.func import jacfwd, jacrev, jvp, vmap

from functx import transformable


class Saving(Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)
        ctx.save_for_forward(*inputs, output)


class Exp(Saving):
    """Its rules use its output, and an integer tensor."""

    @staticmethod
    def forward(x, count):
        return (count * x).exp()

    @staticmethod
    def backward(ctx, cotangent):
        _, count, y = ctx.saved_tensors
        return count * y * cotangent, None

    @staticmethod
    def jvp(ctx, tangent, _):
        _, count, y = ctx.saved_tensors
        return count * y * tangent


class Sine(Function):
    """Each rule applies it again, and the input is kept as an attribute."""

    @staticmethod
    def forward(x, phase=0.0):
        return (x + phase).sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.x, ctx.phase = inputs

    @staticmethod
    def backward(ctx, cotangent):
        return Sine.apply(ctx.x, ctx.phase + torch.pi / 2) * cotangent, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return Sine.apply(ctx.x, ctx.phase + torch.pi / 2) * tangent

    @staticmethod
    def vmap(info, in_dims, x, phase):
        return Sine.apply(x, phase), in_dims[0]


class Twice(Saving):
    """Linear, which is wrong too once its input is not."""

    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent

    @staticmethod
    def jvp(ctx, tangent):
        return 2 * tangent


TWO = torch.tensor(2)
CASES = {
    "saved output": (lambda x: Exp.apply(x, TWO), lambda x: (2 * x).exp()),
    "recursive": (Sine.apply, torch.sin),
    "linear": (Twice.apply, lambda x: 2 * x),
}


def batched(f):
    return lambda x: vmap(f)(torch.stack([x, x.cos()]))


STACKS = [(jacfwd, jacfwd), (jacfwd, jacfwd, jacfwd)]
STACKS += [s for other in (jacrev, batched) for s in set(permutations([jacfwd, jacfwd, other]))]


@pytest.mark.parametrize(("f", "plain"), CASES.values(), ids=CASES)
def test_every_stack_with_two_forward_passes_is_right(f, plain):
    def derivative(g, stack):
        def bent(x):
            return g(x * x.sum()).sin()

        for transform in stack:
            bent = transform(bent)
        return bent(torch.tensor([0.3, -0.7], dtype=torch.float64))

    for stack in STACKS:
        torch.testing.assert_close(derivative(transformable(f), stack), derivative(plain, stack))


def test_torch_still_needs_it_and_the_class_is_left_alone():
    x, rule = torch.tensor(0.5), Sine.jvp
    torch.testing.assert_close(jacfwd(jacfwd(transformable(Sine.apply)))(x), -x.sin())
    assert Sine.jvp is rule
    assert jacfwd(jacfwd(lambda x: Exp.apply(x, TWO)))(x) == 0


class Cube(Saving):
    """As a kernel from outside torch is, its `forward` is not differentiable."""

    @staticmethod
    def forward(x):
        return x.detach() ** 3

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_compiler_keeps_a_jvp_rule_or_names_it(backend):
    def derivative(f):
        return lambda x: jvp(f, (x,), (torch.ones_like(x),))[1]

    first, x = derivative(transformable(lambda x: Cube.apply(x))), torch.tensor(2.0)
    for f in (first, derivative(first)):
        torch.compiler.reset()
        assert torch.compile(f, backend=backend)(x) == 12
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"ignore the rules of Cube|Unsupported custom jvp"):
        torch.compile(first, backend=backend, fullgraph=True)(x)


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
def test_the_compiler_does_not_differentiate_forward_in_place_of_backward():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, gradient: gradient)

    f, x = transformable(lambda x: StraightThrough.apply(x)), torch.tensor(2.3)
    torch.compiler.reset()
    assert torch.compile(lambda x: jvp(f, (x,), (x,))[1], backend="eager")(x) == x
