"""dedup against plain `f`, under every transform."""

import itertools
import math

import pytest
import torch
from torch.func import functionalize, grad, jacfwd, jacrev, jvp, linearize, vmap
from torch.testing import assert_close

from functx import Dedup, dedup
from tests import nesting
from tests.paths import only_fast_paths

X = torch.tensor([0.5, -1.0, 0.5, 2.0, -1.0, 0.5], dtype=torch.float64)
LONG = X.repeat(3)  # One example has more values than three vmaps have distinct ones.
W = torch.tensor([0.7, -0.4], dtype=torch.float64)


def both(make):
    """`make(dedup)` and its plain spelling."""
    return make(dedup), make(lambda f, *args, **options: f)


def assert_lawful_and_deduplicated(f, plain, *args, **options):
    """Running on all values would compare `f` with itself, so every stack must deduplicate."""
    with only_fast_paths():
        nesting.assert_lawful(f, plain, *args, finite_diff=False, **options)
    nesting.assert_finite_differences(f, *args, **options)  # Its steps leave no repeats.


@pytest.mark.parametrize("dim", [None, 0])
def test_which_stacks_deduplicate(dim):
    """Values do in all 85 stacks. Rows do unless they are differentiated."""
    steps = {"vmap": vmap, "grad": grad, "jacrev": jacrev, "jacfwd": jacfwd}
    stacks = [s for n in range(4) for s in itertools.product(steps, repeat=n)]
    seen, deduplicated = [], []
    for stack in stacks:
        g = dedup(lambda v: seen.append(len(v)) or v.sin(), dim=dim)
        for name in stack:
            g = steps[name](lambda x, g=g: g(x).sum())
        g(torch.ones(*[2] * stack.count("vmap"), 3))
        deduplicated += [stack] * (seen in ([3, 1], [1]))  # with or without a probe
        seen.clear()
    assert deduplicated == [s for s in stacks if dim is None or set(s) <= {"vmap"}]


def test_elementwise():
    assert_lawful_and_deduplicated(*both(lambda d: d(lambda x: x.sin() * x.exp())), X.view(2, 3))


def test_closed_over_tensor():
    def make(d):
        return lambda x, w: d(lambda v: torch.sin(w[0] * v) * w[1] + v * v)(x)

    assert_lawful_and_deduplicated(*both(make), LONG, W)


def test_several_keys_and_a_tree_of_outputs():
    def f(x, *, n, y):
        x, n, y = torch.broadcast_tensors(x, n, y)
        wide = torch.stack([x * y, x.sin(), y.cos() * n, x * x, x + y], -1)
        return {"wide": wide, "sign": x > 0, "rest": (x * y * y, x.exp() * y.sin())}

    def make(d):
        return lambda x, n, y: d(f)(x, n=n, y=y)

    n = torch.tensor([1, 2, 1, 1, 3, 1])
    assert_lawful_and_deduplicated(*both(make), X, n, torch.full((2, 1), 0.25).double())


def test_wide_output_of_parameters():
    def make(d):
        return lambda x, w: d(lambda v: torch.cat([v[:, None] * w, (v[:, None] * w).exp()], 1))(x)

    assert_lawful_and_deduplicated(*both(make), LONG, W)


def test_complex_keys_and_outputs():
    def make(d):
        return lambda a, b: d(lambda z: z * z.conj().exp())(torch.complex(a, b))

    for check in (nesting.assert_each_argument, nesting.assert_autograd):
        check(*both(make), X, X * X)


@pytest.mark.parametrize("dim", [0, -1])
def test_rows(dim):
    def f(x, w):
        return (x.movedim(dim, 0) * w).sin().cumsum(1).movedim(0, dim)

    rows = torch.stack([LONG, LONG * LONG], 1).movedim(0, dim)
    pair = both(lambda d: d(f, 0, dim=dim))
    assert_lawful_and_deduplicated(*pair, rows, W, wrt=[1])
    nesting.assert_nests(*pair, rows, W, depth=2)
    nesting.assert_autograd(*pair, rows, W)


