"""A function run tile by tile, with its results blended."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.checks import TensorLike, as_tensor, check_callable, describe, named_after
from functx._core.chunking import check_chunk_size, chunked
from functx._core.dtypes import is_inexact
from functx._patches.canvas import Canvas
from functx._patches.geometry import Axis, Ints, as_list, axes_of, check_mode, per_dim
from functx._patches.resolution import Resolutions, Scale, tiled_dims
from functx._patches.seams import check_halos
from functx._patches.tiling import Box, Run, Windows, chunks_of, runs_along
from functx._patches.volumes import convolve_by_onednn, suits_onednn
from functx._patches.windows import check_window
from functx._portable import transformable
from functx._torch.calls import Calls


def patchwise(
    f: Callable[[Tensor], Any],
    /,
    dim: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    halo: Ints = 0,
    scale: Scale = 1,
    valid: bool = False,
    padding_mode: str = "constant",
    window: TensorLike | str | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
    check: bool = True,
) -> Callable[[TensorLike], Any]:
    """Make a function that runs `f` on tiles of its input and blends the results.

    That is `unfold(x, ..., padding="cover")`, then `f` on each tile, then
    `fold(..., padding="cover", reduce="mean", window=window)`. With a `halo` that covers the reach
    of a convolutional network, and `size`, `step` and `halo` multiples of its stride, it is `f(x)`.
    Unless it is being differentiated, it holds only `chunk_size` tiles at a time.

    Examples:
        >>> centred = patchwise(lambda tile: tile - tile.mean(), 0, 4, 2)
        >>> centred(torch.arange(6.0))
        tensor([-1.5000, -0.5000, -0.5000,  0.5000,  0.5000,  1.5000])
        >>> enlarge = torch.nn.ConvTranspose2d(3, 3, 4, stride=2, padding=1)
        >>> image = torch.randn(3, 50, 37)
        >>> tiled = patchwise(enlarge, (1, 2), 16, 16, halo=1, scale=2)
        >>> torch.allclose(tiled(image), enlarge(image), atol=1e-5)
        True

    Args:
        f: Takes one tile with its halo: `x` with the named dims cut to `size + 2 * halo`. It
            returns a floating tensor, or a tree of them, with those extents times `scale`, and may
            change the other dims. A chunk goes through `vmap`; `chunk_size=1` calls `f` directly.
        dim: One dim, or a tuple of different ones. It refers to the output of `f` as well.
        size: The extent of a tile. Like the next three, it is one value or one per dim.
        step: The distance between tiles, at most `size`.
        halo: Context on both sides of a tile, which `f` sees and which is cut from its result.
            With a halo no tile is padded, and the first and last of a dim may have other extents.
        scale: The output's resolution over the input's. A dict gives it by the key or position of
            an output, and is 1 for those that it leaves out.
        valid: Whether `f` drops the halo itself. The result is then `f` of `x` padded by `halo`.
        padding_mode: How `x` is padded, as in `unfold`: for `valid`, or to fill the last tiles
            where there is no halo.
        window: The weights of the blend, as in `fold`. A tensor has the shape of a tile without
            its halo, at the resolution of the input or of an output.
        chunk_size: How many tiles to run at a time. By default, all.
        progress: Whether to show a bar over the chunks.
        check: Whether to try on a few small windows that each `halo` above 0 covers `f`'s reach.

    Raises:
        TypeError: If `f` returns anything but floating or complex tensors.
        ValueError: If `step` exceeds `size`, a length does not scale to a whole number, `f`
            returns other extents or reaches beyond its halo, or the tiles would not fit in memory.
    """
    check_callable(f, "patchwise")
    check_mode(padding_mode)
    chunk_size = check_chunk_size(chunk_size)
    count = len(as_list(dim))
    sizes, steps = per_dim(size, count, "size"), per_dim(step, count, "step")
    halos = per_dim(halo, count, "halo", minimum=0)
    if count == 0:
        raise ValueError(f"dim={dim} names no dim to tile; call f itself")
    if any(s > k for s, k in zip(steps, sizes, strict=True)):
        raise ValueError(
            f"step={step} leaves gaps between tiles of size={size}; use a smaller step"
        )
    for name, flag in (("valid", valid), ("check", check)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {describe(flag)}")
    resolutions = Resolutions(scale, sizes, steps, halos, valid)
    scaled = [[r.of(k) for r, k in zip(along, sizes, strict=True)] for along in resolutions.all]
    check_window(window, sizes, *scaled)
    padded = not (valid or any(halos))
    usual = math.prod([k + 2 * h for k, h in zip(sizes, halos, strict=True)])

    def runs_of(d: int, axis: Axis) -> list[Run]:
        if padded:
            return [Run(0, axis.size, axis.patches, 0)]
        vanishing = [(along[d].unit - 1) // along[d].scaled for along in resolutions.all]
        return runs_along(axis, halos[d], valid, max([halos[d] * (1 if valid else 2), *vanishing]))

    def tiled(x: TensorLike, /) -> Any:
        x = as_tensor(x, "x")
        axes = axes_of(x.shape, dim, sizes, steps, 1, "cover", padding_mode)
        runs = [runs_of(d, axis) for d, axis in enumerate(axes)]
        blocks: list[Box] = list(itertools.product(*runs))
        chunks = [chunks_of(block, axes, chunk_size, usual) for block in blocks]
        order = [(block, at) for block, boxes in enumerate(chunks) for at in range(len(boxes))]
        if not padded and len(order) > 2:  # The last window decides the extents of the result.
            order = [order[0], order[-1], *order[1:-1]]
        windows = Windows(x, axes, padding_mode, blocks, chunks)
        canvases: list[Canvas] = []
        forms: list[Any] = []

        def run_and_blend(block: int, chunk: int) -> None:
            box = chunks[block][chunk]
            leaves, skeleton = _on_windows(f, windows.read(block, chunk), chunk_size == 1)
            extents, form = [run.extent for run in box], []
            for at, along in enumerate(resolutions.of_outputs(skeleton)):
                y = leaves[at]
                dims = tiled_dims(y.shape[1:], dim, extents, along, skeleton, at)
                form.append(tuple([-1 if d in dims else n for d, n in enumerate(y.shape[1:])]))
                if not forms:
                    canvases.append(Canvas(y, axes, dims, along, window, padded, len(order)))
            if not forms:
                forms.extend([skeleton, form])
            elif forms != [skeleton, form]:
                raise ValueError(
                    f"f must return the same tree and shapes for every tile, got {forms[1]} "
                    f"and then {form}, where -1 is a tiled dim"
                )
            for canvas, y in zip(canvases, leaves, strict=True):
                canvas.add(y, box, block, chunk)

        def on_one(window: Tensor) -> list[Tensor]:
            try:
                return [y[0] for y in _on_windows(f, window[None], chunk_size == 1).leaves]
            except RuntimeError as error:
                error.add_note("patchwise was trying the halo on a window; check=False does not")
                raise

        passed = None
        with chunked(len(order), 1, progress, "patchwise") as parts:
            for part in parts:
                run_and_blend(*order[part.start])
                if part.start == 0 and check:  # The outputs are now known to be in order.
                    passed = check_halos(on_one, x, axes, runs, halos, valid, canvases)
        first, *others = [canvas.finish(blocks) for canvas in canvases]
        return pytree.unflatten(forms[0], [first if passed is None else passed(first), *others])

    return named_after(f, tiled)


def _on_windows(f: Callable[[Tensor], Any], windows: Tensor, direct: bool) -> pytree.Flat:
    """The outputs of `f`, each with a first dim over the windows."""
    skeletons = []

    def on_window(window: Tensor) -> tuple[Tensor, ...]:
        result = f(window)
        leaves, skeleton = pytree.flatten(result)
        for y in leaves or [result]:
            if not (isinstance(y, Tensor) and is_inexact(y.dtype)):
                raise TypeError(
                    f"f must return floating tensors to be blended, got {describe(y)}; "
                    "return scores or .float(), and convert the blended result"
                )
        skeletons.append(skeleton)
        return tuple(leaves)

    if direct:
        return pytree.Flat([y.unsqueeze(0) for y in on_window(windows[0])], skeletons[0])
    if suits_onednn(windows):
        with Calls(convolve_by_onednn):
            return _on_windows(transformable(f), windows, direct=True)
    try:
        leaves = list(torch.vmap(transformable(on_window), randomness="different")(windows))
    except (RuntimeError, ValueError) as error:
        error.add_note("patchwise ran f under vmap; chunk_size=1 calls it directly on each tile")
        raise
    return pytree.Flat(leaves, skeletons[0])
