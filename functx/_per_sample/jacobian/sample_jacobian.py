"""`SampleJacobian`: the Jacobians of a batch, held as one block for each parameter."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.devices import widest_float
from functx._core.dtypes import accumulation_dtype, cast
from functx._core.memory import check_fits, on_huge_pages
from functx._core.modes import full_precision
from functx._core.pytree import Tree
from functx._per_sample.arguments.layout import Layout
from functx._per_sample.jacobian import products
from functx._per_sample.jacobian.blocks import (
    Block,
    Factors,
    cat,
    entries,
    map_block,
    may_work_in_place,
    of_samples,
    stacked,
    to_tensors,
    widened,
    write_entries,
)
from functx._per_sample.jacobian.gram import inner_products
from functx._per_sample.jacobian.squares import guarded, squared_norms, total
from functx._torch.questions import anywhere, can_read_graph, can_read_values
from functx._torch.trees import torch_pytree


class SampleJacobian:
    """The Jacobians `J` of a batch, `[B, *out, P]`, held as factors where those are smaller.

    `per_sample_linearize` makes one. No method runs the function again. Each is differentiable and
    works inside any transform, and the object itself is a pytree.

    Examples:
        >>> from functx import params_of, per_sample_linearize
        >>> model = torch.nn.Linear(400, 3)
        >>> _, J = per_sample_linearize(model)(params_of(model), torch.randn(100, 400))
        >>> J
        SampleJacobian(shape=(100, 3, 1203), dtype=torch.float32)
        >>> J.gram(trace=True).shape, J.vjp(torch.ones(100, 3))["weight"].shape
        (torch.Size([100, 100]), torch.Size([3, 400]))
    """

    def __init__(self, blocks: list[Block], empty: Tensor, layout: Layout, ndim: int) -> None:
        # `empty` is `J[..., :0]`: it has the shape, type and device, and follows a `tree_map`.
        self._blocks, self._empty, self._layout, self._ndim = blocks, empty, layout, ndim

    @property
    def shape(self) -> torch.Size:
        """`[B, *out, P]`."""
        return torch.Size([*self._empty.shape[:-1], sum(self._layout.sizes)])

    def __repr__(self) -> str:
        return f"SampleJacobian(shape={tuple(self.shape)}, dtype={self._empty.dtype})"

    def to_dense(self) -> Tensor:
        """`J` itself, as `per_sample_jacrev` returns it with `flat=True`."""
        self._check_fits(self.shape, "the Jacobian", "use the other methods, which do not build it")
        if not may_work_in_place(self._blocks):
            return cat([x.to(self._empty.dtype) for x in self._columns()], 2).reshape(self.shape)
        dense = on_huge_pages(self._empty.new_empty(*self._lead, self.shape[-1]))
        self._write_columns(dense.split(self._layout.sizes, 2))
        return dense.view(self.shape)

    def jvp(self, v: Tree | TensorLike, /) -> Tensor:
        """`J @ v` as `[B, *out]`, for a tree like the parameters or a flat vector."""
        flat = self._in_precision(self._layout.vector(v, self._empty.dtype, self._empty.device))
        with self._computing():
            pairs = zip(self._blocks, flat.split(self._layout.sizes), strict=True)
            parts = [None if b is None else products.jvp(b, x) for b, x in pairs]
        return self._per_row(total(parts), self._type_with(flat))

    def vjp(self, w: TensorLike, /) -> Tree:
        """`Σ w * J` over the samples and outputs, as a tree like the parameters.

        `w` has the shape `[B, *out]`. Nothing is conjugated.
        """
        w = self._as_weights(w)
        with self._computing():
            parts = [None if b is None else products.vjp(b, w) for b in self._blocks]
        return self._like_params(parts, self._type_with(w))

    def norms(self, per_leaf: bool = False) -> Any:
        """`J.norm(dim=-1)` as `[B, *out]`, or with `per_leaf` a tree of each parameter's."""
        with self._computing():
            squares = squared_norms(self._blocks, per_leaf)[0]
        if not per_leaf:
            return self._per_row(_root(total(squares)), self._empty.real.dtype)
        pairs = zip(squares, self._layout.dtypes, strict=True)
        norms = [self._per_row(_root(x), dtype) for x, dtype in pairs]
        return pytree.unflatten(self._layout.skeleton, norms)

    def gram(self, other: "SampleJacobian | None" = None, *, trace: bool = False) -> Tensor:
        """`J J'ᴴ` as `[B, *out, B', *out']`, which is what `ntk` gives.

        Args:
            other: `J'`, of parameters with the same structure and shapes. By default `J`.
            trace: Sum over matching outputs, which gives `[B, B']`.
        """
        other = self if other is None else other
        if not isinstance(other, SampleJacobian):
            raise TypeError(
                f"other must be a SampleJacobian, got {describe(other)}; make one with "
                "per_sample_linearize"
            )
        theirs = other._blocks
        if other._layout is not self._layout:
            theirs = [theirs[at] for at in self._layout.positions_in(other._layout)]
        left, right = self._empty.shape[:-1], other._empty.shape[:-1]
        if trace and left[1:] != right[1:]:
            raise ValueError(
                f"f has outputs of shape {tuple(left[1:])} for some samples and {tuple(right[1:])} "
                "for others, so they have no trace; pad the samples, or pass a mask that selects "
                "equally many entries for each"
            )
        shape = (left[0], right[0]) if trace else (*left, *right)
        self._check_fits(shape, "the Gram matrix", "pass trace=True, or fewer samples")
        dtype = torch.promote_types(self._empty.dtype, other._empty.dtype)
        precision = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
        with self._computing():
            rows = guarded(self._blocks)
            columns = rows if other is self else guarded(theirs)
            result = inner_products(rows, columns, trace, precision)
        if result is None:
            return torch.zeros(shape, dtype=dtype, device=self._empty.device)
        return cast(result.reshape(shape), dtype)

    def square_sum(self, w: TensorLike | None = None, /) -> Tree:
        """`Σ w * |J|²` over the samples and outputs: a Fisher or Gauss-Newton diagonal.

        `w` has the shape `[B, *out]`, and is all ones by default. The result is like `vjp`'s.
        """
        w = self._as_weights(self._empty.real.new_ones(self.shape[:-1]) if w is None else w)
        with self._computing():
            parts = [
                None if b is None else products.square_sum(b, w) for b in guarded(self._blocks)
            ]
        return self._like_params(
            parts, self._type_with(w) if w.is_complex() else self._empty.real.dtype
        )

    @property
    def _lead(self) -> tuple[int, int]:
        """B and O."""
        return self._empty.shape[0], math.prod(self._empty.shape[1:-1])

    @property
    def _tensors(self) -> list[Tensor]:
        return [x for block in self._blocks for x in to_tensors(block)]

    @property
    def _nbytes(self) -> int:
        return sum([x.numel() * x.itemsize for x in self._tensors])

    def _columns(self) -> list[Tensor]:
        """Each parameter's part of `J`, as `[B, O, P]`, in whatever type it was computed in."""
        with self._computing():
            return [
                self._empty.new_zeros(*self._lead, size) if block is None else entries(block)
                for block, size in zip(self._blocks, self._layout.sizes, strict=True)
            ]

    def _write_columns(self, targets: Sequence[Tensor]) -> None:
        """Write those parts straight to `targets`, without their derivatives."""
        with self._computing():
            for block, target in zip(self._blocks, targets, strict=True):
                write_entries(block, target)

    def _computing(self) -> AbstractContextManager[Any]:
        if self._empty.ndim != self._ndim:
            raise ValueError(
                f"this SampleJacobian of shape {tuple(self.shape)} has gained or lost dims, "
                "as one that vmap returns does; use it under vmap, or index it with tree_map"
            )
        return full_precision(self._empty.device)

    def _type_with(self, x: Tensor) -> torch.dtype:
        """That of a product with `x`, which has the precision of `J`."""
        dtype = self._empty.dtype
        return torch.promote_types(dtype, torch.complex64) if x.is_complex() else dtype

    def _in_precision(self, x: Tensor) -> Tensor:
        return x.to(
            accumulation_dtype(self._type_with(x) if x.is_complex() else self._empty.real.dtype)
        )

    def _as_weights(self, w: TensorLike) -> Tensor:
        w = as_tensor(w, "w", self._empty.device, meets=self._empty.dtype)
        if w.shape != self.shape[:-1]:
            raise ValueError(
                f"w must have the shape of the outputs, {tuple(self.shape[:-1])}, got "
                f"{describe(w)}; give one weight for each sample and output"
            )
        return self._in_precision(w).reshape(self._lead)

    def _per_row(self, x: Tensor | None, dtype: torch.dtype) -> Tensor:
        shape = self._empty.shape[:-1]
        if x is None:
            return torch.zeros(shape, dtype=dtype, device=self._empty.device)
        return cast(x.reshape(shape), dtype)

    def _like_params(self, parts: Sequence[Tensor | None], dtype: torch.dtype) -> Tree:
        dtypes = [dtype if dtype.is_complex else own for own in self._layout.dtypes]
        return self._layout.tree(parts, dtypes, self._empty.device)

    def _check_fits(self, shape: Sequence[int], what: str, fix: str) -> None:
        if can_read_graph():  # The compiler cannot format a symbolic shape.
            needed = math.prod(shape) * self._empty.itemsize
            check_fits(
                needed, self._empty.device, f"{what} of shape {list(shape)}", fix, self._tensors
            )


