"""Operators that copy elements to fixed positions, and their adjoints, which sum them back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functx._sparse.detection.graph import FIXED, positions
from functx._sparse.detection.step import Step, rule
from functx._torch.operators import name_of

_PADS = [f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)]


@rule("cat stack flip roll rot90 repeat tril triu diag_embed block_diag")
@rule("slice_scatter select_scatter diagonal_scatter")
@rule("slice_backward select_backward diagonal_backward")
@rule("im2col pixel_shuffle pixel_unshuffle channel_shuffle " + " ".join(_PADS))
def move(step: Step, *_: Any) -> Tensor:
    """The operator moves labels as it moves values, and what it fills with 0 is `FIXED`."""

    def relabel(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [relabel(item) for item in x]
        return step.labels(x).double() if isinstance(x, Tensor) else x  # Some take only floats.

    return step.op(*map(relabel, step.arguments.values())).long()


@rule("constant_pad_nd")
def pad(step: Step, x: Tensor, amounts: list[int], _: Any) -> Tensor:
    return step.op(step.labels(x), amounts, FIXED)


def sum_back(step: Step, x: Tensor, shape: Sequence[int], forward: Callable[..., Tensor]) -> Tensor:
    """The adjoint, applied to `x`, of a move that starts from a tensor of `shape`."""
    sources = forward(positions(shape).double() + 1).long()  # 0 is padding
    labels = step.graph.union_by(step.labels(x), sources, math.prod(shape) + 1)
    return labels[1:].view(tuple(shape))


def kernel_of(step: Step, suffix: str = "") -> Callable[..., Tensor]:
    """The forward operator of a step of either pass, or with `suffix` its backward one."""
    name = name_of(step.op).removeprefix("aten::").removesuffix("_backward")
    return getattr(torch.ops.aten, name + suffix).default


@rule(" ".join(f"{name}_backward" for name in _PADS))
def pad_backward(step: Step, grad: Tensor, x: Tensor, amounts: list[int]) -> Tensor:
    return sum_back(step, grad, x.shape, lambda x: kernel_of(step)(x, amounts))


@rule("unfold_backward")
def unfold_backward(step: Step, grad: Tensor, shape: list[int], *window: int) -> Tensor:
    return sum_back(step, grad, shape, lambda x: x.unfold(*window))


@rule("col2im")
def col2im(step: Step, patches: Tensor, _: list[int], *window: list[int]) -> Tensor:
    return sum_back(step, patches, step.shape, lambda x: torch.ops.aten.im2col(x, *window))
