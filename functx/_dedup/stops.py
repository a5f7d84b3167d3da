"""Stopping `f` once it does something for which it has to run on all slices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functx._core import pytree
from functx._core.dtypes import is_inexact
from functx._torch.constants import only_inlined
from functx._torch.wrappers import batch_levels, is_recorded, layers


class NeedsAll(BaseException):
    """Says why `f` has to run on all slices. It is no `Exception`, so `f` does not catch it."""


class Stops(TorchFunctionMode):
    """Watches `f` while it runs on distinct values.

    Args:
        merged: The levels of the `vmap`s whose examples were searched together. They batch the keys
            of plain `f`, and not the distinct values.
        outgrown: Whether there are more distinct values than one example has values.
        own: The level at which the values require grad, if any. That of plain autograd is 0.
        forward: Whether forward mode differentiates the values.
    """

    def __init__(self, merged: set[int], outgrown: bool, own: int | None, forward: bool) -> None:
        super().__init__()
        self._merged, self._outgrown, self._own, self._forward = merged, outgrown, own, forward

    @only_inlined
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._outgrown and any(map(self._is_per_example, _tensors(args, kwargs))):
            raise NeedsAll("each example of a vmap would work on the values of all the others too")
        if self._merged and (target := _written(func, args, kwargs or {})) is not None:
            missing = self._merged - batch_levels(target)
            if any(missing & batch_levels(x) for x in _tensors(args, kwargs)):
                raise NeedsAll("f writes a batched tensor into one that the examples would share")
        result = func(*args, **(kwargs or {}))
        if self._forward and not torch.is_grad_enabled():
            inexact = any(is_inexact(y.dtype) for y in _tensors(result))
            computes = inexact or func is Tensor.__setitem__
            if computes and any(map(self._follows_the_values, _tensors(args, kwargs))):
                raise NeedsAll("f computes under no_grad, which only forward mode differentiates")
        return result

    def _is_per_example(self, x: Tensor) -> bool:
        """Whether `x` is batched, or gets a gradient for each example."""
        inside = range(min(self._merged), self._own or 2**31)
        return any(
            by.level in self._merged or (by.level in inside and view.requires_grad)
            for by, view in layers(x)
        )

    def _follows_the_values(self, x: Tensor) -> bool:
        if self._own == 0:
            return is_recorded(x)
        return any(by.level == self._own and view.requires_grad for by, view in layers(x))


def _written(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a call changes in place, by torch's naming."""
    name = getattr(func, "__name__", "")
    dunder = name.endswith("__")
    in_place = name.startswith(("__i", "__setitem__")) if dunder else name.endswith("_")
    return next(iter(_tensors(args, kwargs)), None) if in_place else None


def _tensors(*trees: pytree.Tree) -> list[Tensor]:
    return [x for x in pytree.flatten(trees).leaves if isinstance(x, Tensor)]
