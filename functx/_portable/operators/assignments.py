"""Writing at tensors of indices, which `vmap` gets right only out of place.

Indexed dims that are not neighbours move to the front of the selection. A batch adds such a dim, or
is passed by them, and `index_put_` does not move the values' dims to match.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from functx._portable.rules import replaces, surrounds
from functx._torch.running import in_transform
from functx._torch.wrappers import is_batched


def _is_array(i: Any) -> bool:
    return isinstance(i, Sequence) or getattr(i, "ndim", 0) > 0


def _moves_dims(x: Tensor, index: Any, value: Any, *_: Any, **__: Any) -> bool:
    parts = index if isinstance(index, tuple | list) else (index,)
    arrays = [at for at, i in enumerate(parts) if _is_array(i)]
    if not arrays or isinstance(value, int | float | complex):
        return False
    ids = [i for i in parts if isinstance(i, Tensor) and i.dtype != torch.bool]
    apart = arrays[-1] - arrays[0] >= len(arrays)
    return apart or (len(ids) > 0 if is_compiling() else any(is_batched(i) for i in ids))


def _transformed(_: Sequence[Tensor]) -> bool:
    """`jacfwd` batches the tangent of a tensor that is not batched itself."""
    return in_transform()


@surrounds("index_put_", when=_transformed, only=_moves_dims)
def _index_put_(_: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(torch.ops.aten.index_put(input, *args, **kwargs))


@replaces(Tensor.__setitem__, when=_transformed, only=_moves_dims)
def _assign(x: Tensor, index: Any, value: Any) -> None:
    positions = torch.arange(x.numel(), device=x.device).view(x.shape)[index]
    value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    while value.ndim > positions.ndim and len(value) == 1:
        value = value[0]
    x.copy_(x.flatten().index_put((positions,), value).view(x.shape))
