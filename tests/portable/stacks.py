"""Stacks of transforms on one call of an operator, against finite differences.

A stack is spelled outermost first: `r` is `jacrev`, `f` is `jacfwd`, `v` is `vmap`, and `a` is a
loop of `.backward()` with `create_graph=True`. `n` is `no_grad`, under which many backward formulas
take another route. So `vfr` is `vmap(hessian(...))`.
"""

import itertools
import math
from functools import cache, partial

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import jacfwd, jacrev, vmap

from functx._core.pytree import flatten, tree_map
from functx._portable import PortableKernels
from functx._portable.rules import RULES
from tests.default_device import drawn

STACKS = (
    *("r", "f", "aa", "rr", "rf", "fr", "ff"),
    *("vr", "vf", "rv", "fv", "vrr", "vrf", "vfr", "vff", "frv", "av", "nvr"),
    *("rrr", "rfr", "rff"),
)
DOUBLE = torch.float64
ORIGIN = torch.zeros(2, dtype=DOUBLE)
# A `vmap` runs these two points, and mixes their results. That commutes with every derivative.
POINTS = torch.tensor([[0, 0], [1e-3, -2e-3]], dtype=DOUBLE)
SHARES = torch.tensor([1.0, -0.4], dtype=DOUBLE)
STEPS = {1: (1e-5, 3e-6), 2: (3e-4, 1e-4), 3: (3e-3, 1.5e-3)}  # by order of derivative
TOLERANCES = {1: 1e-4, 2: 1e-3, 3: 3e-3}


class Curve:
    """A call as a map from R² to R²: its arguments move on a curve, and its results are mixed.

    The arguments that move are those that require gradients. Both ends are nonlinear, so that
    every order of derivative of the operator counts.
    """

    def __init__(self, op, args, kwargs=None):
        self.op, self.arguments = op, (args, kwargs or {})
        self.generator = torch.Generator().manual_seed(0)
        self.moving = [x for x in flatten(self.arguments).leaves if _moves(x)]
        self.size = sum(x.numel() for x in self.moving)
        self.lines = {
            id(x): (x.detach().contiguous(), self._directions(x.detach())) for x in self.moving
        }
        self.mix = self.kept = None

    def __call__(self, t):
        y = self.outputs(t)
        if self.mix is None:
            mix = drawn(torch.randn, 2, len(y), dtype=DOUBLE, generator=self.generator)
            self.mix = mix / (1 + y.abs().max()) / len(y) ** 0.5
        return torch.mv(self.mix, y).exp()

    def outputs(self, t):
        """The results that have a derivative, as one vector."""
        if self.kept is None:
            with torch.enable_grad():
                self.kept = [
                    y.requires_grad for y in self._results(ORIGIN.clone().requires_grad_())
                ]
        results = [y for y, keep in zip(self._results(t), self.kept, strict=True) if keep]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _results(self, t):
        step = t.expm1()

        def moved(x):
            if id(x) not in self.lines:
                return x.clone() if isinstance(x, Tensor) else x  # The operator may write to it.
            start, directions = self.lines[id(x)]
            return start + (step.to(start.dtype) @ directions).view(start.shape)

        args, kwargs = tree_map(moved, self.arguments)
        results = [y for y in flatten(self.op(*args, **kwargs)).leaves if isinstance(y, Tensor)]
        results = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
        return [y.reshape(-1) for y in results if y.dtype == DOUBLE]

    def _directions(self, x):
        directions = drawn(torch.randn, 2, *x.shape, dtype=x.dtype, generator=self.generator) / 4
        if x.ndim > 1 and x.shape[-1] == x.shape[-2] and torch.allclose(x, x.mH):
            directions = directions + directions.mH  # It may have to stay so.
        return directions.reshape(2, x.numel())


def _moves(x):
    wide = isinstance(x, Tensor) and x.dtype in (DOUBLE, torch.complex128)
    return wide and x.requires_grad and x.layout == torch.strided


def true_derivatives(f):
    """The right result of each stack for which `f` is smooth enough."""

    @cache
    def value(point, h, i, j):
        return f(POINTS[point] + torch.tensor([i * h, j * h], dtype=DOUBLE))

    def difference(point, order, h):
        def partial_derivative(ones):  # `ones` times along t[1], and the rest along t[0]
            return sum(
                value(point, h, i, j) * (u * w / (2 * h) ** order)
                for (i, u), (j, w) in itertools.product(_stencil(order - ones), _stencil(ones))
            )

        found = [partial_derivative(ones) for ones in range(order + 1)]
        entries = [found[sum(index)] for index in itertools.product((0, 1), repeat=order)]
        return torch.stack(entries, -1).view(2, *[2] * order)

    @cache
    def derivative(point, order):
        coarse, fine = (difference(point, order, h) for h in STEPS[order])
        smooth = order == 1 or derivative(point, order - 1) is not None
        return fine if smooth and gap(coarse, fine) < TOLERANCES[order] / 4 else None

    def wanted(stack):
        order = _order(stack)
        if "v" not in stack:
            return derivative(0, order)
        both = [derivative(point, order) for point in range(len(POINTS))]
        return None if any(x is None for x in both) else _mixed(torch.stack(both))

    return {stack: result for stack in STACKS if (result := wanted(stack)) is not None}


def _order(stack):
    return sum(letter in "arf" for letter in stack)


def _stencil(order):
    """The offsets and weights of a central difference."""
    return [(order - 2 * k, (-1) ** k * math.comb(order, k)) for k in range(order + 1)]


def gap(got, wanted):
    return float(((got - wanted).abs().max() / (wanted.abs().max() + 1e-2)).nan_to_num(9))


def _mixed(results):
    return results.movedim(0, -1) @ SHARES


def _over_points(f):
    return lambda t: _mixed(vmap(f, randomness="same")(t + POINTS))


_TRANSFORMS = {
    "r": jacrev,
    "f": partial(jacfwd, randomness="same"),
    "v": _over_points,
    "n": torch.no_grad(),
    "a": lambda f: partial(torch.autograd.functional.jacobian, f, create_graph=True),
}


def run(stack, f):
    for letter in reversed(stack):
        f = _TRANSFORMS[letter](f)
    return f(ORIGIN).detach()


def is_right(stack, got, wanted):
    return gap(got, wanted) < TOLERANCES[_order(stack)]


class _Rules(PortableKernels):
    def __init__(self):
        self.met = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in RULES:
            self.met.add(RULES[func].name)
        return super().__torch_function__(func, types, args, kwargs)


def rules_met(f):
    """The names of the rules for the operators that `f` calls, whether or not they apply."""
    with forward_ad.dual_level(), _Rules() as rules:
        f(ORIGIN.clone().requires_grad_())
    return rules.met


def faults(f, wanted):
    """The kind, the stack and any error, for each stack in `wanted` that is wrong or raises."""
    for stack in wanted:
        try:
            if not is_right(stack, run(stack, f), wanted[stack]):
                yield "wrong", stack, ""
        except Exception as error:
            yield "raises", stack, f"{type(error).__name__}: {str(error)[:150]}"
