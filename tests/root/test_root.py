"""What `custom_root` takes, what its solvers are given, what it costs, and what it refuses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch import nn
from torch.func import debug_unwrap, functional_call, grad, hessian, jacfwd, jacrev, vjp, vmap
from torch.linalg import LinAlgError
from torch.testing import assert_close

from functx import SparseMatrix, Sparsity, custom_root, params_of, sparse_jacobian
from functx._sparse import superlu
from functx._torch.running import in_transform
from tests.default_device import assert_no_mode_is_left
from tests.root.problems import (
    EYE,
    SYSTEMS,
    X0,
    A,
    by_columns,
    fsolve,
    newton,
    residual,
    unrolled,
)

each_system = pytest.mark.parametrize("system", SYSTEMS.values(), ids=SYSTEMS)
WANTED = jacrev(unrolled, 1)(X0, A)


def gradient(root, *args):
    a = A.clone().requires_grad_()
    root(X0, a, *args).sum().backward()
    return a.grad


def test_the_value_is_the_solver_s_bit_for_bit():
    result = torch.tensor([-0.0, 1 / 3, 1e-320], dtype=torch.float64)
    root = custom_root(lambda x, a: x - 1e-9 * a - result, lambda *_: result)
    for x in (root(X0, A), root(X0, A.clone().requires_grad_()), vjp(root, X0, A)[0]):
        assert x.detach().view(torch.int64).equal(result.view(torch.int64))


@pytest.mark.parametrize("system", [{}, {"pattern": np.ones((3, 3), bool)}, {"solve": by_columns}])
def test_trees_and_arguments_that_are_no_tensors(system):
    def split(x, given, name, index):
        r = residual(torch.cat([x["head"][None], x["rest"][0].flatten()]), given[name][index])
        return r[1:], r[0]

    def solver(x0, given, name, index):
        x = fsolve(X0, given[name][index])
        return {"head": x[0].item(), "rest": [x[1:].reshape(2, 1)]}

    def f(a):
        x0 = {"head": 0, "rest": [np.zeros((2, 1))]}
        x = custom_root(split, solver, **system)(x0, {"a": a, "b": None}, "a", torch.arange(3))
        return torch.cat([x["head"][None], x["rest"][0][:, 0]])

    assert_close(hessian(f)(A), hessian(unrolled, 1)(X0, A))


def test_a_sparse_matrix_as_an_argument():
    def solver(x0, matrix):
        return scipy.sparse.linalg.spsolve(matrix.to_scipy(), np.ones(3))

    pattern, values = SYSTEMS["sparse"]["pattern"], torch.arange(1.0, 7).double()
    root = custom_root(lambda x, matrix: matrix @ x - 1, solver, pattern=pattern)
    got = jacrev(lambda v: root(X0, SparseMatrix(v, pattern)))(values)
    assert_close(got, jacrev(lambda v: SparseMatrix(v, pattern).solve(X0 + 1))(values))


def test_solvers_get_plain_tensors_once_for_each_example():
    calls = []

    def note(name, *tensors):
        assert not in_transform()
        assert all(debug_unwrap(x) is x and not x.requires_grad for x in tensors)
        calls.append((name, *[tuple(x.shape) for x in tensors]))

    def solver(x0, a):
        note("solver", x0, a, torch.rand(()))
        return fsolve(x0, a)

    def solve(matvec, b):
        note("solve", b, matvec(b))
        return by_columns(matvec, b)

    root, batch = custom_root(residual, solver, solve=solve), torch.rand(2, 3, 4).double()
    vmap(vmap(jacrev(root, 1), (None, 1)), (None, 0))(X0, batch)
    assert calls.count(("solver", (3,), (3,), ())) == 8
    assert set(calls[8:]) == {("solve", (3,), (3,))}


def test_a_solver_may_write_into_its_arguments_and_reuse_its_result():
    buffer = torch.zeros(3, dtype=torch.float64)

    def solver(x0, a):
        buffer.copy_(newton(x0, a))
        x0 += 1
        a.zero_()
        return buffer

    x0, batch = X0.clone(), torch.stack([A, -A])
    got = vmap(custom_root(residual, solver), (None, 0))(x0, batch)
    assert_close((x0, batch), (X0, torch.stack([A, -A])))
    assert_close(got, vmap(unrolled, (None, 0))(X0, batch))


def test_a_solver_may_count_down_integers_and_arrays():
    def solver(x, a, steps, more):
        while steps.sub_(1) > 0:
            x, more[0] = (x + a / x) / 2, more[0] - 1
        return x

    steps, more = torch.tensor(9), np.array([9])
    root = custom_root(lambda x, a, *_: x * x - a, solver)
    got = vmap(lambda a: root(1.0, a, steps, more))(torch.tensor([4.0, 9.0]))
    assert (got.tolist(), steps.item(), more[0]) == ([2, 3], 9, 9)


@pytest.mark.parametrize("system", [{}, {"solve": by_columns}])
def test_a_module_with_a_solver_that_calls_backward(system):
    class Equilibrium(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3).double()

        def step(self, x):
            return (self.layer(x) / 2 + A).tanh()

        def descend(self, x):
            x.requires_grad_()
            for _ in range(60):
                ((x - self.step(x).detach()).square().sum() / 2 + 0 * self.step(x).sum()).backward()
                x.data -= x.grad
                x.grad = None
            return x

        def forward(self, implicit):
            if implicit:
                return custom_root(lambda x: self.step(x) - x, self.descend, **system)(X0).prod()
            x = X0
            for _ in range(60):
                x = self.step(x)
            return x.prod()

    model = Equilibrium()
    params = {name: 2 * value for name, value in params_of(model).items()}
    # The backward pass runs after `functional_call` has put the module's own parameters back.
    assert_close(*[grad(lambda p, i=i: functional_call(model, p, i))(params) for i in (1, 0)])
    assert_close(*[torch.autograd.grad(model(i), [*model.parameters()]) for i in (1, 0)])
    assert model.layer.weight.grad is None


def test_a_residual_that_torch_func_differentiates_wrongly():
    centres = torch.linspace(-1, 1, 10).double().view(5, 2).sin()

    def distances(x, a):
        return torch.cdist(x.view(3, 1).expand(3, 2), centres).sum(1) / 20 + x - a

    def solver(x, a):
        for _ in range(60):
            x = x - distances(x, a)
        return x

    def plain(a):
        return solver(X0, a)

    got = jacrev(custom_root(distances, solver), 1)(X0, A)
    assert_close(got, torch.autograd.functional.jacobian(plain, A))


def test_a_backward_pass_takes_one_solve_and_the_check_another():
    for atol, count in ((1e-3, 2), (float("inf"), 1)):
        solves = []

        def solve(matvec, b, solves=solves):
            solves.append(b)
            return by_columns(matvec, b)

        root = custom_root(residual, lambda x, a: fsolve(x, a) + 1e-10, solve=solve, atol=atol)
        assert_close(gradient(root), WANTED.sum(0))
        assert_close(grad(lambda a, root=root: root(X0, a).sum())(A), WANTED.sum(0))
        assert len(solves) == 2 * count


def test_one_factorisation_serves_every_order(monkeypatch):
    made, splu = [], superlu.splu
    monkeypatch.setattr(superlu, "splu", lambda *a, **k: made.append(k) or splu(*a, **k))
    root = custom_root(residual, fsolve, **SYSTEMS["sparse"])
    root(X0, A.clone().requires_grad_())
    assert not made
    jacrev(hessian(root, 1), 1)(X0, A)
    assert len(made) == 1


def test_a_large_system_is_never_dense():
    def chain(x, a):
        return 3 * x - x.roll(1) + x**3 - a

    def solver(x, a):
        for _ in range(2):
            x = x - sparse_jacobian(chain, pattern)(x, a).solve(chain(x, a))
        return x

    size = 150_000  # whose square does not fit in memory
    eye = scipy.sparse.eye_array(size, format="csr")
    pattern = Sparsity(eye + eye[np.arange(size) - 1])
    ones, a = torch.ones(size).double(), torch.tensor(3.0).double()
    got = grad(lambda a: custom_root(chain, solver, pattern=pattern)(ones, a).mean())(a)
    assert_close(got.item(), 1 / 5)
    with pytest.raises(ValueError, match=r"dense Jacobian of 150,000 .* pass pattern or solve"):
        grad(lambda a: custom_root(chain, lambda x, a: x)(ones, a).mean())(a)


def test_threads_share_a_function():
    root = jacrev(custom_root(residual, newton, **SYSTEMS["sparse"]), 1)
    batch = torch.rand(8, 3).double()
    with ThreadPoolExecutor(4) as pool:
        got = torch.stack(list(pool.map(lambda a: root(X0, a), batch)))
    assert_close(got, vmap(jacrev(unrolled, 1), (None, 0))(X0, batch))


def test_the_result_may_be_written_to():
    assert_close(gradient(lambda *a: custom_root(residual, fsolve)(*a).mul_(2)), 2 * WANTED.sum(0))


def test_numbers_alone():
    assert_close(custom_root(lambda x: x * x - 2, lambda _: 2**0.5)(1), torch.tensor(2**0.5))


def test_no_unknowns():
    root = custom_root(lambda x, a: x * a.sum(), lambda x, a: x)
    assert jacrev(root, 1)(X0[:0], A).shape == (0, 3)


@pytest.mark.parametrize("error", [0.01, torch.nan])
@each_system
def test_a_result_that_is_no_root_is_refused_only_its_derivatives(system, error):
    def solver(x0, a):
        return fsolve(x0, a) + (error if a[0] > 0 else 0)

    root = custom_root(residual, solver, **system)
    root(X0, A.clone().requires_grad_())
    for call in (
        lambda: gradient(root),
        lambda: jacfwd(root, 1)(X0, A),
        lambda: vmap(jacrev(root, 1), (None, 0))(X0, torch.stack([-A, A])),
    ):
        with pytest.raises(ValueError, match=r"no root: a Newton step .* norm (0\.0173|nan)"):
            call()
    for loose in ({"atol": float("inf")}, {"atol": 0.02}, {"rtol": 0.1}) if error == 0.01 else ():
        got = gradient(custom_root(residual, solver, **system, **loose))
        assert_close(got, WANTED.sum(0), rtol=0.05, atol=0)


@pytest.mark.parametrize("system", [{}, {"pattern": np.ones((3, 3), bool)}])
def test_a_singular_jacobian(system):
    nearly = torch.arange(1, 10).double().view(3, 3) / 10
    for matrix in (0 * EYE, nearly):
        root = custom_root(lambda x, a, m: m @ x + a - A, lambda x, *_: x, **system)
        assert_close(root(X0, A.clone().requires_grad_(), matrix), X0)
        with pytest.raises(LinAlgError, match=r"singular to the precision of .*float64"):
            gradient(root, matrix)
    scales = torch.tensor([1e-20, 1, 1e20], dtype=torch.float64)
    for matrix in (scales * (nearly + EYE), scales[:, None] * (nearly + EYE)):
        assert_close(gradient(root, matrix), -matrix.inverse().sum(0))


def test_a_batch_must_come_through_args():
    batch = torch.stack([A, -A])
    for f in (
        lambda a: custom_root(lambda x: residual(x, a), lambda x: fsolve(x, a))(X0),
        lambda a: custom_root(lambda x, _: residual(x, a), lambda x, _: fsolve(x, a))(X0, a),
        lambda a: custom_root(residual, lambda x, _: newton(x, a))(X0, a),
    ):
        with pytest.raises(ValueError, match="closes over; pass that tensor in args"):
            vmap(f)(batch)
    with pytest.raises(ValueError, match="empty batch"):
        vmap(custom_root(residual, fsolve), (None, 0))(X0, batch[:0])


def test_a_closure_as_an_argument_of_the_solver_s_own_transform():
    def f(a):
        return custom_root(lambda x: residual(x, a), lambda x: jacrev(residual)(x, a)[0])(X0)

    with pytest.raises(RuntimeError) as caught:
        jacrev(f)(A)
    assert "must come through args" in caught.value.__notes__[0]


def test_matrix_free_products_need_a_backward_pass_that_has_a_derivative():
    class Sine(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: grad.detach() * ctx.saved_tensors[0].cos())

    def opaque(x, a):
        return residual(x, a) - x.sin() + Sine.apply(x)

    def solver(x, a):
        return fsolve(x, a) + 1e-10

    with pytest.raises(ValueError, match="part of that pass has no derivative"):
        gradient(custom_root(opaque, solver, solve=by_columns))
    unchecked = custom_root(opaque, solver, solve=by_columns, atol=float("inf"))
    assert_close(gradient(unchecked), WANTED.sum(0))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"residual": A}, TypeError, "custom_root takes a function"),
        ({"solver": "newton"}, TypeError, "solver must be a function"),
        ({"solve": "cg"}, TypeError, "solve must be a function"),
        ({"solve": by_columns, "pattern": EYE.bool()}, ValueError, "both pattern and solve"),
        ({"rtol": -1}, ValueError, "rtol must be at least 0"),
        ({"atol": None}, TypeError, "atol must be a number"),
        ({"pattern": EYE}, TypeError, "pattern must be"),
        ({"pattern": EYE.bool()}, ValueError, "pattern misses an entry"),
        ({"pattern": EYE[:2].bool()}, ValueError, r"pattern has shape \(2, 3\)"),
        ({"residual": lambda x, a: (x - a)[:2]}, ValueError, "2 numbers for an x of 3"),
        ({"residual": lambda x, a: x > a}, TypeError, "residual must return real"),
        ({"solver": lambda x, a: None}, ValueError, "result of solver must hold"),
        ({"solver": lambda x, a: x * 1j}, TypeError, "result of solver must be real"),
        ({"solver": lambda x, a: {"x": x, "says": "ok"}}, TypeError, "leaf 'says' of the result"),
        ({"solver": lambda x, a: x[:1]}, ValueError, "3 numbers for an x of 1"),
        (
            {"solver": lambda x, a: (x, 5)},
            AttributeError,
            r"\(\[3\], \[\]\), and x0 has shape \[3\]",
        ),
        (
            {"solver": lambda x, a: x.repeat(2)},
            RuntimeError,
            r"\[6\], and x0 has shape \[3\]",
        ),
        ({"solver": lambda x, a: 1 / 0}, ZeroDivisionError, "division"),
        ({"solve": lambda matvec, b: (b, 0)}, TypeError, "solution alone"),
        ({"solve": lambda matvec, b: b[None]}, ValueError, r"vector of shape \(3,\)"),
    ],
)
def test_bad_use(changed, error, message):
    given = {"residual": residual, "solver": fsolve} | changed
    with pytest.raises(error, match=message):
        gradient(custom_root(given.pop("residual"), given.pop("solver"), **given))
    assert_no_mode_is_left()


def test_a_keyword_is_not_blamed_on_the_solver():
    with pytest.raises(TypeError, match="custom_root takes no keywords; pass a by position"):
        custom_root(residual, fsolve)(X0, a=A)
