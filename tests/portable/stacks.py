"""Stacks of transforms on one call of an operator, against finite differences.

A stack is spelled outermost first, so `vfr` is `vmap(hessian(...))` and `jg` is `jvp(grad(...))`:

- `r` is `jacrev`, `f` is `jacfwd`, and `a` is a loop of `.backward()` with `create_graph=True`.
- `g` is `vjp`, `j` is `jvp` and `l` is `linearize`, each for one vector.
- `v` is `vmap`. `G` and `J` are `g` and `j` for as many vectors as it has examples.
- `w` is a second `vmap`, over equal copies of the arguments that move.
- `n` is `no_grad`, under which many backward formulas take another route.
"""

import math
import traceback
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import jacfwd, jacrev, jvp, linearize, vjp, vmap

import functx
from functx._core.pytree import flatten, tree_map
from functx._portable import PortableKernels
from functx._portable.rules import RULES
from tests.default_device import drawn

STACKS = (
    *("r", "f", "aa", "rr", "rf", "fr", "ff", "jg"),
    *("vr", "vf", "rv", "fv", "vrr", "vrf", "vfr", "vff", "frv", "av", "nvr"),
    *("rrr", "rfr", "rff"),
)
DOUBLE = torch.float64
ORIGIN = torch.zeros(2, dtype=DOUBLE)
# A `vmap` runs two calls by turns, and mixes their results. That commutes with every derivative.
SHARES = torch.tensor([1.0, -0.4], dtype=DOUBLE)
SHIFT = torch.tensor([0.03, -0.05], dtype=DOUBLE)  # along the curve, from one call to the other
RADII = {0: 0, 1: 1e-5, 2: 3e-4, 3: 3e-3}  # of the differences, by order of derivative
TOLERANCES = {0: 1e-6, 1: 1e-4, 2: 1e-3, 3: 3e-3}


class Curve:
    """A call as a map from R² to R²: its arguments move on a curve, and its results are mixed.

    The arguments that move are those that require gradients. Both ends are nonlinear, so that
    every order of derivative of the operator counts.

    Args:
        op, args, kwargs: The call.
        batched: The tensors that differ between the examples of `vmap`; by default those that move.
        hermitian: Whether a Hermitian matrix stays so.
        innermost: The dim along which each matrix or larger tensor is contiguous.
    """

    def __init__(self, op, args, kwargs=None, batched=None, hermitian=True, innermost=-1):
        self.op, self.arguments, self.innermost = op, (args, kwargs or {}), innermost
        self.generator = torch.Generator().manual_seed(0)
        tensors = tensors_in(self.arguments)
        self.starts = {id(x): x.detach() for x in tensors}
        self.lines = {id(x): self._directions(x.detach(), hermitian) for x in tensors if is_wide(x)}
        batched = [x for x in tensors if x.requires_grad] if batched is None else batched
        self.examples = {id(x): torch.stack([x, self._other(x)]).detach() for x in batched}
        self.mix = None

    def __call__(self, t, example=None):
        y = self.outputs(t, example)
        if self.mix is None:
            mix = drawn(torch.randn, 2, len(y), dtype=DOUBLE, generator=self.generator)
            self.mix = mix / (1 + y.detach().abs().max()) / len(y) ** 0.5
        return torch.mv(self.mix, y).exp()

    def outputs(self, t, example=None):
        """The floating results, as one vector."""
        step = t.expm1()

        def moved(x):
            if not isinstance(x, Tensor) or x.layout != torch.strided:
                return x
            if example is not None and id(x) in self.examples:
                y = self.examples[id(x)].index_select(0, example[None])[0]
            else:  # The operator may write to it.
                y = self.starts[id(x)].clone(memory_format=torch.contiguous_format)
            if x.requires_grad and id(x) in self.lines:
                y = y + (step.to(x.dtype) @ self.lines[id(x)]).view(x.shape)
            if self.innermost == -1 or x.ndim < 2:
                return y
            return y.movedim(self.innermost, -1).contiguous().movedim(-1, self.innermost)

        args, kwargs = tree_map(moved, self.arguments)
        results = [y for y in flatten(self.op(*args, **kwargs)).leaves if isinstance(y, Tensor)]
        results = [
            torch.stack([y.real, y.resolve_conj().imag]) if y.is_complex() else y for y in results
        ]
        results = [y.reshape(-1) for y in results if y.dtype == DOUBLE]
        return results[0] if len(results) == 1 else torch.cat([ORIGIN[:0], *results])

    def _directions(self, x, hermitian):
        directions = drawn(torch.randn, 2, *x.shape, dtype=x.dtype, generator=self.generator) / 4
        if hermitian and is_hermitian(x):
            directions = directions + directions.mH
        return directions.reshape(2, x.numel())

    def _other(self, x):
        """Another value that the operator should take. Pivots and offsets have only the one."""
        if is_wide(x):
            return x + (SHIFT.to(x.dtype) @ self.lines[id(x)]).view(x.shape)
        is_sorted = x.ndim < 2 and x.equal(x.sort().values)
        return x if is_sorted or x.dtype == torch.int32 else x.flip(-1)


