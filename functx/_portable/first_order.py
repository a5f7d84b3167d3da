"""Steps of a backward pass that have no derivative of their own, and raise if one is needed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from functx._torch.calls import tensors_in


def undifferentiable(message: str, tensors: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    """`tensors`, which depend on `sources` in a way that no graph holds."""
    return list(_Identity.apply(message, len(tensors), *tensors, *sources))


def one_at_a_time(message: str, f: Callable[..., Sequence[Any]], *tensors: Any) -> list[Any]:
    """`f(*tensors)`, which sees plain tensors only. Under `vmap` it runs for each example."""
    return list(_OneAtATime.apply(message, f, *tensors))


class _Refusing(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, _: Any) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(ctx.message)

    jvp = backward


class _Identity(_Refusing):
    generate_vmap_rule = True

    @staticmethod
    def forward(_: str, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors[:count])


class _OneAtATime(_Refusing):
    @staticmethod
    def forward(_: str, f: Callable[..., Sequence[Any]], *tensors: Any) -> tuple[Any, ...]:
        return tuple(f(*[None if x is None else x.detach() for x in tensors]))

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        pairs = list(zip(args, in_dims, strict=True))
        rows = [
            _OneAtATime.apply(*[x if dim is None else x.select(dim, at) for x, dim in pairs])
            for at in range(info.batch_size)
        ]
        found = tuple(_stacked(column) for column in zip(*rows, strict=True))
        return found, tuple(None if x is None else 0 for x in found)


def _stacked(column: Sequence[Tensor | None]) -> Tensor | None:
    """A gradient of None is zero."""
    if not (given := tensors_in(column)):
        return None
    return torch.stack([torch.zeros_like(given[0]) if x is None else x for x in column])
