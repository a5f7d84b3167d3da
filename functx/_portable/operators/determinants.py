"""Determinants.

torch's forward formulas take the LU factors for constants, and under `vmap` both modes mistake
their layout. At a singular matrix, the reverse formula for `det` has wrong derivatives of its own.
"""

from itertools import combinations

import torch
from torch import Tensor

from functx._portable.operators.solves import solve
from functx._portable.rules import differentiated, differentiates, in_forward_mode_or_batched
from functx._portable.slopes import define, special
from functx._portable.whole import refuses_functions
from functx._torch.questions import anywhere, can_read_values
from functx._torch.running import derivative_count

_SMALL = 3  # the largest size that is expanded in cofactors
_MOST_SET_APART = 8  # Their cofactors take a thousand products.


def _pivots(A: Tensor) -> Tensor:
    return torch.linalg.lu_factor_ex(A)[0].diagonal(0, -2, -1)


def _log_ratio(pivots: Tensor) -> Tensor:
    """`log(det(A) / det(A.detach()))`: zero, with the derivatives of the log-determinant."""
    return (pivots / pivots.detach()).log().sum(-1)


@differentiates("logdet", when=in_forward_mode_or_batched)
def _logdet(input: Tensor) -> Tensor:
    pivots = _pivots(input)
    return (pivots if pivots.is_complex() else pivots.abs()).log().sum(-1)


@differentiates("slogdet", "linalg_slogdet", "_linalg_slogdet", when=in_forward_mode_or_batched)
def _slogdet(A: Tensor) -> tuple[Tensor | None, Tensor]:
    log = _logdet(A)
    if not A.is_complex():
        return None, log
    return torch.slogdet(A.detach())[0] * (1j * (log - log.detach()).imag).exp(), log.real


@differentiates("det", "linalg_det", "_linalg_det", when=differentiated)
def _det(A: Tensor) -> Tensor:
    if A.shape[-1] <= _SMALL:
        return _by_cofactors(A)
    if can_read_values(A):
        pivots = _pivots(A)
        sizes = pivots.detach().abs()
        if not anywhere(sizes.amin(-1) <= sizes.amax(-1) * torch.finfo(sizes.dtype).eps ** 0.25):
            return torch.det(A.detach()) * _log_ratio(pivots).exp()
    return _nearly_singular(A)


def _by_cofactors(A: Tensor) -> Tensor:
    """A polynomial, so that it is as smooth at a singular matrix as at any other."""
    rows = [row.unbind(-1) for row in A.unbind(-2)]
    minors: dict[tuple[int, ...], Tensor] = {(at,): x for at, x in enumerate(rows[-1])}
    for size in range(2, len(rows) + 1):  # the minors of the last rows, by their columns
        for columns in combinations(range(len(rows)), size):
            total = rows[-size][columns[0]] * minors[columns[1:]]
            for k in range(1, size):
                term = rows[-size][columns[k]] * minors[columns[:k] + columns[k + 1 :]]
                total = total - term if k % 2 else total + term
            minors[columns] = total
    return minors[tuple(range(len(rows)))]


def _count_set_apart(zeros: Tensor, size: int) -> int:
    """Dividing by some of `n` zero singular values spoils the derivatives above the `n`th."""
    if not can_read_values(zeros):  # A compiled graph allows just one pass outside these.
        return min(max(_SMALL, derivative_count()), size - 1)
    count = _SMALL
    while anywhere((count < zeros) & (zeros <= _MOST_SET_APART)):
        count += 1
    return count


def _nearly_singular(A: Tensor) -> Tensor:
    """In the basis of the singular vectors, `det = det(P) det(S - R P⁻¹ Q)` for `[[P, Q], [R, S]]`.

    `S` holds the smallest singular values, and nothing is divided by those.
    """
    log_scale: Tensor | float = 0.0
    for dim in (-1, -2):  # Singular values are accurate only beside the largest.
        scale = A.detach().abs().amax(dim, keepdim=True)
        scale = torch.where(scale > 0, scale, 1)
        A, log_scale = A / scale, log_scale + scale.log().sum((-2, -1))
    U, values, Vh = torch.linalg.svd(torch.where(A.isfinite(), A.detach(), 0))
    zeros = (values < torch.finfo(values.dtype).eps ** 0.5).sum(-1)
    count = _count_set_apart(zeros, A.shape[-1])
    k = A.shape[-1] - count
    large = values[..., :k].clamp(min=torch.finfo(values.dtype).eps)
    B = U.mH @ (A - A.detach()) @ Vh.mH + torch.cat([large, values[..., k:]], -1).diag_embed()
    P, Q, R, S = B[..., :k, :k], B[..., :k, k:], B[..., k:, :k], B[..., k:, k:]
    size = (log_scale + large.log().sum(-1) + _log_ratio(_pivots(P))).exp()
    result = torch.linalg.det(U @ Vh) * size * _by_cofactors(S - R @ solve(P, Q))
    if can_read_values(zeros) and anywhere(zeros > count) and not refuses_functions():
        return result + special("rest_of_det", S[..., 0, 0].real, _MOST_SET_APART + 2)
    return result


def _rest(x: Tensor, n: int) -> Tensor:
    """Zeros, for a term that is unknown and first shows in the `n`th derivative."""
    if n == 0:
        raise NotImplementedError(
            f"det has no derivative above order {_MOST_SET_APART + 1} at a matrix that is so far "
            "below full rank; expand it as a polynomial in the entries"
        )
    return torch.zeros_like(x)


define("rest_of_det", _rest, lambda x, n: special("rest_of_det", x, n - 1))
