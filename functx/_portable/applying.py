"""Running one call of torch's API by its rule, if it has one."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from functx._portable.autocasting import as_autocast, is_cast
from functx._portable.custom_functions import apply_custom_function, refuse_dropped_jvp
from functx._portable.custom_operators import call_operator
from functx._portable.followers import FOLLOWERS
from functx._portable.numbers import moves_a_number, places_of_numbers, run_with_moving_number
from functx._portable.rules import BODIES, RULES, SPARSE_RULES, Rule
from functx._torch.autocast import is_any_autocast
from functx._torch.calls import tensors_in
from functx._torch.functions import apply_function
from functx._torch.operators import OPERATOR_TYPES
from functx._torch.running import in_transform
from functx._torch.signatures import bind

_OPTIONS = {int, float, bool, str, type(None), torch.dtype, torch.device}
_RANKS: dict[Any, int] = {torch.channels_last: 4, torch.channels_last_3d: 5}


def apply_rules(
    mode: TorchFunctionMode, mend: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`func(*args, **kwargs)`, which `mode` is handling. `mend` is `transformable`."""
    if is_dynamo_compiling():
        refuse_dropped_jvp()
        if getattr(func, "__name__", None) == "unflatten":
            func = torch.unflatten  # It cannot trace the method under a mode.
    elif moves_a_number(func, args, kwargs):
        return run_with_moving_number(mode, func, args, kwargs)
    if (rank := _RANKS.get(kwargs.get("memory_format"))) is not None and in_transform():
        # `vmap` refuses this memory format, which any of torch's casts and copies may be asked for.
        others = {name: x for name, x in kwargs.items() if name != "memory_format"}
        y = apply_rules(mode, mend, func, args, others)
        if isinstance(y, Tensor) and y.ndim == rank:
            return y.movedim(1, -1).contiguous().movedim(-1, 1)
        return func(*args, **kwargs)
    if is_any_autocast() and in_transform():
        args, kwargs = as_autocast(func, args, kwargs)
    is_sparse = func in SPARSE_RULES and not _are_dense(args, kwargs)
    if (is_sparse or func in RULES) and kwargs.get("out") is None:  # `out=` has no derivative.
        rule: Rule | None = SPARSE_RULES[func] if is_sparse else RULES[func]
        tensors = _tensors_in(args, kwargs)
        while rule is not None:
            if rule.when(tensors) and (is_sparse or _are_dense(args, kwargs)):
                ordered, named = bind(rule.signature, args, kwargs)
                if rule.only is None or rule.only(*ordered, **named):
                    return rule.run(func, *ordered, **named)
            rule = rule.otherwise
    if func is Tensor.norm:  # The compiler cannot look up a method written in Python.
        func = torch.norm
    if func in BODIES:
        body, when = BODIES[func]
        if when(_tensors_in(args, kwargs)):
            with mode:
                return body(*args, **kwargs)
    if func is apply_function:
        return apply_custom_function(mend, func, *args, **kwargs)
    if type(func) in OPERATOR_TYPES:
        return call_operator(mend, func, args, kwargs)
    return func(*args, **kwargs)


def is_ordinary(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """True if no rule or follower starts at this uncompiled call, and no keyword makes it write.

    It runs for every call, and spares most of them five Python frames.
    """
    always, sparse, cast, places = _interest_in(func)
    if always:
        return func is Tensor.__getitem__ and not tensors_in(args[1])
    for x in kwargs.values():
        if type(x) not in _OPTIONS:
            return False
    if kwargs.get("inplace"):
        return False
    if sparse:
        for x in args:
            if isinstance(x, Tensor) and x.layout is not torch.strided:
                return False
    for place in places:
        if place < len(args) and isinstance(args[place], Tensor):
            return False
    return not (cast and is_any_autocast())


@lru_cache(maxsize=4096)
def _interest_in(func: Any) -> tuple[bool, bool, bool, list[int]]:
    """Whether rules apply always, to sparse tensors, or under autocast; and where numbers go."""
    tables = (RULES, BODIES, FOLLOWERS, (Tensor.norm, apply_function))
    always = type(func) in OPERATOR_TYPES or any(func in table for table in tables)
    places = [place for place in places_of_numbers(func) if isinstance(place, int)]
    return always, func in SPARSE_RULES, is_cast(func), places


def _tensors_in(args: tuple[Any, ...], kwargs: Any) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _are_dense(args: tuple[Any, ...], kwargs: Any) -> bool:
    for x in (*args, *kwargs.values()) if kwargs else args:  # A generator takes twice as long.
        if isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested):
            return False
    return True
