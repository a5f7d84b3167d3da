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


def window_of(window, sizes):
    if isinstance(window, torch.Tensor):
        return window
    weights = torch.ones((), dtype=torch.float64)
    for k in sizes:
        profile = {
            None: torch.ones(k, dtype=torch.float64),
            "hann": torch.hann_window(2 * k, dtype=torch.float64)[1::2],
            "gaussian": torch.signal.windows.gaussian(k, std=k / 8, dtype=torch.float64),
        }[window]
        weights = weights[..., None] * profile
    return weights


def fold(patches, shape, dim, step=1, *, dilation=1, padding=0, reduce="sum", window=None):
    sizes = tuple(patches.shape[len(shape) :])
    source = sources(shape, dim, sizes, step, dilation=dilation, padding=padding).flatten()
    lands = source == torch.arange(1, math.prod(shape) + 1)[:, None]

    def summed(values):
        return torch.where(lands, values.flatten(), 0).sum(1).view(shape)

    if reduce == "sum":
        return summed(patches)
    weights = window_of(window, sizes).expand(patches.shape)
    total = summed(weights)
    return torch.where(total == 0, 0, summed(patches * weights) / torch.where(total == 0, 1, total))


def patchwise(f, dim, size, step, *, padding_mode="constant", window=None):
    """`dim`, `size` and `step` are tuples."""

    def tiled(x):
        options = {"padding": "cover", "padding_mode": padding_mode}
        patches = unfold(x, dim, size, step, **options)
        dims, results = [d % x.ndim for d in dim], []
        grid = [patches.shape[d] for d in dims]
        patches = patches.movedim(dims, list(range(len(dims))))
        contents = list(range(-len(dims), 0))
        for at in itertools.product(*map(range, grid)):
            results.append(f(patches[at].movedim(contents, dims)).movedim(dim, contents))
        y = torch.stack(results).unflatten(0, grid)
        dims = [d % results[0].ndim for d in dim]
        y = y.movedim(list(range(len(dims))), dims)
        shape = list(y.shape[: -len(dims)])
        for d in dim:
            shape[d] = x.shape[d]
        return fold(y, shape, dim, step, padding="cover", reduce="mean", window=window)

    return tiled
