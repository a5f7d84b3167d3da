"""Eigenvalues and singular values that repeat."""

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev
from torch.linalg import cond, eig, eigh, eigvals, eigvalsh, matrix_norm, norm, svd, svdvals
from torch.testing import assert_close

from functx import transformable
from functx._portable.operators.singular import _Singular
from tests.portable.special.comparing import T, compiled, moving, run

DIAGONAL = T([1.0, 1, 2]).diag()
TURN = T([[0.0, 1, 2], [-1, 0, 0.5], [-2, -0.5, 0]]).matrix_exp()
MATRICES = {"exactly": DIAGONAL, "to rounding": TURN @ DIAGONAL @ TURN.T}

each_matrix = pytest.mark.parametrize("A", MATRICES.values(), ids=MATRICES)


def of_symmetric(f, A):
    return transformable(moving(lambda A: f((A + A.mT) / 2), A))


def logarithm(A):
    L, V = eigh(A)
    return (V * L.log()) @ V.mT


def exponential(A):
    L, V = eig(A)
    return ((V * L.exp()) @ V.inverse()).real


def polar(A):
    U, _, Vh = svd(A)
    return U @ Vh


@each_matrix
@pytest.mark.parametrize("f", [logarithm, exponential, polar])
def test_their_vectors_raise(f, A):
    for stack in ("r", "f", "a", "vr"):
        with pytest.raises(ValueError, match="whose values repeat"):
            run(stack, of_symmetric(f, A))


@each_matrix
@pytest.mark.parametrize("values", [eigvalsh, svdvals, lambda A: eigh(A)[0], eigvals])
def test_sums_of_them_have_one_derivative(values, A):
    f = of_symmetric(lambda A: values(A).exp().sum().real, A)
    wanted = run("a", of_symmetric(lambda A: A.matrix_exp().trace(), A))
    for stack in ("r", "f", "a"):
        assert_close(run(stack, f), wanted)
    for stack in ("fr", "rr", "ff", "aa"):
        with pytest.raises(ValueError, match="values that repeat"):
            run(stack, f)


@each_matrix
def test_a_distinct_value_and_its_vector(A):
    for f, stacks in [
        (lambda A: eigh(A)[0][-1], ("r", "fr", "rr")),
        (lambda A: eigh(A)[1][:, -1] ** 2, ("r", "f")),
        (lambda A: svdvals(A)[0], ("r", "fr", "rr")),
        (lambda A: svd(A)[0][:, 0] ** 2, ("r", "f")),
        (lambda A: A.svd()[2][:, 0] ** 2, ("r", "f")),
        (lambda A: norm(A, 2), ("r", "fr", "rr", "ff")),
    ]:
        assert_true(of_symmetric(f, A), stacks)


def assert_true(f, stacks):
    steps = 1e-6 * torch.eye(2, dtype=torch.float64)
    for stack in stacks:
        lower = [f, jacrev(f), jacrev(jacrev(f))][len(stack) - 1]
        wanted = torch.stack([(lower(h) - lower(-h)) / 2e-6 for h in steps])
        assert_close(run(stack, f), wanted, rtol=1e-5, atol=1e-6)


@each_matrix
@pytest.mark.parametrize(
    ("f", "stack"),
    [
        (lambda A: norm(A, 2), "rrr"),
        (lambda A: norm(A[None], ord=2, dim=(2, 1), keepdim=True), "frr"),
        (lambda A: matrix_norm(A, -2), "rr"),
        (cond, "fr"),
        (lambda A: cond(A, p="nuc"), "fr"),
    ],
)
def test_norms_and_condition_numbers_are_made_of_them(f, stack, A):
    assert_close(of_symmetric(f, A)(torch.zeros(2, dtype=A.dtype)), moving(f, A)(T([0.0, 0])))
    with pytest.raises(ValueError, match="values that repeat"):
        run(stack, of_symmetric(f, A))


WIDE = torch.cat([TURN * T([1.0, 2, 3]), T([[0.3, 1], [-0.5, 0.2], [2, 0.7]])], 1)
EVERY_STACK = ("r", "f", "a", "rr", "fr", "ff", "rfr")


@pytest.mark.parametrize(
    "null_vector",
    [lambda A: svd(A)[2][-1], lambda A: svd(A.mT)[0][:, -1], lambda A: A.svd(False)[2][:, -1]],
)
@pytest.mark.parametrize("phase", [1, 0.6 + 0.8j])
def test_the_null_vector_of_a_wide_matrix_moves(null_vector, phase):
    def f(A):
        v = null_vector(A + phase * A.roll(1, 1).sin())
        return (v[0] * v.conj()).real

    stacks = EVERY_STACK if phase == 1 else ("f", "a")
    assert_true(transformable(moving(f, WIDE[:, :4])), stacks)


