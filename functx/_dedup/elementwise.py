"""An elementwise function of differentiated keys: run on the distinct values, then lifted.

`lift` wants real matrices, so the keys become the columns of one, and each output becomes another.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from functx._core.modes import full_precision
from functx._dedup.derivatives import Derivatives
from functx._dedup.lift import lift
from functx._dedup.probe import Probed
from functx._dedup.watching import NeedsAll
from functx._torch.graph import leaf_of, nodes_below
from functx._torch.recording import at_new_level
from functx._torch.wrappers import derivatives_of, is_batched

# From the keys, each `[U]`, and the level at which they require grad, to outputs `[U, ...]`.
Evaluate = Callable[[list[Tensor], int], list[Tensor]]

_MOST_PARTIALS = 64  # A higher derivative with more partials than this costs more than it saves.


def copied(y: Tensor, probed: Probed, inverse: Tensor) -> Tensor:
    """`y` for each occurrence, where it has no derivative in the keys."""
    return lift(probed.summable([y]), inverse).to(y.dtype)


def under_transforms(
    f: Evaluate,
    probed: Probed,
    keys: list[Tensor],
    distinct: list[Tensor],
    inverse: Tensor,
    forward: bool,
    order: int,
) -> list[Tensor]:
    """`f(keys)`, where `order` transforms differentiate the keys, perhaps in `forward` mode."""

    def tabulate(source: Tensor, level: int) -> list[tuple[Tensor, list[Tensor]]]:
        found = []
        for y in f(_from_columns(source, keys), level):
            by_autograd, levels = derivatives_of(y)
            taker = Derivatives(source, probed, by_autograd + len(levels - {level}))
            found.append((y, taker.ahead(_table(y), order, forward) if y.requires_grad else []))
        return found

    x = _columns(keys)
    if order > 1 and x.shape[1] ** order > _MOST_PARTIALS:
        raise NeedsAll(f"{x.shape[1]} keys have too many derivatives of order {order}")
    return [
        _from_table(lift(probed.summable(tables), inverse, x), y)
        if tables
        else copied(y, probed, inverse)
        for y, tables in at_new_level(tabulate, _columns(distinct))
    ]


def under_autograd(
    f: Evaluate,
    probed: Probed,
    keys: list[Tensor],
    distinct: list[Tensor],
    inverse: Tensor,
    forward: bool,
) -> list[Tensor]:
    """`f(keys)`, where plain autograd differentiates the keys, in `forward` or reverse mode."""

    def lifted(y: Tensor) -> Tensor:
        with torch.enable_grad():
            table = _table(y)
            leaves = [leaf_of(node) for node in nodes_below([table.grad_fn])]
            mixed = recording and any(w is not None and w is not source for w in leaves)
            taker = Derivatives(source, probed, others=int(mixed))
            tables = taker.ahead(table, 1, forward, open_ended=mixed)
            tables = list(probed.summable(tables)) if mixed else tables
        with torch.set_grad_enabled(mixed or not forward):
            return _from_table(lift(tables, inverse, x, None if forward else taker), y)

    x, recording = _columns(keys), torch.is_grad_enabled()
    source = nn.Parameter(_columns(distinct))  # `requires_grad_()` is forbidden under `vmap`.
    with torch.enable_grad():
        outputs = f(_from_columns(source, keys), 0)
    if any(map(is_batched, outputs)):
        raise NeedsAll("f reads a batched tensor while plain autograd differentiates its values")
    return [lifted(y) if y.requires_grad else lift([y], inverse) for y in outputs]


def _columns(keys: list[Tensor]) -> Tensor:
    """`[N, k]`, where a complex key takes two columns, since `f` need not be holomorphic."""
    with full_precision(keys[0].device):  # Autocast refuses the other half-precision type.
        return torch.cat([_table(key).T for key in keys]).T


def _from_columns(source: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = source.split([1 + x.is_complex() for x in like], 1)
    return [_from_table(part, x) for part, x in zip(parts, like, strict=True)]


def _table(y: Tensor) -> Tensor:
    """`[U, ...]` as a real `[U, m]`."""
    if y.numel() == 0:
        raise NeedsAll("an output of f is empty")
    real = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    return real.reshape(len(y), -1)


def _from_table(table: Tensor, like: Tensor) -> Tensor:
    shape = (len(table), *like.shape[1:])
    if like.is_complex():
        return torch.complex(*table.reshape(*shape, 2).unbind(-1)).to(like.dtype)
    return table.reshape(shape).to(like.dtype)
