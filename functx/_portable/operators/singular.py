"""The singular value decomposition, at values that repeat or are zero, and with full matrices.

torch's formula divides by each gap and each value, so one exact zero makes all derivatives NaN.
It also takes the further columns of a full matrix for constants, such as a null vector.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.modes import full_precision
from functx._portable.operators.eigenvalues import over, over_gaps, repeats
from functx._portable.operators.norms import moves
from functx._portable.rules import Function, surrounds
from functx._portable.whole import apply_whole, kept_whole, refuses_functions
from functx._torch.running import forward_grad_enabled
from functx._torch.watched import can_read_cheaply, may_be_set


def _thin(U: Tensor, S: Tensor, Vh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The columns that have a value, and the values as a row."""
    count = S.shape[-1]
    return U.narrow(-1, 0, count), S.unsqueeze(-2), Vh.narrow(-2, 0, count).mH


def _outside(U: Tensor, x: Tensor, S: Tensor) -> Tensor | int:
    """The part of `x / S` that the columns of `U` do not span."""
    return 0 if U.shape[-2] == U.shape[-1] else over(x - U @ (U.mH @ x), S)


def _turn(P: Tensor, S: Tensor) -> Tensor | int:
    """How a complex `P` turns the phase of a left vector against that of the right one."""
    return over((P - P.mH).tril().triu(), 4 * S) if P.is_complex() else 0


@kept_whole
class _Singular(torch.autograd.Function):
    """`svd(A, full)`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(A: Tensor, full: bool) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.svd(A, full))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*output)
        ctx.save_for_forward(*output)

    @staticmethod
    def jvp(ctx: Any, dA: Tensor, *_: Any) -> tuple[Tensor, ...]:
        left, values, right = ctx.saved_tensors
        with forward_grad_enabled():
            U, S, V = _thin(left, values, right)
            P = U.mH @ dA @ V
            X, Y = (over_gaps(x + x.mH, values * values) for x in (P * S, P.mH * S))
            dU = U @ (X + _turn(P, S)) + _outside(U, dA @ V, S)
            dV = V @ (Y - _turn(P, S)) + _outside(V, dA.mH @ U, S)
            dU, dV = (
                torch.nn.functional.pad(x, (0, count - x.shape[-1]))
                for x, count in ((dU, left.shape[-1]), (dV, right.shape[-2]))
            )
            return dU, P.diagonal(0, -2, -1).real, dV.mH

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (U, S, V), (gU, gS, gV) = _thin(*ctx.saved_tensors), _thin(*grads)
        X, Y, squares = U.mH @ gU, V.mH @ gV, (S * S).squeeze(-2)
        gP = over_gaps(X - X.mH, squares) * S + S.mT * over_gaps(Y - Y.mH, squares)
        gP = gP + gS.expand(gP.shape).tril().triu() + _turn(X - Y, S)
        gA = (U @ gP + _outside(U, gU, S)) @ V.mH
        return gA + U @ x.mH if isinstance(x := _outside(V, gV, S), Tensor) else gA, None


def _needs_the_function(A: Tensor, S: Tensor) -> bool:
    """Not a complex matrix as a precaution: torch checks that nothing depends on its phases."""
    if A.numel() == 0 or refuses_functions():
        return False
    return may_be_set(repeats(S) | (S == 0)) if can_read_cheaply(A) else not A.is_complex()


def _completed(U: Tensor, count: int) -> Tensor:
    """A single further column stays orthogonal to the others. Several are not determined."""
    if U.shape[-1] != count + 1:
        return U
    first, last = U.narrow(-1, 0, count), U.narrow(-1, count, 1).detach()
    moved = last - first @ (first.mH @ last)
    moved = moved * (moved.mH @ moved).real.rsqrt()
    return torch.cat([first, last + (moved - moved.detach())], -1)


def _mended(A: Tensor, full: bool, parts: Sequence[Tensor]) -> list[Tensor]:
    with full_precision(A.device):
        U, S, Vh = apply_whole("_Singular", A, full) if _needs_the_function(A, parts[1]) else parts
        return [_completed(U, S.shape[-1]), S, _completed(Vh.mT, S.shape[-1]).mT]


def _mended_values(A: Tensor, S: Tensor) -> Tensor:
    with full_precision(A.device):
        return apply_whole("_Singular", A, False)[1] if _needs_the_function(A, S) else S


@surrounds("linalg_svd", when=moves)
def _svd(func: Function, A: Tensor, full_matrices: bool = True, **named: Any) -> Any:
    parts = _mended(A, full_matrices, func(A, full_matrices, **named))
    return torch.return_types.linalg_svd(parts)  # type: ignore[attr-defined]


@surrounds("linalg_svdvals", when=moves)
def _svdvals(func: Function, A: Tensor, **named: Any) -> Any:
    return _mended_values(A, func(A, **named))


@surrounds("svd", when=moves)
def _old_svd(func: Function, A: Tensor, some: bool = True, compute_uv: bool = True) -> Any:
    U, S, V = func(A, some, compute_uv)
    if not compute_uv:
        return torch.return_types.svd((U, _mended_values(A, S), V))
    U, S, Vh = _mended(A, not some, [U, S, V.mH])
    return torch.return_types.svd((U, S, Vh.mH))
