"""A sparse matrix that passes through transforms: dense values beside a fixed pattern."""

from collections.abc import Iterable
from typing import Any, overload

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.dtypes import accumulation_dtype, is_inexact
from functx._core.eager import uncompiled
from functx._sparse import structure
from functx._sparse.indices import summed, taken
from functx._sparse.pattern import Sparsity
from functx._sparse.setting import check_dense_fits
from functx._sparse.solving import Factorization
from functx._torch.running import in_transform
from functx._torch.trees import torch_pytree


class SparseMatrix:
    """An `[..., m, n]` matrix, as the values of the entries of a pattern.

    It is a pytree whose one leaf is `values`, so it can go in and out of `vmap` and `grad`. Each
    operation equals the same on `.to_dense()`, in every derivative, and builds no dense matrix:
    `+` and `-` of two, `*` and `/` by a scalar, `@` with a tensor or another, and the methods.

    Examples:
        >>> matrix = SparseMatrix(torch.tensor([2.0, 3.0]), Sparsity(torch.eye(2).bool()))
        >>> matrix @ torch.tensor([1.0, 10.0])
        tensor([ 2., 30.])
        >>> (matrix.T @ matrix).add_diagonal(1.0).solve([5.0, 5.0])
        tensor([1.0000, 0.5000])

    Attributes:
        values: `[..., nnz]`, in row-major order.
        pattern: The `Sparsity`, which all leading dims share.
    """

    # This brings `array @ matrix` here. A `__torch_function__` would spare the compiler a graph
    # break at `@`, but it hands the operands over swapped, which transposes a square matrix.
    __array_ufunc__ = None

    _factorization: Factorization | None = None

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
        rows, columns = self.pattern._indices.on(self.values.device)
        positions = (rows * n + columns).expand(self.values.shape)
        return (
            self.values.new_zeros(*lead, m * n).scatter(-1, positions, self.values).view(self.shape)
        )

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
        return self.pattern._to_scipy(self.values.to(accumulation_dtype(self.values.dtype)))

    def detach(self) -> "SparseMatrix":
        """The same matrix without derivatives. It shares the memory of `values`."""
        return SparseMatrix(self.values.detach(), self.pattern)

    def to(self, *args: Any, **kwargs: Any) -> "SparseMatrix":
        """The matrix with `values.to(...)`: on another device, or of another type."""
        return SparseMatrix(self.values.to(*args, **kwargs), self.pattern)

    @property
    def T(self) -> "SparseMatrix":
        """The `[..., n, m]` transpose."""
        pattern, indices = uncompiled(structure.transposed)(self.pattern)
        self._leading_dims()
        return SparseMatrix(taken(self.values, *indices.on(self.values.device)), pattern)

    def diagonal(self) -> Tensor:
        """`[..., min(m, n)]`, with zeros where the pattern has no entry."""
        _, indices = uncompiled(structure.diagonal)(self.pattern)
        sources, targets = indices.on(self.values.device)
        return summed(taken(self.values, sources), targets, min(self.shape[-2:]))

    def add_diagonal(self, d: TensorLike, /) -> "SparseMatrix":
        """The matrix with a scalar, or `[..., min(m, n)]`, added to its diagonal.

        The pattern gains the diagonal entries that it lacks.
        """
        d, size = self._tensor(d, "d"), min(self.shape[-2:])
        if d.ndim and d.shape[-1] not in (1, size):
            raise ValueError(
                f"d must be a scalar or have shape [..., {size}] to be the diagonal of a matrix of "
                f"shape {self.shape}, got {describe(d)}"
            )
        d = (d + self.values.new_zeros(1)).expand(*d.shape[:-1], size)  # promoted as in a sum
        return self + SparseMatrix(d, uncompiled(structure.diagonal)(self.pattern).pattern)

    def solve(self, b: TensorLike, /) -> Tensor:
        """The `x` with `self @ x == b`, for `b` of shape `[n]` or `[..., n, k]`, by SuperLU.

        One factorisation serves every right-hand side, every derivative, and later calls for as
        long as `values` stay the same.

        Raises:
            ValueError: If the matrix is not square, or `b` does not fit it.
            torch.linalg.LinAlgError: If the matrix is singular to working precision.
        """
        if self.shape[-2] != self.shape[-1]:
            raise ValueError(
                f"solve needs a square matrix, and this has shape {self.shape}; for least squares, "
                "write (A.T @ A).solve(A.T @ b)"
            )
        b = self._operand(b, "b", on_left=False)
        dtype = torch.promote_types(self.values.dtype, b.dtype)
        dtype = dtype if is_inexact(dtype) else torch.get_default_dtype()
        values, vectors = (x.to(accumulation_dtype(dtype)) for x in (self.values, b))
        x = uncompiled(self._solved)(values, vectors[None] if b.ndim == 1 else vectors.mT).to(dtype)
        return x.squeeze(-2) if b.ndim == 1 else x.mT

    def __add__(self, other: "SparseMatrix") -> "SparseMatrix":
        """The sum, whose pattern is the union of the two."""
        _refuse_foreign(other)
        if not isinstance(other, SparseMatrix):
            raise TypeError(
                f"a SparseMatrix plus or minus {describe(other)} would be dense; use "
                ".add_diagonal(d), or convert the matrix with .to_dense()"
            )
        if self.pattern.shape != other.pattern.shape:
            raise ValueError(
                f"matrices of shapes {self.shape} and {other.shape} cannot be added or subtracted; "
                "their last two dims must be the same"
            )
        self._check_broadcasts(other.shape)
        if self.pattern is other.pattern:
            return SparseMatrix(self.values + other.values, self.pattern)
        pattern, indices = uncompiled(structure.union)(self.pattern, other.pattern)
        first, second = (
            x.values if x.pattern.nnz == pattern.nnz else summed(x.values, targets, pattern.nnz)
            for x, targets in zip((self, other), indices.on(self.values.device), strict=True)
        )
        return SparseMatrix(first + second, pattern)

    __radd__ = __rsub__ = __add__  # The left operand is then dense, and is refused.

    def __sub__(self, other: "SparseMatrix") -> "SparseMatrix":
        return self + (-other if isinstance(other, SparseMatrix) else other)

    def __neg__(self) -> "SparseMatrix":
        return SparseMatrix(-self.values, self.pattern)

    def __mul__(self, scalar: TensorLike) -> "SparseMatrix":
        return SparseMatrix(self.values * self._scalar(scalar), self.pattern)

    __rmul__ = __mul__

    def __truediv__(self, scalar: TensorLike) -> "SparseMatrix":
        return SparseMatrix(self.values / self._scalar(scalar), self.pattern)

    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...
    @overload
    def __matmul__(self, other: "SparseMatrix") -> "SparseMatrix": ...
    @overload
    def __matmul__(self, other: TensorLike) -> Any: ...
    def __matmul__(self, other: Any) -> Any:
        """The product with another `SparseMatrix`, or with a tensor `[n]` or `[..., n, k]`."""
        if isinstance(other, SparseMatrix):
            return self._times_sparse(other)
        other = self._operand(other, "the operand of @", on_left=False)
        rows, columns = self.pattern._indices.on(self.values.device)
        product = self._times(other if other.ndim == 1 else other.mT, columns, rows, self.shape[-2])
        return product if other.ndim == 1 else product.mT

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        """`other @ self.to_dense()`, for `other` of shape `[m]` or `[..., k, m]`."""
        other = self._operand(other, "the operand of @", on_left=True)
        rows, columns = self.pattern._indices.on(self.values.device)
        return self._times(other, rows, columns, self.shape[-1])

    def __repr__(self) -> str:
        return f"SparseMatrix({self.values!r}, {self.pattern!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_factorization"}

    def _times(self, vectors: Tensor, sources: Tensor, targets: Tensor, size: int) -> Tensor:
        """`[..., size]`: each entry adds its multiple of `vectors[..., source]` at its target."""
        values = self.values if vectors.ndim == 1 else self.values.unsqueeze(-2)
        values, vectors, dtype = _widened(values, vectors)
        return summed(values * taken(vectors, sources), targets, size).to(dtype)

    def _times_sparse(self, other: "SparseMatrix") -> "SparseMatrix":
        if self.shape[-1] != other.shape[-2]:
            raise ValueError(
                f"matrices of shapes {self.shape} and {other.shape} cannot be multiplied; the "
                "second needs as many rows as the first has columns, so one may need .T"
            )
        self._check_broadcasts(other.shape)
        pattern, indices = uncompiled(structure.product)(self.pattern, other.pattern)
        a, b, dtype = _widened(self.values, other.values)
        positions, sums = indices.on(a.device), []
        for left, right, targets in zip(*[positions[at::3] for at in range(3)], strict=True):
            first = torch.unflatten(taken(a, left.flatten()), -1, left.shape)
            second = torch.unflatten(taken(b, right.flatten()), -1, right.shape)
            sums.append(summed((first * second).flatten(-left.ndim), targets, pattern.nnz))
        values = sum(sums[1:], sums[0])
        return SparseMatrix(values.to(dtype), pattern)

    def _solved(self, values: Tensor, vectors: Tensor) -> Tensor:
        if self._factorization is None:
            self._factorization = Factorization()
        return self._factorization.solve(self.pattern, values, vectors)

    def _tensor(self, value: TensorLike, name: str) -> Tensor:
        return as_tensor(value, name, self.values.device, self.values.dtype)

    def _scalar(self, value: TensorLike) -> Any:
        """A number, or one for each matrix as `[..., 1, 1]`, ready to meet `values`."""
        if isinstance(value, int | float | complex):
            return value
        if not isinstance(value, SparseMatrix):
            value = self._tensor(value, "the scalar")
            if all(size == 1 for size in value.shape[-2:]):
                self._check_broadcasts(value.shape)
                return value.squeeze(-1) if value.ndim > 1 else value
        raise TypeError(
            f"* and / take a scalar, got a {type(value).__name__} of shape {tuple(value.shape)}; "
            "use @ for the matrix product, or work on .values"
        )

    def _operand(self, other: TensorLike, name: str, on_left: bool) -> Tensor:
        if isinstance(other, SparseMatrix):
            raise TypeError(f"{name} must be dense, got a SparseMatrix; use its .to_dense()")
        _refuse_foreign(other)
        other = self._tensor(other, name)
        size = self.shape[-2 if on_left else -1]
        if other.ndim == 0 or other.shape[-1 if on_left or other.ndim == 1 else -2] != size:
            matrices = f"[..., k, {size}]" if on_left else f"[..., {size}, k]"
            raise ValueError(
                f"{name} must have shape [{size}] or {matrices} to fit a matrix of shape "
                f"{self.shape}, got {describe(other)}; flatten it as ravel_pytree does"
            )
        self._check_broadcasts(other.shape)
        return other

    def _check_broadcasts(self, shape: tuple[int, ...]) -> None:
        pairs = zip(self._leading_dims()[::-1], shape[:-2][::-1], strict=False)
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(
                f"the leading dims of shapes {self.shape} and {tuple(shape)} do not broadcast; "
                "make each pair equal, or one of them 1"
            )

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


def _refuse_foreign(operand: object) -> None:
    if hasattr(operand, "tocsr") or getattr(operand, "layout", torch.strided) != torch.strided:
        raise TypeError(
            f"a SparseMatrix cannot be combined with a sparse {type(operand).__name__}; convert it "
            "with SparseMatrix(its values in row-major order, Sparsity(it))"
        )


def _widened(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """Two factors in the type in which to sum their products, and the type of the result."""
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(accumulation_dtype(dtype)), b.to(accumulation_dtype(dtype)), dtype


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
