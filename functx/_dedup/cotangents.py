"""Whether the backward pass of `f` may be given sums of cotangents, and zeros.

The cotangents of a slice's duplicates are summed before they pass through `f`. That is right if the
pass is linear and treats each slice alone, as torch's own steps do. A hook or a custom Function may
do anything, so it is tried.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from functx._core.dtypes import accumulation_dtype
from functx._core.modes import full_precision
from functx._core.rounding import differing
from functx._dedup.comparing import any_set
from functx._dedup.watching import NeedsAll
from functx._torch.graph import RAISING, is_custom, leaf_of, operation_of
from functx._torch.questions import anywhere, is_plain
from functx._torch.subgraph import Edge, Subgraph, at_level, made_since, recorded_layers
from functx._torch.wrappers import batch_levels

_SCALE = 2.0**30  # A power of two changes no rounding.
_NOISE = 2.0**-20
_BIASES = {("Add", 0), ("Add", 1), ("Addmm", 0), ("Convolution", 2), ("NativeLayerNorm", 2)}


def has_own_rules(outputs: list[Tensor], start: int, compiled: bool = True) -> bool:
    """Whether a custom Function, or `compiled` code, has made a node since `start`."""
    others = RAISING if compiled else (*RAISING, "CompiledFunctionBackward")
    return any(
        is_custom(node) and node.name() not in others
        for views in recorded_layers(outputs).values()
        for node in Subgraph(views.values(), made_since(start)).nodes
    )


def zero_factors(outputs: list[Tensor], start: int) -> set[Edge]:
    """The differentiated leaves that are all zeros, other than biases, which hide nothing."""
    found: set[Edge] = set()
    for level, views in recorded_layers(outputs).items():
        leaves = {
            edge: x
            for node, edges in Subgraph(views.values(), made_since(start)).border.items()
            for at, edge in edges.items()
            if (operation_of(node), at) not in _BIASES and is_plain(x := leaf_of(edge[0]))
        }
        with at_level(level):
            flat = {edge: x.detach().flatten() for edge, x in leaves.items()}  # type: ignore[union-attr]
            ends = [x[:: max(len(x) - 1, 1)] for x in flat.values()]
            if any_set([~x.any() for x in ends]):  # A glance is enough for a trained model.
                found |= {edge for edge, x in flat.items() if anywhere(~x.any())}
    return found


def require_linear(
    outputs: list[Tensor], fewer: list[Tensor], start: int, eps: float, only: set[Edge] | None
) -> None:
    """Raise `NeedsAll` unless the backward pass from `outputs` is linear.

    Args:
        outputs: Those of `f` on slices of which the last two are equal.
        fewer: Those without the last slice, if `f` can be repeated.
        start: The `nodes_so_far` before both runs.
        eps: That of the narrowest type in `f`.
        only: The weights whose gradients to compare, if not all.
    """
    cotangents = [_uneven(y) for y in outputs]
    summed = [torch.cat([g[:-2], g[-2:].sum(0, keepdim=True)]) for g in cotangents]
    whole, reduced = _product(outputs, cotangents), _product(fewer, summed)
    for level, views in recorded_layers([*whole, *reduced]).items():
        with at_level(level):
            if any_set(
                _departures(
                    *views.values(), pulled=partial(_pulled, start=start, only=only), eps=eps
                )
            ):
                raise NeedsAll(
                    "f's backward pass mixes them, or has a rule or a hook that is not linear"
                )


def _departures(
    loss: Tensor,
    *reduced: Tensor,
    pulled: Callable[[Tensor, float], dict[Edge, Tensor]],
    eps: float,
) -> list[Tensor]:
    """Where the gradient of `loss` changes with the loss scale, or is not that of `reduced`."""
    wanted = {edge: x for edge, x in pulled(loss, 1 / _SCALE).items() if x.numel()}
    if not wanted:
        return []
    # A gradient that is truly zero is left with the rounding errors of the others.
    sizes = [x.abs().nan_to_num(0, 0).max().to(loss.device) for x in wanted.values()]
    largest, flags = torch.stack(sizes).max(), []
    trials = [(pulled(loss, -_SCALE), _NOISE)]
    trials += [(pulled(y, 1.0), max(4 * eps, _NOISE)) for y in reduced]
    for got, noise in trials:
        for edge in wanted.keys() & got.keys():  # A leaf that `f` makes is another in each run.
            x = wanted[edge]
            flags.append(differing(got[edge], x, eps, noise * largest.to(x.device))[0])
    # Cleaning up a sum that holds one NaN would drop its other terms too.
    poisoned = pulled(loss, math.nan)
    return flags + [
        poisoned[edge].isfinite() & (wanted[edge] != 0) for edge in wanted.keys() & poisoned.keys()
    ]


def require_no_nan_from_zeros(
    outputs: list[Tensor], start: int, merged: set[int], own: int | None
) -> None:
    """An example of the `merged` vmaps sends zeros through the slices that only the others have.

    That matters where it has a gradient of its own. The keys', at the level `own`, is a table.
    """
    batched = any(merged & batch_levels(y) for y in outputs)
    levels = {at for at in recorded_layers(outputs) if at != own and (batched or at > min(merged))}
    loss = _product(outputs, [torch.zeros_like(_real(y)) for y in outputs]) if levels else []
    for level, views in recorded_layers(loss).items():
        with at_level(level):
            found = _pulled(views[0], 1.0, start) if level in levels else {}
            if any_set([x.isnan() for x in found.values()]):
                raise NeedsAll("one example's infinite derivative would give the others NaN")


def _product(outputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
    """The scalar whose gradient is their vjp, if there are any."""
    terms = [(_real(y) * g).sum() for y, g in zip(outputs, cotangents, strict=False)]
    return [sum([term.to(terms[0].device) for term in terms[1:]], terms[0])] if terms else []


def _pulled(
    loss: Tensor, scale: float, start: int, only: set[Edge] | None = None
) -> dict[Edge, Tensor]:
    """The gradient of `loss` in all that `f` read, from a pass with a loss scale."""
    graph = Subgraph([loss], made_since(start))
    graph.exits = {edge: None for edge in graph.exits if only is None or edge in only}
    try:
        with full_precision(loss.device):
            found = graph.pull_back([loss], [torch.full_like(loss, scale)])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It is the user's if they too take a backward pass, and only then.
        raise NeedsAll(f"a backward pass cannot be taken ahead, as it raises {error!r}") from None
    # Under a transform, torch 2.16 fails on `to_dense` of a tensor that is dense already.
    dense = {edge: x if x.layout == torch.strided else x.to_dense() for edge, x in found.items()}
    dense = {edge: x.to(accumulation_dtype(x.dtype)) for edge, x in dense.items()}
    return dense if math.isnan(scale) else {edge: x / scale for edge, x in dense.items()}


def _real(y: Tensor) -> Tensor:
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y


def _uneven(y: Tensor) -> Tensor:
    """A cotangent without a pattern, of eighths, so that even bfloat16 holds a sum of two."""
    shape = _real(y).shape
    angles = torch.arange(shape.numel(), dtype=torch.float32, device=y.device).square() * 2.39996
    return ((angles.cos() * 8).floor() + 0.5).view(shape) / 4
