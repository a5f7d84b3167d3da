"""The backward kernels that CUDA has for a whole recurrent cell."""

from typing import Any

import torch
from torch import Tensor

from functx._sparse.detection.step import Step, rule


@rule("_thnn_fused_gru_cell_backward")
def gru_cell_backward(step: Step, grad: Tensor, saved: Tensor, *_: Any) -> list[Tensor]:
    """`[B, H]` reaches the same unit in each of three gates, from the input and from the state."""
    units = step.graph.union(step.labels(grad), step.graph.union_over(step.labels(saved)))
    gates = units.repeat(1, 3)
    bias = step.graph.union_over(gates, [0])[0]
    return [gates, gates, units, bias, bias]


@rule("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    step: Step, of_hidden: Tensor | None, of_cell: Tensor | None, *saved: Any
) -> list[Tensor]:
    """As for the GRU, but the cell's cotangent does not reach the last of four gates."""
    values = step.graph.union(*[step.graph.union_over(step.labels(x)) for x in saved])
    output_gate = step.graph.union(step.labels(of_hidden), values.expand(saved[0].shape))
    units = step.graph.union(output_gate, step.labels(of_cell))
    gates = torch.cat([units, units, units, output_gate], 1)
    return [gates, units, step.graph.union_over(gates, [0])[0]]
