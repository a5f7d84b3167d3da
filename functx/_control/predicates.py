"""A predicate, and the samples for which it holds."""

from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core.checks import as_tensor, describe
from functx._torch.calls import unseen
from functx._torch.running import in_transform, outside_transforms
from functx._torch.wrappers import batch_levels, whole_batch


def as_predicate(value: Any, name: str) -> Tensor | bool:
    """`value` as a boolean: a tensor without dims, unless it is Python's or NumPy's."""
    if isinstance(value, Number | torch.SymBool):
        return bool(value)
    if not (isinstance(value, Tensor) or hasattr(value, "__array__")):
        raise TypeError(f"{name} must be a boolean or a tensor of one, got {describe(value)}")
    flag = as_tensor(value, name)
    if (shape := flag.shape).numel() != 1:
        raise ValueError(
            f"{name} must have one element, got shape {tuple(shape)}; reduce it with .any() or "
            ".all(), or use vmap to decide for each entry"
        )
    flag = flag.reshape(()) if shape else flag
    return flag if flag.dtype == torch.bool else flag != 0


class Votes(NamedTuple):
    """For each outcome a sample that has it, as its position in the `vmap` at each level."""

    true: dict[int, int] | None
    false: dict[int, int] | None


def levels_of(flag: Tensor | bool) -> list[int]:
    """Those of the `vmap`s that batch `flag`, outermost first."""
    return sorted(batch_levels(flag)) if isinstance(flag, Tensor) and in_transform() else []


def votes_on(flag: Tensor | bool) -> Votes:
    """How `flag` comes out, at the cost of one sync."""
    if isinstance(flag, bool) or not (levels := levels_of(flag)):
        return Votes({}, None) if flag else Votes(None, {})
    flags = whole_batch(flag)
    with unseen(), outside_transforms():
        shape, outcomes = flags.shape, flags.flatten().cpu()
        if len(outcomes) == 0:
            return Votes(None, None)
        # Unlike `item`, `tolist` is no read of an index to the detection of a sparsity pattern.
        found: list[Any] = [x.tolist() for x in (*outcomes.max(0), *outcomes.min(0))]
    some, true, every, false = found

    def positions(at: int) -> dict[int, int]:
        own = {}
        for level, size in zip(levels[::-1], shape[::-1], strict=True):
            at, own[level] = divmod(at, size)
        return own

    return Votes(positions(true) if some else None, None if every else positions(false))


def check_arguments(functions: dict[str, Any], name: str, arguments: Any) -> None:
    """Refuse anything but `functions`, by their names, and a tuple or list of `arguments`."""
    for own, f in functions.items():
        if not callable(f):
            raise TypeError(f"{own} must be a function, got {describe(f)}; write lambda: ...")
    if not isinstance(arguments, tuple | list):
        raise TypeError(f"{name} must be a tuple, got {describe(arguments)}; for one, write (x,)")
