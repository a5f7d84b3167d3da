"""Where numbers enter and leave torch without an operator that the tracer could see."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.func import debug_unwrap

from functx._sparse.detection.graph import FIRST_LIVE, VARYING
from functx._sparse.detection.tracer import Tracer
from functx._sparse.setting import plain_tensors
from functx._torch.calls import Calls, tensors_in, under_only
from functx._torch.graph import nodes_below
from functx._torch.running import below_autograd
from functx._torch.wrappers import derivatives_of, layers

_SHARE_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_READ_ALL = (Tensor.tolist, *_SHARE_MEMORY)
_READ_NUMBER = (Tensor.item, Tensor.__float__, Tensor.__int__)
_READ_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def watching_calls(tracer: Tracer) -> Calls:
    """A mode that notices tensors which are being trained, or are handed to NumPy or Python."""

    def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, tracer.inspected = tracer.inspected, True
        try:
            _inspect(tracer, func, args, kwargs)
            # `transformable` would leave out the pixels that torch's own backward kernel rounds to.
            is_nearest = func is F.interpolate and kwargs["mode"].startswith("nearest")
            with under_only([]) if is_nearest else nullcontext():
                return func(*args, **kwargs)
        finally:
            tracer.inspected = outer

    return Calls(call)


def _inspect(tracer: Tracer, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A weight that is zero now will not stay so, and its derivative needs the entry.
    unknown = [x for x in tensors_in(args, kwargs) if not tracer.shadows.find(debug_unwrap(x))]
    varying, leaving = list(filter(_is_trained, unknown)), []
    if func in _READ_LISTS:
        leaving = tensors_in([x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)])
    elif func in _READ_ALL or (func in _READ_NUMBER and args[0].dtype == torch.bool):
        leaving = [args[0]]  # The tracer sees any other number being read, but takes this for `if`.
    if varying or leaving:
        with plain_tensors():
            for x in varying:
                tracer.shadows.mark_varying(debug_unwrap(x))
            for x in leaving:
                tracer.leak(debug_unwrap(x))
            if func in _SHARE_MEMORY and (tracer.leaked or args[0].is_floating_point()):
                tracer.shadows.mark_varying(debug_unwrap(args[0]))  # Anything may be written there.


@contextmanager
def custom_backwards_checked(tracer: Tracer, root: Any) -> Iterator[None]:
    """Take as dense each custom Function below the node `root` whose backward leaves torch."""
    with ExitStack() as hooks:
        for node in nodes_below([root]):
            if isinstance(node, BackwardCFunction):
                hooks.callback(node.register_hook(partial(_after_backward, tracer, node)).remove)
        yield


def is_unexplained(tracer: Tracer, gradient: Tensor) -> bool:
    """Whether a plain tensor, which is linear in the seed, is nonzero without following it."""
    if gradient.layout != torch.strided:
        return False
    nonzero = ((gradient != 0) & gradient.isfinite()).cpu()
    return bool((nonzero & (tracer.shadows.read(gradient) < FIRST_LIVE)).any())


def _after_backward(
    tracer: Tracer, node: Any, given: tuple[Tensor | None, ...], taken: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, ...] | None:
    escaped = tracer.escapes.pop(node, None)
    with plain_tensors():
        if escaped is None:
            if not any(is_unexplained(tracer, debug_unwrap(x)) for x in tensors_in(given)):
                return None
            escaped = torch.tensor(VARYING)
        label = tracer.graph.union(
            escaped, tracer.union_of([*map(debug_unwrap, tensors_in(taken))])
        )
    tracer.note(f"the backward pass {node.name()} leaves torch, so it counts as dense")
    copies = tuple(None if x is None else x.clone() for x in given)
    with plain_tensors():
        for x in tensors_in(copies):
            tracer.shadows.write(debug_unwrap(x), label, node.name())
    return copies


def _is_trained(x: Tensor) -> bool:
    """Whether anything tracks `x`, even if recording is off, as it is in a custom Function."""
    views = [debug_unwrap(x), *(view for _, view in layers(x))]
    return any(v.requires_grad for v in views) or (not below_autograd() and any(derivatives_of(x)))
