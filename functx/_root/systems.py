"""The linear systems of the Jacobian at a root: dense, sparse, or matrix-free.

Each kind gives constant tensors, which transforms may batch, and a function that solves with them.
Nothing is refused until a derivative asks for a solve.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.func import vjp
from torch.linalg import LinAlgError

from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.memory import check_fits
from functx._core.modes import full_precision
from functx._core.products import Chunking, stacked_products, unit_vectors
from functx._root.accuracy import Tolerance, check_root, check_solution
from functx._root.plainly import Closure, for_each_example
from functx._sparse import Factorization, SparseMatrix
from functx._torch.questions import anywhere, can_read_values
from functx._torch.running import in_forward_ad, is_traced
from functx._torch.wrappers import is_legacy_batched

# `inverse(*tensors, b, transposed)` is `J⁻¹ b` or `J⁻ᵀ b`, for `b` of shape `[n]`. With the keyword
# `roughly`, one digit of it will do.
Inverse: TypeAlias = tuple[Callable[..., Tensor], Sequence[Tensor]]

_CHUNK_NUMBERS = 2**22  # the most that the cotangents of one chunk of a dense Jacobian hold
_SCALINGS = 4  # the most that are tried on a dense Jacobian


class System:
    """Solves with the Jacobian, and before the first solve checks that `x` is a root.

    Attributes:
        tensors: What to hand to `solve`, as the transforms that are then running see it.
    """

    def __init__(self, inverse: Inverse, evidence: Sequence[Tensor], tolerance: Tolerance) -> None:
        """`evidence` holds the tensors for `check_root`, or none if nothing is to be checked."""
        self._inverse, tensors = inverse
        self._tolerance, self._count, self._checked = tolerance, len(evidence), not evidence
        self.tensors = *evidence, *tensors

    def solve(self, tensors: Sequence[Tensor], b: Tensor, transposed: bool) -> Tensor:
        """`J⁻¹ b` or `J⁻ᵀ b`."""
        inverse = partial(self._inverse, *tensors[self._count :])
        with full_precision(b.device):
            if not self._checked:
                x, r, nudged = tensors[: self._count]
                newton = partial(inverse, transposed=False, roughly=True)
                b = check_root(b, newton, x, r, nudged, self._tolerance)
                self._checked = not is_traced()
            return inverse(b, transposed)


def dense(residual: Callable[[Tensor], Tensor], x: Tensor) -> Inverse:
    """By the inverse matrix, so that the solves of a `vmap` are one matrix product."""
    what, fix = f"the dense Jacobian of {len(x):,} unknowns", "pass pattern or solve to custom_root"
    check_fits(3 * len(x) ** 2 * x.itemsize, x.device, what, fix, per_example=[x])
    r, pull = vjp(residual, x)[:2]
    seeds, count = unit_vectors([r], [None], shared=True)
    chunking = Chunking(max(1, _CHUNK_NUMBERS // count))
    matrix = stacked_products(lambda seed: pull(*seed), seeds, count, chunking)[0].detach()
    with full_precision(x.device):
        return _times, (matrix, *_inverted(matrix))


def _inverted(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse, and whether the matrix is singular to working precision, in any units.

    Pivots are chosen by size, so the rows are scaled first: best by `|J| v`, where `v` is the
    leading eigenvector of `|J⁻¹| |J|`. Its eigenvalue is the condition number under that scaling.
    Each inverse gives a step of the power method, until one passes a test of its accuracy.
    """
    sizes, eps = matrix.abs(), torch.finfo(matrix.dtype).eps
    rows, wave = sizes.sum(1), _wave(matrix[0])
    for _ in range(_SCALINGS):
        scales = _power_of_two(rows)
        inverse, failed = torch.linalg.inv_ex(matrix / scales[:, None])
        inverse = inverse / scales
        inverse_sizes = inverse.abs()
        vector = inverse_sizes @ rows
        rows = sizes @ vector
        condition = (inverse_sizes @ rows / vector).amax()
        error = (inverse @ (matrix @ (wave * vector)) / vector - wave).abs().amax()
        singular = (failed != 0) | ~(condition * eps < 0.5) | ~(error < 32 * eps * condition)
        if not (is_traced() or anywhere(singular)):
            break
    singular = singular & sizes.amax().isfinite()
    return torch.where(singular, torch.nan, inverse), singular


def _power_of_two(sizes: Tensor) -> Tensor:
    """The one below each size, by which dividing is exact, or 1 if there is none."""
    return torch.where((sizes > 0) & sizes.isfinite(), sizes.log2().floor().exp2(), 1)


def _wave(like: Tensor) -> Tensor:
    """A vector with no structure that a matrix is likely to share."""
    return torch.arange(1, len(like) + 1, dtype=like.dtype, device=like.device).sin()


