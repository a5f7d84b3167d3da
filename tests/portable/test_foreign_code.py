"""Functions that lack a rule, operators of `torch.library`, and TorchScript."""

import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.func import grad, jacfwd, jacrev, jvp, linearize, vmap
from torch.testing import assert_close

from functx import masked_jacfwd, masked_jacrev, sparse_hessian, transformable
from tests.portable.cases import fixed
from tests.portable.stacks import run

pytestmark = [
    pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit."),
    pytest.mark.skipif(
        not hasattr(torch.jit, "script"),
        reason="this torch has no TorchScript, and bound copies of its `apply` are built in",
    ),
]

FIRST = ("r", "f", "vr", "vf", "rv", "fv")
SECOND = ("rr", "rf", "fr", "ff")
X = fixed(3)


def assert_equal_under(stacks, f, plain):
    def bent(g):
        return lambda t, example=0: g((t + 0.4 + example / 8).exp() * t.flip(0).cos()).sin()

    for stack in stacks:
        assert_close(run(stack, transformable(bent(f))), run(stack, bent(plain)), msg=stack)


class Product(Function):
    """Saves an input, an output and an attribute, and asks which gradients are needed."""

    @staticmethod
    def forward(ctx, x, w, power=1):
        y = (x * w).exp()
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, y)
        ctx.w, ctx.power = w, power
        return y**power if power != 1 else y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * y * ctx.w, g * y * x if ctx.needs_input_grad[1] else None, None


product = Product.apply  # bound before any transform runs


class Mixed(Function):
    """Has an output that is shared, one that is an input, an integer and one that is fixed."""

    @staticmethod
    def forward(ctx, x, shared):
        fixed = x.cos()
        ctx.mark_non_differentiable(fixed)
        return shared * 2, x, x.argmax(), fixed, x + shared, "text"

    @staticmethod
    def backward(ctx, a, b, _, fixed, c, __):
        return b + c + fixed, 2 * a + c


class NoRules(Function):
    forward = staticmethod(lambda x: x**3)
    setup_context = staticmethod(lambda ctx, inputs, _: setattr(ctx, "x", inputs[0]))
    backward = staticmethod(lambda ctx, g: 3 * ctx.x**2 * g)


class Keeping(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    backward = staticmethod(lambda ctx, g: g * ctx.saved_tensors[0])


class Once(NoRules):
    backward = staticmethod(once_differentiable(NoRules.backward))


@torch.library.custom_op("functx_test::times", mutates_args=())
def times(x: Tensor, w: Tensor, *, scale: float = 1.0) -> Tensor:
    return torch.from_numpy(scale * x.numpy(force=True) * w.numpy(force=True))


def _set_up_times(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs)
    ctx.options = keyword_only_inputs


times.register_autograd(
    lambda ctx, g: tuple(times(g, x, **ctx.options) for x in ctx.saved_tensors[::-1]),
    setup_context=_set_up_times,
)

LIBRARY = torch.library.Library("functx_test", "FRAGMENT")
LIBRARY.define("squares(Tensor[] xs, int offset) -> Tensor[]")
LIBRARY.impl("squares", lambda xs, offset: [x * x + offset for x in xs], "CPU")
torch.library.register_autograd(
    "functx_test::squares",
    lambda ctx, gs: ([2 * x * g for x, g in zip(ctx.saved_tensors, gs, strict=True)], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]),
    lib=LIBRARY,
)
LIBRARY.define("bare(Tensor x) -> Tensor")
LIBRARY.impl("bare", lambda x: 2 * x, "CPU")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", lambda x: x * x, "CompositeImplicitAutograd")
ops = torch.ops.functx_test

CASES = {
    "no setup_context": (lambda x: product(x, x.flip(0)), lambda x: (x * x.flip(0)).exp()),
    "a constant": (lambda x: Product.apply(x, X[:2], 1), lambda x: (x * X[:2]).exp()),
    "no jvp or vmap": (NoRules.apply, lambda x: x**3),
    "custom_op": (lambda x: times(x, x.sin(), scale=2.0), lambda x: 2 * x * x.sin()),
}


@pytest.mark.parametrize(("f", "plain"), CASES.values(), ids=CASES)
def test_every_stack(f, plain):
    assert_equal_under((*FIRST, *SECOND, "aa", "av", "vfr", "frv", "rff"), f, plain)


def test_an_operator_with_lists():
    def f(x):
        return sum(ops.squares([x, x.sin()], 1))

    assert_equal_under(("r", "f", "rr", "fr"), f, lambda x: x * x + x.sin() ** 2 + 2)


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_outputs_of_every_kind_under_vmap(transform):
    def total(function):
        def f(x, shared):
            a, b, index, fixed, c, _ = function(x, shared)
            return a.sin() * b * c + fixed * index

        return lambda *args: vmap(transformable(f), (0, None))(*args).sum(0)

    def plain(x, shared):
        return shared * 2, x, x.argmax(), x.cos().detach(), x + shared, None

    args = fixed(4, 3), X
    assert_close(*(transform(total(f), (0, 1))(*args) for f in (Mixed.apply, plain)))


