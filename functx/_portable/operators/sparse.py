"""Constant sparse matrices.

A transform cannot wrap a tensor with compressed rows or columns, and has few rules for one in
coordinates. So the matrix is kept out of its sight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.func import debug_unwrap

from functx._portable.rules import Function, surrounds
from functx._torch.calls import map_tensors
from functx._torch.running import (
    forward_grad_enabled,
    in_forward_ad,
    in_transform,
    is_functionalized,
    outside_transforms,
)
from functx._torch.wrappers import derivatives_of, is_batched, is_recorded, is_view

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, *_BLOCKED)
_SPARSE = (torch.sparse_coo, *_COMPRESSED)


def _is_constant(x: Tensor) -> bool:
    if x.layout in _SPARSE:  # Forward mode refuses to give it a tangent.
        return not (is_batched(x) or is_recorded(x))
    return not (is_batched(x) or any(derivatives_of(x)))


def _is_transformed() -> bool:
    return not is_compiling() and (in_transform() or in_forward_ad()) and not is_functionalized()


def _are_constant(tensors: Sequence[Tensor]) -> bool:
    return _is_transformed() and all(map(_is_constant, tensors))


def _are_constant_and_compressed(tensors: Sequence[Tensor]) -> bool:
    return any(x.layout in _COMPRESSED for x in tensors) and _are_constant(tensors)


def _one_is_a_sparse_constant(tensors: Sequence[Tensor]) -> bool:
    sparse = [x for x in tensors if x.layout in _SPARSE]
    return len(sparse) == 1 and _is_transformed() and _is_constant(sparse[0])


_CONVERSIONS = [f"to_sparse_{name}" for name in ("csr", "csc", "bsr", "bsc")]


@surrounds(
    *_CONVERSIONS,
    *(f"sparse_{name}_tensor" for name in ("csr", "csc", "bsr", "bsc", "compressed")),
    when=_are_constant,
)
@surrounds(*_CONVERSIONS, when=_are_constant, sparse=True)
@surrounds(
    *("t", "transpose", Tensor.T.__get__, Tensor.mT.__get__),  # type: ignore[attr-defined]
    *("to", "float", "double", "detach", "clone", "to_dense", "to_sparse", Tensor.to_sparse_coo),
    *("values", "crow_indices", "col_indices", "ccol_indices", "row_indices"),
    *("add", "mul", "neg", "abs", "sum", "mm", "matmul", torch.sparse.mm),
    when=_are_constant_and_compressed,
    sparse=True,
)
def _of_sparse_constants(func: Function, *args: Any, **kwargs: Any) -> Any:
    """The copy of a dense result is the transforms' own, which they let `f` write into."""
    with outside_transforms():
        result = func(*map_tensors(debug_unwrap, args), **kwargs)
    return result.clone() if result.layout == torch.strided and not is_view(result) else result


@surrounds("add", "sub", when=_one_is_a_sparse_constant, sparse=True)
def _plus_sparse(func: Function, *args: Any, **kwargs: Any) -> Any:
    return func(*map_tensors(_dense, args), **kwargs)


def _dense(x: Tensor) -> Tensor:
    with outside_transforms():
        return debug_unwrap(x).to_dense() if x.layout in _SPARSE else x


@dataclass(frozen=True)
class _Matrix:
    """A sparse matrix, or a stack of them, in a box that the transforms do not open."""

    sparse: Tensor
    transposed: bool


class _Product(torch.autograd.Function):
    """`matrix @ x` by torch's sparse kernel. It is linear, so each rule is a product again."""

    @staticmethod
    def forward(matrix: _Matrix, x: Tensor) -> Tensor:
        A = matrix.sparse.to_sparse_coo() if matrix.sparse.layout in _BLOCKED else matrix.sparse
        return (torch.mm if A.ndim == 2 else torch.bmm)(A.mT if matrix.transposed else A, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.matrix = inputs[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        A = ctx.matrix.sparse
        seed = cotangent.to(A.dtype).conj().resolve_conj()  # Autocast may have narrowed it.
        return None, _Product.apply(_Matrix(A, not ctx.matrix.transposed), seed).conj()

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Any:
        with forward_grad_enabled():
            return _Product.apply(ctx.matrix, tangent)

    @staticmethod
    def vmap(_: Any, in_dims: Any, matrix: _Matrix, x: Tensor) -> Any:
        x = x.movedim(in_dims[1], -1)
        return _Product.apply(matrix, x.flatten(-2)).unflatten(-1, x.shape[-2:]), x.ndim - 1


def _times(A: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """`A @ x` or `A.mT @ x`, for a sparse `A`."""
    matrix = _Matrix(debug_unwrap(A), transposed)
    if x.ndim == A.ndim:
        return _Product.apply(matrix, x)
    rows = x if x.ndim == 1 else x.movedim(-2, 0)
    y = _Product.apply(matrix, rows.reshape(len(rows), rows.shape[1:].numel()))
    return y.squeeze(1) if x.ndim == 1 else y.unflatten(1, rows.shape[1:]).movedim(0, -2)


def _matmul(a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    """`a @ b` or `a @ b.mT`."""
    if a.layout in _SPARSE:
        return _times(a, b.mT if transposed else b, False)
    if a.ndim == 1:
        return _times(b, a, not transposed)
    return _times(b, a.mT, not transposed).mT


def _are_factors(*args: Any, **_: Any) -> bool:
    a, b = args[-2:]
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    A = a if a.layout in _SPARSE else b
    return A.layout in _SPARSE and (A.ndim == 2 or a.ndim == b.ndim == 3)


@surrounds(
    *("mm", "matmul", "__matmul__", "mv", "bmm", "spmm", "_sparse_mm", torch.sparse.mm),
    when=_one_is_a_sparse_constant,
    only=_are_factors,
    sparse=True,
)
def _sparse_product(_: Function, a: Tensor, b: Tensor) -> Tensor:
    return _matmul(a, b)


@surrounds(
    *("addmm", "addmv", "_sparse_addmm", torch.sparse.addmm),
    when=_one_is_a_sparse_constant,
    only=_are_factors,
    sparse=True,
)
def _sparse_addmm(
    _: Function, input: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = alpha * _matmul(a, b)
    return product.add(input, alpha=beta) if beta else product


@surrounds(
    "linear", when=_one_is_a_sparse_constant, only=lambda *x: _are_factors(*x[:2]), sparse=True
)
def _sparse_linear(_: Function, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    product = _matmul(input, weight, transposed=True)
    return product if bias is None else product + bias
