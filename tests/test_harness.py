"""The nesting harness must fail on the faults that it exists to find."""

import time

import pytest
import torch

from tests import nesting

X = torch.tensor([0.5, -1.0, 2.0], dtype=torch.float64)


class Double(torch.autograd.Function):
    """Right to first order, but an outer forward pass does not see through its `jvp`."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, cotangent: 2 * cotangent)
    jvp = staticmethod(lambda ctx, tangent: 2 * tangent)


def test_finds_a_fault_of_nested_forward_mode():
    nesting.assert_nests(Double.apply, lambda x: 2 * x, X, depth=1)
    with pytest.raises(AssertionError, match=r"jacfwd\(jacfwd\(f\)\)"):
        nesting.assert_nests(Double.apply, lambda x: 2 * x, X, depth=2)


def test_finds_a_gradient_that_is_right_only_for_even_cotangents():
    def averaged(x):
        return x.detach() + (x - x.detach()).mean()

    with pytest.raises(AssertionError, match="backward"):
        nesting.assert_autograd(averaged, lambda x: x, X)


def test_finds_the_slow_fallback():
    with pytest.raises(UserWarning, match="performance drop"):
        nesting.assert_nests(lambda x: x.unfold(0, 2, 1), lambda x: x.unfold(0, 2, 1), X, depth=1)


def test_finds_a_changed_dtype():
    with pytest.raises(AssertionError, match="became"):
        nesting.assert_dtypes(lambda x: x.double(), lambda x: x, X)


def test_finds_a_tangent_that_is_dropped_inside_grad():
    def careless(x):
        """Takes a tensor that nothing outside tracks for a constant."""
        tracked = x.requires_grad or not torch._C._are_functorch_transforms_active()
        return x.sin() if tracked else x.detach().sin()

    nesting.assert_duals_inside_transforms(torch.sin, torch.sin, X)
    with pytest.raises(AssertionError, match="grad of dual_of_constants"):
        nesting.assert_duals_inside_transforms(careless, torch.sin, X)


def test_finds_state_that_threads_share():
    def careless(x):
        calls.append(None)
        time.sleep(0.02)
        overlapping = len(calls)
        calls.pop()
        return x * overlapping

    calls = []
    with pytest.raises(AssertionError, match="threads"):
        nesting.assert_threads(careless, X)