@pytest.mark.parametrize("f", [NoRules.apply, lambda x: times(x, x * x)])
def test_dual_tensors_and_linearize(f):
    with forward_ad.dual_level():
        y = transformable(f)(forward_ad.make_dual(X, X.cos()))
        assert_close(forward_ad.unpack_dual(y).tangent, 3 * X * X * X.cos())
    assert_close(masked_jacfwd(f, None)(X), (3 * X * X).diag())


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize():
    assert_close(linearize(transformable(NoRules.apply), X)[1](X), 3 * X**3)


def test_complex_numbers():
    class Square(Function):
        forward = staticmethod(lambda ctx, z: (ctx.save_for_backward(z), z * z)[1])
        backward = staticmethod(lambda ctx, g: 2 * ctx.saved_tensors[0].conj() * g)

    z, t = fixed(2, 3, dtype=torch.complex128)
    assert_close(jvp(transformable(Square.apply), (z,), (t,))[1], 2 * z * t)


@pytest.mark.parametrize(
    ("function", "plain", "cause"),
    [(Once, lambda x: x**3, "once_differentiable"), (Keeping, torch.sin, "computed and kept")],
)
def test_a_second_derivative_that_would_be_lost_raises(function, plain, cause):
    assert_equal_under(FIRST, function.apply, plain)
    f = transformable(lambda x: function.apply(x) + x * x)
    for stack in (*SECOND, *["aa"] * (function is Once)):
        with pytest.raises(NotImplementedError, match=cause):
            run(stack, f)
    with pytest.raises(NotImplementedError, match=cause):
        sparse_hessian(lambda x: f(x).sum())(X)


def with_backward(backward):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(2 * x.detach().numpy()))
    return type("Own", (Function,), {"forward": forward, "backward": staticmethod(backward)}).apply


@pytest.mark.parametrize(
    "backward",
    [
        lambda _, g: torch.from_numpy(2 * g.detach().numpy()),
        lambda _, g: torch.from_numpy(2 * g.numpy(force=not g.requires_grad)),
        lambda _, g: 1e-20 * g.detach(),
        lambda _, g: g + g.detach(),
        lambda _, g: 2 * g.clamp(-1, 1),
    ],
    ids=["NumPy", "NumPy, not detached", "tiny", "partly detached", "not linear"],
)
def test_a_backward_that_cannot_be_transposed_raises(backward):
    with pytest.raises(NotImplementedError, match="define a jvp"):
        jacfwd(transformable(with_backward(backward)))(X)


