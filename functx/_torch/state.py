"""Where state lives: a module's own tables of tensors, and the memory under a tensor."""

from typing import Any

import torch
from torch import Tensor, nn


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that `functional_call` swaps parameters in. `setattr` takes only a `Parameter`."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The same for buffers, with those that are None."""
    return module._buffers


def storage_id(x: Tensor) -> int | None:
    """A number that `x` shares with its aliases while any of them lives, under any wrappers.

    `data_ptr` is the same for all empty tensors, and raises for those that have no storage.
    """
    x = torch.func.debug_unwrap(x)
    return x.untyped_storage()._cdata if torch._C._has_storage(x) else None


def is_view(x: Tensor) -> bool:
    """Whether autograd takes `x` for a view, so that a write to it changes its base's graph."""
    return x._is_view()


def is_packing() -> bool:
    """Whether hooks take the tensors that are saved for backward, as under checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def written_positions(func: Any) -> list[tuple[int, str]] | None:
    """The place and name of each argument that an operator of `torch.ops` writes into.

    None for any other function, which has no schema to ask.
    """
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, func.overloads()[0])
    if not isinstance(func, torch._ops.OpOverload):
        return None
    arguments = enumerate(func._schema.arguments)
    return [(at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write]
