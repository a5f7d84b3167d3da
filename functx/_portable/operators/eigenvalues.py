"""Eigendecompositions in forward mode.

torch's formula divides by the zero gap between an eigenvalue and itself, which a reverse pass over
it turns into NaN. For a general matrix it also calls `solve`. No finite spelling has the same
derivatives, so this is the one rule that is a custom Function.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from functx._core.modes import full_precision
from functx._portable.operators.solves import solve
from functx._portable.rules import replaces, widened
from functx._torch.constants import while_tracing
from functx._torch.running import forward_grad_enabled, in_forward_ad, running_transforms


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
    """`eigh(A, triangle)`, or `eig(A)` if `triangle` is None."""

    generate_vmap_rule = True

    @staticmethod
    def forward(A: Tensor, triangle: str | None) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.eig(A) if triangle is None else torch.linalg.eigh(A, triangle))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.dtype, ctx.hermitian = inputs[0].dtype, inputs[1] is not None
        ctx.save_for_backward(*output)
        ctx.save_for_forward(*output)

    @staticmethod
    def jvp(ctx: Any, dA: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        L, V = ctx.saved_tensors
        with forward_grad_enabled():
            return _tangents(dA, L, V, ctx.hermitian)

    @staticmethod
    def backward(ctx: Any, gL: Tensor, gV: Tensor) -> tuple[Tensor, None]:
        L, V = ctx.saved_tensors
        if not ctx.hermitian:
            gV = gV - V * (V.conj() * gV).real.sum(-2, keepdim=True)
        own = torch.eye(L.shape[-1], dtype=torch.bool, device=L.device)
        gaps, turns = (L.unsqueeze(-2) - L.unsqueeze(-1)).conj(), V.mH @ gV
        # Equal eigenvalues do no harm where nothing depends on their vectors.
        gaps = torch.where(own | ((gaps == 0) & (turns == 0)), 1, gaps)
        gP = torch.where(own, gL.unsqueeze(-1), turns / gaps)
        gA = V @ (gP + gP.mH) @ V.mH / 2 if ctx.hermitian else solve(V.mH, gP @ V.mH)
        return gA if ctx.dtype.is_complex else gA.real, None


def _apply(A: Tensor, triangle: str | None) -> Any:
    return _Decomposition.apply(A, triangle)


@while_tracing
def _keep_whole() -> None:
    """The compiler would trace `forward` and drop the rules. Asking on import would load it."""
    torch.compiler.allow_in_graph(_apply)


def _decomposition(A: Tensor, triangle: str | None) -> Any:
    if is_dynamo_compiling():
        _keep_whole()
    with full_precision(A.device):
        return _apply(widened(A), triangle)


def _needs_the_function(_: Any) -> bool:
    if not in_forward_ad() or is_dynamo_compiling():
        return in_forward_ad()
    kinds = [transform.kind for transform in running_transforms()]
    if "Functionalize" not in kinds:
        return True
    if "Jvp" in [kind for kind in kinds if kind in ("Grad", "Jvp")][1:]:
        raise NotImplementedError(
            "torch's derivatives of a forward derivative of eig and eigh are wrong, and "
            "functionalize refuses the Function that mends them; leave functionalize out"
        )
    return False


@replaces("linalg_eigh", "_linalg_eigh", when=_needs_the_function)
def _eigh(A: Tensor, UPLO: str = "L", compute_v: bool = True) -> Any:
    return torch.return_types.linalg_eigh(_decomposition(A, UPLO))  # type: ignore[attr-defined]


@replaces("linalg_eigvalsh", when=_needs_the_function)
def _eigvalsh(A: Tensor, UPLO: str = "L") -> Any:
    return _decomposition(A, UPLO)[0]


@replaces("linalg_eig", when=_needs_the_function)
def _eig(A: Tensor) -> Any:
    return torch.return_types.linalg_eig(_decomposition(A, None))  # type: ignore[attr-defined]


@replaces("linalg_eigvals", "_linalg_eigvals", when=_needs_the_function)
def _eigvals(A: Tensor) -> Any:
    return _decomposition(A, None)[0]
