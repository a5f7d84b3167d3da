"""Eigendecompositions, in forward mode and at values that repeat.

torch's formula divides by the zero gap between an eigenvalue and itself, which a reverse pass over
it turns into NaN. For a general matrix it also calls `solve`. No finite spelling has the same
derivatives, so this rule is a custom Function.
"""

from typing import Any

import torch
from torch import Tensor

from functx._core.modes import full_precision
from functx._portable.operators.norms import moves
from functx._portable.operators.solves import solve
from functx._portable.operators.triangles import hermitian_from
from functx._portable.rules import replaces, widened
from functx._portable.whole import apply_whole, kept_whole, refuses_functions
from functx._torch.running import forward_grad_enabled, in_forward_ad, running_transforms
from functx._torch.watched import can_read_cheaply, may_be_set
from functx._torch.wrappers import derivatives_of


def over(x: Tensor, y: Tensor) -> Tensor:
    """`x / y`, and zero where `y` is. `special/repeated.py` raises if that counts."""
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


def over_gaps(P: Tensor, L: Tensor) -> Tensor:
    """`P` over the gaps between the values `L`."""
    return over(P, L.unsqueeze(-2) - L.unsqueeze(-1))


def _tangents(dA: Tensor, L: Tensor, V: Tensor, hermitian: bool) -> tuple[Tensor, Tensor]:
    """`dL = diag(P)` and `dV = V (P / gaps)`, where `P = V⁻¹ dA V`. The columns keep norm 1."""
    dA = dA.to(V.dtype)
    P = V.mH @ (dA + dA.mH) @ V / 2 if hermitian else solve(V, dA @ V)
    dL, dV = P.diagonal(0, -2, -1), V @ over_gaps(P, L)
    if hermitian:
        return dL.real, dV
    return dL, dV - V * (V.conj() * dV).real.sum(-2, keepdim=True)


@kept_whole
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
        gP = torch.where(own, gL.to(V.dtype).unsqueeze(-1), over_gaps(V.mH @ gV, L.conj()))
        gA = V @ (gP + gP.mH) @ V.mH / 2 if ctx.hermitian else solve(V.mH, gP @ V.mH)
        return gA if ctx.dtype.is_complex else gA.real, None


def rounding_of(values: Tensor) -> Tensor:
    """How far the decomposition of a matrix may have moved its values."""
    eps = torch.finfo(values.dtype).eps
    return values.detach().abs().amax(-1, True) * (8 * values.shape[-1] ** 0.5 * eps)


def repeats(values: Tensor) -> Tensor:
    """Which of a matrix's values equal another, to the rounding of their decomposition."""
    gaps = values.detach().unsqueeze(-1) - values.detach().unsqueeze(-2)
    return (gaps.abs() <= rounding_of(values)[..., None]).sum(-1) > 1


def _decomposition(func: Any, A: Tensor, triangle: str | None) -> Any:
    """The values and vectors, where `func` gives those or the values alone."""
    A = A if triangle is None else hermitian_from(A, triangle.upper() == "U")
    own = (A,) if triangle is None else (A, triangle)
    if _is_torch_s_right(A) and (refuses_functions() or can_read_cheaply(A)):
        result = func(*own)
        parts = [result] if isinstance(result, Tensor) else result
        if refuses_functions() or not (A.numel() and may_be_set(repeats(parts[0]))):
            return parts
    with full_precision(A.device):
        return apply_whole("_Decomposition", widened(A), triangle)


def _is_torch_s_right(A: Tensor) -> bool:
    """Whether torch's own derivatives are, at distinct values."""
    if not (in_forward_ad() and refuses_functions()):
        return not in_forward_ad()
    passes = ["Grad"] if derivatives_of(A).autograd else []
    passes += [t.kind for t in running_transforms() if t.kind in ("Grad", "Jvp")]
    if "Jvp" in passes[1:]:
        raise NotImplementedError(
            "torch's derivatives of a forward derivative of eig and eigh are wrong, and "
            "functionalize refuses the Function that mends them; leave functionalize out"
        )
    return True


@replaces("linalg_eigh", "_linalg_eigh", when=moves)
def _eigh(A: Tensor, UPLO: str = "L", compute_v: bool = True) -> Any:
    return torch.return_types.linalg_eigh(_decomposition(torch.linalg.eigh, A, UPLO))  # type: ignore[attr-defined]


@replaces("linalg_eigvalsh", when=moves)
def _eigvalsh(A: Tensor, UPLO: str = "L") -> Any:
    return _decomposition(torch.linalg.eigvalsh, A, UPLO)[0]


@replaces("linalg_eig", when=moves)
def _eig(A: Tensor) -> Any:
    """The kernel makes each vector's largest entry real, but torch's derivatives let it turn."""
    L, V = _decomposition(torch.linalg.eig, A, None)
    if V.numel():
        row = torch.where(V.imag == 0, V.detach().abs(), 0).argmax(-2, True)
        z = V.gather(-2, row)
        turn = (z.imag / torch.where((z.imag == 0) & (z != 0), z.real, torch.inf)).atan()
        V = V * torch.complex(turn.cos(), -turn.sin())
    return torch.return_types.linalg_eig((L, V))  # type: ignore[attr-defined]


@replaces("linalg_eigvals", "_linalg_eigvals", when=moves)
def _eigvals(A: Tensor) -> Any:
    return _decomposition(torch.linalg.eigvals, A, None)[0]
