"""Moving values by indices, which are worked out on the CPU and sent once to each device."""

import torch
from torch import Tensor

from functx._sparse.setting import plain_tensors
from functx._torch.questions import is_eager


class Indices:
    """A few tensors of indices that are used together."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self._copies: dict[torch.device, tuple[Tensor, ...]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        """The tensors, on `device`."""
        if device.type == "cpu":
            return self._tensors
        if device not in self._copies:
            if torch.compiler.is_compiling():  # A compiled graph does not own what it returns.
                return tuple([x.to(device) for x in self._tensors])
            with plain_tensors():
                self._copies[device] = tuple([x.to(device) for x in self._tensors])
        return self._copies[device]


def taken(x: Tensor, sources: Tensor) -> Tensor:
    """`x[..., sources]`."""
    if is_eager() and x.shape[:-1].numel() == 1:  # Compiled, its `vmap(grad(...))` mixes examples.
        return x.reshape(x.shape[-1]).index_select(0, sources).view(*x.shape[:-1], len(sources))
    return x.gather(-1, sources.expand(*x.shape[:-1], len(sources)))


def summed(terms: Tensor, targets: Tensor, size: int) -> Tensor:
    """`[..., size]`, with each of `terms` added at its target."""
    zeros = terms.new_zeros(*terms.shape[:-1], size)
    return zeros.scatter_add(-1, targets.expand(terms.shape), terms)
