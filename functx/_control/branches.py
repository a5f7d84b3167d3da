"""`cond`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functx._control.forms import select
from functx._control.gates import call_gated
from functx._control.masking import Mask
from functx._control.predicates import as_predicate, check_arguments, votes_on
from functx._core.agreement import require_all_present
from functx._core.eager import uncompiled
from functx._torch.control import has_values

_NAMES = "the result of true_fn", "the result of false_fn"


def cond(
    pred: Any,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    """An `if` under which the samples of a `vmap` stay together.

    Plain spelling: `true_fn(*operands) if pred else false_fn(*operands)`. Under `vmap` each branch
    runs once, if any sample takes it, and gives the others no NaN, no error and no derivative.

    Examples:
        >>> def f(x):
        ...     return cond(x > 0, torch.sqrt, torch.neg, (x,))
        >>> torch.vmap(torch.func.grad(f))(torch.tensor([-1.0, 4.0]))
        tensor([-1.0000,  0.2500])

    Args:
        pred: A boolean, or a tensor of one element.
        true_fn: Takes the operands and returns a tree. It may close over any tensors.
        false_fn: The same.
        operands: A tuple of arguments of any kind.

    Raises:
        TypeError: If a branch is not callable, or `operands` is no tuple or list.
        ValueError: If `pred` is not one element. Where both branches run, also if their results
            differ in structure, shape or dtype, or if one writes to a tensor that it did not make.
    """
    check_arguments({"true_fn": true_fn, "false_fn": false_fn}, "operands", operands)
    flag = as_predicate(pred, "pred")
    if isinstance(flag, bool):
        return true_fn(*operands) if flag else false_fn(*operands)
    if torch.compiler.is_dynamo_compiling():
        # After a graph break inside a loop the compiler leaves this whole frame, which then runs
        # as below. It must not resume in a branch that is not taken.
        for traced in [_traced]:
            result = traced(flag, true_fn, false_fn, operands)
        return result
    return uncompiled(_eager)(flag, true_fn, false_fn, operands)


def _eager(flag: Tensor, true_fn: Any, false_fn: Any, operands: Sequence[Any]) -> Any:
    if not has_values(flag):
        return _traced(flag, true_fn, false_fn, operands)
    true, false = votes_on(flag)
    if true is None or false is None:
        return false_fn(*operands) if true is None else true_fn(*operands)
    require_all_present()  # One that has left must not be a stand-in.
    if_true = Mask(flag, true).call(true_fn, operands)
    return select(flag, if_true, Mask(~flag, false).call(false_fn, operands), _NAMES)


def _traced(flag: Tensor, true_fn: Any, false_fn: Any, operands: Sequence[Any]) -> Any:
    if_true = call_gated(flag, true_fn, operands)
    return select(flag, if_true, call_gated(~flag, false_fn, operands), _NAMES)