def tensors_in(tree):
    """The distinct dense tensors."""
    found = {id(x): x for x in flatten(tree).leaves if isinstance(x, Tensor)}
    return [x for x in found.values() if x.layout == torch.strided]


def is_wide(x):
    return x.dtype in (DOUBLE, torch.complex128)


def is_hermitian(x):
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] and torch.allclose(x, x.mH)


def true_derivatives(f, stacks=STACKS, at_kinks=False):
    """The right result of each stack for which `f` is smooth enough.

    With `at_kinks`, the first derivative of torch's `.backward()` stands in where there is none.
    """

    @cache
    def derivative(example, order):
        call = partial(f, example=torch.tensor(1)) if example else f
        if order == 0:
            return value if (value := call(ORIGIN)).isfinite().all() else None
        if order > 1 and derivative(example, order - 1) is None:
            return None
        return _by_differences(call, order)

    @cache
    def convention(example):
        call = partial(f, example=torch.tensor(example))
        if not call(ORIGIN.clone().requires_grad_()).requires_grad:
            return None
        return found if (found := run("a", call)).isfinite().all() else None

    def wanted(stack):
        order, examples = _order(stack), range(1 + ("v" in stack))
        each = [derivative(example, order) for example in examples]
        if at_kinks and order == 1 and not set(stack) & set("fjJl"):
            each = [convention(at) if x is None else x for at, x in enumerate(each)]
        if any(x is None for x in each):
            return None
        return _contracted(stack, _mixed(torch.stack(each)) if "v" in stack else each[0])

    return {stack: result for stack in stacks if (result := wanted(stack)) is not None}


def is_kink(f):
    """Whether the slope of `f` is not the sum of those along two halves of the entries.

    Differences in one plane can settle where no derivative exists, as for the median of three ties.
    The halves are those of a chessboard, so that a Hermitian matrix stays so.
    """
    lines, slopes = f.lines, []
    for colours in ([0, 1], [0], [1]):
        f.lines = {key: x * _squares(f.starts[key].shape, colours) for key, x in lines.items()}
        slopes.append((f(SHIFT * 1e-4) - f(-SHIFT * 1e-4)) / 2e-5)
    f.lines = lines
    return gap(slopes[1] + slopes[2], slopes[0]) > 1e-2 and torch.stack(slopes).isfinite().all()


def _squares(shape, colours):
    places = torch.arange(shape.numel())
    colour = sum(torch.unravel_index(places, shape)) % 2 if shape else places
    return torch.isin(colour, torch.tensor(colours))


def _by_differences(f, order):
    """A derivative of the polynomial that fits `f` around the origin, or None if none fits."""
    points, powers, fit = _stencil(order)
    values = torch.stack([f(RADII[order] * point) for point in points])
    values = (values - values[0]) / RADII[order] ** order
    coefficients = fit @ values
    # The last coefficients are those of this order, by the power of `t[1]`.
    ones = torch.cartesian_prod(*[torch.arange(2)] * order).view(-1, order).sum(1)
    found = coefficients[-order - 1 :][ones].T.reshape(2, *[2] * order)
    misfit = (powers @ coefficients - values).abs().max()
    return found if misfit < TOLERANCES[order] / 300 * (found.abs().max() + 1e-2) else None


