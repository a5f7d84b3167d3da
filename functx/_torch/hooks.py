"""Hooks on the autograd graph: noticing the user's, and ending a backward pass with one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from functx._torch.constants import while_tracing

_LOCK = threading.Lock()
_own_hooks = 0


def hooks_so_far() -> int:
    """A count that grows whenever a hook is put on a tensor or a node, which neither will tell.

    Those of `stopping_at` do not count, as another thread may be using it.
    """
    with _LOCK:
        return RemovableHandle.next_id - _own_hooks


@while_tracing
def has_traced_hook() -> bool:
    """Whether the compiler's front end has met a hook, which it notes but does not yet register."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    nodes = InstructionTranslator.current_tx().output.graph.nodes
    return any("register_hook" in str(node.target) for node in nodes)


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
