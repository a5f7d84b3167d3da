"""The plain spellings: Python loops over patches and elements."""

import itertools
import math

import numpy as np
import torch
from hypothesis import strategies as st

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def margins(n, span, step, padding):
    if padding == "same":
        total = max((math.ceil(n / step) - 1) * step + span - n, 0)
        return total // 2, total - total // 2
    if padding == "cover":
        return 0, next(p for p in itertools.count() if n + p >= span and (n + p - span) % step == 0)
    return (padding, padding) if isinstance(padding, int) else padding


def unfold(x, dim, size, step=1, *, dilation=1, padding=0, padding_mode="constant"):
    if isinstance(dim, int):
        dim, padding = (dim,), (padding,)
    dims = [d % x.ndim for d in dim]
    each = [
        v if isinstance(v, tuple) else (v,) * len(dims) for v in (size, step, dilation, padding)
    ]
    for d, k, s, gap, entry in zip(dims, *each, strict=True):
        span = (k - 1) * gap + 1
        before, after = margins(x.shape[d], span, s, entry)
        rows = list(x.unbind(d))
        if padding_mode == "constant":
            zero = torch.zeros_like(rows[0])
            rows = [zero] * before + rows + [zero] * after
        else:
            order = np.pad(range(len(rows)), (before, after), NUMPY_MODES[padding_mode])
            rows = [rows[i] for i in order]
        starts = range(0, len(rows) - span + 1, s)
        x = torch.stack([torch.stack(rows[i : i + span : gap], -1) for i in starts], d)
    return x


def sources(shape, *args, **kwargs):
    """For each element of each patch, its flat position in `x` plus one; 0 is padding."""
    return unfold(torch.arange(1, math.prod(shape) + 1).view(shape), *args, **kwargs)


def patch_counts(shape, *args, **kwargs):
    used = sources(shape, *args, **kwargs).flatten()
    return torch.bincount(used, minlength=math.prod(shape) + 1)[1:].view(shape)


def scale_grad(x, scale):
    return x.detach() + scale.detach() * (x - x.detach())


def normalized_unfold(x, *args, **kwargs):
    counts = patch_counts(x.shape, *args, **kwargs)
    return unfold(scale_grad(x, 1 / counts.clamp(min=1).double()), *args, **kwargs)


@st.composite
def geometries(draw):
    """A shape, and keyword arguments of `unfold` that fit it."""
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)))
    dims = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, min(len(shape), 3)))]
    entries = []
    for d in dims:
        size, step, dilation = (draw(st.integers(1, top)) for top in (4, 3, 2))
        amounts = st.integers(0, 3)
        padding = draw(amounts | st.tuples(amounts, amounts) | st.sampled_from(["same", "cover"]))
        span = (size - 1) * dilation + 1
        if shape[d] + sum(margins(shape[d], span, step, padding)) < span:
            padding = "cover"
        entries.append((d - len(shape) * draw(st.booleans()), size, step, dilation, padding))
    names = ("dim", "size", "step", "dilation", "padding")
    return shape, dict(zip(names, zip(*entries, strict=True), strict=True))