def add_clipped(J: SampleJacobian, max_norm: float, sums: list[Tensor | None]) -> Tensor:
    """Add each row of `J`, scaled to at most `max_norm`, to `sums`, which uses `J` up.

    Returns the norms of the rows.
    """
    with J._computing():
        dtype = accumulation_dtype(J._empty.dtype)
        if max_norm**3 < torch.finfo(dtype).tiny:  # The squares of such a norm could underflow.
            dtype = _wide_enough_for(max_norm, dtype, J._empty.device)
            J._blocks[:] = [widened(block, dtype) for block in J._blocks]
        # Where factors cancel, both the norm and the sum come from the same entries.
        squares, blocks = squared_norms(J._blocks)
        norms = J._per_row(_root(total(squares)), dtype)
        finite, usable = norms < math.inf, norms
        if not can_read_values(norms) or anywhere(~finite):  # A weight of zero would leave NaN.

            def zeroed(x: Tensor) -> Tensor:
                return torch.where(finite.view(-1, *[1] * (x.ndim - 1)), x, 0)

            blocks, usable = [map_block(zeroed, block) for block in blocks], zeroed(norms)
        weights = max_norm / usable.clamp(min=max_norm)[:, None]
        J._blocks.clear()  # so that each sum can take the memory of the factors before it
        while blocks:
            if (block := blocks.pop()) is not None:
                sums[len(blocks)] = products.vjp(block, weights, sums[len(blocks)])
    return cast(norms, accumulation_dtype(J._empty.dtype))


