"""Which tensors a call of torch's API, or an operator, writes into."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from functx._torch.calls import tensors_in
from functx._torch.operators import (
    Operator,
    name_of,
    named_arguments,
    written_arguments,
    written_positions,
)

Finder = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # from the arguments of a call

_IN_PLACE = re.compile(
    r"(?!requires_grad_).*[^_]_|__setitem__"
    r"|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__"
)
NORMS = "batch_norm", "instance_norm", "native_batch_norm"
_STATISTICS = ["running_mean", "running_var"]


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call is about to write into, as a function mode sees it."""
    if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")):
        return tensors_in(first_argument(args, kwargs) if kwargs.get("inplace") else kwargs["out"])
    finder = finder_of(func)
    return [] if finder is None else tensors_in(finder(args, kwargs))


def written_by_operator(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Tensor]:
    """The same, as a dispatch mode sees it."""
    if not (names := _names_written_by(op)):
        return []
    named = named_arguments(op, args, kwargs)
    if "running_mean" in names and not named.get("training", True):
        return []
    return tensors_in([named[name] for name in names])


@lru_cache(maxsize=4096)
def finder_of(func: Any) -> Finder | None:
    """How to find what `func` writes, other than by `out=` and `inplace=`. None if nothing."""
    name = getattr(func, "__name__", "").split(".")[0]
    if name in NORMS:
        at = 3 if func is getattr(torch, name) else 1  # The kernels take weight and bias first.
        return lambda args, kwargs: _running_statistics(at, args, kwargs)
    if name in ("embedding", "embedding_bag"):
        return lambda args, kwargs: None if kwargs.get("max_norm") is None else args[1]
    if name == "fused_moving_avg_obs_fake_quant":
        return lambda args, _: args[3:7]
    written = written_positions(func)
    if written is None and _IN_PLACE.fullmatch(name):
        return first_argument
    if not written:
        return None
    return lambda args, kwargs: [args[at] if at < len(args) else kwargs.get(n) for at, n in written]


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It may come by name, as `nn.init` passes its `tensor`."""
    return args[0] if args else next(iter(tensors_in(kwargs)), None)


def _running_statistics(at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    updates = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats"))
    return [*args[at : at + 2], *map(kwargs.get, _STATISTICS)] if updates else None


@cache
def _names_written_by(op: Operator) -> list[str]:
    """The batch norm kernels write to their running statistics, and do not declare it."""
    updates = name_of(op).endswith(("_batch_norm", "batch_norm_update_stats"))
    return _STATISTICS if updates else written_arguments(op)
