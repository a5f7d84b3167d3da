"""An elementwise function of differentiated keys: run on the distinct values, then lifted.

`lift` wants real matrices, so the keys become the columns of one, and each output becomes another.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from functx._core.modes import full_precision
from functx._dedup.derivatives import OnDemand, derivatives, reads_other_leaves
from functx._dedup.lift import lift
from functx._dedup.stops import NeedsAll
from functx._torch.recording import at_new_level
from functx._torch.wrappers import derivatives_of, is_batched

# From the keys, each `[U]`, and the level at which they require grad, to outputs `[U, ...]`.
Evaluate: TypeAlias = Callable[[list[Tensor], int], list[Tensor]]

_MOST_PARTIALS = 64  # A higher derivative with more partials than this costs more than it saves.


def under_transforms(
    f: Evaluate, keys: list[Tensor], distinct: list[Tensor], inverse: Tensor, order: int
) -> list[Tensor]:
    """`f(keys)`, where `order` transforms differentiate the keys, each of them once."""

    def tabulate(source: Tensor, level: int) -> list[tuple[Tensor, list[Tensor]]]:
        found = []
        for y in f(_from_columns(source, keys), level):
            by_autograd, levels = derivatives_of(y)
            others = by_autograd + len(levels - {level})
            tables = derivatives(_table(y), source, order, others) if y.requires_grad else []
            found.append((y, tables))
        return found

    x = _columns(keys)
    if order > 1 and x.shape[1] ** order > _MOST_PARTIALS:
        raise NeedsAll(f"{x.shape[1]} keys have too many derivatives of order {order}")
    return [
        _from_table(lift(tables, inverse, x), y) if tables else lift([y], inverse)
        for y, tables in at_new_level(tabulate, _columns(distinct))
    ]


def under_autograd(
    f: Evaluate, keys: list[Tensor], distinct: list[Tensor], inverse: Tensor, backward: bool
) -> list[Tensor]:
    """`f(keys)`, where plain autograd differentiates the keys: in reverse mode if `backward`."""
    x, recording, results = _columns(keys), torch.is_grad_enabled(), []
    source = nn.Parameter(_columns(distinct))  # `requires_grad_()` is forbidden under `vmap`.
    with torch.enable_grad():
        outputs = f(_from_columns(source, keys), 0)
    if any(map(is_batched, outputs)):
        raise NeedsAll("f reads a batched tensor while plain autograd differentiates its values")
    for y in outputs:
        if not y.requires_grad:
            results.append(lift([y], inverse))
            continue
        with torch.enable_grad():
            table = _table(y)
            mixed = recording and reads_other_leaves(table, source)
            tables = derivatives(table, source, order=1, others=int(mixed))
        with torch.set_grad_enabled(backward or mixed):
            lifted = lift(tables, inverse, x, OnDemand(source, mixed) if backward else None)
        results.append(_from_table(lifted, y))
    return results


def _columns(keys: Sequence[Tensor]) -> Tensor:
    """`[N, k]`, where a complex key takes two columns, since `f` need not be holomorphic."""
    parts = [part for key in keys for part in ((key.real, key.imag) if key.is_complex() else [key])]
    with full_precision(parts[0].device):  # Autocast refuses the other half-precision type.
        return torch.stack(parts).T


def _from_columns(source: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Copies, so that `f` may work in place."""
    part = iter(source.T.unbind())
    keys = [torch.complex(next(part), next(part)) if x.is_complex() else next(part) for x in like]
    return [key.to(x.dtype, copy=True) for key, x in zip(keys, like, strict=True)]


def _table(y: Tensor) -> Tensor:
    """`[U, ...]` as a real `[U, m]`."""
    if y.numel() == 0:
        raise NeedsAll("an output of f is empty")
    real = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    return real.reshape(len(y), -1)


def _from_table(table: Tensor, like: Tensor) -> Tensor:
    shape = (len(table), *like.shape[1:])
    if like.is_complex():
        return torch.complex(*table.reshape(*shape, 2).unbind(-1))
    return table.reshape(shape)
