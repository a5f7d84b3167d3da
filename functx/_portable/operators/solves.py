"""Linear systems and factorisations.

torch's forward formula for `solve` takes the LU factors for constants, and under `vmap` both modes
mistake their layout. The factorisation and triangular solves are right, so these are made of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from functx._portable.rules import (
    differentiated,
    differentiates,
    in_forward_mode,
    in_forward_mode_or_batched,
    may_be_batched,
    replaces,
)
from functx._torch.questions import anywhere, can_read_values
from functx._torch.watched import may_be_set


def solve(A: Tensor, B: Tensor) -> Tensor:
    """`A⁻¹ B` for matrices `B`."""
    LU, pivots, _ = torch.linalg.lu_factor_ex(A)
    return _lu_solve(LU, pivots, B)


# The kernel reads past pivots that a batch of factors shares.
@replaces("linalg_lu_solve", when=may_be_batched)
@differentiates("linalg_lu_solve", when=in_forward_mode_or_batched)
def _lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH
    P, L, U = torch.lu_unpack(LU, pivots)
    if adjoint:
        return P @ solve_triangular(L.mH, solve_triangular(U.mH, B, upper=False), upper=True)
    return solve_triangular(U, solve_triangular(L, P.mT @ B, upper=False), upper=True)


@replaces("lu_solve", when=may_be_batched)
@differentiates("lu_solve", when=in_forward_mode_or_batched)
def _old_lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    return _lu_solve(LU_data, LU_pivots, input)


def _may_go_wrong(tensors: Sequence[Tensor]) -> bool:
    """A batch of cotangents is also mixed up with the dims along which `A` is broadcast."""
    broadcasts = tensors[0].shape[:-2] != tensors[-1].shape[: tensors[0].ndim - 2]
    broadcasts = broadcasts or tensors[-1].ndim > tensors[0].ndim
    return in_forward_mode_or_batched(tensors) or (broadcasts and differentiated(tensors))


@differentiates("linalg_solve", "linalg_solve_ex", "_linalg_solve_ex", when=_may_go_wrong)
def _solve(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Tensor:
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return solve(A, B[..., None])
    return solve(A, B) if left else solve(A.mT, B.mT).mT


@differentiates("linalg_tensorsolve", when=_may_go_wrong)
def _tensorsolve(input: Tensor, other: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    A = input.movedim(list(dims), list(range(-len(dims), 0))) if dims else input
    return solve(A.reshape(other.numel(), -1), other.reshape(-1, 1))


@differentiates("triangular_solve", when=in_forward_mode)
def _triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Tensor, Tensor]:
    matrix = A.mT if transpose else A
    X = solve_triangular(matrix, input, upper=upper != transpose, unitriangular=unitriangular)
    return X, A.expand(*X.shape[:-2], -1, -1)


def _reflected(reflectors: Tensor, tau: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    """`H₁ ⋯ Hₖ x` or `(H₁ ⋯ Hₖ)ᴴ x`, where `Hᵢ = I - τᵢ vᵢ vᵢᴴ`. torch's backward inverts each."""
    vectors = reflectors.tril(-1) + torch.eye(*reflectors.shape[-2:], device=x.device)
    count = tau.shape[-1]
    for i in range(count) if adjoint else reversed(range(count)):
        v, t = vectors[..., i, None], tau[..., i, None, None]
        x = x - (t.conj() if adjoint else t) * v @ (v.mH @ x)
    return x


@differentiates("linalg_householder_product", "orgqr", when=differentiated)
def _householder_product(input: Tensor, tau: Any = None, *, input2: Any = None) -> Tensor:
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    return _reflected(input, input2 if tau is None else tau, identity.expand_as(input))


@differentiates("ormqr", when=differentiated)
def _ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if left:
        return _reflected(input, input2, input3, transpose)
    return _reflected(input, input2, input3.mH, not transpose).mH


def _last_pivot_is_lost(A: Tensor, mode: Any = "reduced") -> bool:
    if not (A.ndim > 1 and 1 < A.shape[-2] <= A.shape[-1] and A.is_floating_point()):
        return False
    if mode == "r" or not (A.numel() and can_read_values(A)):
        return False
    pivots = torch.linalg.qr(A.detach(), "r").R.diagonal(0, -2, -1).abs()
    return anywhere(pivots[..., -1] < pivots.amax(-1) * torch.finfo(A.dtype).eps ** 0.5)


@differentiates("linalg_qr", "qr", when=differentiated, only=_last_pivot_is_lost)
def _qr(A: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The last column of a square `Q` follows from the others, but torch divides by its pivot."""
    fixed = torch.linalg.qr(A.detach()).Q
    Q = torch.linalg.qr(torch.cat([A[..., : A.shape[-2] - 1], fixed[..., -1:]], -1)).Q
    Q = Q * (Q.detach() * fixed).sum(-2, keepdim=True).sign()
    return Q, (Q.mT @ A).triu()


def _last_lu_pivot_is_lost(A: Tensor, pivot: bool = True, *_: Any, **__: Any) -> bool:
    if not (pivot and A.ndim > 1 and 0 < A.shape[-2] <= A.shape[-1] and A.numel()):
        return False
    pivots = torch.linalg.lu_factor_ex(A.detach())[0].diagonal(0, -2, -1).abs()
    return may_be_set(pivots[..., -1] <= pivots.amax(-1) * torch.finfo(pivots.dtype).eps ** 0.5)


def _with_last_pivot_raised(A: Tensor) -> Tensor:
    """No factor is divided by that pivot, as torch's derivatives are. This changes nothing else."""
    P, _, U = torch.lu_unpack(*torch.linalg.lu_factor_ex(A.detach())[:2])
    column = torch.arange(A.shape[-1], device=A.device) == A.shape[-2] - 1
    size = U.abs().amax((-2, -1), keepdim=True)
    return A + P[..., -1:] * column * torch.where(size > 0, 2 * size, 1)


@differentiates("linalg_lu", when=differentiated, only=_last_lu_pivot_is_lost)
def _lu(A: Tensor, **_: Any) -> tuple[Tensor | None, ...]:
    return None, *torch.lu_unpack(*torch.linalg.lu_factor_ex(_with_last_pivot_raised(A))[:2])[1:]


@differentiates(
    *("linalg_lu_factor", "linalg_lu_factor_ex", "_lu_with_info", torch.lu),
    when=differentiated,
    only=_last_lu_pivot_is_lost,
)
def _lu_factor(A: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.linalg.lu_factor_ex(_with_last_pivot_raised(A))[0]
