"""A sparse matrix that passes through transforms: dense values beside a fixed pattern."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import TensorLike, accumulation_dtype, as_tensor, describe
from functx._sparse.pattern import Sparsity
from functx._sparse.setting import check_dense_fits, require_extra
from functx._torch.running import in_transform
from functx._torch.trees import torch_pytree


class SparseMatrix:
    """An `[..., m, n]` matrix, as the values of the entries of a pattern.

    It is a pytree whose one leaf is `values`, so it can go in and out of `vmap` and `grad`.

    Examples:
        >>> matrix = SparseMatrix(torch.tensor([2.0, 3.0]), Sparsity(torch.eye(2).bool()))
        >>> matrix @ torch.tensor([1.0, 10.0])
        tensor([ 2., 30.])

    Attributes:
        values: `[..., nnz]`, in row-major order.
        pattern: The `Sparsity`, which all leading dims share.
    """

    # This brings `array @ matrix` here. A `__torch_function__` would spare the compiler a graph
    # break at `@`, but it hands the operands over swapped, which transposes a square matrix.
    __array_ufunc__ = None

    def __init__(self, values: TensorLike, pattern: Sparsity, /) -> None:
        if not isinstance(pattern, Sparsity):
            raise TypeError(
                f"pattern must be a Sparsity, got {describe(pattern)}; use Sparsity(pattern)"
            )
        self.values, self.pattern = as_tensor(values, "values"), pattern
        self._leading_dims()

    @property
    def shape(self) -> tuple[int, ...]:
        """`(..., m, n)`."""
        return (*self._leading_dims(), *self.pattern.shape)

    def to_dense(self) -> Tensor:
        """The `[..., m, n]` tensor. It is differentiable."""
        *lead, m, n = self.shape
        check_dense_fits(self.shape, self.values.dtype, self.values.device)
        positions = (self.pattern._rows * n + self.pattern._columns).to(self.values.device)
        dense = self.values.new_zeros(*lead, m * n)
        return dense.scatter(-1, positions.expand(self.values.shape), self.values).view(self.shape)

    def to_sparse_csr(self) -> Tensor:
        """The same as a torch CSR tensor, which no `torch.func` transform can hold."""
        self._refuse_transforms("to_sparse_csr")
        lead = self._leading_dims()
        starts, columns = (
            part.to(self.values.device).repeat(*lead, 1)
            for part in (self.pattern._row_starts(), self.pattern._columns)
        )
        values = self.values.contiguous()
        return torch.sparse_csr_tensor(starts, columns, values, self.shape, check_invariants=False)

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse.csr_array`. Half types become float32."""
        self._refuse_transforms("to_scipy")
        if self._leading_dims():
            raise ValueError(
                f"SciPy holds one matrix, and this has shape {self.shape}; take one with "
                "SparseMatrix(matrix.values[i], matrix.pattern)"
            )
        require_extra()
        return self.pattern._to_scipy(self.values.to(accumulation_dtype(self.values.dtype)))

    def __matmul__(self, other: TensorLike) -> Tensor:
        """`self.to_dense() @ other`, for `other` of shape `[n]` or `[..., n, k]`."""
        other = self._operand(other, on_left=False)
        vectors = other if other.ndim == 1 else other.mT
        product = self._times(vectors, self.pattern._columns, self.pattern._rows, self.shape[-2])
        return product if other.ndim == 1 else product.mT

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        """`other @ self.to_dense()`, for `other` of shape `[m]` or `[..., k, m]`."""
        other = self._operand(other, on_left=True)
        return self._times(other, self.pattern._rows, self.pattern._columns, self.shape[-1])

    def __repr__(self) -> str:
        return f"SparseMatrix({self.values!r}, {self.pattern!r})"

    def _times(self, vectors: Tensor, source: Tensor, target: Tensor, size: int) -> Tensor:
        """`[..., size]`: each entry adds its multiple of `vectors[..., source]` at `target`."""
        dtype = torch.promote_types(self.values.dtype, vectors.dtype)
        values = self.values if vectors.ndim == 1 else self.values.unsqueeze(-2)
        values, vectors = (x.to(accumulation_dtype(dtype)) for x in (values, vectors))
        source = source.to(vectors.device).expand(*vectors.shape[:-1], -1)
        terms = values * vectors.gather(-1, source)
        target = target.to(terms.device).expand(terms.shape)
        return terms.new_zeros(*terms.shape[:-1], size).scatter_add(-1, target, terms).to(dtype)

    def _operand(self, other: TensorLike, on_left: bool) -> Tensor:
        if isinstance(other, SparseMatrix):
            raise TypeError("@ takes one dense operand; convert with .to_dense() or .to_scipy()")
        other = as_tensor(other, "the operand of @", self.values.device, self.values.dtype)
        size = self.shape[-2 if on_left else -1]
        if other.ndim == 0 or other.shape[-1 if on_left or other.ndim == 1 else -2] != size:
            matrices = f"[..., k, {size}]" if on_left else f"[..., {size}, k]"
            raise ValueError(
                f"the operand of @ must have shape [{size}] or {matrices} to multiply a matrix of "
                f"shape {self.shape}, got {describe(other)}; flatten it as ravel_pytree does"
            )
        return other

    def _leading_dims(self) -> tuple[int, ...]:
        if self.values.ndim == 0 or self.values.shape[-1] != self.pattern.nnz:
            raise ValueError(
                f"values must have shape [..., {self.pattern.nnz}] to fill the pattern, got "
                f"{describe(self.values)}; move the dim of the entries to the end"
            )
        return tuple(self.values.shape[:-1])

    def _refuse_transforms(self, method: str) -> None:
        if in_transform():
            raise ValueError(
                f"{method}() cannot run inside vmap, grad or jvp; return the SparseMatrix and "
                "convert it outside, or use @ or .to_dense()"
            )


def _rebuild(leaves: Iterable[Any], pattern: Sparsity) -> SparseMatrix:
    """Without checks: transforms put anything in a tree, such as `in_dims` or a Jacobian."""
    matrix = SparseMatrix.__new__(SparseMatrix)
    (matrix.values,) = leaves
    matrix.pattern = pattern
    return matrix


torch_pytree.register_pytree_node(
    SparseMatrix,
    lambda matrix: ([matrix.values], matrix.pattern),
    _rebuild,
    serialized_type_name="functx.SparseMatrix",
    flatten_with_keys_fn=lambda matrix: (
        [(torch_pytree.GetAttrKey("values"), matrix.values)],
        matrix.pattern,
    ),
)
