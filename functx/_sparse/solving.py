"""`x = A⁻¹ b` for a sparse `A`, with derivatives that are solves with the same factorisation.

    forward:  dx = A⁻¹ (db - dA x)
    reverse:  b̄ = A⁻ᴴ x̄,  and  Ā = -b̄ xᴴ  at the entries of the pattern

Here `values` are `[..., nnz]`, and `b` and `x` are `[..., k, n]`: one vector in each row. The two
have the same number of leading dims, which broadcast.
"""

from itertools import product
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from functx._core.eager import uncompiled
from functx._core.opaque import define_opaque
from functx._sparse.indices import summed, taken
from functx._sparse.pattern import Sparsity
from functx._sparse.setting import require_extra
from functx._torch.running import forward_grad_enabled
from functx._torch.wrappers import is_legacy_batched


class Factorization:
    """The LU factors of the matrices last solved with, beside a copy of what they were made from.

    Comparing with that copy sees every change of `values`, through `.data` or NumPy too.
    """

    def __init__(self) -> None:
        self._last: tuple[tuple[Tensor, ...], int, list[Any]] = (), 0, []
        _FACTORIZATIONS[id(self)] = self

    def solve(self, pattern: Sparsity, values: Tensor, b: Tensor, adjoint: bool = False) -> Tensor:
        """`A⁻¹ b`, or `A⁻ᴴ b` if `adjoint` is set, for tensors of one inexact type."""
        extra = values.ndim + 1 - b.ndim
        values, b = (values[(None,) * -extra], b[(None,) * extra]) if extra else (values, b)
        return _solve(values, b, *pattern._indices.on(values.device), id(self), adjoint)

    def of(self, values: Tensor, rows: Tensor, columns: Tensor, size: int) -> list[Any]:
        """The factors of each of the matrices `[count, nnz]`."""
        known, known_size, factors = self._last
        given = values, rows, columns
        if not (known and size == known_size and all(map(_is_same, known, given))):
            require_extra()
            from functx._sparse.superlu import Factors

            indices = rows.numpy(force=True), columns.numpy(force=True)
            factors = [Factors(row, *indices, size) for row in values.numpy(force=True)]
            self._last = (values.clone(), rows, columns), size, factors
        return factors


# By `id`, which stands for one among the arguments of the operator.
_FACTORIZATIONS: WeakValueDictionary[int, Factorization] = WeakValueDictionary()


def _solve(*arguments: Any) -> Tensor:
    return uncompiled(_apply)(*arguments)  # A backward pass may be compiled on its own.


def _apply(values: Tensor, b: Tensor, *rest: Any) -> Tensor:
    # A Function would cut the graph of a cotangent that `is_grads_batched` has batched.
    return (torch.ops.functx.solve if is_legacy_batched(b) else _Solve.apply)(values, b, *rest)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, b: Tensor, *rest: Any) -> Tensor:
        return torch.ops.functx.solve(values, b, *rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, _, rows, columns, ctx.key, ctx.adjoint = inputs
        ctx.factorization = _FACTORIZATIONS.get(ctx.key)  # It must outlive its matrix.
        ctx.save_for_backward(values, output, rows, columns)
        ctx.save_for_forward(values, output, rows, columns)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        values, x, rows, columns = ctx.saved_tensors
        of_b = _solve(values, cotangent, rows, columns, ctx.key, not ctx.adjoint)
        of_values = None
        if ctx.needs_input_grad[0]:
            left, right = (x, of_b) if ctx.adjoint else (of_b, x)
            of_values = (taken(-left, rows) * taken(right.conj(), columns)).sum(-2)
        return of_values, of_b, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, d_values: Tensor, d_b: Tensor, *_: None) -> Tensor:
        with forward_grad_enabled():
            values, x, rows, columns = ctx.saved_tensors
            values, x = unpack_dual(values).primal, unpack_dual(x).primal
            sources, targets = (rows, columns) if ctx.adjoint else (columns, rows)
            terms = (d_values.conj() if ctx.adjoint else d_values).unsqueeze(-2) * taken(x, sources)
            change = d_b - summed(terms, targets, x.shape[-1])
            return _solve(values, change, rows, columns, ctx.key, ctx.adjoint)

    @staticmethod
    def vmap(
        _: Any, in_dims: tuple[int | None, ...], values: Tensor, b: Tensor, *rest: Any
    ) -> tuple[Tensor, int]:
        values, b = (
            x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
            for x, dim in zip((values, b), in_dims, strict=False)
        )
        return _solve(values, b, *rest), 0


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.dtype == b.dtype and a.device == b.device and a.equal(b))


def _kernel(
    values: Tensor, b: Tensor, rows: Tensor, columns: Tensor, key: int, adjoint: bool
) -> Tensor:
    factorization, size = _FACTORIZATIONS.get(key) or Factorization(), b.shape[-1]
    x = torch.empty(_shape_of_solution(values, b), dtype=b.dtype, device="cpu").copy_(b.detach())
    if x.numel():
        lead, vectors = values.shape[:-1], x.numpy()
        matrices = values.detach().reshape(lead.numel(), values.shape[-1])
        # Along a dim that `values` broadcast over, all vectors meet the same matrix.
        blocks: Any = product(*[[slice(None)] if count == 1 else range(count) for count in lead])
        for at, lu in zip(blocks, factorization.of(matrices, rows, columns, size), strict=True):
            block = vectors[at]
            block[...] = lu.solve(block.reshape(-1, size).T, adjoint).T.reshape(block.shape)
    return x.to(b.device)


def _shape_of_solution(values: Tensor, b: Tensor, *_: Any) -> list[int]:
    lead = [j if i == 1 else i for i, j in zip(values.shape[:-1], b.shape[:-2], strict=True)]
    return [*lead, *b.shape[-2:]]


# An operator, because a trace such as that of `linearize` would take SciPy's result for a constant.
define_opaque(
    "solve(Tensor values, Tensor b, Tensor rows, Tensor columns, int key, bool adjoint) -> Tensor",
    _kernel,
    _shape_of_solution,
    _Solve.backward,
    _Solve.setup_context,
)
