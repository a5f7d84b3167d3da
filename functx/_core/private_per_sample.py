"""The private API that per-sample Jacobians need, tested in `test_private_per_sample.py`."""

from typing import Any

import torch
from torch.autograd.graph import Node

# Stock modules call these kernels, so they are what a `TorchFunctionMode` gets to replace.
# `TransformerEncoder` reads its padding mask's values with the first, which `vmap` cannot do.
is_left_aligned = torch._nested_tensor_from_mask_left_aligned
weight_norm = torch._weight_norm
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence


def saved(node: Node, name: str) -> Any:
    """The argument `name` of the operation that `node` differentiates.

    The graph is the only complete record of what was done with a parameter, and these attributes
    are the only way to read it.
    """
    return getattr(node, f"_saved_{name}")


def saved_dim(dim: int, ndim: int) -> int:
    """A dim that `saved` returned, as a position. Negative ones come back as unsigned numbers."""
    return (dim - 2**64 if dim >= 2**63 else dim) % ndim


def result_shape(node: Node) -> tuple[int, ...]:
    """The shape of the first result of the operation that `node` differentiates."""
    return tuple(node._input_metadata[0].shape)
