"""The tensors that autograd has saved for a backward pass.

`saved_tensors_hooks` would reach them too, but `torch.func` refuses to run inside it.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node


class Saved(NamedTuple):
    """One saved tensor: the attribute `name` of `node`, or the item `at` of that."""

    node: Node
    name: str
    at: int | None
    handle: Any  # takes `register_hooks(pack, unpack)`

    @property
    def content(self) -> Any:
        """The tensor, or what a hook has packed it into, or None."""
        return self.handle.data

    @property
    def is_packed(self) -> bool:
        """Whether it has hooks. It cannot take a second pair."""
        return self.handle.unpack_hook is not None

    def unpack(self) -> Tensor:
        """The tensor as a backward pass gets it, which raises if it was changed in place."""
        is_custom = isinstance(self.node, torch.autograd.function.BackwardCFunction)
        value = getattr(self.node, "saved_tensors" if is_custom else f"_saved_{self.name}")
        return value if self.at is None else value[self.at]


def node_count() -> int:
    """How many nodes this thread has made. Each bears the count at which it was made."""
    return torch._C._autograd._get_sequence_nr()


def saved_since(count: int, outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> list[Saved]:
    """What the nodes between `inputs` and `outputs` hold, if made since `count`, oldest first."""
    pending, made = [y.grad_fn for y in outputs], range(count, node_count())
    seen, nodes = {None, *(x.grad_fn for x in inputs)}, {}
    while pending:
        node: Any = pending.pop()
        if node not in seen and node._sequence_nr() in made:
            seen.add(node)
            nodes[node] = node._sequence_nr()
            pending += [source for source, _ in node.next_functions]
    found = []
    for node in sorted(nodes, key=nodes.__getitem__):
        for name in _names(type(node)):
            handles = getattr(node, f"_raw_saved_{name}")
            if isinstance(handles, tuple):
                found += [Saved(node, name, at, handle) for at, handle in enumerate(handles)]
            else:
                found.append(Saved(node, name, None, handles))
    return found


def _names(kind: Any) -> list[str]:
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return ["tensors"]  # Not cached: `torch.func` makes a class for each call.
    return _names_in_builtin(kind)


@cache
def _names_in_builtin(kind: Any) -> list[str]:
    return [name[len("_raw_saved_") :] for name in dir(kind) if name.startswith("_raw_saved_")]
