"""What a rule is, when it applies, and the table of all rules.

A rule spells one of torch's operators in others, whose derivatives are right under every stack of
transforms. It takes the operator's arguments, by position wherever the schema allows and with
Python's own numbers, however the call was spelled. It comes in three kinds:

- `@replaces`: the rule is run in place of the operator.
- `@differentiates`: the operator still gives the values, the shape, the dtype and the errors. Only
  the rule's derivatives are used. It runs in at least float32.
- `@surrounds`: the rule is also handed the operator, to call as it sees fit.

An operator may have several rules. The first that applies is run, and the latest is asked first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from functx._core.dtypes import accumulation_dtype, cast, is_inexact
from functx._core.modes import full_precision
from functx._torch.questions import anywhere, can_read_values, may_be_differentiated
from functx._torch.running import in_forward_ad, in_transform, outside_transforms
from functx._torch.signatures import Signature, signature_of
from functx._torch.spellings import body_of, spellings
from functx._torch.wrappers import derivatives_of, is_batched, whole_batch

Function: TypeAlias = Callable[..., Any]
When: TypeAlias = Callable[[Sequence[Tensor]], bool]

_F = TypeVar("_F", bound=Function)


def always(_: Sequence[Tensor]) -> bool:
    """For an operator that `vmap` cannot run, or gets wrong."""
    return True


def differentiated(tensors: Sequence[Tensor]) -> bool:
    """For a fault of reverse mode: whether a backward pass will be batched or differentiated
    cannot be seen from the forward pass."""
    recording = torch.is_grad_enabled()
    return any((recording and x.requires_grad) or may_be_differentiated(x) for x in tensors)


def known_to_be_differentiated(tensors: Sequence[Tensor]) -> bool:
    """For arguments that seldom are. The compiler shows no tangent, so any may have one there."""
    if is_compiling():
        return any(x.requires_grad or (in_forward_ad() and x.is_floating_point()) for x in tensors)
    return any(is_inexact(x.dtype) and any(derivatives_of(x)) for x in tensors)


def transformed(tensors: Sequence[Tensor]) -> bool:
    """For a kernel that `vmap` would also run on each example in turn."""
    return in_transform() or differentiated(tensors)


def in_forward_mode(_: Sequence[Tensor]) -> bool:
    """For a fault that takes a forward pass, which is always running by the time that `f` does."""
    return in_forward_ad()


def may_be_batched(tensors: Sequence[Tensor]) -> bool:
    """For a fault of `vmap`. The compiler shows no batch, so any tensor may have one there."""
    return in_transform() and (is_compiling() or any(is_batched(x) for x in tensors))


def in_forward_mode_or_batched(tensors: Sequence[Tensor]) -> bool:
    """For a fault that takes a forward pass, or a backward pass at a batch of arguments."""
    return in_forward_ad() or (may_be_batched(tensors) and differentiated(tensors))


def beyond_one_reverse_pass(tensors: Sequence[Tensor]) -> bool:
    """For a fast kernel that raises under forward mode or nested transforms, and is never wrong."""
    if in_forward_ad() or is_compiling() or not in_transform():
        return in_forward_ad()
    return len(set().union(*(derivatives_of(x).levels for x in tensors))) > 1


class Rule(NamedTuple):
    """How to run one spelling of an operator."""

    name: str
    run: Function  # takes the spelling, and then its arguments
    when: When
    only: Callable[..., bool] | None  # Of the arguments. Other calls are torch's to run or refuse.
    signature: Signature
    otherwise: "Rule | None"


RULES: dict[Any, Rule] = {}  # for calls whose tensors are all dense
SPARSE_RULES: dict[Any, Rule] = {}  # for the others
# torch's Python functions that call an operator with a rule
BODIES: dict[Any, tuple[Function, When]] = {}


def replaces(
    *operators: str | Function, when: When, only: Callable[..., bool] | None = None
) -> Callable[[_F], _F]:
    """Run the decorated function in place of `operators`: functions, or the names of ATen's."""
    return partial(_register, _replaced, operators, when, only)


