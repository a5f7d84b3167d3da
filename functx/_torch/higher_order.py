"""Where `torch.cond` and `torch.while_loop` can be caught.

Each hands its operator to the compiler, which takes seconds, limits what the functions may do, and
fails under `grad`. Where the compiler stands aside, a function mode meets the operator. Elsewhere
the code of the two functions is exchanged, as that of `Function.apply` is in `redirecting.py`.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from functx._torch.constants import only_inlined
from functx._torch.spellings import is_mode_on

cond_operator, while_loop_operator = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop

# functx's own, for each of the two functions and each of their operators
CONTROL_FLOW: dict[Any, Callable[..., Any]] = {}


def structure_of_carry(body_fn: Callable[..., Any]) -> Any:
    """That of `(carry, ())` in a call of `torch.while_loop`, or None if the compiler has traced it.

    Its operator gets the leaves of the carry, and a `body_fn` that takes those and returns a tree.
    """
    if not inspect.isfunction(body_fn):
        return None
    return inspect.getclosurevars(body_fn).nonlocals.get("in_spec")


def redirect_control_flow(mode: type | None) -> None:
    """Have both call functx's own in the threads that have a `mode` on, or with None, in none."""
    global _mode
    _mode = mode or _mode
    for func, stand_in in ((torch.cond, _cond), (torch.while_loop, _while_loop)):
        func.__code__ = (_ORIGINALS[func] if mode is None else stand_in).__code__


_mode: type = type(None)
_ORIGINALS = {f: FunctionType(f.__code__, f.__globals__) for f in (torch.cond, torch.while_loop)}


def _redirected(name: str, *args: Any) -> Any:
    func = getattr(torch, name)
    return (CONTROL_FLOW if is_mode_on(_mode) else _ORIGINALS)[func](*args)


# These run with the globals and the defaults of torch's functions.


@only_inlined
def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    from functx._torch.higher_order import _redirected

    return _redirected("cond", pred, true_fn, false_fn, operands)


@only_inlined
def _while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    from functx._torch.higher_order import _redirected

    return _redirected("while_loop", cond_fn, body_fn, carried_inputs)
