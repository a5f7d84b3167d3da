"""Stopping `f` once it does something for which it has to run on everything."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functx._core import pytree
from functx._core.checks import is_inexact
from functx._torch.wrappers import layers


def batching_levels(x: Tensor) -> set[int]:
    """The levels of the `vmap`s that batch `x`."""
    return {transform.level for transform, _ in layers(x) if transform.kind == "Vmap"}


class Stopped(BaseException):
    """Stops `f`. It is no `Exception`, so that `f` does not catch it."""


class StopAtBatch(TorchFunctionMode):
    """Stop `f` as soon as it reads a tensor that one of these `vmap`s batches.

    From there on every example would do the work for the distinct values of all examples.
    """

    def __init__(self, levels: Collection[int]) -> None:
        super().__init__()
        self._levels = levels

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(batching_levels(x).intersection(self._levels) for x in _tensors((args, kwargs))):
            raise Stopped
        return func(*args, **(kwargs or {}))


class StopAtNoGrad(TorchFunctionMode):
    """Stop `f` as soon as it computes, under `no_grad`, with a tensor that these levels track.

    Forward mode differentiates such a step, but the slopes are found in reverse mode.
    """

    def __init__(self, levels: Collection[int]) -> None:
        super().__init__()
        self._levels = levels

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.is_grad_enabled():
            return result
        computes = func is Tensor.__setitem__ or any(is_inexact(y.dtype) for y in _tensors(result))
        views = [layer for x in _tensors((args, kwargs)) for layer in layers(x)]
        if computes and any(by.level in self._levels and x.requires_grad for by, x in views):
            raise Stopped
        return result


def _tensors(tree: pytree.Tree) -> list[Tensor]:
    return [x for x in pytree.flatten(tree).leaves if isinstance(x, Tensor)]
