"""Operators that treat each element alone."""

from typing import Any

import torch
from torch import Tensor

from functx._sparse.detection.graph import FIRST_LIVE, FIXED, VARYING
from functx._sparse.detection.step import Step, rule, value_of
from functx._torch.calls import tensors_in


@rule("_to_copy clone complex polar")
def pointwise(step: Step, *arguments: Any) -> Tensor:
    """Each element follows the matching element of every argument."""
    return step.graph.union(*map(step.labels, tensors_in(arguments) or arguments))


@rule("div hardshrink_backward softshrink_backward")
def scaled(step: Step, factor: Any, *others: Any) -> Tensor:
    """The result is proportional to the first argument, as an activation's backward is."""
    return pointwise(step, factor, *others) * step.may_be_nonzero(factor)


@rule("mul logical_and bitwise_and")
def product(step: Step, a: Any, b: Any) -> Tensor:
    return pointwise(step, a, b) * (step.may_be_nonzero(a) & step.may_be_nonzero(b))


@rule("add sub")
def add(step: Step, a: Any, b: Any, *_: Any) -> Tensor:
    """A fixed infinity, as in an attention mask, stays one whatever is added to it."""
    labels = pointwise(step, a, b)
    if not (labels == VARYING).any():
        return labels
    infinite = step.is_always(a, torch.isinf) | step.is_always(b, torch.isinf)
    return labels * (~infinite | (labels >= FIRST_LIVE))


@rule("where")
def where(step: Step, condition: Tensor, a: Any, b: Any) -> Tensor:
    test, first, second = (step.labels(x) for x in (condition, a, b))
    value, varies = value_of(condition).bool(), test != FIXED
    labels = step.graph.union(first * (varies | value), second * (varies | ~value))
    same = (labels == FIXED) & (value_of(a) == value_of(b))
    return step.graph.union(labels, test * ~same)


@rule("masked_fill")
def masked_fill(step: Step, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(step, mask, value, x)


@rule("copy fill")
def overwrite(step: Step, _: Tensor, source: Any, *__: Any) -> Tensor:
    return step.labels(source)


@rule("linspace")
def between(step: Step, start: Any, end: Any, *_: Any) -> Tensor:
    return pointwise(step, start, end)


@rule("zero zeros_like ones_like full_like new_zeros new_ones new_full")
@rule("_new_zeros_with_same_feature_meta scalar_tensor full arange")
@rule("functx::check")  # It returns true or raises.
def constant(*_: Any) -> Tensor:
    return torch.tensor(FIXED)
