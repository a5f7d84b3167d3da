"""Moving values by indices, which are worked out on the CPU and sent once to each device."""

import torch
from torch import Tensor

from functx._sparse.setting import Kept
from functx._torch.questions import is_eager


class Indices(Kept):
    """A few tensors of indices that are used together."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        """The tensors, on `device`."""
        return self._tensors if device.type == "cpu" else self._kept(str(device))

    def _make(self, key: str) -> tuple[Tensor, ...]:
        return tuple([x.to(key) for x in self._tensors])


def taken(x: Tensor, sources: Tensor) -> Tensor:
    """`x[..., sources]`."""
    if x.ndim == 1 and is_eager():  # Compiled, its `vmap(grad(...))` mixes the examples.
        return x.index_select(0, sources)
    return x.gather(-1, sources.expand(*x.shape[:-1], sources.shape[0]))


def summed(terms: Tensor, targets: Tensor, size: int) -> Tensor:
    """`[..., size]`, with each of `terms` added at its target."""
    zeros = terms.new_zeros(*terms.shape[:-1], size)
    return zeros.scatter_add(-1, targets.expand(terms.shape), terms)


def pairs(columns: Tensor, rows: Tensor, inner: int) -> tuple[Tensor, Tensor]:
    """The terms of a matrix product: all `i` and `j` with `columns[i] == rows[j]`.

    `columns` are of the left factor's entries and `rows` of the right one's, both below `inner`.
    """
    counts = rows.bincount(minlength=inner)
    partners = counts[columns]
    left = torch.repeat_interleave(partners)
    offsets = (counts.cumsum(0) - counts)[columns] - (partners.cumsum(0) - partners)
    return left, rows.argsort(stable=True)[offsets[left] + torch.arange(len(left))]
