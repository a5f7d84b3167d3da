"""What the nodes of an autograd graph remember of the operations that made them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from functx._torch.operators import unwatched
from functx._torch.running import outside_transforms

_LOCK = threading.Lock()
_own_hooks = 0


def results_of(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each result of the operation that made `node`.

    The results themselves are gone, and nothing public describes them.
    """
    return node._input_metadata


def argument_of(node: Node, name: str) -> Any:
    """The argument `name` of the operation that made `node`, or None if it has no such argument.

    Negative integers are stored as unsigned ones. A `cat` does not show the `shapes` of its
    operands, but its backward pass does.
    """
    if name == "shapes":
        with unwatched(), outside_transforms():
            whole = torch.empty([int(n) for n in results_of(node)[0].shape], device="meta")
            parts = node(whole)  # type: ignore[operator]
        return tuple([tuple(x.shape) for x in (parts if isinstance(parts, tuple) else [parts])])
    return _signed(getattr(node, f"_saved_{name}", None))


def _signed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_signed(item) for item in value])
    if isinstance(value, torch.SymInt):
        return int(value)
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def hooks_so_far() -> int:
    """A count that grows whenever a hook is put on a tensor or a node, which neither will tell.

    Those of `stopping_at` do not count, as another thread may be using it.
    """
    with _LOCK:
        return RemovableHandle.next_id - _own_hooks


@contextmanager
def stopping_at(nodes: list[Node]) -> Iterator[None]:
    """Let a backward pass give the cotangents that reach `nodes`, but not go on through them."""
    global _own_hooks
    with _LOCK:
        handles = [node.register_prehook(lambda given: (None,) * len(given)) for node in nodes]
        _own_hooks += len(handles)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