@pytest.mark.parametrize("read", [Tensor.numpy, lambda g: np.asarray(g.detach())])
def test_numpy_in_both_rules(read):
    double = with_backward(lambda _, g: torch.from_numpy(2 * read(g)))
    f, wanted = transformable(lambda x: double(x).sin()), 2 * (2 * X).cos()
    assert_close(grad(lambda x: f(x).sum())(X), wanted)
    assert_close(jacrev(f)(X), wanted.diag())
    assert_close(masked_jacrev(f, [2, 0])(X), wanted.diag()[[2, 0]])
    for second in (jacrev(jacrev(f)), jacrev(grad(lambda x: f(x).sum()))):
        with pytest.raises(NotImplementedError, match="its backward uses NumPy"):
            second(X)
    with pytest.raises(RuntimeError, match=r"functx\.vmap runs such a function"):
        vmap(f)(X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_whose_terms_cancel_is_transposed(dtype):
    class Softmax(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(p := x.softmax(0))
            return p

        @staticmethod
        def backward(ctx, g):
            return ctx.saved_tensors[0] * (g - (g * ctx.saved_tensors[0]).sum())

    for x in torch.tensor([[20.0, 0, 1], [0.5, 0, 1]], dtype=dtype):
        wanted = jacfwd(lambda x: x.softmax(0))(x)
        assert_close(jacfwd(transformable(Softmax.apply))(x), wanted, atol=0.01, rtol=0.02)


def test_a_function_that_works_in_place():
    class Double(Function):
        forward = staticmethod(lambda ctx, x: (ctx.mark_dirty(x), x.mul_(2))[1])
        backward = staticmethod(lambda ctx, g: 2 * g)

    def f(x):
        y = x.sin()
        Double.apply(y)
        return y

    assert_close(jacrev(transformable(f))(X), (2 * X.cos()).diag())


def test_tensors_that_the_transforms_cannot_follow_raise():
    class Hiding(Function):
        forward = staticmethod(lambda ctx, x: (setattr(ctx, "rule", lambda g: 2 * x * g), x * x)[1])
        backward = staticmethod(lambda ctx, g: ctx.rule(g))

    class Calling(Function):
        forward = staticmethod(lambda ctx, x, layer: layer(x))

    assert_close(jacrev(transformable(Hiding.apply))(X), 2 * X.diag())
    with pytest.raises(NotImplementedError, match="keeps a function on its ctx"):
        vmap(transformable(Hiding.apply))(X)
    with pytest.raises(NotImplementedError, match="not among its arguments"):
        jacrev(transformable(lambda w: Calling.apply(X, lambda x: x * w)))(X)


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_an_operator_without_a_derivative_raises_only_if_one_is_needed(transform):
    with pytest.raises(NotImplementedError, match="register_autograd"):
        transform(transformable(ops.bare))(X)
    f = transformable(lambda x: ops.bare(x.detach()) * ops.composite(x))
    assert_close(transform(f)(X), (4 * X * X).diag())


def test_the_compiler_keeps_an_operator_s_tangent():
    def f(x):
        return jvp(transformable(lambda x: times(x, x)), (x,), (x,))[1]

    times.register_fake(lambda x, w, scale=1.0: torch.empty_like(x))
    torch.compiler.reset()
    assert_close(torch.compile(f, backend="eager")(X), 2 * X * X)


def test_torch_is_left_as_it_was_and_other_threads_see_no_change():
    def state():
        return Function.apply.__code__, vars(torch.ScriptFunction)["__call__"]

    def elsewhere():
        with pytest.raises(RuntimeError, match="setup_context"):
            jacrev(Keeping.apply)(X)
        refused.append(True)

    def f():
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        raise KeyError

    before, refused = state(), []
    with pytest.raises(KeyError):
        transformable(f)()
    assert refused
    assert state() == before


class Pair(NamedTuple):
    first: Tensor
    count: int


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.calls = nn.LayerNorm(3), nn.Linear(2, 3), 0

    def forward(self, x, steps: int = 2, scale: float | None = None):
        self.calls += 1
        if x.dim() != 1:
            raise ValueError(f"x has {x.dim()} dims")
        rows: list[Tensor] = []
        for step in range(steps):
            rows.append(self.norm(self.linear(x * (step + 1)) / x.size(0) ** 0.5))
        low, high = torch.stack(rows).to(torch.float64).chunk(2, dim=0)
        named = {"y": (low * high)[0, :2] if scale is None else low[0, 1:] * scale}
        return Pair(named["y"], len(rows))


@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_rules_reach_into_torchscript(kind):
    layer = Scriptable().double()
    if kind == "scripted":
        script = torch.jit.script(layer)
        f = lambda x: script(x, scale=None).first  # noqa: E731
    else:
        f = torch.jit.trace(lambda x: layer.requires_grad_(False)(x).first, X[:2].clone())
    plain = transformable(lambda x: layer(x).first)
    assert_equal_under(("r", "ff", "vfr", "aa"), f, plain)


def test_a_script_keeps_its_state_and_its_errors():
    script = torch.jit.script(Scriptable().double())
    assert transformable(script)(X[:2], 4, scale=2.0).count == 4
    assert script.calls == 1
    with pytest.raises(torch.jit.Error, match="x has 2 dims"):
        transformable(script)(fixed(2, 2))
    with pytest.raises(TypeError, match="do not fit"):
        transformable(script)(X[:2], stops=4)


def test_no_grad_in_a_script():
    def f(x):
        with torch.no_grad():
            size = x.abs().max()
        return F.layer_norm(x / size, (3,), eps=1.0)

    assert_close(*(jacrev(jacrev(transformable(g)))(X) for g in (torch.jit.script(f), f)))


def test_a_script_that_cannot_be_followed_runs_unless_it_needs_a_rule():
    source = "def f(x):\n    return torch.{}(x) * x.size().pop()\n"
    unit = [torch.jit.CompilationUnit(source.format(name)) for name in ("tanh", "det")]
    assert_close(jacfwd(transformable(lambda x: unit[0].f(x)))(X), (3 / X.cosh() ** 2).diag())
    with pytest.raises(NotImplementedError, match=r"det.* needs a rule"):
        jacfwd(transformable(unit[1].f))(fixed(2, 2))


@pytest.mark.filterwarnings("ignore:`isinstance.treespec")
@pytest.mark.parametrize("kind", ["fx", "exported", "decomposed"])
def test_graph_modules(kind):
    layer = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.GLU(0), nn.PReLU()).double()
    x = fixed(2, 3)
    if kind == "fx":
        module = torch.fx.symbolic_trace(layer)
    else:
        program = torch.export.export(layer, (x,))
        module = (program.run_decompositions() if kind == "decomposed" else program).module()
    got, wanted = (jacfwd(jacfwd(transformable(f)))(x) for f in (module, layer))
    assert_close(got, wanted)
