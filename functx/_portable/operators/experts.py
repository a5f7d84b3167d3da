"""What a mixture of experts is made of: counting tokens, grouped products, and unsorting.

`grouped_mm` has no forward derivative, and `vmap` would run all three on each example in turn.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.modes import full_precision
from functx._portable.operators.reading import batched
from functx._portable.rules import largest, looks_inside, replaces
from functx._torch.running import in_forward_ad, in_transform


def _is_transformed(_: Sequence[Tensor]) -> bool:
    return in_transform() or in_forward_ad()


looks_inside(F.grouped_mm, when=_is_transformed)


def _fits(a: Tensor, b: Tensor, ends: Any = None, bias: Any = None, dtype: Any = None) -> bool:
    """Whether the kernel would take these, but for their alignment and precision."""
    if bias is not None or dtype not in (None, a.dtype) or {a.ndim, b.ndim} - {2, 3}:
        return False
    stacks = [len(x) for x in (a, b) if x.ndim == 3]
    if ends is None:
        return len(stacks) == 2
    return ends.ndim == 1 and stacks in ([], [len(ends)]) and a.shape[-1] == b.shape[-2]


@replaces("_grouped_mm", when=_is_transformed, only=_fits)
def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None = None, *_: Any) -> Tensor:
    """A matrix is cut into groups at `ends`. Padded to one length, they make an ordinary stack."""
    with full_precision(a.device):
        if ends is None:
            return torch.bmm(a, b)
        if a.ndim == 3:
            return _grouped_mm(b.mT, a.mT, ends).mT
        ends = ends.long()
        starts = F.pad(ends[:-1], (1, 0))
        if b.ndim == 2:
            return torch.bmm(_groups(a.mT, starts, ends).mT, _groups(b, starts, ends))
        products = torch.bmm(_groups(a, starts, ends), b)
    rows = torch.arange(len(a), device=a.device)
    group = (rows[:, None] >= ends).sum(1)
    places = group * products.shape[1] + rows - torch.cat([starts, ends[-1:]])[group]
    products = products.flatten(0, 1)
    return _padded(products)[places.clamp(max=len(products))]


def _groups(x: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """`[groups, longest, width]` from `[rows, width]`."""
    rows = starts[:, None] + torch.arange(largest(ends - starts, len(x)), device=x.device)
    return _padded(x)[torch.where(rows < ends[:, None], rows, len(x))]


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 1))


def _has_a_range(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> bool:
    return bins > 0 and -torch.inf < min < max < torch.inf


@replaces("histc", when=batched, only=_has_a_range)
def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = input.detach().flatten()
    inside = (x >= min) & (x <= max)
    low, high = (torch.full((), end, dtype=x.dtype, device=x.device) for end in (min, max))
    places = torch.where(inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return places.new_zeros(bins).scatter_add(0, places, inside.long()).to(x.dtype)