def _wide_enough_for(max_norm: float, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    widest, own = widest_float(device), torch.finfo(dtype)
    smallest = max(torch.finfo(widest).tiny ** (1 / 3), own.tiny / own.eps)
    if max_norm < smallest:
        raise ValueError(
            f"max_norm={max_norm} is too small for gradients of {dtype} to be held to it; use at "
            f"least {smallest:.1g}, and scale the loss up to match"
        )
    return widest


def concatenated(pieces: Sequence[SampleJacobian], order: Tensor | None) -> SampleJacobian:
    """`cat(pieces)[order]`. The pieces give up their blocks as those are copied."""
    if len(pieces) == 1:
        return pieces[0]
    first, sizes, blocks = pieces[0], [J._empty.shape[0] for J in pieces], []
    order = None if order is None else order.to(first._empty.device)
    while first._blocks:
        block = stacked([J._blocks.pop(0) for J in pieces], sizes)
        blocks.append(block if order is None else of_samples(block, order))
    empty = first._empty.new_empty(sum(sizes), *first._empty.shape[1:])
    return SampleJacobian(blocks, empty, first._layout, first._ndim)


def _root(squares: Tensor | None) -> Tensor | None:
    if squares is None:
        return None
    if may_work_in_place([squares]):
        return squares.sqrt()
    zero = squares <= 0  # There a norm has the derivative 0, and a square root has inf.
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())


def _flatten(J: SampleJacobian) -> tuple[list[Tensor], Any]:
    forms = [[x.height for x in b] if isinstance(b, list) else b is not None for b in J._blocks]
    return [J._empty, *J._tensors], (J._layout, J._ndim, forms)


def _unflatten(leaves: Any, context: Any) -> SampleJacobian:
    """It does not look at the leaves, which torch may have replaced by anything."""
    rest, (layout, ndim, forms) = list(leaves)[::-1], context
    empty = rest.pop()
    blocks: list[Block] = []
    for form in forms:
        if isinstance(form, list):
            blocks.append([Factors(rest.pop(), rest.pop(), height) for height in form])
        else:
            blocks.append(rest.pop() if form else None)
    return SampleJacobian(blocks, empty, layout, ndim)


torch_pytree.register_pytree_node(
    SampleJacobian, _flatten, _unflatten, serialized_type_name="functx.SampleJacobian"
)
