"""A NaN or an infinite slope in what a mask drops stays out of what it keeps."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from functx import checkpoint, masked_jacfwd, masked_jacrev
from tests.paths import only_fast_paths, slow_paths

BOTH = pytest.mark.parametrize("masked", [masked_jacrev, masked_jacfwd])
NAN, INF = torch.nan, torch.inf


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Root(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sqrt())
    backward = staticmethod(lambda ctx, g: g / (2 * ctx.saved_tensors[0].sqrt()))
    jvp = staticmethod(lambda ctx, t: t / (2 * ctx.saved_tensors[0].sqrt()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)


def written(x, w):
    y = x.clone()
    y[1:] = x[1:].sqrt() * w[0]
    y[0].add_(w[1])
    return y * y


# Row 0 of each result depends on row 0 of `x` alone, and the other rows of `x` are bad.
BY_ROW = {
    "sqrt": lambda x, w: (x.sqrt() * w[0]).sin(),
    "log and quotient": lambda x, w: x.log() + w[0] / x,
    "power": lambda x, w: x ** w[0].sigmoid(),
    "layers": lambda x, w: F.linear(F.linear(x.sqrt(), w, w[0]).tanh(), w),
    "wide head": lambda x, w: F.linear(x.sqrt(), w.repeat(22, 1)).sigmoid(),
    "softmax": lambda x, w: (x.log() @ w).softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x.sqrt(), (3,), w[0], w[1]),
    "convolution": lambda x, w: F.conv1d(x.sqrt()[:, None], w[:, None], padding=1)[:, 1],
    "scans": lambda x, w: (x.sqrt() * w[0]).cumsum(0).logsumexp(1, keepdim=True),
    "indexing": lambda x, w: torch.cat([x.sqrt()[[0, 2, 2]], w]) * w[1],
    "written": written,
    "custom Function": lambda x, w: Root.apply(x) * w[0],
    "checkpoint": checkpoint(lambda x, w: x.sqrt() @ w),
}


def good_and_bad():
    x = randn(3, 3).abs() + 0.5
    return x, torch.cat([x[:1], double([[0, -1, INF], [NAN, 0, 1]])]), randn(3, 3)


@BOTH
@pytest.mark.parametrize("name", BY_ROW)
def test_bad_rows_change_nothing(masked, name):
    (good, bad, w), f = good_and_bad(), BY_ROW[name]
    wanted = torch.autograd.functional.jacobian(lambda *args: f(*args)[0, :2], (good, w))
    for chunk_size in (None, 1):
        jacobian = masked(f, (0, slice(2)), argnums=(0, 1), chunk_size=chunk_size)
        assert_close(jacobian(bad, w), wanted)
    both = vmap(masked(f, (0, slice(2)), argnums=(0, 1)), (0, None))(torch.stack([good, bad]), w)
    assert_close(both, tuple(torch.stack([x, x]) for x in wanted))


@BOTH
@pytest.mark.parametrize("name", ["sqrt", "layers", "wide head", "softmax", "written"])
def test_derivatives_of_the_jacobian(masked, name):
    (good, bad, w), f = good_and_bad(), BY_ROW[name]

    def ours(x, w):
        return masked(f, (0, slice(2)))(x, w).sin().sum()

    def plain(x, w):
        return jacrev(lambda x: f(x, w)[0, :2])(x).sin().sum()

    wanted = grad(plain, (0, 1))(good, w)
    for outer in (grad, jacfwd):
        assert_close(outer(ours, (0, 1))(bad, w), wanted)
    leaves = [x.clone().requires_grad_() for x in (bad, w)]
    assert_close(torch.autograd.grad(ours(*leaves), leaves), wanted)
    wanted = jacrev(grad(plain, 1), (0, 1))(good, w)
    for outer in (jacrev, jacfwd):
        assert_close(outer(grad(ours, 1), (0, 1))(bad, w), wanted)
    assert_close(masked(grad(ours, 1), argnums=(0, 1))(bad, w), wanted)


@BOTH
def test_a_dropped_input(masked):
    def f(x):
        return x.sqrt().sum() + x[1] ** 2

    jacobian, x = masked(f, input_mask=(1,)), double([0, 4])
    assert jacobian(x) == 8.25
    assert grad(jacobian)(x).tolist() == jacfwd(jacobian)(x).tolist() == [0, 2 - 1 / 32]


@BOTH
def test_an_entry_that_both_plain_modes_lose(masked):
    def f(x):
        return torch.stack([x[0].sqrt() + 3 * x[1], (x[1] - 1).sqrt()])

    assert masked(f, (0,), input_mask=(1,))(double([0, 1])) == 3
    assert masked(f)(double([0, 1])).tolist() == [[INF, 3], [0, INF]]


@BOTH
def test_a_nan_in_a_dropped_row_of_a_weight(masked):
    x, w = randn(3).requires_grad_(), randn(70, 3)
    bad = w.index_fill(0, torch.tensor(5), NAN)
    for rows in (6, 70):
        got = masked(lambda x, w: (w @ x).tanh(), [1, 2])(x, bad[:rows])
        wanted = jacrev(lambda x: (w[1:3] @ x).tanh())(x)
        assert_close(got, wanted)
        assert_close(*(torch.autograd.grad(J.sum(), x) for J in (got, wanted)))


@BOTH
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.sqrt().cos(),
        lambda x: (x**2).sqrt() + x,
        lambda x: (x.sqrt()[None] @ torch.eye(2, dtype=x.dtype))[0] ** 2,
        lambda x: torch.complex(x + 1, x.sqrt()).abs(),
        lambda x: torch.complex(x + 1, x.sqrt()).imag ** 2,
        lambda x: F.hardtanh(x) * NAN,
    ],
)
def test_a_zero_that_no_mask_made_absorbs_nothing(masked, f):
    assert masked(f, (0,), input_mask=(0,))(double([0, 0])).isnan()


@BOTH
@pytest.mark.parametrize(
    "f",
    [
        torch.sqrt,
        lambda x: x.log() * x.sqrt(),
        lambda x: x.sqrt() / x.log(),
        lambda x: x.sqrt()[None] @ x.log().outer(x.sqrt()),
        lambda x: F.layer_norm(x.sqrt(), (3,), x.log(), x),
    ],
)
def test_what_is_undefined_stays_so(masked, f):
    first, x = masked(lambda x: f(x).flatten(), (0,), input_mask=(0,)), double([-1, 4, 2])
    assert first(x).isnan()
    for outer in (grad, jacfwd, masked):
        assert outer(first)(x)[0].isnan()


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_nan_among_many_terms(masked, dtype):
    data = torch.full((3000, 2), 2.0**-6, dtype=dtype)
    data[7, 0] = data[-1, 1] = NAN

    def f(w):
        y = data @ w
        return torch.stack([y[:-1].sum(), y[-1].sum()])

    got = masked(f, (0,))(torch.ones(2, 1, dtype=dtype))
    assert got[0].isnan()
    assert_close(got[1, 0], data[:-1, 1].sum())


@BOTH
def test_only_a_nan_is_paid_for(masked):
    good, bad, w = good_and_bad()
    jacobian = masked(BY_ROW["layers"], (0, slice(2)))
    with only_fast_paths():
        jacobian(good, w.requires_grad_())
    with slow_paths() as messages:
        jacobian(bad, w).sum().backward()
    assert len(messages) == 1 and "taken again" in messages[0]
    assert (torch.zeros(1) * NAN).isnan()


@BOTH
def test_compiled_code_raises(masked):
    def f(x):
        return torch.stack([x.square().sum(), x.sqrt().sum(), x[0]])

    torch.compiler.reset()
    jacobian = vmap(masked(f, (0,), input_mask=[1]))
    compiled = torch.compile(jacobian, fullgraph=True, backend="aot_eager")
    assert compiled(double([[2, 1], [2, NAN]])).isnan().tolist() == [[False], [True]]
    bad = double([[2, 1], [0, -1]])
    if masked is masked_jacrev:
        with pytest.raises(ValueError, match=r"mask drops.*torch\.compiler\.disable"):
            compiled(bad)
    uncompiled = torch.compiler.disable(jacobian)
    assert torch.compile(lambda x: uncompiled(x) + 1, backend="eager")(bad).tolist() == [[3], [-1]]
