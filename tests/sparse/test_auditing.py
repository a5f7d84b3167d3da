"""No entry is too small to be missed, no symmetry is presumed, and no NaN spreads."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from functx import Sparsity, hessian_sparsity, jacobian_sparsity, sparse_hessian, sparse_jacobian
from tests.paths import only_fast_paths, slow_paths
from tests.sparse.oracles import dense_hessian, dense_jacobian, point
from tests.sparse.test_elements import FIRST, NODES, by_elements, crowded


def rows(x, k):
    return 1e8 * x * x.roll(1) + k * x.roll(6)


def columns(x, k):
    return 1e8 * x * x[0] + k * x.roll(6)


def star(x, k):
    return (1e8 * x**2 * x[0] + k * x * x.roll(6)).sum()


def reused(f, x, k):
    detect, sparse = (
        (hessian_sparsity, sparse_hessian) if f is star else (jacobian_sparsity, sparse_jacobian)
    )
    matrix = sparse(f, detect(f)(x, k))
    return lambda x, k: matrix(x, k).values


@pytest.mark.parametrize("f", [rows, columns, star])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_one_tiny_entry_among_many(f, dtype):
    x, k = (1 + torch.rand(600)).to(dtype), torch.zeros(600, dtype=dtype)
    values = reused(f, x, k)
    values(x, k)
    for at in (7, 300, 599):
        k.data[at] = 1e-12  # in place, and unseen by the version counter
        for _ in range(2):
            with pytest.raises(ValueError, match="misses an entry in"):
                values(x, k)
        k.zero_()


def test_every_position_is_audited():
    x, pattern = torch.ones(6), Sparsity(torch.eye(6, dtype=torch.bool))
    for row, column in (~pattern.to_dense()).nonzero().tolist():
        with pytest.raises(ValueError, match=f"misses an entry in column {column};"):
            sparse_jacobian(lambda x, m: m @ x, pattern)(
                x, torch.eye(6).index_put(tuple(torch.tensor([[row], [column]])), x[0] / 1e20)
            )


@pytest.mark.parametrize(
    ("term", "before", "after"),
    [
        (lambda x, k: k * x.roll(1), 0.0, 1.0),
        (lambda x, k: (k - 1) * x.roll(1), torch.tensor(1.0), torch.tensor(2.0)),
        (lambda x, k: x.roll(k), 0, 1),
        (lambda x, k: x[k], torch.arange(4), torch.arange(4).flip(0)),
        (lambda x, k: x[k], np.arange(4), np.arange(4).clip(1)),
        (lambda x, k: x.flip(0) if k else x, False, True),
        (lambda x, k: torch.where(k, x.flip(0), x), torch.tensor(False), torch.tensor(True)),
        (lambda x, k: k @ x, torch.eye(4).to_sparse(), torch.eye(4).flip(0).to_sparse()),
    ],
)
def test_whatever_changes_the_pattern_is_noticed(term, before, after):
    x = torch.ones(4)
    jacobian = sparse_jacobian(lambda x, k: 1e12 * x + term(x, k), torch.eye(4, dtype=torch.bool))
    jacobian(x, before)
    with pytest.raises(ValueError, match="misses an entry"):
        vmap(jacobian, (0, None))(x[None], after)


def test_an_audit_is_not_repeated_for_other_values():
    passes = []

    def f(x, scale, source, step):
        x.register_hook(lambda _: passes.append(step))
        return torch.where(x > 0, scale * x * step, x.roll(1)) - source

    jacobian = sparse_jacobian(f, torch.eye(50).bool() | torch.eye(50).bool().roll(-1, 1))
    for step in (2, 3, 4):
        jacobian(point(50), point(50), point(50).relu(), step)
    assert passes == [2, 2, 3, 4]


def backward(f):
    return lambda k: f(k.clone().requires_grad_()).sum().backward()


DERIVATIVES = [backward, jacrev, jacfwd, lambda f: lambda k: vmap(jacrev(f))(k[None])]


@pytest.mark.parametrize("f", [rows, columns, star])
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_an_entry_that_is_zero_with_a_derivative(f, derivative):
    x, k, one = 1 + point(9).abs(), torch.zeros(9).double(), torch.eye(9).double()[7]
    values = reused(f, x, k)
    values(x, k)
    derivative(lambda k: values(x + k, 0 * one))(k)
    with pytest.raises(ValueError, match="zero here, but whose derivative"):
        derivative(lambda k: values(x, k * one))(k)


def test_only_the_orders_and_directions_that_are_taken_count():
    x, k = 1 + point(9).abs(), torch.zeros(9).double()
    values = reused(rows, x, k)
    assert not jacrev(lambda k: values(x, k * k))(k).any()
    values = reused(rows, x, k)
    for second in (lambda f: jacrev(jacrev(f)), lambda f: jacfwd(jacrev(f)), backward):
        with pytest.raises(ValueError, match="whose derivative"):
            second(lambda k: values(x, k * k))(k)
    jvp(values, (x, k), (x, k))
    with pytest.raises(ValueError, match="whose derivative"):
        jvp(values, (x, k), (k, x))


def test_weights_under_a_mask_keep_their_pattern():
    mask, x = torch.ones(6, 6).tril(1).triu().double(), point(6)
    jacobian = sparse_jacobian(lambda x, w: w @ x.sin(), mask.bool())
    assert_close(grad(lambda w: jacobian(x, mask * w).values.sum())(point(6, 6)), mask * x.cos())


def test_elements_miss_nothing_either():
    def f(u, k):
        return (1e20 * u).index_add(0, FIRST, k * u[(FIRST + 1) % NODES].sin())

    u, k = point(NODES), torch.zeros(len(FIRST)).double()
    jacobian = by_elements(f, crowded(torch.eye(NODES).bool()))
    with only_fast_paths():
        jacrev(jacobian)(u, k)
    with pytest.raises(ValueError, match="misses an entry in"):
        jacobian(u, k + 1)
    with pytest.raises(ValueError, match="whose derivative"):
        jacrev(jacobian, 1)(u, k)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_is_neither_an_entry_nor_an_asymmetry(dtype):
    def f(x):
        return (x[0] * x.float().tanh() ** 2).sum() + (x * x.roll(1)).bfloat16().exp().sum()

    x = torch.rand(3000).to(dtype).requires_grad_()
    with only_fast_paths():
        sparse_hessian(f, hessian_sparsity(f)(x))(x)
        diagonal = torch.eye(400, dtype=torch.bool)
        sparse_jacobian(lambda x: x.exp() + (0.3 * x.flip(0) - x.flip(0) / 10 * 3), diagonal)(
            x[:400]
        )


class Swirl(torch.autograd.Function):
    """A zero whose gradient, `x[0]` at entry 3, is that of no function."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.new_zeros(()))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, g: F.pad(g * ctx.saved_tensors[0][:1], (3, 2)))


