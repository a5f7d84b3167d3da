"""A user's `autograd.Function`, given what the transforms need and it may lack.

It runs inside one Function of ours, which has a `setup_context`, a rule for `vmap` and a `jvp`.
torch runs a `jvp` with forward mode off for every pass, so that `jacfwd(jacfwd(cube))` is zero.
Here forward mode is on, and saved tensors have lost only the tangent that the rule is handling.
"""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from functx._core.dtypes import is_inexact
from functx._portable.contexts import Context, blank_context
from functx._portable.first_order import one_at_a_time, undifferentiable
from functx._portable.operators.constants import NumpyCannotReadError
from functx._portable.rules import differentiated
from functx._portable.transposing import transposed
from functx._torch.calls import Calls, tensors_in
from functx._torch.functions import (
    has_setup_context,
    inlined_function,
    under_once_differentiable,
    without_own_tangent,
)
from functx._torch.running import (
    forward_grad_enabled,
    in_forward_ad,
    in_transform,
    running_transforms,
)
from functx._torch.substituting import level_of
from functx._torch.wrappers import batch_levels, is_batched, storage_id


def apply_custom_function(
    mend: Any, apply: Any, function: type[Function], /, *args: Any, **kwargs: Any
) -> Any:
    """`apply(function, *args, **kwargs)`, where `apply` is torch's and `mend` is `transformable`.

    The rules run after `transformable` has returned, so each is wrapped in it again.
    """
    if is_dynamo_compiling() or function.__module__.startswith(("functx.", "torch.")):
        return apply(function, *args, **kwargs)
    lacks_jvp = in_forward_ad() and function.jvp is Function.jvp
    is_once = torch.is_grad_enabled() and under_once_differentiable(function.backward)
    if in_transform() or lacks_jvp or is_once:
        return apply_completed(mend, function, args, kwargs)
    return apply(function, *args, **kwargs)


def refuse_dropped_jvp() -> None:
    """Leave the compiled graph if a Function's `forward` is being traced in place of its rules."""
    if in_forward_ad() and (name := inlined_function()) is not None:
        raise NotImplementedError(
            f"torch.compile would ignore the rules of {name}, and differentiate its forward; "
            "compile without fullgraph=True, or call the operators in forward directly"
        )


