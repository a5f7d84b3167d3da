"""torch's registry of containers, and its join of many leaves."""

from typing import Any

import torch
import torch.utils._pytree
from torch import Tensor

# What `torch.func` takes as a tree is defined by this module's registry, which is where libraries
# such as transformers put their containers. It is also the flattener that the compiler traces.
torch_pytree = torch.utils._pytree


def for_each_leaf(prefix: Any, structure: Any) -> list[Any] | None:
    """The entry of `prefix` above each leaf, as `vmap` reads `in_dims`. None if it does not fit."""
    return torch_pytree._broadcast_to_and_flatten(prefix, structure)


def flatten_and_join(tensors: list[Tensor]) -> Tensor:
    """`torch.cat([x.flatten() for x in tensors])`, at half the cost for small tensors.

    It makes no Python object for each view. Of a single tensor it returns a view, not a copy.
    """
    return torch._C._nn.flatten_dense_tensors(tensors)