def test_several_null_vectors_raise_unless_they_are_sliced_off():
    for stack in ("r", "f", "a"):
        with pytest.raises(ValueError, match="further columns"):
            run(stack, transformable(moving(lambda A: svd(A)[2][-1] ** 2, WIDE)))
    assert_true(transformable(moving(lambda A: svd(A)[2].mT[:, :3] ** 2, WIDE)), EVERY_STACK)


@pytest.mark.parametrize("phase", [1, 0.6 + 0.8j])
def test_a_value_that_is_exactly_zero(phase):
    A = WIDE.mT * T([1.0, 1, 0])

    def of(f):
        return transformable(moving(lambda A: f(svd(phase * A, full_matrices=False)), A))

    assert_true(of(lambda x: x.S[0]), ("r", "f", "rr", "fr"))
    assert_true(of(lambda x: (x.U[:, :1] * x.Vh[0]).real), ("r", "f"))
    assert_true(of(lambda x: (x.Vh[-1] * x.Vh[-1, -1].conj()).real), ("r", "f"))
    with pytest.raises(ValueError, match="whose values repeat"):
        run("r", of(lambda x: x.U[:, -1].abs()))


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_function_for_exact_ties_is_true_at_any_matrix(shape, dtype):
    def f(A):
        U, S, Vh = _Singular.apply(A, False)
        return U @ Vh, S, U.abs(), Vh.abs()

    A = torch.randn(shape, dtype=dtype, requires_grad=True)
    assert torch.autograd.gradcheck(f, A, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, A, check_fwd_over_rev=True, fast_mode=True)


def test_the_phase_of_an_eigenvector_moves_as_its_values_do():
    f = moving(lambda A: torch.view_as_real(eig(A)[1]), TURN * T([1.0, 2, 3.5]) + DIAGONAL / 7)
    assert_true(transformable(f), EVERY_STACK)


def test_vectors_that_count_for_nothing():
    def pseudo_inverse(x):
        L, V = eigh(x.outer(x))
        return (V * torch.where(L > 1e-9, 1 / L, 0)) @ V.mT

    x = T([1.0, 2, 3])
    wanted = jacrev(lambda x: x.outer(x) / x.dot(x) ** 2)(x)
    assert_close(jacrev(transformable(pseudo_inverse))(x), wanted)


def test_a_matrix_that_does_not_move():
    f = transformable(lambda t: (t * t * logarithm(DIAGONAL)).sum())
    assert_close(hessian(f)(T(1.0)), 2 * T(2.0).log())


def test_vectors_that_are_returned():
    f = transformable(lambda A: eigh(A)[1])
    assert jacfwd(f)(DIAGONAL)[:, :2].isnan().any()
    with pytest.raises(ValueError, match="whose values repeat"):
        jacrev(f)(DIAGONAL)


def test_compiled():
    f = transformable(lambda A: logarithm(A).sum())
    g, distinct = compiled(grad(f)), T([1.0, 3, 2]).diag()
    assert_close(g(distinct), grad(f)(distinct))
    with pytest.raises(ValueError, match="whose values repeat"):
        g(DIAGONAL)


def test_the_nuclear_norm():
    f = transformable(lambda A: A.norm("nuc"))
    assert_close(grad(f)(DIAGONAL), torch.eye(3, dtype=DIAGONAL.dtype))
    with pytest.raises(ValueError, match="values that repeat"):
        jacrev(grad(f))(DIAGONAL)


def test_one_triangle_and_a_complex_matrix():
    def f(A):
        return eigvalsh((A + 1j * A.tril(-1)).tril())[-1]

    A = (DIAGONAL + TURN / 9).requires_grad_()
    assert torch.autograd.gradcheck(transformable(f), A, check_forward_ad=True)
    assert_close(jacrev(hessian(transformable(f)))(A), jacrev(jacrev(grad(transformable(f))))(A))


def test_under_functionalize_it_raises_ahead():
    def root(A):
        values, vectors = torch.linalg.eigh(A)
        return (vectors * values.sqrt() @ vectors.mT).sum()

    f, distinct = torch.func.functionalize(transformable(root)), T([1.0, 3, 2]).diag()
    assert_close(grad(f)(distinct), grad(transformable(root))(distinct))
    with pytest.raises(ValueError, match=r"under functionalize.*values repeat"):
        grad(f)(T([1.0, 1, 2]).diag())