def apply_completed(
    mend: Any, function: type[Function], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`function.apply(*args, **kwargs)`, by way of `_Completed`."""
    if has_setup_context(function):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    call = _Call(mend, function, args, kwargs)
    moving = [x for x, needed in zip(args, call.needs, strict=True) if needed]
    link = _link(moving) if call.once or not call.has_setup else None
    has_rule = call.has_setup and function.vmap is not Function.vmap
    outputs = (_CompletedWithRule if has_rule else _Completed).apply(call, link, *args)
    outputs = [y.detach() if at in call.fixed else y for at, y in enumerate(outputs[: call.count])]
    return tuple(outputs) if call.returns_tuple else outputs[0]


def _link(tensors: list[Tensor]) -> Tensor | None:
    """A zero that depends on all of `tensors`, and keeps none of them alive."""
    zeros = [x[None][:0].sum().real for x in tensors if x.layout == torch.strided]
    return sum(zeros[1:], zeros[0]) if zeros else None


class _Call:
    """One application of the user's Function. The rest is filled in when it has run."""

    context: Context | None = None  # None if its own rule for `vmap` ran in place of `forward`
    count: int  # of its outputs
    fixed: Sequence[int] = ()  # those that it marks as not differentiable, which `vmap` would miss
    returns_tuple: bool

    def __init__(self, mend: Any, function: Any, args: Sequence[Any], options: Any) -> None:
        self.mend, self.function, self.options = mend, function, options
        self.name, self.has_setup = function.__name__, has_setup_context(function)
        self.needs = [isinstance(x, Tensor) and differentiated([x]) for x in args]
        self.backward = function.vjp if function.vjp is not Function.vjp else function.backward
        self.once = under_once_differentiable(self.backward)

    def listed(self, output: Any) -> list[Any]:
        self.returns_tuple = isinstance(output, tuple)
        outputs = list(output) if self.returns_tuple else [output]
        self.count = len(outputs)
        return outputs

    def run(self, inputs: tuple[Any, ...]) -> tuple[Any, Any]:
        """The output, and the `ctx`."""
        if self.has_setup:
            output = self.function.forward(*inputs, **self.options)
            return output, self.set_up(inputs, output)
        ctx = blank_context(self.needs)
        with Calls(self.refuse_closure):
            return self.function.forward(ctx, *inputs, **self.options), ctx

    def set_up(self, inputs: tuple[Any, ...], output: Any) -> Any:
        ctx = blank_context(self.needs)
        self.function.setup_context(ctx, inputs, output)
        return ctx

    def refuse_closure(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Such a tensor would get its gradient from a `.backward()` inside the rule."""
        is_tracked = any(level_of(x) > 0 and x.requires_grad for x in tensors_in(args, kwargs))
        if is_tracked and not any(transform.kind == "Grad" for transform in running_transforms()):
            raise NotImplementedError(
                f"{self.name}.forward uses a differentiated tensor that is not among its "
                "arguments; pass it to apply"
            )
        return func(*args, **kwargs)

    def pull(self, backward: Any, ctx: Any, cotangents: list[Any]) -> list[Any]:
        boxed = getattr(self.function, "boxed_grads_call", False)
        found = self.mend(backward)(ctx, *([cotangents] if boxed else cotangents))
        return list(found if isinstance(found, tuple) else [found])[: len(self.needs)]

    def refusing(self, tensors: Sequence[Any], links: list[Any]) -> list[Any]:
        """`tensors`, which raise if they are differentiated with respect to any of `links`."""
        floats, links = [x for x in tensors if _is_float(x)], tensors_in(links)
        if not (floats and differentiated(links)):
            return list(tensors)
        message = f"{self.name} has no second derivative, as " + (
            "its backward is once_differentiable; write that in torch operators, unmarked"
            if self.once
            else "its rules use a tensor that it computed and kept; save only inputs and outputs"
        )
        guarded = iter(undifferentiable(message, floats, links))
        return [next(guarded) if _is_float(x) else x for x in tensors]


class _Completed(Function):
    """Takes a `_Call`, a `_link` and the inputs. Returns the outputs, then what else is kept."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, link: Tensor | None, *inputs: Any) -> tuple[Any, ...]:
        output, ctx = call.mend(call.run)(inputs)
        known = [*inputs, *call.listed(output)]
        call.context = Context(ctx, known)
        if not call.function.generate_vmap_rule and any(map(is_batched, tensors_in(inputs))):
            call.context.refuse_hidden_tensors(call.name, inputs)
        dirty = [known[at] for at in call.context.dirty]
        outputs, kept = known[len(inputs) :][: call.count], known[len(inputs) + call.count :]
        outputs = [y if any(y is x for x in dirty) else _apart(y, inputs) for y in outputs]
        return *outputs, *[x.detach() for x in kept]

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        call, link, *inputs = arguments
        known, ctx.call, ctx.context = [*inputs, *results], call, call.context
        if call.context is None:
            output = results if call.returns_tuple else results[0]
            ctx.context = Context(call.set_up(tuple(inputs), output), known)
        call.fixed = [at - len(inputs) for at in ctx.context.fixed]
        ctx.inputs, ctx.results = ([_form_of(x) for x in side] for side in (inputs, results))
        ctx.outputs = ctx.results[: call.count]
        saved = [link, *(known[at] for at in ctx.context.places)]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        if ctx.context.dirty:
            ctx.mark_dirty(*[known[at] for at in ctx.context.dirty])

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[Any, ...]:
        call, (link, *saved) = ctx.call, ctx.saved_tensors
        given = {at: arrived[at] for at in _differentiable_outputs(ctx)}
        if all(x is None for x in given.values()):
            return (None,) * (2 + len(call.needs))
        needs = ctx.needs_input_grad[2:]
        cotangents = _filled(ctx.outputs, given, ctx.context.wants_zeros)

        def pull(link: Any, *tensors: Any) -> list[Any]:
            own = _restored(ctx, link, list(tensors[: len(saved)]), needs, for_jvp=False)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not call.once):
                return call.pull(call.backward, own, list(tensors[len(saved) :]))

        try:
            with Calls(_refuse_numpy) if in_transform() else nullcontext():
                found = pull(link, *saved, *cotangents)
        except NumpyCannotReadError:
            message = f"{call.name} has no second derivative, as its backward uses NumPy"
            found = one_at_a_time(message, pull, link, *saved, *cotangents)
        return None, None, *(call.refusing(found, [link, cotangents]) if call.once else found)

    @staticmethod
    def jvp(ctx: Any, _: None, __: Any, *tangents: Tensor | None) -> tuple[Any, ...]:
        with forward_grad_enabled():
            saved = [without_own_tangent(x) if _is_float(x) else x for x in ctx.saved_tensors]
            found = _pushed(ctx, saved[0], saved[1:], tangents)
        floats = [form if form and is_inexact(form[1]) else None for form in ctx.results]
        return tuple(_filled(floats, found))


class _CompletedWithRule(_Completed):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: _Call, link: Any, *inputs: Any) -> Any:
        output, dims = call.mend(call.function.vmap)(info, in_dims[2:], *inputs, **call.options)
        return tuple(call.listed(output)), dims if call.returns_tuple else (dims,)


