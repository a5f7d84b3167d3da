"""`pinv` and `lstsq`. torch's formulas take the singular values that are cut off for zeros."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import pinv, svdvals

from functx._core.guards import checked
from functx._core.modes import full_precision
from functx._portable.operators.polar import polar
from functx._portable.operators.reading import batched
from functx._portable.operators.triangles import hermitian_from
from functx._portable.rules import Function, differentiated, surrounds
from functx._torch.questions import anywhere, can_read_values


def _cuts_off(A: Tensor, rank: Tensor) -> bool:
    return not can_read_values(A) or anywhere(rank < min(A.shape[-2:]))


def _pinv_of_rank(A: Tensor, rank: Tensor) -> Tensor:
    """From the `rank` largest singular values. Its derivatives need only the gap below them."""
    if A.shape[-2] < A.shape[-1]:
        return _pinv_of_rank(A.mH, rank).mH
    _, values, Vh = torch.linalg.svd(A.detach(), full_matrices=False)
    size = torch.where(values[..., :1] > 0, values[..., :1], 1)
    bounds = torch.cat([2 * size, values, 0 * size], -1) / size
    cutoff = (bounds[..., :-1] + bounds[..., 1:]).gather(-1, rank[..., None]) / 2
    B, identity = A @ Vh.mH / size[..., None], torch.eye(A.shape[-1], device=A.device)
    # The polar factor of a Hermitian matrix holds the signs of its eigenvalues.
    kept = (identity + polar(B.mH @ B - cutoff[..., None] ** 2 * identity)[0]) / 2
    return Vh.mH @ pinv(B @ kept, atol=cutoff[..., 0], rtol=0 * cutoff[..., 0]) / size[..., None]


@surrounds("linalg_pinv", "pinverse", when=differentiated, only=lambda A, *_, **__: A.numel() > 0)
def _pinv(func: Function, A: Tensor, *args: Any, **named: Any) -> Any:
    if args[1] if len(args) > 1 else named.get("hermitian"):
        A = hermitian_from(A, upper=False)
    if all(x is None for x in (*args[:1], named.get("atol"), named.get("rtol"))):
        return func(A, *args, **named)  # It cuts off only rounding errors.
    result = func(A, *args, **named)
    A = A.to(result.dtype)
    rank = (result.detach().mT * A.detach()).real.sum((-2, -1)).round().long()
    with full_precision(A.device):
        return _moved(result, _pinv_of_rank(A, rank)) if _cuts_off(A, rank) else result


@surrounds(
    "linalg_lstsq",
    when=lambda tensors: differentiated(tensors) or batched(tensors),
    only=lambda A, *_, **__: A.numel() > 0,
)
def _lstsq(func: Function, A: Tensor, B: Tensor, rcond: Any = None, **named: Any) -> Any:
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]  # `vmap` takes it for a matrix.
    B = B[..., None] if is_vector else B
    if named.get("driver") == "gels":  # It refuses other lost ranks, but gives zero residuals here.
        size = A.detach().abs().amax((-2, -1))
        A = checked(A, size == 0, size, 'lstsq got a matrix of zeros; pass driver="gelsd"')
    result = func(A, B, rcond, **named)
    X, residuals, rank, values = result
    A, B = A.to(X.dtype), B.to(X.dtype)
    if values.numel():  # torch takes them for constants.
        values = _moved(values, svdvals(A))
    if rcond is not None and rank.numel() and _cuts_off(A, rank):
        whole = A.expand(*rank.shape, -1, -1)
        whole = whole if values.numel() else _of_rank(whole, rank)
        with full_precision(A.device):
            X = _moved(X, _pinv_of_rank(whole, rank) @ B)
    return type(result)([X[..., 0] if is_vector else X, residuals, rank, values])


def _of_rank(A: Tensor, rank: Tensor) -> Tensor:
    """The default driver cuts off a part of a pivoted QR factorisation, which torch lacks."""
    rounding = torch.finfo(A.dtype).eps ** 0.75
    true_rank = torch.linalg.matrix_rank(A.detach(), rtol=rounding)
    message = 'lstsq has no derivative where rcond lowers the rank to {value}; pass driver="gelsd"'
    return checked(A, true_rank > rank, rank, message)


def _moved(value: Tensor, spelled: Tensor) -> Tensor:
    return value.detach() + (spelled - spelled.detach())
