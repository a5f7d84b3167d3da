"""Refusing an `f` that calls the model itself, and so runs it without `params`."""

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.pytree import Flat
from functx._torch.modules import parameter_table
from functx._torch.wrappers import storage_id


class OwnParameters:
    """Which parameters of their own the modules of one run used, where a graph was recorded."""

    def __init__(self) -> None:
        self.own: dict[tuple[nn.Module, str], Tensor] = {}
        self.swapped: set[tuple[nn.Module, str]] = set()
        self.modules: list[nn.Module] = []

    def before_module(self, module: nn.Module) -> None:
        """`module` is about to run."""
        if torch.is_grad_enabled():
            self.modules.append(module)
            for name, x in parameter_table(module).items():
                if isinstance(x, nn.Parameter):
                    self.own[module, name] = x
                elif x is not None:
                    self.swapped.add((module, name))

    def bypassed(self, params: Flat) -> str | None:
        """The name of a leaf of `params` that stands for a parameter which it never replaced."""
        own = {_place(x) for key, x in self.own.items() if key not in self.swapped}
        found = [at for at, x in enumerate(params.leaves) if own and _place(x) in own]
        if own and not (found or self.swapped):  # `params` may be copies, as after a step.
            names = map(pytree.dotted, pytree.paths(params.skeleton))
            shapes = {(name, x.shape) for name, x in zip(names, params.leaves, strict=True)}
            for module in dict.fromkeys(self.modules):
                if shapes <= {(name, x.shape) for name, x in module.named_parameters()}:
                    found = [0]
        return pytree.leaf_name("params", params.skeleton, found[0]) if found else None


def _place(x: Tensor) -> tuple[object, ...]:
    plain = torch.func.debug_unwrap(x)
    return storage_id(plain), plain.layout == torch.strided and plain.storage_offset(), plain.shape