def _refuse_numpy(func: Any, args: Any, kwargs: Any) -> Any:
    """Even of a detached tensor, since a second derivative would then be lost."""
    if func in (Tensor.numpy, Tensor.__array__):
        raise NumpyCannotReadError
    return func(*args, **kwargs)


def _pushed(ctx: Any, link: Any, saved: list[Any], tangents: Sequence[Any]) -> dict[int, Any]:
    """The tangents of the outputs, by the user's `jvp` or else from the `backward`."""
    call = ctx.call
    has_jvp = call.function.jvp is not Function.jvp
    own = _restored(ctx, link, saved, [t is not None for t in tangents], for_jvp=has_jvp)
    if has_jvp:
        given = _filled(ctx.inputs, dict(enumerate(tangents)), ctx.context.wants_zeros)
        found = call.mend(call.function.jvp)(own, *given)
        return dict(enumerate(found if isinstance(found, tuple) else [found]))
    if not (places := _differentiable_outputs(ctx)):
        return {}

    def backward(cotangents: list[Tensor]) -> list[Any]:
        given = _filled(
            ctx.outputs, dict(zip(places, cotangents, strict=True)), ctx.context.wants_zeros
        )
        return call.pull(call.once or call.backward, own, given)

    found = transposed(call.name, backward, [ctx.outputs[at] for at in places], tangents)
    return dict(zip(places, call.refusing(found, [link]) if call.once else found, strict=True))


def _restored(ctx: Any, link: Any, saved: list[Any], needs: Sequence[bool], for_jvp: bool) -> Any:
    """The user's `ctx`. What its `forward` computed and kept is wrongly taken for a constant."""
    if not ctx.call.has_setup:
        first = len(ctx.inputs) + len(ctx.outputs)
        computed = [at for at, place in enumerate(ctx.context.places) if place >= first]
        guarded = ctx.call.refusing([saved[at] for at in computed], [link])
        for at, x in zip(computed, guarded, strict=True):
            saved[at] = x
    return ctx.context.restored(saved, needs, for_jvp)


def _differentiable_outputs(ctx: Any) -> list[int]:
    floats = [at for at, form in enumerate(ctx.outputs) if form and is_inexact(form[1])]
    return [at for at in floats if at not in ctx.call.fixed]


def _filled(forms: list[Any], given: dict[int, Any], zeros: bool = True) -> list[Any]:
    """A derivative for each of `forms`, with `zeros` or None where none is given."""
    return [
        torch.zeros(form[0], dtype=form[1], device=form[2])
        if given.get(at) is None and form and zeros
        else given.get(at)
        for at, form in enumerate(forms)
    ]


def _form_of(x: Any) -> tuple[torch.Size, torch.dtype, torch.device] | None:
    return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and is_inexact(x.dtype) and x.layout == torch.strided


def _apart(y: Any, inputs: Sequence[Any]) -> Any:
    """An output in memory of its own, and batched by every `vmap` that batches an input.

    torch wants the tangent of a view to be a view, and would count the cotangent of a shared output
    once for each example.
    """
    if not _is_float(y):
        return y
    for x in tensors_in(inputs):
        if storage_id(y) == storage_id(x) or batch_levels(x) - batch_levels(y):
            y = y - x.new_zeros((), dtype=y.dtype, device=y.device)
    return y
