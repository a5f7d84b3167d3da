"""An operator of the user's own, from `torch.library`.

torch makes a Function without `setup_context` of its `register_autograd`, which `grad` refuses,
and drops its tangents. Here its rules are run as those of any other Function.
"""

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from functx._portable.contexts import emptied, refilled
from functx._portable.custom_functions import apply_completed
from functx._torch.calls import tensors_in
from functx._torch.functions import registered_rules
from functx._torch.operators import (
    Operator,
    is_foreign,
    overload_for,
    split_arguments,
    written_arguments,
)
from functx._torch.running import in_forward_ad, in_transform
from functx._torch.wrappers import derivatives_of


def call_operator(mend: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, for an operator of `torch.ops`. `mend` is `transformable`."""
    if not (is_foreign(func) and (in_transform() or in_forward_ad())):
        return func(*args, **kwargs)
    if is_dynamo_compiling():
        if in_forward_ad() or any(x.requires_grad for x in tensors_in(args, kwargs)):
            raise NotImplementedError(
                "a compiled transform cannot differentiate an operator of torch.library; "
                "compile without fullgraph=True"
            )
    elif any(derivatives_of(x).levels for x in tensors_in(args, kwargs)):
        op = overload_for(func, args, kwargs)
        if not written_arguments(op) and (rules := registered_rules(op)) is not None:
            return _as_a_function(mend, op, *split_arguments(op, args, kwargs), *rules)
    return func(*args, **kwargs)


def _as_a_function(
    mend: Any, op: Operator, args: list[Any], options: dict[str, Any], setup: Any, rule: Any
) -> Any:
    """A Function takes and returns tensors one by one, where an operator may have lists of them."""
    form: list[Any] = []  # of the operator's result

    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tuple(refilled(args, tensors))
        output = op(*inputs, **options)
        form.append(emptied(output))
        ctx.needs_input_grad = needs(ctx)
        if setup is not None:
            named = {"keyword_only_inputs": options} if options else {}
            setup(ctx=ctx, inputs=inputs, output=output, **named)
        return tuple(tensors_in(output))

    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if rule is None:
            raise NotImplementedError(
                f"the operator {op} has no derivative; give it one with register_autograd, or "
                "detach its arguments"
            )
        ctx.needs_input_grad, given = needs(ctx), refilled(form[0], cotangents)
        found = rule(ctx, *given) if isinstance(given, tuple) else rule(ctx, given)
        pairs = zip(args, found if isinstance(found, tuple) else [found], strict=False)
        return tuple(g for x, gs in pairs for g in _gradients_of(x, gs))

    def needs(ctx: Any) -> tuple[Any, ...]:
        flags = refilled(args, ctx.needs_input_grad)
        return tuple(flag if tensors_in(x) else False for x, flag in zip(args, flags, strict=True))

    rules = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    tensors, args = tensors_in(args), emptied(args)
    outputs = apply_completed(mend, type(str(op), (Function,), rules), tuple(tensors), {})
    return refilled(form[0], outputs)


def _gradients_of(x: Any, found: Any) -> list[Any]:
    if isinstance(x, Tensor):
        return [found]
    pairs = zip(x, found or [None] * len(x), strict=True) if tensors_in(x) else ()
    return [g for item, g in pairs if item is not None]
