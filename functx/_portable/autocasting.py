"""Autocast under `vmap`, which takes an operator apart before autocast has seen it.

A convolution would then stay in float32, and a bias would widen a product. So the arguments are
cast beforehand.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from functx._core.modes import is_autocast
from functx._torch.autocast import is_cast_on_cpu
from functx._torch.calls import tensors_in
from functx._torch.spellings import spellings

_PRODUCTS = ["addbmm", "addmm", "baddbmm", "conv_tbc", "linalg_vecdot", "linear"]
_PRODUCTS += [f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)]
_NARROWED = {func: name for name in _PRODUCTS for func in spellings(name)}
# These come out right by themselves. The CPU runs all others that it covers in float32.
_LEFT = {"_convolution", "bmm", "cat", "matmul", "mkldnn_rnn_layer", "mm", "prelu", "stack"}
_LEFT |= {"_native_multi_head_attention", "scaled_dot_product_attention"}


def is_cast(func: Any) -> bool:
    """Whether autocast has a rule for `func` that `vmap` may lose."""
    name = _name_of(func)
    is_widened = name == "cross_entropy" or (name not in _LEFT and is_cast_on_cpu(name))
    return func in _NARROWED or is_widened


def _name_of(func: Any) -> str:
    """The compiler cannot take the name of every function."""
    return "" if is_dynamo_compiling() else getattr(func, "__name__", "").split(".")[0]


def as_autocast(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments of a call, in the types that autocast gives them."""
    if "out" in kwargs or not is_cast(func):
        return args, kwargs

    def cast(x: Any) -> Any:
        is_narrow = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        if not (is_narrow and is_autocast(x.device)):
            return x
        if func in _NARROWED:
            return x.to(torch.get_autocast_dtype(x.device.type))
        if _name_of(func) == "index_copy":
            return x.to(reduce(torch.promote_types, [y.dtype for y in tensors_in(args, kwargs)]))
        return x.float() if x.is_cpu else x

    return tuple([cast(x) for x in args]), {key: cast(x) for key, x in kwargs.items()}
