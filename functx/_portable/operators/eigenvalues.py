"""Eigendecompositions in forward mode.

torch's formula divides by the zero gap between an eigenvalue and itself, which a reverse pass over
it turns into NaN. For a general matrix it also calls `solve`. No finite spelling has the same
derivatives, so this is the one rule that is a custom Function.
"""

from typing import Any

import torch
from torch import Tensor

from functx._portable.operators.solves import solve
from functx._portable.rules import differentiates
from functx._torch.constants import in_forward_pass
from functx._torch.running import forward_grad_enabled, running_transforms


def _tangents(dA: Tensor, L: Tensor, V: Tensor, hermitian: bool) -> tuple[Tensor, Tensor]:
    """`dL = diag(P)` and `dV = V (P / gaps)`, where `P = V⁻¹ dA V`. The columns keep norm 1."""
    dA = dA.to(V.dtype)
    P = V.mH @ (dA + dA.mH) @ V / 2 if hermitian else solve(V, dA @ V)
    own = torch.eye(L.shape[-1], dtype=torch.bool, device=L.device)
    dL = P.diagonal(0, -2, -1)
    dV = V @ torch.where(own, 0, P / torch.where(own, 1, L.unsqueeze(-2) - L.unsqueeze(-1)))
    if hermitian:
        return dL.real, dV
    return dL, dV - V * (V.conj() * dV).real.sum(-2, keepdim=True)


class _Decomposition(torch.autograd.Function):
    """Gives `L` and `V`, which decompose `A`, their derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(A: Tensor, L: Tensor, V: Tensor, hermitian: bool) -> tuple[Tensor, Tensor]:
        return L.clone(), V.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.dtype, ctx.hermitian = inputs[0].dtype, inputs[3]
        ctx.save_for_backward(*output)
        ctx.save_for_forward(*output)

    @staticmethod
    def jvp(ctx: Any, dA: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        L, V = ctx.saved_tensors
        with forward_grad_enabled():
            return _tangents(dA, L, V, ctx.hermitian)

    @staticmethod
    def backward(ctx: Any, gL: Tensor, gV: Tensor) -> tuple[Tensor, None, None, None]:
        L, V = ctx.saved_tensors
        if not ctx.hermitian:
            gV = gV - V * (V.conj() * gV).real.sum(-2, keepdim=True)
        own = torch.eye(L.shape[-1], dtype=torch.bool, device=L.device)
        gaps, turns = (L.unsqueeze(-2) - L.unsqueeze(-1)).conj(), V.mH @ gV
        # Equal eigenvalues do no harm where nothing depends on their vectors.
        gaps = torch.where(own | ((gaps == 0) & (turns == 0)), 1, gaps)
        gP = torch.where(own, gL.unsqueeze(-1), turns / gaps)
        gA = V @ (gP + gP.mH) @ V.mH / 2 if ctx.hermitian else solve(V.mH, gP @ V.mH)
        return gA if ctx.dtype.is_complex else gA.real, None, None, None


def _forward_mode_takes_functions(_: Any) -> bool:
    if not in_forward_pass() or torch.compiler.is_dynamo_compiling():
        return False
    return all(transform.kind != "Functionalize" for transform in running_transforms())


@differentiates("linalg_eigh", "_linalg_eigh", when=_forward_mode_takes_functions)
def _eigh(value: Any, A: Tensor, *_: Any, **__: Any) -> Any:
    return _Decomposition.apply(A, *value, True)


@differentiates("linalg_eigvalsh", when=_forward_mode_takes_functions)
def _eigvalsh(_: Tensor, A: Tensor, UPLO: str = "L") -> Any:
    return _eigh(torch.linalg.eigh(A.detach(), UPLO), A)[0]


@differentiates("linalg_eig", when=_forward_mode_takes_functions)
def _eig(value: Any, A: Tensor) -> Any:
    return _Decomposition.apply(A, *value, False)


@differentiates("linalg_eigvals", when=_forward_mode_takes_functions)
def _eigvals(value: Tensor, A: Tensor) -> Any:
    return _eig(torch.linalg.eig(A.detach()), A)[0]
