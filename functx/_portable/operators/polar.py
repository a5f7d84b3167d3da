"""The polar decomposition and the square root of a matrix, in forward mode.

torch's formulas call `eigh`, where its rule cannot reach. Newton's iteration converges together
with its derivatives, at repeated singular values too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from functx._portable.rules import differentiated, differentiates, in_forward_mode

_STEPS = 13  # Ten settle any matrix that has an inverse, and each further one doubles the order.


def _moves_in_forward_mode(tensors: Sequence[Tensor]) -> bool:
    """A constant may be singular."""
    return in_forward_mode(tensors) and differentiated(tensors)


@differentiates("linalg_polar", when=_moves_in_forward_mode)
def polar(A: Tensor) -> tuple[Tensor, Tensor]:
    Q, X = torch.linalg.qr(A)
    for _ in range(_STEPS):
        inverse = torch.linalg.inv(X).mH
        a, b = (torch.linalg.matrix_norm(x.detach(), keepdim=True).sqrt() for x in (X, inverse))
        X = (X * (b / a) + inverse * (a / b)) / 2
    return Q @ X, (Q @ X).mH @ A


@differentiates("linalg_matrix_sqrth", when=_moves_in_forward_mode)
def _square_root(A: Tensor) -> Tensor:
    """If `A = Rᴴ R` and `R = U H`, then `A = H²`."""
    return polar(torch.linalg.cholesky((A + A.mH) / 2, upper=True))[1]
