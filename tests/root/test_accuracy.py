"""A derivative of a root is right in each unknown's own units, or it is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, cg
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from functx import custom_root
from tests.root.problems import by_columns

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
SYSTEMS = [{}, {"pattern": torch.ones(2, 2, dtype=torch.bool)}, {"solve": by_columns}]


def at(residual, **options):
    """A root whose solver returns its start."""
    return custom_root(residual, lambda x, *_: x, **options)


def conjugate_gradients(rtol):
    def solve(matvec, b):
        rhs = b.numpy(force=True)
        product = LinearOperator(
            (len(b),) * 2, lambda v: matvec(v).numpy(force=True), dtype=rhs.dtype
        )
        return cg(product, rhs, rtol=rtol)[0]

    return solve


def laplacian(u):
    edged = F.pad(u, (1, 1))
    return 2 * u - edged[:-2] - edged[2:]


@DTYPES
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("units", [(1e5, 1), (1e9, 1), (1e-9, 1e-9), (1, 1e-4)])
@pytest.mark.parametrize("power", [1, 3])
def test_each_unknown_is_judged_in_its_own_units(units, power, system, dtype):
    unit, a = torch.tensor(units, dtype=dtype), torch.ones(2, dtype=dtype)
    root = at(lambda x, a: a * (x / unit) ** power - 1, **system)
    assert_close(jacrev(root, 1)(unit, a) / unit[:, None], -a.diag() / power)
    for wrong in (0.5, 1.1):
        batch = torch.stack([unit, unit * unit.new_tensor([1, wrong])])
        with pytest.raises(ValueError, match=r"no root.* entry 1 of"):
            vmap(jacrev(root, 1), (0, None))(batch, a)


@DTYPES
def test_a_solver_that_never_left_zero_in_small_units(dtype):
    zero, a = torch.zeros((), dtype=dtype), torch.ones((), dtype=dtype)
    with pytest.raises(ValueError, match="pass as atol"):
        grad(at(lambda x, a: a * x - 1e-9), 1)(zero, a)
    assert grad(at(lambda x, a: a * x - 1e-9, atol=1e-8), 1)(zero, a) == 0


@DTYPES
def test_a_root_at_zero_needs_no_relative_accuracy(dtype):
    starts = torch.cat([torch.logspace(-20, -6.5, 60, dtype=dtype), torch.zeros(1, dtype=dtype)])
    for residual in (lambda x, a: x.sinh() - a, lambda x, a: x.exp() - 1 - a):
        slopes = vmap(grad(at(residual), 1), (0, None))(starts, starts[-1])
        assert_close(slopes, torch.ones_like(starts), rtol=0, atol=1e-6)


@DTYPES
def test_a_residual_that_rounds_at_the_size_of_its_other_terms(dtype):
    a = torch.logspace(-18, -2, 200, dtype=dtype)
    slopes = vmap(grad(at(lambda x, a: x.exp() - 1 - a), 1))(a.log1p(), a)
    assert_close(slopes, 1 / (1 + a))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e5])
@pytest.mark.parametrize("shape", ["dies away", "crosses zero"])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-8), (torch.float32, 1e-6)])
def test_a_field_from_an_iterative_solver(shape, scale, dtype, rtol):
    grid = torch.linspace(-1, 1, 201, dtype=dtype)
    source = scale * ((grid.abs() < 0.004) if shape == "dies away" else (math.pi * grid).sin())
    source, shift = source.to(dtype), 0.5 if shape == "dies away" else 0

    def matvec(u):
        return laplacian(u := torch.as_tensor(u).to(grid)) + shift * u

    solve = conjugate_gradients(rtol)
    root = custom_root(lambda u, s: matvec(u) - s, lambda _, s: solve(matvec, s), solve=solve)
    wanted = torch.linalg.solve(jacrev(matvec)(grid.double()), torch.ones_like(grid).double())
    assert_close(grad(lambda s: root(grid, s).sum())(source), wanted.to(dtype), rtol=2e-3, atol=0)


@pytest.mark.parametrize("activation", [torch.tanh, torch.relu, lambda z: (4 * z).sigmoid()])
@pytest.mark.parametrize(
    ("dtype", "steps"), [(torch.float32, 25), (torch.float32, 60), (torch.bfloat16, 30)]
)
def test_an_equilibrium_from_a_damped_iteration(activation, dtype, steps):
    weight, a = (torch.randn(200, 200) / 50).to(dtype), torch.randn(200).to(dtype)

    def solver(x, a):
        for _ in range(steps):
            x = (x + activation(weight @ x + a)) / 2
        return x

    root = custom_root(lambda x, a: activation(weight @ x + a) - x, solver)
    got, wanted = (grad(lambda a, f=f: f(torch.ones_like(a), a).sum())(a) for f in (root, solver))
    assert (got - wanted).abs().median() < max(1e-3, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("derivative", [jacrev, jacfwd])
@pytest.mark.parametrize("result", [lambda b: b / 50, torch.zeros_like, lambda b: b * torch.nan])
def test_a_solve_that_has_not_converged(derivative, result):
    d = torch.linspace(1, 100, 30)
    root = at(lambda x, a: d * x - a, solve=lambda _, b: result(b))
    with pytest.raises(ValueError, match="solve has not converged"):
        derivative(root, 1)(torch.ones(30), d)


def test_an_approximate_solve_on_purpose():
    root = at(lambda x, a: 2 * x - a, solve=lambda _, b: b, atol=math.inf)
    assert grad(root, 1)(torch.tensor(1.0), torch.tensor(2.0)) == 1


def test_a_solve_with_an_absolute_tolerance_gets_no_tiny_vector():
    def richardson(matvec, b):
        v = torch.zeros_like(b)
        while (miss := b - matvec(v)).norm() > 1e-8:
            v = v + miss / 3
        return v

    root, one = at(lambda x, a: 2 * x - a, solve=richardson), torch.ones(()).double()
    assert_close(grad(lambda a: 1e-12 * root(one, a))(2 * one) / 1e-12, one / 2)


@pytest.mark.parametrize(("dtype", "span"), [(torch.float64, 100), (torch.float32, 20)])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_badly_scaled_system(dtype, span, sparse):
    """Scaling makes the tiny entries look like good pivots."""
    zero, eps = torch.zeros(12, dtype=dtype), torch.finfo(dtype).eps
    for _ in range(12):
        matrix = torch.randn(12, 12) * torch.where(torch.rand(12, 12) < 0.2, 0.5, eps)
        matrix = (matrix + 3 * torch.eye(12))[torch.randperm(12)].to(dtype)
        rows, columns = 2.0 ** torch.randint(-span, span, (2, 12)).to(dtype)
        root = at(lambda x, a, m: m @ x - a, pattern=matrix != 0 if sparse else None)
        for derivative in (jacrev, jacfwd):
            got = derivative(root, 1)(zero, zero, rows[:, None] * matrix * columns)
            assert_close(columns[:, None] * got * rows, matrix.inverse(), rtol=0, atol=300 * eps)
