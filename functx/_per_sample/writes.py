"""Which tensors a call of torch's API writes into."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from functx._torch.calls import tensors_in
from functx._torch.operators import written_positions

Finder = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # from the arguments of a call

_IN_PLACE = re.compile(
    r"(?!requires_grad_).*[^_]_|__setitem__"
    r"|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__"
)
NORMS = "batch_norm", "instance_norm", "native_batch_norm"


@lru_cache(maxsize=4096)
def finder_of(func: Any) -> Finder | None:
    """How to find what `func` writes, other than by `out=` and `inplace=`. None if it never does.

    Of one of `NORMS`, that is the running mean.
    """
    name = getattr(func, "__name__", "").split(".")[0]
    if name in NORMS:
        at = 3 if func is getattr(torch, name) else 1  # The kernels take weight and bias first.
        return lambda args, kwargs: _running_mean(at, args, kwargs)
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


def _running_mean(at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    updates = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats"))
    return (args[at] if len(args) > at else kwargs.get("running_mean")) if updates else None
