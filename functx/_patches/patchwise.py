"""A function run tile by tile, with its results blended."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.checks import (
    TensorLike,
    as_tensor,
    check_callable,
    describe,
    is_inexact,
    named_after,
)
from functx._core.chunking import check_chunk_size, chunked
from functx._patches.geometry import Ints, axes_of, check_mode, entries, per_dim, resolve_dims
from functx._patches.tiling import Canvas, Tiles, boxes_of
from functx._patches.windows import check_window
from functx._portable import PortableKernels


def patchwise(
    f: Callable[[Tensor], Any],
    /,
    dim: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    padding_mode: str = "constant",
    window: TensorLike | str | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Callable[[TensorLike], Any]:
    """Make a function that runs `f` on overlapping tiles of its input and blends the results.

    That is `unfold(x, ..., padding="cover")`, then `f` on each tile, then
    `fold(..., padding="cover", reduce="mean", window=window)`. Unless it is being differentiated,
    it holds only `chunk_size` tiles at a time.

    Examples:
        >>> centred = patchwise(lambda tile: tile - tile.mean(), 0, 4, 2)
        >>> centred(torch.arange(6.0))
        tensor([-1.5000, -0.5000, -0.5000,  0.5000,  0.5000,  1.5000])

    Args:
        f: Takes one tile, which is `x` with the named dims cut to `size`. It returns a floating
            tensor, or a tree of them, that keeps the extents of those dims and may change the
            others. The tiles of a chunk go through `vmap`; `chunk_size=1` calls `f` directly.
        dim: One dim, or a tuple of different ones. It refers to the output of `f` as well.
        size: The extent of a tile: one int, or one per dim.
        step: The distance between tiles, at most `size`.
        padding_mode: How the last tiles are filled past the end of `x`, as in `unfold`.
        window: The weights of the blend, as in `fold`.
        chunk_size: How many tiles to run at a time. By default, all.
        progress: Whether to show a bar over the chunks.

    Raises:
        TypeError: If `f` returns anything but floating or complex tensors.
        ValueError: If `step` exceeds `size`, or `f` changes the extent of a tile.
    """
    check_callable(f, "patchwise")
    check_mode(padding_mode)
    chunk_size = check_chunk_size(chunk_size)
    count = len(entries(dim))
    sizes, steps = per_dim(size, count, "size"), per_dim(step, count, "step")
    if count == 0:
        raise ValueError(f"dim={dim} names no dim to tile; call f itself")
    if any(s > k for s, k in zip(steps, sizes, strict=True)):
        raise ValueError(
            f"step={step} leaves gaps between tiles of size={size}; use a smaller step"
        )
    check_window(window, sizes)

    def tiled(x: TensorLike, /) -> Any:
        x = as_tensor(x, "x")
        axes = axes_of(x.shape, dim, sizes, steps, 1, "cover", padding_mode)
        boxes = boxes_of(axes, chunk_size)
        tiles = Tiles(x, axes, padding_mode, boxes)
        canvases: list[Canvas] = []
        with chunked(len(boxes), 1, progress, "patchwise") as parts:
            for part in parts:
                leaves, skeleton = _on_tiles(f, tiles.chunk(part.start), direct=chunk_size == 1)
                if part.start == 0:
                    layout = skeleton, [y.shape[1:] for y in leaves]
                    for position, y in enumerate(leaves):
                        name = pytree.leaf_name("the output of f", skeleton, position)
                        dims = _kept_dims(y, dim, sizes, name)
                        canvases.append(Canvas(y, axes, dims, window, whole=len(boxes) == 1))
                elif layout != (skeleton, [y.shape[1:] for y in leaves]):
                    raise ValueError(
                        f"f must return the same tree and shapes for every tile, got {layout[1]} "
                        f"and then {[y.shape[1:] for y in leaves]}"
                    )
                for canvas, y in zip(canvases, leaves, strict=True):
                    canvas.add(y, boxes[part.start])
        return pytree.unflatten(skeleton, [canvas.finish() for canvas in canvases])

    return named_after(f, tiled)


def _on_tiles(f: Callable[[Tensor], Any], tiles: Tensor, direct: bool) -> pytree.Flat:
    """The outputs of `f`, each with a first dim over the tiles."""
    skeletons = []

    def on_tile(tile: Tensor) -> tuple[Tensor, ...]:
        result = f(tile)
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
        return pytree.Flat([y.unsqueeze(0) for y in on_tile(tiles[0])], skeletons[0])
    try:
        with PortableKernels():
            leaves = list(torch.vmap(on_tile, randomness="different")(tiles))
    except RuntimeError as error:
        if "vmap" not in str(error) and "running_mean" not in str(error):
            raise
        raise ValueError(
            "f cannot run on several tiles under vmap, as when it branches on a tile or runs "
            "BatchNorm in training mode; pass chunk_size=1 to call it on one tile at a time"
        ) from error
    return pytree.Flat(leaves, skeletons[0])


def _kept_dims(results: Tensor, dim: Ints, sizes: list[int], name: str) -> list[int]:
    """Where the tiled dims are in one output of `f`."""
    shape, given = tuple(results.shape[1:]), entries(dim)
    if all(-len(shape) <= d < len(shape) for d in given):
        dims = resolve_dims(dim, len(shape), of=name)
        if [shape[d] for d in dims] == sizes:
            return dims
    raise ValueError(
        f"f must keep a tile's extents {tuple(sizes)} along dim={dim}, but {name} has shape "
        f'{shape}; pad inside f, as a convolution does with padding="same"'
    )