def differentiates(
    *operators: str | Function, when: When, only: Callable[..., bool] | None = None
) -> Callable[[_F], _F]:
    """Give `operators` the derivatives of the decorated function.

    Of several results it may return the first one or few, with None for any without a derivative.
    """
    return partial(_register, _differentiated, operators, when, only)


def surrounds(
    *operators: str | Function,
    when: When,
    only: Callable[..., bool] | None = None,
    sparse: bool = False,
) -> Callable[[_F], _F]:
    """Hand each call of `operators` to the decorated function: the spelling, then its arguments."""
    return partial(_register, None, operators, when, only, table=SPARSE_RULES if sparse else RULES)


def looks_inside(*functions: Function, when: When) -> None:
    """Have the rules reach the operators that these Python functions of torch call."""
    BODIES.update({func: (body_of(func), when) for func in functions})


def _register(
    kind: Function | None,
    operators: Sequence[str | Function],
    when: When,
    only: Any,
    function: _F,
    table: dict[Any, Rule] = RULES,
) -> _F:
    name, run = function.__name__.lstrip("_"), partial(kind, function) if kind else function

    def add(funcs: Sequence[Function], run: Function) -> None:
        for func in dict.fromkeys(funcs):
            table[func] = Rule(name, run, when, only, signature_of(func), table.get(func))

    for operator in operators:
        add(spellings(operator) if isinstance(operator, str) else [operator], run)
        if isinstance(operator, str) and kind is not None:
            add(spellings(f"{operator}_"), partial(_in_place, run))
    return function


def _replaced(rule: Function, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    return rule(*args, **kwargs)


def _in_place(run: Function, func: Function, input: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    def on_a_copy(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return func(x.clone(), *args, **kwargs)

    return input.copy_(run(on_a_copy, input.clone(), *args, **kwargs))


def _differentiated(rule: Function, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    if args[0].numel() == 0:
        return func(*args, **kwargs)
    value = _on_floats(Tensor.detach, func, args, kwargs)
    first = value if isinstance(value, Tensor) else value[0]
    if not is_inexact(first.dtype):
        return value
    wide = torch.float64 if first.dtype in (torch.float64, torch.complex128) else torch.float32

    def promoted(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, wide))

    with full_precision(first.device):
        named = {name: x for name, x in kwargs.items() if name != "dtype"}
        spelled = _on_floats(promoted, rule, args, named)
    if isinstance(value, Tensor):
        return with_derivatives(value, spelled)
    spelled = [spelled] if isinstance(spelled, Tensor) else spelled
    pairs = zip(value, spelled, strict=False)
    head = [x if y is None else with_derivatives(x, y) for x, y in pairs]
    return type(value)([*head, *value[len(head) :]])


def _on_floats(change: Function, func: Function, args: Sequence[Any], kwargs: Any) -> Any:
    def changed(x: Any) -> Any:
        return change(x) if isinstance(x, Tensor) and is_inexact(x.dtype) else x

    return func(*[changed(x) for x in args], **{name: changed(x) for name, x in kwargs.items()})


def with_derivatives(value: Tensor, spelled: Tensor) -> Tensor:
    """`value`, with the derivatives of `spelled`. Infinities and NaNs stay where they are."""
    # The tangent of a scalar times a Python float is float64, which only a real cast puts right.
    spelled = spelled.to(value.dtype, copy=spelled.ndim == 0).reshape(value.shape)
    fixed = spelled.detach()
    if fixed.is_cpu and can_read_values(fixed) and not anywhere(~fixed.sum().isfinite()):
        return value - (fixed - spelled)  # The masks below cost more than most rules.
    same_infinity = (fixed == value) & fixed.isinf()
    moving = torch.where(fixed.isfinite(), value - (fixed - spelled), value)
    return torch.where(same_infinity | (fixed.isnan() & value.isnan()), spelled, moving)


def largest(sizes: Tensor, bound: int) -> int:
    """The largest of `sizes` in any example, or `bound` where values cannot be read."""
    if not can_read_values(sizes):
        return bound
    every = whole_batch(sizes)
    with outside_transforms():
        return int(every.max())


def widened(x: Tensor) -> Tensor:
    """`x` in the type in which torch's kernels would compute with it."""
    return cast(x, accumulation_dtype(x.dtype))
