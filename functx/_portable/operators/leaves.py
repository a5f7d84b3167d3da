"""Making a tensor inside `f`: from a list of scalars, or as a leaf for `torch.autograd.grad`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._portable.rules import always, known_to_be_differentiated, replaces
from functx._torch.calls import map_tensors, tensors_in
from functx._torch.leaves import (
    is_reading_a_list,
    may_require_grad,
    require_grad,
    with_no_key_shut_out,
)
from functx._torch.questions import may_be_differentiated
from functx._torch.running import in_forward_ad, running_transforms
from functx._torch.substituting import level_of
from functx._torch.wrappers import is_batched


def _lists_live_scalars(*args: Any, requires_grad: bool = False, **kwargs: Any) -> bool:
    """torch would read each as a Python number, which loses its batch and its derivatives."""
    if requires_grad or torch.compiler.is_compiling():
        return False
    lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
    return any(is_batched(x) or may_be_differentiated(x) for x in tensors_in(*lists))


def _register(make: Any) -> None:
    @replaces(make, when=always, only=_lists_live_scalars)
    def _tensor_of_scalars(*args: Any, **kwargs: Any) -> Tensor:
        def blank(x: Tensor) -> Tensor:
            return torch.zeros(x.shape, dtype=x.dtype, device=x.device)

        data = next(x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple))
        return _filled(make(*map_tensors(blank, args), **map_tensors(blank, kwargs)), data)


def _filled(template: Tensor, data: Any) -> Tensor:
    """`template`, which holds the numbers of `data` already, with its tensors too."""
    if isinstance(data, Tensor):
        return data.reshape(template.shape).to(template.device, template.dtype)
    if not tensors_in(data):
        return template
    return torch.stack([_filled(*pair) for pair in zip(template.unbind(), data, strict=True)])


for _make in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new):
    _register(_make)


def _converts_a_number(data: Any = None, **named: Any) -> bool:
    """This is how code that is written for a float converts it, as `windows.kaiser` does."""
    return isinstance(data, Tensor) and data.ndim == 0 and {"dtype", "device"} <= named.keys()


@replaces(torch.tensor, when=known_to_be_differentiated, only=_converts_a_number)
def _number_as_tensor(*_: Any, **__: Any) -> None:
    raise TypeError(
        "torch.tensor reads a differentiated scalar as a Python number, which would lose its "
        "derivative; call .to(device, dtype) on it, or detach it if it is meant as a constant"
    )


def _is_a_live_entry(tensors: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling() or not is_reading_a_list():
        return False
    with with_no_key_shut_out():
        return (torch.is_grad_enabled() or in_forward_ad()) and known_to_be_differentiated(tensors)


@replaces(Tensor.__float__, when=_is_a_live_entry)
def _entry_of_a_list(_: Tensor) -> None:
    raise TypeError(
        "torch.Tensor and torch.FloatTensor read a differentiated scalar as a Python number, which "
        "would lose its derivative; use torch.tensor, or detach it if it is meant as a constant"
    )


@replaces(torch.sym_float, when=known_to_be_differentiated)
def _sym_float(x: Tensor) -> Tensor:
    """`masked.var` passes its correction through it, and then computes with that."""
    return x


def _is_of_innermost_grad(x: Tensor, requires_grad: bool = True) -> bool:
    if torch.compiler.is_compiling() or not requires_grad or may_require_grad():
        return False
    return running_transforms()[-1:] == [("Grad", level_of(x))]


@replaces(
    Tensor.requires_grad_,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    when=always,
    only=_is_of_innermost_grad,
)
def _requires_grad(x: Tensor, requires_grad: bool = True) -> Tensor:
    return x if x.requires_grad else require_grad(x)
