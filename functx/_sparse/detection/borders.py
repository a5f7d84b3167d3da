"""Where numbers enter and leave torch without an operator that the tracer could see."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from functx._sparse.detection.graph import FIRST_LIVE, VARYING
from functx._sparse.detection.step import tensors_in
from functx._sparse.detection.tracer import Tracer
from functx._sparse.setting import plain_tensors
from functx._torch.constants import only_inlined
from functx._torch.graph import nodes_below
from functx._torch.running import below_autograd
from functx._torch.wrappers import derivatives_of, layers

_SHARE_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_READ_NUMBER = (Tensor.item, Tensor.__float__, Tensor.__int__)
_READ_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Borders(TorchFunctionMode):
    """Notices tensors that are being trained, and tensors that are handed to NumPy or Python."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        outer, self._tracer.inspected = self._tracer.inspected, True
        try:
            self._inspect(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))
        finally:
            self._tracer.inspected = outer

    def _inspect(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for x in tensors_in([args, list(kwargs.values())]):
            # A weight that is zero now will not stay so, and its derivative needs the entry.
            if self._tracer.shadows.find(debug_unwrap(x)) is None and _is_trained(x):
                self._unfix(x)
        if func in _READ_LISTS:
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            with plain_tensors():
                for x in tensors_in(lists):
                    self._tracer.leak(debug_unwrap(x))
        as_number = func in _READ_NUMBER and args[0].dtype == torch.bool  # unlike an `if`
        if as_number or func is Tensor.tolist or func in _SHARE_MEMORY:
            with plain_tensors():
                self._tracer.leak(debug_unwrap(args[0]))
            if func in _SHARE_MEMORY and (self._tracer.leaked or args[0].is_floating_point()):
                self._unfix(args[0])  # Anything may now be written there.

    def _unfix(self, x: Tensor) -> None:
        with plain_tensors():
            self._tracer.shadows.raise_storage(debug_unwrap(x), VARYING, "a tensor from outside")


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
