"""How far one call in `f` moves an entry. A leap past a whole window shows in no value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._torch.calls import Calls, tensors_in
from functx._torch.constants import while_tracing
from functx._torch.tracing import calls_traced, steps_traced


def with_longest_leap(
    f: Callable[[Tensor], list[Tensor]], window: Tensor, extents: list[int]
) -> tuple[list[Tensor], int]:
    """`f(window)`, and its longest leap, in entries of the window even where `f` has pooled it."""
    leaps: list[tuple[int, int]] = []

    def note(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        leaps.extend(_leaps(func, args, kwargs, result, len(extents)))
        return result

    if torch.compiler.is_dynamo_compiling():  # It shows `F.pad` to no mode.
        start = steps_traced()
        ys = f(window)
        leaps = _traced_leaps(start, len(extents))
    else:
        with Calls(note):
            ys = f(window)
    return ys, max([0, *[leap * -(-max(extents) // size) for leap, size in leaps]])


@while_tracing
def _traced_leaps(start: int, dims: int) -> list[tuple[int, int]]:
    return [leap for call in calls_traced(start) for leap in _leaps(*call, dims)]


def _leaps(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, dims: int
) -> list[tuple[int, int]]:
    """Paddings, dilations and the bounds of an empty slice, each with the size of the operand."""
    name = getattr(func, "__name__", "").strip("_")
    if name.startswith("conv"):
        amounts = [*args[4:6], kwargs.get("padding"), kwargs.get("dilation")]
    elif name == "pad":
        amounts = [*args[1:2], kwargs.get("pad")]
    elif name == "getitem" and isinstance(result, Tensor) and 0 in result.shape:
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        amounts = [(x.start, x.stop) for x in index if isinstance(x, slice)]
    else:
        return []
    sizes = [1, *[n for x in tensors_in(args, kwargs)[:1] for n in x.shape[-dims:]]]
    flat = [n for x in amounts for n in (x if isinstance(x, tuple | list) else [x])]
    return [(abs(n), max(sizes)) for n in flat if isinstance(n, int)]