def _times(
    matrix: Tensor, inverse: Tensor, singular: Tensor, b: Tensor, transposed: bool, **_: bool
) -> Tensor:
    if can_read_values(singular) and anywhere(singular):
        raise LinAlgError(
            f"the Jacobian of residual at the root is singular to the precision of {b.dtype}, so "
            "the root has no derivative; add the condition that would make it the only one nearby"
        )
    matrix, inverse = (matrix.mT, inverse.mT) if transposed else (matrix, inverse)
    v = inverse @ b
    # Refining gives the small entries of `v` their own accuracy.
    refined = v + inverse @ (b - matrix @ v)
    return torch.where(refined.isfinite(), refined, v)


def sparse(matrix: SparseMatrix) -> Inverse:
    """By one sparse factorisation."""
    pattern, factorization = matrix.pattern, Factorization()

    def inverse(values: Tensor, b: Tensor, transposed: bool, **_: bool) -> Tensor:
        return factorization.solve(pattern, values, b.unsqueeze(0), transposed).squeeze(0)

    return inverse, [matrix.values]


def matrix_free(
    solve: Callable[..., TensorLike],
    residual: Callable[..., Tensor],
    x: Tensor,
    args: Sequence[Tensor],
    closure: Closure,
    eps: float,
    rtol: float | None,
) -> Inverse:
    """By the user's `solve`, with the products of one example of `residual(x, args)` at a time.

    `eps` is the relative rounding in those products. Unless `rtol` is None, solutions are checked.
    """
    examples: list[_Products] = []

    def linearized(x: Tensor, *args: Tensor) -> list[Tensor]:
        with closure.detached(grad_mode=True):
            examples.append(_Products(lambda x: residual(x, args), x, eps))
        return [torch.tensor(len(examples) - 1, device="cpu")]

    def solved(transposed: bool, roughly: bool, example: Tensor, b: Tensor) -> list[Tensor]:
        if not (is_traced() or b.any()):  # Many iterative methods would divide by its norm.
            return [torch.zeros_like(b)]
        unit = _power_of_two(b.abs().amax()).clamp(max=1)  # `solve` may stop at a fixed residual.
        with closure.detached(grad_mode=False):
            matvec = examples[int(example)].matvec(transposed)
            result = solve(matvec, b / unit)
            if isinstance(result, tuple):
                raise TypeError(
                    "solve must return the solution alone, got a tuple; SciPy's iterative methods "
                    "return (solution, info), so check info and return the first"
                )
            result = as_tensor(result, "the result of solve", b.device, b.dtype).detach()
        if result.shape != b.shape:
            raise ValueError(
                f"solve must return a vector of shape {tuple(b.shape)}, got {describe(result)}; "
                "it gets flat vectors, and must not reshape its result"
            )
        v = result.to(b.dtype)
        if rtol is not None:
            with closure.detached(grad_mode=False):
                v = check_solution(v, matvec, b / unit, max(rtol, 0.1 * roughly))
        return [v * unit]

    def inverse(example: Tensor, b: Tensor, transposed: bool, roughly: bool = False) -> Tensor:
        if is_legacy_batched(b) or (is_traced() and in_forward_ad()):
            raise ValueError(
                "solve takes one plain vector, which linearize, vectorize=True and "
                "is_grads_batched=True cannot give it; use torch.func's jvp or jacrev"
            )
        return for_each_example(partial(solved, transposed, roughly), example, b.detach())[0]

    return inverse, for_each_example(linearized, x, *args)


class _Products:
    """`Jᵀ v` from one recorded call of the residual, and `J v` by transposing that linear map.

    The residual does not run again: by then `functional_call` may have put other tensors in it.
    """

    def __init__(self, residual: Callable[[Tensor], Tensor], x: Tensor, eps: float) -> None:
        self._x, self._eps = x, eps
        self._pull: Callable[[Tensor], tuple[Tensor]] = vjp(residual, x)[1]

    def matvec(self, transposed: bool) -> Callable[[TensorLike], Tensor]:
        """The product that `solve` gets. It takes what SciPy's `LinearOperator` passes, too."""
        product, x = self._pull if transposed else self._push, self._x

        def matvec(v: TensorLike) -> Tensor:
            v = as_tensor(v, "the argument of matvec", x.device, x.dtype).to(x.dtype)
            return product(v.reshape(x.shape))[0].view(v.shape)

        return matvec

    @cached_property
    def _push(self) -> Callable[[Tensor], tuple[Tensor]]:
        w = _wave(self._x)
        pulled, push = vjp(lambda w: self._pull(w)[0], w)[:2]
        # `once_differentiable` and NumPy drop their terms from the transpose without a word.
        terms, square = w * push(pulled)[0], pulled.square().sum()
        if (terms.sum() - square).abs() > self._eps**0.5 * (terms.abs().sum() + square):
            raise ValueError(
                "products with the Jacobian come from differentiating the backward pass of "
                "residual, and part of that pass has no derivative; pass pattern in place of "
                "solve, or, to take first derivatives in reverse mode alone, atol=float('inf')"
            )
        return push