def lopsided(x, k=1.0):
    return (x[0] * x**2).sum() + k * Swirl.apply(x)


@pytest.mark.parametrize("known", [False, True])
def test_a_hessian_that_is_not_symmetric(known):
    x, zero = point(6), torch.tensor(0.0).double()

    def hessian(x, k):
        pattern = hessian_sparsity(lopsided)(x) if known else None
        return sparse_hessian(lopsided, pattern)(x, k).to_dense()

    for k in (1.0, 1e-9):
        with slow_paths() as messages:
            got = hessian(x, k)
        assert_close(got, dense_hessian(lambda x, k=k: lopsided(x, k), x), rtol=1e-13, atol=0)
        assert "not symmetric" in messages[-1]
    assert_close(jacrev(hessian, 1)(x, zero), jacrev(jacrev(grad(lopsided)), 1)(x, zero))


def test_a_trace_refuses_an_asymmetric_hessian():
    x = point(6) / 4
    hessian = sparse_hessian(lopsided, hessian_sparsity(lopsided)(x))
    traced = make_fx(lambda x, k: hessian(x, k).values)(x, 0 * x[0])
    with pytest.raises(ValueError, match=r"not symmetric .* sparse_jacobian\(grad\(f\)\)"):
        traced(x, 1 + 0 * x[0])


@pytest.mark.parametrize("shared", [lambda x: x.roll(1), lambda x: x[0]], ids=["rows", "columns"])
@pytest.mark.parametrize("check", [True, False])
def test_a_nan_or_an_infinite_slope_stays_in_its_entry(shared, check):
    x = torch.tensor([2.0, 0, 0, -1, 4, 9], dtype=torch.float64)
    wanted = (0.5 / x.abs().sqrt()).where(x >= 0, torch.nan).diag()
    wanted = wanted + dense_jacobian(lambda x: shared(x).square() + 0 * x, x)
    jacobian = sparse_jacobian(lambda x: x.sqrt() + shared(x).square(), wanted != 0, check=check)
    assert_close(vmap(jacobian)(x[None]).to_dense()[0], wanted, equal_nan=True)


def test_a_nan_that_f_drops_reaches_no_derivative():
    jacobian, x = sparse_jacobian(lambda x: x.log()[1:] * x[:-1]), torch.tensor([0.0, 1, 2])
    plain = jacrev(lambda x: x[1:].log() * x[:-1])
    assert_close(jacobian(x).to_dense(), plain(x))
    assert_close(jacrev(lambda x: jacobian(x).to_dense())(x), jacrev(plain)(x))


def test_a_nan_stays_out_of_other_elements_and_of_a_hessian():
    def f(u):
        return u.square().index_add(0, FIRST[1:4], u[FIRST[:3]].sqrt())

    u = torch.tensor([-1.0, 4, 1, 2], dtype=torch.float64)
    wanted = (2 * u).diag() + (0.5 / u[:3].sqrt()).diag(-1)
    assert_close(by_elements(f)(u), wanted, equal_nan=True)
    wanted = (-0.25 * u**-1.5).diag() + torch.ones(3).diag(1) + torch.ones(3).diag(-1)
    got = sparse_hessian(lambda u: u.sqrt().sum() + u[1:] @ u[:-1])(u)
    assert_close(got.to_dense(), wanted, equal_nan=True)
