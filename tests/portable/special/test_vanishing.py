"""Smooth functions of a norm at zero, `sinc`, and natural powers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import functx
from functx import transformable
from tests.paths import only_fast_paths, slow_paths
from tests.portable.special.comparing import T, assert_true, compiled, moving, run

A, SCALE = T([[0.3, -1.0], [0.5, 2.0], [0.3, -1.0]]), T(1.5)
B = T([[0.3, -1.0], [1.0, 1.0], [0.0, -1.0]])
MANY = torch.arange(52.0, dtype=torch.float64).view(26, 2) % 7


def squares(a, b):
    return (a - b).square().sum(-1)


def pairs(a, b):
    return squares(a[:, None], b)


def in_place(a, b, s):
    r = (a - b).norm(dim=-1) / s
    r *= 2
    return r.pow_(2)


SMOOTH = {
    "norm": (lambda a, b, s: (a - b).norm(dim=-1) ** 2, lambda a, b, s: squares(a, b)),
    "gaussian": (
        lambda a, b, s: torch.exp(-0.5 * (torch.linalg.norm(a - b, dim=1) / s) ** 2),
        lambda a, b, s: torch.exp(-0.5 * squares(a, b) / s**2),
    ),
    "product": (
        lambda a, b, s: -s * (r := torch.linalg.vector_norm(a - b, dim=-1, keepdim=True)) * r,
        lambda a, b, s: -s * squares(a, b),
    ),
    "fourth power": (
        lambda a, b, s: (s * torch.dist(a[0], b[0])) ** 4,
        lambda a, b, s: s**4 * squares(a[0], b[0]) ** 2,
    ),
    "cdist": (
        lambda a, b, s: (torch.cdist(a, b)[..., None] / torch.stack([s, 2 * s])).square(),
        lambda a, b, s: pairs(a, b)[..., None] / torch.stack([s, 2 * s]) ** 2,
    ),
    "cdist by a product": (
        lambda a, b, s: torch.cdist(MANY * s, MANY).pow(2) / 100,
        lambda a, b, s: pairs(MANY * s, MANY) / 100,
    ),
    "pdist": (lambda a, b, s: F.pdist(a) ** 2, lambda a, b, s: pairs(a, a)[[0, 0, 1], [1, 2, 2]]),
    "pairwise": (
        lambda a, b, s: F.pairwise_distance(a, b, eps=0) ** 2,
        lambda a, b, s: squares(a, b),
    ),
    "frobenius": (
        lambda a, b, s: torch.linalg.matrix_norm(a - A) ** 2,
        lambda a, b, s: squares(a, A).sum(),
    ),
    "by hand": (
        lambda a, b, s: (s * squares(a, b).sqrt()) ** 2,
        lambda a, b, s: s * s * squares(a, b),
    ),
    "abs": (lambda a, b, s: (a - b).abs() ** 2, lambda a, b, s: (a - b) ** 2),
    "complex": (
        lambda a, b, s: torch.view_as_complex(a - b).abs().square(),
        lambda a, b, s: squares(a, b),
    ),
    "hypot": (lambda a, b, s: torch.hypot(*(a - b).T) ** 2, lambda a, b, s: squares(a, b)),
    "std": (lambda a, b, s: a[::2].std(0) ** 2, lambda a, b, s: a[::2].var(0)),
    "masked": (
        lambda a, b, s: torch.cdist(a, b).masked_fill(torch.eye(3) > 0, 0) ** 2,
        lambda a, b, s: pairs(a, b) * (1 - torch.eye(3)),
    ),
    "in place": (in_place, lambda a, b, s: 4 * squares(a, b) / s**2),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_even_powers_of_a_norm(name):
    stacks = ["aa", "fr"] + ["rr", "rf", "ff", "vrr", "rfr"] * (name == "gaussian")
    stacks += ["rrrr"] * (name == "fourth power")
    assert_true(*SMOOTH[name], A, B, T(1.0) if "product" in name else SCALE, stacks=stacks)


def test_a_squared_norm_compiled_and_sparse():
    f, zero = transformable(lambda v: (v.norm() / 2) ** 2), T([0.0, 0.0])
    wanted = torch.eye(2, dtype=torch.float64) / 2
    assert_close(compiled(hessian(f))(zero), wanted)
    assert_close(functx.sparse_hessian(f)(zero).to_dense(), wanted)
    assert_close(hessian(functx.checkpoint(f))(zero), wanted)


def closing_over(v):
    r = v.norm()
    return functx.checkpoint(lambda scale: scale * r**2)(T(1.0))


@pytest.mark.parametrize(
    "f",
    [
        lambda v: functx.checkpoint(torch.square)(v.norm()),
        lambda v: functx.checkpoint(torch.norm)(v) ** 2,
        lambda v: functx.checkpoint(functx.checkpoint(torch.norm))(v) ** 2,
        closing_over,
    ],
)
def test_a_zero_norm_at_the_edge_of_a_checkpoint(f):
    for stack in ("aa", "rr", "fr"):
        with slow_paths() as reasons:
            assert_close(run(stack, transformable(f)), 2 * torch.eye(2, dtype=torch.float64))
        assert any("a norm that is zero" in reason for reason in reasons)
    with only_fast_paths():
        assert_close(grad(transformable(f))(T([1.0, 2.0])), T([2.0, 4.0]))


def broken(v):
    r = v.norm()
    torch._dynamo.graph_break()
    return r**2


@pytest.mark.parametrize("f", [broken, lambda v: (abs(v) ** 2).sum()])
def test_what_the_compiler_hides_runs_eagerly(f):
    torch.compiler.reset()
    got = torch.compile(hessian(transformable(f)), backend="aot_eager")(T([0.0, 0.0]))
    assert_close(got, 2 * torch.eye(2, dtype=torch.float64))


def test_a_layer_on_masked_pairs_and_on_self_pairs():
    def plain(a, b):
        s = (a[:, None] - b).square().sum(-1)
        return torch.where(kept, torch.where(kept, s, 1).sqrt().mul(2).cos(), 0) + (a - a).sum()

    def f(a, b):
        features = [(distances(a, x)[..., None] @ T([2.0])).cos() for x in (b, a)]
        return torch.where(kept, features[0], 0) + features[1].diagonal().sum() - 3

    kept = distances(A, B) > 0
    assert_true(f, plain, A, B, stacks=["aa", "rr"])


def matern(r):
    return (1 + r) * torch.exp(-r)


def distances(a, b):
    return (a[:, None] - b).norm(dim=-1)


CURVED = {
    "matern": lambda a, b: matern(distances(a, b)),
    "two norms": lambda a, b: (1 + torch.cdist(a, b)) * torch.exp(-distances(a, b)),
    "in one dimension": lambda a, b: matern((a - b).abs()),
    "sum": lambda a, b: (r := torch.cdist(a, b)) + (-r).exp(),
    "cosine": lambda a, b: distances(a, b).cos(),
    "square of tanh": lambda a, b: distances(a, b).tanh() ** 2,
    "dot": lambda a, b: (r := distances(a, b)[0]) @ r,
    "stack": lambda a, b: torch.stack([distances(a, b)] * 2) ** 2,
    "square of a layer": lambda a, b: F.linear(distances(a, b)[..., None], b[:2, :1].detach()) ** 2,
    "Fourier features": lambda a, b: (distances(a, b)[..., None] @ T([[1.0, 2.0]])).cos(),
    "square of a sorted": lambda a, b: distances(a, b).flatten().sort().values ** 2,
    "norm of norms": lambda a, b: distances(a, b).norm(),
    "mse": lambda a, b: F.mse_loss(distances(a, b), torch.zeros(3, 3, dtype=a.dtype)),
}


@pytest.mark.parametrize("name", CURVED)
def test_a_curvature_that_cannot_be_had_raises(name):
    f = transformable(moving(CURVED[name], A, B))
    assert_close(run("r", f), run("f", f))
    for stack in ["aa", "fr"] + ["rr", "rf", "ff", "vfr"] * (name == "matern"):
        with pytest.raises(ValueError, match="such as a Matérn kernel"):
            run(stack, f)


def test_it_raises_when_compiled_and_with_batched_cotangents():
    f, zero = transformable(lambda v: matern(v.norm())), T([0.0, 0.0])
    with pytest.raises(ValueError, match="such as a Matérn kernel"):
        compiled(hessian(f))(zero)
    with pytest.raises(ValueError, match="such as a Matérn kernel"):
        torch.autograd.functional.hessian(f, zero, vectorize=True)
    with pytest.raises(ValueError, match="such as a Matérn kernel"):
        torch.autograd.functional.hvp(f, zero, zero + 1)


def test_the_fix_that_the_error_names():
    def f(v):
        s = v.square().sum()
        return torch.where(s == 0, 1 - s / 2, matern(v.norm()))

    assert_close(jacfwd(grad(transformable(f)))(T([0.0, 0.0])), -torch.eye(2, dtype=torch.float64))


def safe_matern(a, b, dropped):
    return matern(pairs(a, b).masked_fill(dropped, 1).sqrt())


SELF, EQUAL = torch.eye(3) > 0, pairs(A, B) == 0


@pytest.mark.parametrize("measure", [torch.cdist, distances])
def test_self_pairs_and_masked_pairs(measure):
    assert_true(
        lambda b, s: matern(measure(b, b) / s),
        lambda b, s: safe_matern(b / s, b / s, SELF).masked_fill(SELF, 1),
        *(B, SCALE),
        stacks=["aa", "fr", "rf", "ff"],
    )
    for masked in (lambda K: K * ~EQUAL, lambda K: K[~EQUAL]):
        assert_true(
            lambda a, b, masked=masked: masked(matern(measure(a, b))),
            lambda a, b, masked=masked: masked(safe_matern(a, b, EQUAL)),
            *(A, B),
            stacks=["aa", "fr", "rf"],
        )


def test_a_potential_between_distinct_points():
    def energy(r):
        return torch.where(SELF, 0, r**-12 - (-r).exp() / r)

    assert_true(
        lambda b: energy(distances(b, b)),
        lambda b: energy(pairs(b, b).masked_fill(SELF, 1).sqrt()),
        B,
        stacks=["r", "rr", "fr"],
    )


@pytest.mark.parametrize("g", [torch.clone, torch.exp, lambda r: (r - 1) ** 2])
def test_a_kink_keeps_torch_s_convention(g):
    f = transformable(lambda v: g(v.norm()))
    for second in (hessian(f), jacrev(jacrev(f))):
        assert not second(T([0.0, 0.0])).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sinc_at_and_near_zero(dtype):
    x = T([0.0, 1e-30, -1e-4, 0.01, 0.3183, 0.3184, 2.5])
    nodes = (torch.arange(20_000, dtype=x.dtype) + 0.5) * math.pi / 20_000
    f = transformable(torch.sinc)
    for order in range(1, 5):  # It is the mean of cos(t x) over t in [0, π].
        f = (grad if order % 2 else jacfwd)(f)
        wanted = (nodes**order * (nodes * x[:, None] + order * math.pi / 2).cos()).mean(1)
        assert_close(vmap(f)(x.to(dtype)), wanted.to(dtype), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_natural_powers_at_zero(dtype):
    f = transformable(lambda x: (x ** torch.arange(10, dtype=dtype)).sum())
    for order in range(1, 6):
        f = (grad if order % 2 else jacfwd)(f)
        assert_close(f(T(0.0)), T(math.factorial(order)))


def test_a_power_whose_exponent_moves():
    x, n = T([1.0, 2.0, 0.5]), T([1.0, 0.0, 2.0])
    assert_true(torch.pow, lambda x, n: (n * x.log()).exp(), x, n, stacks=["rr", "fr", "rfr"])
    zero = torch.zeros(3, dtype=x.dtype)
    assert_true(lambda n: zero**n, lambda n: 0 * n, x, stacks=["rr", "rf"])


def test_under_functionalize_it_raises_ahead():
    f = torch.func.functionalize(transformable(lambda v: matern(v.norm())))
    assert_close(grad(f)(T([0.0, 0.0])), T([0.0, 0.0]))
    assert_close(run("rr", lambda v: f(v + 1)), run("aa", lambda v: matern((v + 1).norm())))
    with pytest.raises(ValueError, match=r"under functionalize.*Matérn"):
        run("rr", f)
