"""Rows of a Jacobian: vjps with unit vectors, one set of which serves a whole batch.

Under `vmap`, `jacrev` gives every example unit vectors of its own. With shared ones the backward
pass runs once for the batch, until it meets a value that differs between examples.
"""

import re
from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from functx._core.products import Chunking, stacked_products, unit_vectors
from functx._masked.positions import take
from functx._torch.graph import nodes_below
from functx._torch.products import pull_back
from functx._torch.wrappers import batch_levels

# Backward steps that take a shared cotangent. Others may write an example's values into it.
_SHARING = re.compile(
    r"AccumulateGrad|(Add|Sub|Mul|Div|Neg|Pow|Sum|Mean|Mm|Addmm|Bmm|Mv|Convolution|Clone|ToCopy"
    r"|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Expand|T|Transpose|Permute|Select|Slice"
    r"|Gather|Cat|Stack|Relu|LeakyRelu|Gelu|Silu|Softplus|Tanh|Sigmoid|Exp|Sin|Cos)Backward\d"
)


def stacked_rows(
    outputs: list[Tensor],
    tracked_outputs: list[Tensor],
    tracked_inputs: list[Tensor],
    columns: Sequence[Tensor | None],
    chunking: Chunking,
) -> list[Tensor]:
    """For each input, its `columns` of the gradient of each entry of `outputs`, stacked.

    The tracked tensors are the two ends of the graph, as they were inside `vjp`.
    """

    def row(cotangents: list[Tensor]) -> list[Tensor]:
        gradients = pull_back(tracked_outputs, tracked_inputs, cotangents)
        return [take(*pair) for pair in zip(gradients, columns, strict=True)]

    limit_sharing(outputs, [y.grad_fn for y in tracked_outputs])
    seeds, count = unit_vectors(outputs, [None] * len(outputs), shared=True)
    return stacked_products(row, seeds, count, chunking, vectorize=chunking.size != 1)


def limit_sharing(outputs: Sequence[Tensor], roots: Sequence[Node | None]) -> None:
    """Have each example's cotangent copied out before the first step that may not share one."""
    batched = [y for y in outputs if batch_levels(y)]
    levels = {level for y in batched for level in batch_levels(y)}

    def of_each_example(cotangent: Tensor | None) -> Tensor | None:
        if cotangent is None or levels <= batch_levels(cotangent):
            return cotangent
        zero = sum([y.new_zeros((), device=cotangent.device) for y in batched])
        return cotangent - zero.to(cotangent.dtype)  # type: ignore[union-attr]

    for node in nodes_below(roots if batched else [], through=_shares):
        if not _shares(node):
            node.register_prehook(lambda cotangents: tuple(map(of_each_example, cotangents)))


def _shares(node: Node) -> bool:
    return _SHARING.fullmatch(type(node).__name__) is not None