def test_rows_of_ids_with_only_the_parameters_differentiated():
    def make(d):
        return lambda ids, table: d(lambda i: (table[i].prod(1) * 3).sin(), dim=0)(ids)

    ids = torch.tensor([[0, 1], [2, 2], [0, 1], [0, 1], [1, 0]]).repeat(3, 1)
    assert_lawful_and_deduplicated(*both(make), ids, torch.tensor([0.5, -1.0, 2.0]).double())


def test_module():
    assert_lawful_and_deduplicated(Dedup(torch.exp), torch.exp, X)


def test_dedup_inside_dedup():
    nesting.assert_nests(*both(lambda d: d(lambda x: d(torch.sin)(x * x) * x)), X, depth=2)
    nesting.assert_autograd(*both(lambda d: d(lambda x: d(torch.sin)(x * x) * x)), X)


def test_f_that_takes_derivatives_itself():
    def make(d):
        return lambda x, w: d(vmap(grad(lambda v: (w[0] * v).sin() * w[1])))(x)

    nesting.assert_each_argument(*both(make), X, W)
    if torch.__version__ >= "2.13":  # Earlier, `grad` itself gives zeros in inference mode.
        nesting.assert_autograd(*both(make), X, W)


def test_generated_code():
    nesting.assert_generates_code(*both(lambda d: lambda x: d(torch.sin)(x * 2) + 1), X)


@pytest.mark.parametrize(
    "order", ["".join(o) for o in itertools.product("xw", repeat=3)] + ["xxxx", "xxxw"]
)
def test_plain_autograd_beyond_second_order_is_exact_or_raises(order):
    def derivative(d):
        inputs = {"x": X.clone().requires_grad_(), "w": W.clone().requires_grad_()}
        y = d(lambda v: (inputs["w"][0] * v).sin() * inputs["w"][1].exp())(inputs["x"])
        for name in order:
            loss = (y.sin() * (torch.arange(len(y)) - 1.5)).sum()
            (y,) = torch.autograd.grad(loss, inputs[name], create_graph=True)
        return y

    if order in ("xwx", "wxx"):
        with pytest.raises(ValueError, match="higher derivative"):
            derivative(dedup)
    else:
        assert_close(derivative(dedup), derivative(lambda f: f), rtol=1e-10, atol=1e-10)


def test_infinite_second_derivative_stays_out_of_the_first():
    def make(d):
        return lambda x, w: d(lambda v: (w[0] * v) ** 1.5)(x)

    for check in (nesting.assert_autograd, nesting.assert_each_argument):
        check(*both(make), X.relu(), W)
    got, wanted = (grad(lambda *a, g=g: g(*a).sum(), (0, 1))(X.relu(), W) for g in both(make))
    assert_close(got, wanted)


@pytest.mark.parametrize("power", [1.5, 2.5, 3.5, 4.5])
def test_infinite_derivatives_stay_out_of_the_lower_orders(power):
    def make(d):
        return lambda x, w: d(lambda v: (w[0] * v) ** power)(x).sum()

    for outer in (jacrev, jacfwd):
        got, wanted = (outer(grad(g, (0, 1)), (0, 1))(X.relu(), W) for g in both(make))
        assert_close(got, wanted, equal_nan=True)


def test_second_order_autograd_around_vmap():
    def derivatives(f):
        x = X.view(2, 3).clone().requires_grad_()
        (first,) = torch.autograd.grad((vmap(f, 1)(x) * X.view(3, 2)).sum(), x, create_graph=True)
        return first, torch.autograd.grad((first * X.view(2, 3)).sum(), x)

    assert_close(derivatives(dedup(torch.sin)), derivatives(torch.sin))