@cache
def _stencil(order):
    """The origin and pairs of opposite points, Taylor's terms at them, and the inverse of those."""
    degrees = [order + 1, *range(order + 1)]
    exponents = [(degree - k, k) for degree in degrees for k in range(degree + 1)]
    count = torch.arange(1, len(exponents) // 2 + order + 2, dtype=DOUBLE)
    spiral = torch.view_as_real(torch.polar((count / len(count)).sqrt(), 2.4 * count))
    points = torch.cat([ORIGIN[None], spiral, -spiral])
    x, y = points.T
    powers = torch.stack(
        [x**i * y**j / math.factorial(i) / math.factorial(j) for i, j in exponents]
    )
    return points, powers.T, torch.linalg.pinv(powers.T)


def _order(stack):
    return sum(letter not in "vwn" for letter in stack)


def _vector(shape):
    return torch.arange(1, math.prod(shape) + 1, dtype=DOUBLE).cos().view(shape)


def _contracted(stack, derivative):
    """A whole derivative, times the vectors of the transforms that take one."""
    dims = 1  # of the result of the transforms so far
    for letter in reversed(stack):
        if letter in "jJl":
            derivative = derivative.movedim(dims, -1) @ _vector([2])
        elif letter in "gG":
            cotangent = _vector(derivative.shape[:dims])
            derivative, dims = torch.tensordot(cotangent, derivative, dims), 1
        else:
            dims += letter in "arf"
    return derivative


def gap(got, wanted):
    return float(((got - wanted).abs().max() / (wanted.abs().max() + 1e-2)).nan_to_num(9))


def _mixed(results):
    """Unequal weights, whose sums over the even and the odd examples are `SHARES`."""
    weights = torch.arange(1, len(results) + 1, dtype=DOUBLE)
    for first, share in enumerate(SHARES):
        weights[first::2] *= share / weights[first::2].sum()
    return results.movedim(0, -1) @ weights


def _transformed(letter, f, size, t, *example):
    def of_t(t):
        return f(t, *example)

    def pushed(tangent):
        return jvp(of_t, (t,), (tangent,))[1]

    def in_a_batch(product, vector):
        scales = 1 + torch.arange(size, dtype=DOUBLE).square()
        vectors = scales.view(-1, *[1] * vector.ndim) * vector
        return _mixed(vmap(product, randomness="same")(vectors)) / _mixed(scales)

    match letter:
        case "r":
            return jacrev(of_t)(t)
        case "f":
            return jacfwd(of_t, randomness="same")(t)
        case "a":
            return torch.autograd.functional.jacobian(of_t, t, create_graph=True)
        case "g" | "G":
            y, pull = vjp(of_t, t)
            cotangent = _vector(y.shape)
            return (
                pull(cotangent)[0] if letter == "g" else in_a_batch(lambda c: pull(c)[0], cotangent)
            )
        case "j":
            return pushed(_vector([2]))
        case "J":
            return in_a_batch(pushed, _vector([2]))
        case "l":
            return linearize(of_t, t)[1](_vector([2]))
        case "v":
            return _mixed(vmap(partial(f, t), randomness="same")(torch.arange(size) % 2))
        case "w":
            return _mixed(vmap(of_t, randomness="same")(t.repeat(size, 1))) / SHARES.sum()
        case "n":
            return torch.no_grad()(of_t)(t)


def run(stack, f, size=2):
    """The result of a stack whose `vmap`s have `size` examples."""
    for letter in reversed(stack):
        f = partial(_transformed, letter, f, size)
    return f(ORIGIN).detach()


def rule_names(func):
    """The names of all the rules of one function."""
    names, rule = set(), RULES.get(func)
    while rule is not None:
        names, rule = names | {rule.name}, rule.otherwise
    return names


class _Rules(PortableKernels):
    def __init__(self):
        super().__init__()
        self.met = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.met |= rule_names(func)
        return super().__torch_function__(func, types, args, kwargs)


def rules_met(f):
    """The names of the rules for the operators that `f` calls, whether or not they apply."""
    with forward_ad.dual_level(), _Rules() as rules:
        f(ORIGIN.clone().requires_grad_())
    return rules.met


def faults(f, wanted, size=2):
    """The kind, the stack and any error, for each stack in `wanted` that does not give its result.

    It is "wrong", it "raises", or functx "refuses" it with an error of its own.
    """
    for stack in wanted:
        try:
            if not gap(got := run(stack, f, size), wanted[stack]) < TOLERANCES[_order(stack)]:
                yield (
                    "wrong",
                    stack,
                    f"by {gap(got, wanted[stack]):.1g}" if got.isfinite().all() else "NaN",
                )
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            is_ours = Path(origin.filename).is_relative_to(Path(functx.__file__).parent)
            kind = "refuses" if is_ours and origin.line.startswith("raise ") else "raises"
            yield kind, stack, f"{type(error).__name__}: {str(error)[:150]}"
