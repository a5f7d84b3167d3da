"""Operators that read one triangle of a matrix, and whose derivatives in torch read both."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from functx._portable.rules import differentiated, differentiates, replaces, widened
from functx._torch.questions import may_be_differentiated

_ROUNDINGS = 64  # by which two triangles may differ, and still count as equal


def hermitian_from(A: Tensor, upper: bool) -> Tensor:
    """The Hermitian matrix that one triangle of `A` stands for.

    Where `A` is Hermitian already, its two triangles share each derivative, as torch has it.
    """
    if not (may_be_differentiated(A) and A.ndim > 1 and A.shape[-1] == A.shape[-2] and A.numel()):
        return A
    skew = A.mH - A
    sizes = widened(A.detach()).abs()
    roots = sizes.diagonal(0, -2, -1).sqrt()
    rounding = (roots[..., None] * roots[..., None, :] + sizes) * torch.finfo(sizes.dtype).eps
    close = (skew.detach().abs() <= _ROUNDINGS * rounding) & rounding.isfinite()
    skew = torch.where(close.flatten(-2).all(-1)[..., None, None], skew, 0)
    A = A - (skew.detach() - skew) / 2
    half = A.triu(1) if upper else A.tril(-1)
    return half + half.mH + A.diagonal(0, -2, -1).real.diag_embed()


@replaces("linalg_cholesky", when=differentiated)
def _cholesky(A: Tensor, *, upper: bool = False) -> Any:
    return torch.linalg.cholesky(hermitian_from(A, upper), upper=upper)


@replaces("linalg_cholesky_ex", when=differentiated)
def _cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    return torch.linalg.cholesky_ex(
        hermitian_from(A, upper), upper=upper, check_errors=check_errors
    )


@differentiates("cholesky", when=differentiated)
def _old_cholesky(input: Tensor, upper: bool = False) -> Any:
    return _cholesky(input, upper=upper)


@differentiates("cholesky_solve", when=differentiated)
def _cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    L = input2.mH if upper else input2
    return solve_triangular(L.mH, solve_triangular(L, input, upper=False), upper=True)


@differentiates("cholesky_inverse", when=differentiated)
def _cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    return _cholesky_solve(identity, input, upper)
