"""Which entries of a matrix may be nonzero, and the colouring that evaluates them."""

import sys
from array import array
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from functx._core.checks import as_tensor, describe
from functx._sparse.indices import Indices
from functx._sparse.plan import Plan, planned
from functx._sparse.setting import (
    Kept,
    check_dense_fits,
    check_entries,
    plain_tensors,
    require_extra,
)
from functx._torch.wrappers import whole_batch

_FORMAT = 1  # of a pickled Sparsity


class Sparsity(Kept):
    """The entries of an `[m, n]` matrix that may be nonzero, in row-major order, with colours.

    `jacobian_sparsity` and `hessian_sparsity` detect one. It never changes, equals any other with
    the same entries, and is pickled with its colouring, which is worked out when first needed.

    Examples:
        >>> pattern = Sparsity(torch.ones(6, 6, dtype=torch.bool).tril(1).triu(-1))
        >>> pattern
        Sparsity(shape=(6, 6), nnz=16, num_colors=3)

    Args:
        pattern: A boolean tensor, array or list; or a sparse tensor or SciPy matrix, of which
            every stored entry counts, zero or not.

    Raises:
        TypeError: If a dense `pattern` is not boolean.
        ValueError: If it is not 2-D, or has more than 50 million entries.
    """

    def __init__(self, pattern: Any, /) -> None:
        self._start(*_entries_of(pattern))

    @classmethod
    def _of(cls, shape: tuple[int, int], rows: Tensor, columns: Tensor) -> "Sparsity":
        """From the row and column indices of distinct entries in row-major order."""
        self = cls.__new__(cls)
        self._start(shape, rows, columns)
        return self

    @classmethod
    def _colored_for(cls, pattern: Any, purpose: str) -> "Sparsity":
        self = cls._of(*_entries_of(pattern))
        self._purpose = purpose
        self._plan_for(purpose)
        return self

    def _start(self, shape: tuple[int, int], rows: Tensor, columns: Tensor) -> None:
        self._shape, self._rows, self._columns = shape, rows, columns
        self._indices = Indices(rows, columns)
        self._purpose = "jacobian"  # of the colouring that is shown and pickled
        # The patterns of sums, products and so on, by operation and by second operand.
        self._results: dict[str, WeakKeyDictionary[Sparsity, Any]] = {}

    @property
    def shape(self) -> tuple[int, int]:
        """`(m, n)`: outputs by inputs."""
        return self._shape

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return self._rows.shape[0]

    @property
    def num_colors(self) -> int:
        """The number of products that it takes to evaluate all entries."""
        return self._plan_for(self._purpose).count if self.nnz else 0

    def to_dense(self) -> Tensor:
        """The pattern as a boolean `[m, n]` tensor on the CPU."""
        check_dense_fits(self._shape, torch.bool, self._rows.device)
        dense = self._rows.new_zeros(self._shape, dtype=torch.bool)
        return dense.index_put_((self._rows, self._columns), dense.new_ones(()))

    def to_scipy(self) -> Any:
        """A copy as a boolean `scipy.sparse.csr_array`."""
        with plain_tensors():
            return self._to_scipy(torch.ones(self.nnz, dtype=torch.bool))

    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each entry's row, column and colour, as int64 tensors `[nnz]` on the CPU."""
        plan = self._plan_for(self._purpose)
        return self._rows, self._columns, plan.slots // max(plan.width, 1)

    def _row_starts(self) -> Tensor:
        """`[m + 1]`, the row pointers of the CSR format."""
        return torch.searchsorted(self._rows, torch.arange(self._shape[0] + 1, device="cpu"))

    def _plan_for(self, purpose: str, device: torch.device | str = "cpu") -> Plan:
        """The plan for "jacobian", "hessian" or "rows", which is coloured when first wanted."""
        return self._kept(f"{purpose}_{device}")

    def _make(self, key: str) -> Plan:
        purpose, _, device = key.partition("_")
        if device != "cpu":
            return self._plan_for(purpose).to(device)
        matrix = self.to_scipy()
        from functx._sparse.coloring import color

        kind, colors = color(matrix, purpose)
        return planned(self._shape, self._rows, self._columns, kind, torch.from_numpy(colors))

    def _to_scipy(self, values: Tensor) -> Any:
        require_extra()
        from scipy.sparse import csr_array

        parts = (values, self._columns, self._row_starts())
        # An older SciPy's direct solvers take only 32-bit indices. Some methods work in place.
        index = "int32" if max(self._shape) < 2**31 else "int64"
        data, indices, starts = (part.numpy(force=True) for part in parts)
        return csr_array((data.copy(), indices.astype(index), starts.astype(index)), self._shape)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return (
            isinstance(other, Sparsity)
            and self._shape == other._shape
            and self._rows.equal(other._rows)
            and self._columns.equal(other._columns)
        )

    def __hash__(self) -> int:
        return hash((self._shape, self.nnz))

    def __repr__(self) -> str:
        return f"Sparsity(shape={self._shape}, nnz={self.nnz}, num_colors={self.num_colors})"

    def __deepcopy__(self, _: Any) -> "Sparsity":
        return self

    def __getstate__(self) -> dict[str, Any]:
        plan = self._plan_for(self._purpose)
        with plain_tensors():
            return {
                "format": _FORMAT,
                "shape": self._shape,
                "row_starts": _to_bytes(self._row_starts()),
                "columns": _to_bytes(self._columns),
                "purpose": self._purpose,
                "kind": plan.kind,
                "colors": _to_bytes(plan.colors),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(
                f"this Sparsity was stored in format {state['format']}, and this functx reads "
                f"formats up to {_FORMAT}; upgrade functx"
            )
        with plain_tensors():
            rows = torch.repeat_interleave(_from_bytes(state["row_starts"]).diff())
            self._start(state["shape"], rows, _from_bytes(state["columns"]))
            self._purpose = state["purpose"]
            colors = _from_bytes(state["colors"])
            plan = planned(self._shape, rows, self._columns, state["kind"], colors)
            self._keep(f"{self._purpose}_cpu", plan)


def _entries_of(pattern: Any) -> tuple[tuple[int, int], Tensor, Tensor]:
    """The shape of anything that stands for a pattern, and its sorted row and column indices."""
    require_extra()
    from scipy.sparse import csr_array, issparse

    if isinstance(pattern, Sparsity):
        return pattern._shape, pattern._rows, pattern._columns
    if not issparse(pattern):
        pattern = as_tensor(pattern, "pattern")
    if pattern.ndim != 2:
        raise ValueError(
            f"pattern must be 2-D, outputs by inputs, got shape {tuple(pattern.shape)}; "
            "flatten the outputs and the inputs as ravel_pytree does"
        )
    shape = (int(pattern.shape[0]), int(pattern.shape[1]))
    with plain_tensors():
        if isinstance(pattern, Tensor):
            return shape, *_entries_of_tensor(pattern)
        check_entries(pattern.nnz)
        if pattern.format == "dia":  # Its conversion drops the zeros that it stores.
            pattern = pattern.astype(bool)
            pattern.data[...] = True
        matrix = csr_array(pattern)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        starts, columns = (torch.tensor(x).long() for x in (matrix.indptr, matrix.indices))
        return shape, torch.repeat_interleave(starts.diff()), columns


def _entries_of_tensor(pattern: Tensor) -> tuple[Tensor, Tensor]:
    if pattern.layout != torch.strided:
        stored = pattern.detach().to_sparse_coo().coalesce()
        check_entries(stored.values().numel())
        if stored.dense_dim():
            raise ValueError("pattern must be sparse in both dims; convert it with .to_sparse(2)")
        indices = stored.indices().cpu()
    elif pattern.dtype == torch.bool:
        mask = whole_batch(pattern)  # Under vmap, all examples share the union of their patterns.
        mask = mask.flatten(0, -3).any(0) if mask.ndim > 2 else mask
        check_entries(int(mask.count_nonzero()))
        indices = mask.nonzero().T.cpu()
    else:
        raise TypeError(
            f"pattern must be a Sparsity, a boolean or sparse tensor or a SciPy matrix, got "
            f"{describe(pattern)}; if its zeros hold at every point, pass pattern != 0"
        )
    return indices[0].clone(), indices[1].clone()


def _to_bytes(numbers: Tensor) -> bytes:
    """Little-endian int64, which any version of anything can read."""
    packed = array("q")
    for block in numbers.split(2**20):
        packed.extend(block.tolist())
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def _from_bytes(stored: bytes) -> Tensor:
    packed = array("q", stored)
    if sys.byteorder == "big":
        packed.byteswap()
    return torch.frombuffer(packed, dtype=torch.int64).clone() if stored else torch.zeros(0).long()
