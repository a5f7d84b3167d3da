"""Faults that take a layout, a batch, a high order or another spelling than `cases.py` has."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import functx
from functx import transformable
from functx._portable.operators import determinants
from tests.portable.cases import COMPLEX, PIVOTS, fixed, free, ids, regular
from tests.portable.stacks import Curve, faults, true_derivatives


def assert_mended(stacks, op, *args, size=2, **options):
    f = Curve(op, args, **options)
    wanted = true_derivatives(f, stacks)
    assert set(wanted) == set(stacks)
    assert not list(faults(transformable(f), wanted, size))


@pytest.mark.filterwarnings("ignore:torch.lu_solve is deprecated")
def test_lu_solve_with_shared_pivots_and_lapack_s_layout():
    assert_mended(["vG", "vr"], linalg.lu_solve, regular(3, 3), PIVOTS, free(3, 2), innermost=-2)
    B = free(3, 2)
    assert_mended(["wv"], linalg.lu_solve, regular(3, 3), PIVOTS, B, batched=[B], innermost=-2)
    assert_mended(["vG"], torch.lu_solve, free(3, 2), regular(3, 3), PIVOTS, innermost=-2)


def test_index_copy_at_batched_positions():
    x, index = free(3, 2), ids([2, 0])
    assert_mended(["vGg", "vJ"], torch.index_copy, x, 0, index, free(2, 2), batched=[x, index])


def test_assignment_at_batched_positions():
    def assigned(x, index, values):
        y = x * x
        y[:, index] = values * values
        return y.index_put_((index,), values * x[0], accumulate=True)

    arguments = free(2, 2), ids([1, 0]), free(2, 2)
    assert_mended(["v", "vw", "vf", "vr"], assigned, *arguments, batched=arguments)


@pytest.mark.parametrize("pool", [F.max_pool2d, F.adaptive_max_pool2d])
def test_second_derivative_of_a_pool_with_its_channels_last(pool):
    assert_mended(["rr"], pool, free(1, 2, 4, 4), 2, innermost=1)


def test_complex_silu():
    assert_mended(["f", "r"], lambda z: F.silu(z * z, inplace=True), free(2, dtype=COMPLEX))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_covariance_with_batched_weights_and_in_a_trace():
    x, weights = free(2, 4), fixed(4).exp()

    def covariance(x, weights):
        return x.cov(fweights=ids([1, 2, 0, 3]), aweights=weights)

    assert_mended(["v", "vg"], covariance, x, weights, batched=[weights])
    with pytest.raises(ValueError, match="must not be negative"):
        vmap(transformable(covariance), (None, 0))(x, -weights[None])
    assert_mended(["l"], torch.corrcoef, x)


@pytest.mark.parametrize(("size", "rank"), [(4, 0), (5, 1)])
def test_det_far_below_full_rank(size, rank):
    """`det(A + t M)` is a polynomial in `t`, of degree `size`."""
    A, M = fixed(size, rank) @ fixed(rank, size), fixed(size, size)
    f = transformable(lambda t: torch.det(A + t * M))
    for order in range(1, size + 2):
        f = grad(f)
        if order >= size:
            wanted = math.factorial(size) * M.det() * (order == size)
            assert_close(f(M.new_zeros(())), wanted)


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_cholesky_of_a_hermitian_matrix_keeps_torch_s_gradient(transform):
    root = regular(3, 3).detach()
    A = root @ torch.diag(fixed(3).exp()) @ root.T  # Hermitian only to rounding
    wanted = torch.autograd.functional.jacobian(linalg.cholesky, A)
    assert_close(transform(transformable(linalg.cholesky))(A), wanted)


def test_cholesky_reads_nothing_of_the_other_triangle():
    f = grad(transformable(lambda A: linalg.cholesky(A).sum()))
    A = torch.tensor([[2, 0], [0.5, 3]])
    assert_close(f(torch.where(A == 0, math.nan, A)), f(A))


def test_a_triangle_beside_a_far_larger_entry():
    f, A = (
        lambda A: linalg.cholesky(A.tril())[2, 1],
        torch.tensor([[1e9, 0, 0], [0, 4, 0], [0, 1, 9]]),
    )
    assert_close(grad(transformable(f))(A)[2, 1], torch.tensor(0.5))


def test_a_truncated_pinv_under_autocast():
    f, A = grad(transformable(lambda A: A.pinverse(0.9).sum())), torch.tensor([[2, 0.5], [0, 3]])
    with torch.autocast(A.device.type):
        got = transformable(lambda A: A.pinverse(0.9).sum())(A.requires_grad_())
    assert_close(torch.autograd.grad(got, A)[0], f(A))


def test_lstsq_whose_default_driver_cuts_off_a_singular_value():
    f = jacrev(transformable(lambda A: linalg.lstsq(A, torch.ones(2, 1), rcond=0.1).solution))
    with pytest.raises(ValueError, match="gelsd"):
        f(torch.tensor([[1, 0], [0, 0.01]]))
    of_rank_one = torch.tensor([[1.0, 0], [0, 0]])
    assert_close(f(of_rank_one), jacrev(lambda A: A.pinverse() @ torch.ones(2, 1))(of_rank_one))


def test_the_driver_that_needs_full_rank_at_a_matrix_of_zeros():
    residual = grad(transformable(lambda b, A: linalg.lstsq(A, b, driver="gels").residuals.sum()))
    b = torch.tensor([[1.0], [2], [3]])
    assert_close(residual(b, torch.eye(3, 2)), torch.tensor([[0.0], [0], [6]]))
    with pytest.raises(ValueError, match="matrix of zeros"):
        residual(b, torch.zeros(3, 2))


def test_the_curvature_of_a_perfect_correlation():
    rows = torch.randn(20, 1, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def cosine(x):
        a, b = x - x.mean(1, keepdim=True)
        return a @ b / (a @ a * (b @ b)).sqrt()

    correlation = transformable(lambda x: x.corrcoef()[0, 1])
    for x in rows.repeat(1, 2, 1):  # Some round to more than 1.
        wanted = torch.autograd.functional.hessian(cosine, x)
        assert_close(jacrev(jacrev(correlation))(x), wanted)
        assert_close(jacfwd(jacfwd(correlation))(x), wanted)
        assert correlation(x.requires_grad_()) == x.corrcoef()[0, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.as_strided_((2, 3), (1, 2)),
        lambda y: y.as_strided_((3, 2), y.stride()[::-1]),
        lambda y: y.resize_(4),
        lambda y: y.resize_(size=(2, 2)),
        lambda y: y.resize_((1, 1, 2, 2), memory_format=torch.channels_last),
        lambda y: y.resize_as_(torch.ones(4)),
        lambda y: y.set_(3 * y),
    ],
)
def test_a_batched_tensor_is_given_other_memory_or_strides(change):
    def f(x):
        change(y := 2 * x)
        return y.flatten()

    xs = fixed(4, 2, 3)
    with pytest.raises(NotImplementedError, match="cannot"):
        vmap(transformable(f))(xs)
    wanted = torch.stack([f(x) for x in xs])
    with pytest.warns(UserWarning, match="one at a time"):
        assert_close(functx.vmap(f)(xs), wanted)
    assert "set_" not in vars(torch.Tensor)


def test_state_that_is_written_with_set_advances_once():
    count = torch.zeros(())
    with pytest.warns(UserWarning, match="one at a time"):
        result = functx.vmap(lambda x: x * count.set_(count + 1))(X)
    assert_close((result, count), (X, torch.ones(())))
    with pytest.raises(ValueError, match="depend on the sample"):
        functx.vmap(lambda x: x * count.set_(count + x))(X)
    assert count == 1


def test_a_batched_tensor_is_resized_where_no_entry_moves():
    xs = fixed(4, 2, 3)
    assert_close(vmap(transformable(lambda x: (2 * x).resize_(6)))(xs), 2 * xs.flatten(1))
    assert_close(vmap(transformable(lambda x: x.new_empty(0).resize_(2, 3).copy_(x)))(xs), xs)
    with pytest.raises(NotImplementedError, match="cannot resize"):
        vmap(transformable(lambda x: (2 * x).resize_(8)), 2)(xs)


def test_a_tangent_is_given_other_strides():
    with pytest.raises(NotImplementedError, match="use as_strided"):
        jacfwd(transformable(lambda x: (2 * x).as_strided_((2, 3), (1, 2))))(fixed(2, 3))


def test_strides_that_were_written_for_one_example():
    W, xs = fixed(6, 6), fixed(2, 6)
    with pytest.raises(ValueError, match="as_strided would mix"):
        vmap(transformable(lambda x: (W @ x).as_strided((3,), (2,))))(xs)


X = torch.tensor([-1.0, 0.5, 2])


@pytest.mark.parametrize(
    "f",
    [
        lambda t: torch.full((3,), t),
        lambda t: torch.add(X, X, alpha=t),
        lambda t: F.softplus(X, t),
        lambda t: F.leaky_relu(X, t),
        lambda t: F.pad(X, (1, 0), value=t),
        lambda t: F.threshold(X, 0.0, t),
        lambda t: torch.cdist(X[None], 2 * X[None], t / t.detach()),
    ],
)
def test_a_tensor_that_torch_would_read_as_a_number(f):
    t, one = torch.tensor(0.7), torch.tensor(1.0)
    with pytest.raises(TypeError, match="as a Python number"):
        jvp(transformable(f), (t,), (one,))
    with pytest.raises(TypeError, match="as a Python number"):
        grad(lambda t: grad(transformable(lambda s: s * f(t * 1).sum()))(one))(t)
    assert_close(jvp(transformable(lambda t: t * f(t.detach())), (t,), (one,))[1], f(t))


@pytest.mark.parametrize("make", [torch.Tensor, torch.FloatTensor, torch.DoubleTensor])
def test_a_typed_constructor_of_differentiated_scalars(make):
    rotation = transformable(lambda t: make([[t.cos(), -t.sin()], [t.sin(), t.cos()]]))
    t = torch.tensor(0.0)
    for derivative in (jacrev(rotation), jacfwd(rotation), lambda t: rotation(t.requires_grad_())):
        with pytest.raises(TypeError, match=r"use torch\.tensor"):
            derivative(t.clone())
    for derivative in (jacrev, jacfwd):
        held = derivative(lambda t: t * rotation(t.detach()).float())(t)
        assert_close(held, torch.eye(2))
    assert jacfwd(transformable(lambda t: t * float(t + 3)))(t) == 3


def test_a_tensor_for_a_number_that_keeps_its_derivative():
    t = torch.tensor(0.7)
    assert_close(jacfwd(transformable(lambda t: X.clamp(t, 1.5)))(t), torch.tensor([1.0, 1, 0]))
    assert_close(
        jacfwd(transformable(lambda t: F.normalize(X / 9, dim=0, eps=t)))(t), -X / 9 / t**2
    )


def test_draws_under_transforms():
    p = torch.tensor([[0.0, 0.5, 1]]).expand(50, 3)
    same, different = (
        vmap(transformable(torch.bernoulli), randomness=kind)(p) for kind in ("same", "different")
    )
    assert [len(x.unique(dim=0)) for x in (same, different)] == [1, 2]
    assert_close(different[:, ::2], p[:, ::2])
    assert not jvp(transformable(partial(torch.randint_like, high=5)), (X,), (X,))[1].any()
    leaky = transformable(lambda x: F.rrelu(x * 1, training=True, inplace=True))
    assert_close(*jvp(leaky, (X,), (X,)))


@pytest.mark.parametrize(
    ("f", "fix"),
    [
        (lambda x: F.batch_norm(x, torch.zeros(3), torch.ones(3), training=True), "eval mode"),
        (lambda x: F.instance_norm(x[None], torch.zeros(3), torch.ones(3)), "eval mode"),
        (lambda x: x.as_strided_scatter(x[0], (3,), (1,)), "slice_scatter"),
        (lambda x: F.rrelu(x, training=True), "torch.rand"),
        (lambda x: x.to_sparse().to_dense(), "SparseMatrix"),
    ],
)
def test_what_cannot_run_names_the_fix(f, fix):
    with pytest.raises(NotImplementedError, match=fix):
        vmap(jacfwd(transformable(f)))(torch.ones(2, 3, 3))


@pytest.mark.parametrize("n", [-2.0, -1.0, 2.0, 17.0])
def test_a_constant_tensor_as_the_exponent_of_a_negative_base(n):
    x, power = torch.tensor([-1.5, 1.2]).double(), transformable(lambda x: x ** torch.tensor(n))
    got = torch.func.grad(lambda x: torch.func.jvp(power, (x,), (x**0,))[1].sum())(x)
    torch.testing.assert_close(got, n * (n - 1) * x ** (n - 2))


def _assigned(x, at, values):
    y = x * x
    y[:, at] = values
    return y


TWICE = {
    "assignment": _assigned,
    "assignment at a list": lambda x, _, values: _assigned(x, [2, 0, -1], values),
    "assignment of one row": lambda x, at, values: _assigned(x, at, values[0]),
    "index_put": lambda x, at, values: x.T.index_put((at,), values.T),
    "index_put_": lambda x, at, values: (x * x).T.index_put_((at,), values.T),
    "scatter": lambda x, at, values: x.scatter(1, at[None], values),
    "scatter_": lambda x, at, values: (x * x).scatter_(1, index=at.expand(2, 3), src=values),
    "index_copy": lambda x, at, values: x.index_copy(1, at, values),
    "put": lambda x, at, values: x.put(at, values[1]),
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")  # by linearize
@pytest.mark.parametrize("name", TWICE)
def test_of_two_values_for_one_place_the_last_has_the_derivative(name):
    arguments = free(2, 4)[:, :3].detach().requires_grad_(), ids([2, 0, 2]), free(2, 3)
    assert_mended(["a", "r", "f", "rr", "vr", "l"], TWICE[name], *arguments)
    assert_mended(["vg", "gv"], TWICE[name], *arguments, batched=arguments)
    assert_close(transformable(TWICE[name])(*arguments), TWICE[name](*arguments))


def test_second_derivative_of_renorm_at_zero():
    zeros = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    assert_mended(["aa", "rr"], torch.renorm, zeros, 2, 0, 0.5)


def test_linspace_with_its_bounds_by_name():
    def spaced(start):
        return torch.linspace(start=start, end=2.0, steps=3, requires_grad=False)

    assert_close(jacrev(transformable(spaced))(torch.tensor(1.0)), torch.tensor([1, 0.5, 0]))


def test_masked_select_at_a_batch_of_masks():
    x, masks = torch.randn(2, 3), torch.tensor([[True, False, True], [False, True, True]])
    wanted = torch.stack([row[mask] for row, mask in zip(x, masks, strict=True)])
    assert_close(vmap(transformable(torch.masked_select))(x, masks), wanted)


def test_a_tensor_for_a_number_in_torch_s_python_code():
    x, one = torch.arange(5.0), torch.tensor(1.0)
    variance = transformable(lambda c: torch.masked.var(x, 0, correction=c))
    window = transformable(lambda beta: torch.signal.windows.kaiser(5, beta=beta))
    resized = transformable(lambda s: F.interpolate(x[None, None], scale_factor=s, mode="area"))
    for derivative in (jacrev, jacfwd):
        assert_close(derivative(variance)(one), torch.tensor(10 / 4**2))
        with pytest.raises(TypeError, match="differentiated scalar as a Python number"):
            derivative(window)(one)
    with pytest.raises(TypeError, match="as a Python number"):
        jacfwd(transformable(lambda step: torch.gradient(x, spacing=step)))(one)
    assert_close(resized(2 * one), x.repeat_interleave(2)[None, None])


def test_det_refuses_a_derivative_that_its_cofactors_do_not_reach(monkeypatch):
    monkeypatch.setattr(determinants, "_MOST_SET_APART", 3)  # A tenth derivative takes minutes.
    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    y = transformable(torch.det)(t * torch.eye(4, dtype=torch.float64))
    for wanted in (0, 0, 0, 24):
        (y,) = torch.autograd.grad(y, t, create_graph=True)
        assert y.item() == pytest.approx(wanted, abs=1e-9)
    with pytest.raises(NotImplementedError, match="no derivative above order 4"):
        torch.autograd.grad(y, t)


def test_a_backward_pass_over_a_functionalized_forward_derivative_of_eigh():
    A = torch.diag(torch.tensor([1.0, 2.0, 4.0]))
    f = torch.func.functionalize(transformable(lambda A: linalg.eigh(A)[0]))
    assert_close(jvp(f, (A,), (A,))[1], A.diagonal())
    with pytest.raises(NotImplementedError, match="leave functionalize out"):
        jvp(f, (A.clone().requires_grad_(),), (A,))


@pytest.mark.filterwarnings("ignore:torch.lu is deprecated")
@pytest.mark.filterwarnings("ignore:There is a performance drop.*linalg_lu")
@pytest.mark.parametrize("lu", [linalg.lu, linalg.lu_factor_ex, torch.lu])
@pytest.mark.parametrize("width", [3, 4])
def test_lu_whose_last_pivot_is_zero(lu, width):
    A = torch.tensor([[1.0, 2, 0, 1], [4, 1, 0, 2], [2, 7, 0, 5]], dtype=torch.float64)
    factors = (lambda A: lu(A, get_infos=True)) if lu is torch.lu else lu
    assert_mended(["a", "f", "rr", "vr"], factors, A[:, :width].clone().requires_grad_())


@pytest.mark.parametrize("f", [F.pdist, lambda x, p: torch.cdist(x, x.flip(0) / 2, p)])
def test_ties_for_the_largest_difference_follow_torch(f):
    x = torch.eye(3, dtype=torch.float64).requires_grad_()
    f(x, math.inf).sum().backward()
    assert_close(grad(transformable(lambda x: f(x, math.inf).sum()))(x), x.grad)


@pytest.mark.parametrize("transform", [lambda f: jacrev(transformable(f)), functx.vmap])
def test_a_lazy_module_must_have_run_once(transform):
    layer, x = torch.nn.LazyLinear(2), torch.ones(3, 4)
    with pytest.raises(NotImplementedError, match="call it once before"):
        transform(layer)(x)
    transformable(layer)(x)
    assert_close(transform(layer)(x), transform(lambda x: x @ layer.weight.T + layer.bias)(x))