def test_autograd_around_a_transform():
    def derivatives(d):
        x, w = X.clone().requires_grad_(), W.clone().requires_grad_()
        of_x = grad(lambda x: (d(lambda v: (w[0] * v).sin())(x) * X).sum())
        of_w = grad(lambda w: (d(lambda v: (w[0] * v).sin())(x) * X).sum())
        ensemble = vmap(lambda s: d(lambda v: (s * v).sin())(x))(w)
        losses = [of_x(X), of_x(x), of_w(W), ensemble]
        return [torch.autograd.grad((y * y).sum(), [x, w], materialize_grads=True) for y in losses]

    assert_close(derivatives(dedup), derivatives(lambda f: f))


def test_autograd_grad_inside_a_transform_cannot_silently_give_zero():
    def slope(x):
        return torch.autograd.grad(dedup(torch.sin)(x).sum(), x, create_graph=True)[0].sum()

    with pytest.raises(ValueError, match="higher derivative"):
        grad(slope)(X)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")  # any linearize does
def test_linearize_and_functionalize():
    _, push = linearize(dedup(torch.sin), X)
    assert_close(push(X * X), X.cos() * X * X)
    assert_close(grad(functionalize(lambda x: (dedup(torch.sin)(x) * X).sum()))(X), X.cos() * X)


def test_exported_graph_is_right_for_other_data():
    exported = torch.export.export(Dedup(torch.nn.Tanh()), (X,)).module()
    assert_close(exported(X.cumsum(0)), X.cumsum(0).tanh())


@pytest.mark.parametrize("dim", [None, 0])
def test_export_with_a_dynamic_size(dim):
    module, sizes = Dedup(torch.nn.Tanh(), dim=dim), torch.export.ShapesCollection()
    sizes[X] = {0: torch.export.Dim("size")}
    exported = torch.export.export(module, (X,), dynamic_shapes=sizes).module()
    assert_close(exported(LONG), LONG.tanh())


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x**1.5,
        torch.sqrt,
        torch.log,
        torch.tanh,
        lambda x: x.where(x > 0, 1).sqrt().where(x > 0, 0),
        torch.neg,
    ],
)
def test_derivatives_that_are_not_finite(f):
    x = torch.tensor([0.0, 1.0, 0.0, math.inf, -0.0, 1.0, math.inf, -0.0], dtype=torch.float64)
    nesting.assert_each_argument(dedup(f), f, x)
    nesting.assert_autograd(dedup(f), f, x)
    y, _ = jvp(dedup(f), (x,), (torch.ones_like(x),))
    assert torch.equal(y.signbit(), f(x).signbit())


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


def test_f_with_forward_mode_only():
    assert_close(jacfwd(dedup(Cube.apply))(X), torch.diag(3 * X**2))


class CubeInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.numpy(force=True)
        return x.new_tensor(ctx.x**3)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.new_tensor(3 * ctx.x**2 * cotangent.numpy(force=True))


def test_wide_output_whose_backward_partly_leaves_torch():
    def f(x):
        return torch.stack([CubeInNumpy.apply(x), x.sin(), x, x * x, x.exp()], 1)

    def gradient(f):
        x = X.clone().requires_grad_()
        return torch.autograd.grad(f(x), x, torch.arange(30.0).view(6, 5).double())

    assert_close(gradient(dedup(f)), gradient(f))


def test_derivatives_of_zero():
    def make(d):
        return lambda x, w: d(lambda v: (v * w[0]).relu().sin() + (v - 2).square() * (v > 1))(x)

    nesting.assert_nests(*both(make), X, W, depth=2)
    nesting.assert_autograd(*both(make), X, W)


def test_the_branch_not_taken_gives_no_nan():
    x = torch.tensor([0.0, 4, 0, -1, 4])
    slopes = torch.func.grad(lambda x: dedup(lambda v: v.sqrt().where(v > 0, 0))(x).sum())(x)
    assert slopes.tolist() == [0, 0.25, 0, 0, 0.25]
