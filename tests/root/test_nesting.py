"""`custom_root` obeys the laws, with each kind of system, and with SciPy's and torch's solvers."""

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, jvp, linearize, vmap
from torch.testing import assert_close

from functx import (
    checkpoint,
    custom_root,
    masked_jacrev,
    per_sample_jacrev,
    sparse_hessian,
    sparse_jacobian,
)
from tests.nesting import (
    assert_autograd,
    assert_compiles,
    assert_dtypes,
    assert_duals_inside_transforms,
    assert_each_argument,
    assert_lawful,
    assert_nests,
)
from tests.root.problems import SYSTEMS, X0, A, fsolve, gmres, newton, residual, unrolled

each_system = pytest.mark.parametrize("system", SYSTEMS.values(), ids=SYSTEMS)


def of_a(f):
    return lambda a: f(X0.to(a.dtype), a)


def test_lawful():
    assert_lawful(of_a(custom_root(residual, fsolve)), of_a(unrolled), A)


@pytest.mark.parametrize("system", ["sparse", "matrix-free"])
def test_the_other_systems_nest(system):
    compared = of_a(custom_root(residual, fsolve, **SYSTEMS[system])), of_a(unrolled), A
    assert_nests(*compared, depth=2)
    assert_dtypes(*compared)
    assert_duals_inside_transforms(*compared)
    assert_compiles(*compared)


def test_a_solver_that_uses_transforms_and_a_solve_that_uses_scipy():
    root = custom_root(residual, newton, solve=gmres)
    assert_nests(of_a(root), of_a(unrolled), A, depth=1)


def test_x0_may_be_batched_and_gets_no_derivative():
    root = custom_root(residual, fsolve)
    assert_each_argument(root, unrolled, X0 + 0.1, A)
    assert not root(X0.clone().requires_grad_(), A).requires_grad


@pytest.mark.parametrize("solver", [fsolve, newton])
@each_system
def test_closures(system, solver):
    def closing(a):
        return custom_root(lambda x: residual(x, a), lambda x: solver(x, a), **system)(X0)

    for stack in (jacrev, jacfwd, lambda f: jacfwd(jacrev(f)), lambda f: jacrev(jacfwd(f))):
        assert_close(stack(closing)(A), stack(of_a(unrolled))(A))
    if solver is fsolve:
        assert_autograd(closing, of_a(unrolled), A)


@each_system
def test_a_closure_beside_a_batch(system):
    def batch(make):
        return lambda scale: vmap(make(scale), (None, 0))(X0, torch.stack([A, -A]))

    def implicit(s):
        return custom_root(lambda x, a: residual(x, a * s), lambda x, a: fsolve(x, a * s), **system)

    plain = batch(lambda s: lambda x, a: unrolled(x, a * s))
    assert_close(jacfwd(jacrev(batch(implicit)))(A), jacfwd(jacrev(plain))(A))


def test_a_closure_that_the_solver_maps_over():
    def root(a):
        def mapped(x):
            return vmap(lambda x, a: x + a * x.tanh() - 1)(x, a)

        def solver(x):
            for _ in range(8):
                x = x - mapped(x) / jacfwd(mapped)(x).diagonal()
            return x

        return custom_root(mapped, solver)(X0)

    x = root(A)
    assert_close(jacrev(root)(A), (-x.tanh() / (1 + A / x.cosh() ** 2)).diag())
    assert_close(jacfwd(jacrev(root))(A), jacrev(jacfwd(root))(A))


def test_any_depth():
    f = custom_root(lambda x, a: x**3 - a, lambda _, a: a.item() ** (1 / 3))
    a, factor = torch.tensor(2.0, dtype=torch.float64), 1.0
    for order, transform in enumerate([grad, jacfwd, jacfwd, grad]):
        f, factor = transform(f, argnums=1), factor * (1 / 3 - order)
        assert_close(f(1.0, a), factor * a ** (1 / 3 - order - 1))


def orders(y, a, count):
    for _ in range(count):
        (y,) = torch.autograd.grad(y.sin().sum(), a, create_graph=True)
    return y


@each_system
def test_plain_autograd_is_exact_to_second_order_and_then_loud(system):
    a, root = A.clone().requires_grad_(), of_a(custom_root(residual, fsolve, **system))
    for inner in (lambda f: f, jacrev, jacfwd):
        assert_close(orders(inner(root)(a), a, 2), orders(inner(of_a(unrolled))(a), a, 2))
        with pytest.raises(ValueError, match=r"only to the second.*torch\.func"):
            orders(inner(root)(a), a, 2).sum().backward()
    with pytest.raises(ValueError, match=r"only to the second"):
        grad(lambda a: orders(root(a), a, 1).sum())(A)


def test_derivatives_in_a_cotangent_count_as_no_order():
    def tangent(f, a):
        return torch.autograd.functional.jvp(of_a(f), a, A, create_graph=True)[1]

    def hvp(f):
        return torch.autograd.functional.hvp(lambda a: f(X0, a).sin().sum(), A, A)

    root, a = custom_root(residual, fsolve), A.clone().requires_grad_()
    assert_close(hvp(root), hvp(unrolled))
    assert_close(orders(tangent(root, a), a, 1), orders(tangent(unrolled, a), a, 1))
    with pytest.raises(ValueError, match="only to the second"):
        orders(tangent(root, a), a, 2)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")  # in `linearize`
@each_system
def test_linearize_and_vectorize_are_exact_or_loud(system):
    def second_order(f):
        a = A.clone().requires_grad_()
        return orders(torch.autograd.functional.jacobian(f, a, True, vectorize=True), a, 1)

    root = of_a(custom_root(residual, unrolled, **system))
    for run in (second_order, lambda f: linearize(f, A)[1](A.flip(0))):
        if "solve" in system:
            with pytest.raises(ValueError, match="one plain vector"):
                run(root)
        elif run is second_order:
            assert_close(run(root), run(of_a(unrolled)))
        else:
            assert_close(run(root), jvp(of_a(unrolled), (A,), (A.flip(0),))[1])


@pytest.mark.filterwarnings("ignore:.*counts as dense")
@each_system
def test_inside_other_functx_transforms(system):
    root, plain = of_a(custom_root(residual, fsolve, **system)), of_a(unrolled)
    assert_close(masked_jacrev(root, [2])(A), jacrev(plain)(A)[2:])
    assert_close(sparse_jacobian(root)(A).to_dense(), jacrev(plain)(A))
    assert_close(
        sparse_hessian(lambda a: root(a).prod())(A).to_dense(),
        jacrev(jacrev(lambda a: plain(a).prod()))(A),
    )
    assert_close(jacrev(jacrev(checkpoint(root)))(A), jacrev(jacrev(plain))(A))
    batch = torch.stack([A, A.flip(0)])
    assert_close(
        per_sample_jacrev(lambda a, b: root(a * b))(A, batch),
        vmap(jacrev(lambda a, b: plain(a * b)), (None, 0))(A, batch),
    )


def test_a_root_inside_a_residual():
    inner = custom_root(residual, fsolve)

    def solver(a, target):
        for _ in range(8):
            a = a - torch.linalg.solve(jacrev(inner, 1)(X0, a), inner(X0, a) - target)
        return a

    inverse = custom_root(lambda a, target: inner(X0, a) - target, solver)

    def round_trip(a):
        return inverse(A + 0.1, unrolled(X0, a)).square()

    assert_close(jacfwd(jacrev(round_trip))(A), jacfwd(jacrev(torch.square))(A))
