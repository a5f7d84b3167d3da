"""Derivatives of the functions of `torch.special` that torch takes for constants."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from torch import special
from torch.func import functionalize, grad, jacfwd, jvp, linearize, vmap
from torch.testing import assert_close

from functx import transformable
from tests.portable.cases import given
from tests.portable.stacks import Curve, faults, true_derivatives

BESSEL = {
    special.bessel_j0: lambda x, k: scipy.special.jvp(0, x, k),
    special.bessel_j1: lambda x, k: scipy.special.jvp(1, x, k),
    special.bessel_y0: lambda x, k: scipy.special.yvp(0, x, k),
    special.bessel_y1: lambda x, k: scipy.special.yvp(1, x, k),
    special.modified_bessel_i0: lambda x, k: scipy.special.ivp(0, x, k),
    special.modified_bessel_i1: lambda x, k: scipy.special.ivp(1, x, k),
    special.modified_bessel_k0: lambda x, k: scipy.special.kvp(0, x, k),
    special.modified_bessel_k1: lambda x, k: scipy.special.kvp(1, x, k),
    special.i0: lambda x, k: scipy.special.ivp(0, x, k),
    special.i1: lambda x, k: scipy.special.ivp(1, x, k),
}
POLYNOMIALS = [getattr(special, name) for name in special.__all__ if "polynomial" in name]
BRIEF = ("r", "f", "aa", "jj", "vjg")


def reverse(f):
    return grad(lambda x: f(x).sum())


def forward(f):
    return lambda x: jvp(f, (x,), (torch.ones_like(x),))[1]


def assert_true(op, *args, stacks=BRIEF):
    f = Curve(op, args)
    wanted = true_derivatives(f, stacks)
    assert set(wanted) == set(stacks)
    assert not list(faults(transformable(f), wanted))


@pytest.mark.parametrize("function", BESSEL, ids=lambda f: f.__name__)
def test_bessel_functions_to_the_fourth_order(function):
    points = np.array([0, 1e-6, -0.3, 0.99, 1.01, -2.5, 4, 30])
    points = points[np.isfinite(BESSEL[function](points, 0))]
    f, x = transformable(function), torch.tensor(points.tolist(), dtype=torch.float64)
    for order, transform in enumerate([reverse, forward, forward, reverse], 1):
        f = transform(f)
        assert_close(f(x), x.new_tensor(BESSEL[function](points, order)), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "name", ["scaled_modified_bessel_k0", "scaled_modified_bessel_k1", "i0e", "i1e"]
)
def test_scaled_bessel_functions(name):
    assert_true(getattr(special, name), given([0.6, 3]))


def test_spherical_bessel_function_at_and_near_zero():
    assert_true(special.spherical_bessel_j0, given([0, 0.9, -3]))
    curvature = grad(grad(transformable(special.spherical_bessel_j0)))
    assert_close(curvature(torch.tensor(1e-4)), torch.tensor(-1 / 3))


@pytest.mark.parametrize("polynomial", POLYNOMIALS, ids=lambda f: f.__name__)
def test_polynomials(polynomial):
    degrees = torch.tensor([-1, 0, 1, 4])
    assert_true(polynomial, given([[-1], [0.3], [1]]), degrees, stacks=("r", "jg"))
    assert_true(lambda x: polynomial(x, n=3), given([0, 1.5]), stacks=("aa", "jj"))


def test_each_example_has_its_own_degree():
    """The one of low degree would overflow at the other's."""
    slope = vmap(grad(transformable(special.chebyshev_polynomial_t)))
    assert_close(slope(torch.tensor([1e6, 1]), torch.tensor([2, 40])), torch.tensor([4e6, 1600]))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_a_tensor_of_degrees_cannot_be_traced():
    x, legendre = torch.tensor([0.5]), transformable(special.legendre_polynomial_p)
    assert_close(linearize(lambda x: legendre(x, 2), x)[1](torch.ones(1)), 3 * x)
    with pytest.raises(NotImplementedError, match="Python int"):
        linearize(lambda x: legendre(x, torch.tensor([2])), x)


@pytest.mark.parametrize("transform", [reverse, forward])
def test_compiled(transform):
    f = transformable(lambda x: special.bessel_j0(x) + special.legendre_polynomial_p(x, 2))
    x = torch.tensor([0.5, 2])
    compiled = torch.compile(transform(f), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), 3 * x - special.bessel_j1(x))


@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_airy_raises_only_where_its_derivative_is_needed(transform):
    x, airy = torch.tensor(0.5), transformable(special.airy_ai)
    with pytest.raises(NotImplementedError, match="airy_ai has no derivative"):
        transform(airy)(x)
    assert_close(transform(lambda x: x * airy(x.detach()))(x), special.airy_ai(x))
    assert_close(grad(lambda x: x * airy(x).detach())(x), special.airy_ai(x))
    assert math.isclose(functionalize(airy)(x), special.airy_ai(x))
