"""A reverse pass that functx takes for itself, in the middle of the user's call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd.graph import Node


def at_new_level(f: Callable[[Tensor, int], Any], x: Tensor) -> Any:
    """`f(x, level)`, where `x` requires grad at a `level` inside all the running transforms.

    `vjp` opens such a level too, but refuses saved-tensor hooks, which forward mode allows.
    """
    with eager_transforms.grad_increment_nesting() as level, torch.enable_grad():
        wrapped = eager_transforms._wrap_all_tensors(x, level)
        result = f(eager_transforms._create_differentiable(wrapped, level), level)
        return eager_transforms._undo_create_differentiable(result, level)


def cotangent_dtypes(node: Node) -> list[torch.dtype]:
    """The types in which a backward pass enters `node`. No tensor shows those inside a function."""
    return [metadata.dtype for metadata in node._input_metadata]


def refuses_backward(node: Node) -> bool:
    """Whether `node` is what `once_differentiable` leaves behind, which `autograd.grad` skips."""
    return node.name() == "torch::autograd::Error"
