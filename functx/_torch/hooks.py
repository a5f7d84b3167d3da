"""Hooks on the autograd graph: noticing the user's, and steering a backward pass with them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from functx._torch.constants import while_tracing
from functx._torch.intercepting import Handler, _Interceptor
from functx._torch.tracing import traced_graph

_LOCK = threading.Lock()
_own_hooks = 0


def hooks_so_far() -> int:
    """A count that grows whenever a hook is put on a tensor or a node, which neither will tell.

    Those of `own_hooks` do not count, as another thread may be using it.
    """
    with _LOCK:
        return RemovableHandle.next_id - _own_hooks


@while_tracing
def has_traced_hook() -> bool:
    """Whether the compiler's front end has met a hook, which it notes but does not yet register."""
    return any("register_hook" in str(node.target) for node in traced_graph().graph.nodes)


@contextmanager
def own_hooks(register: Callable[[], list[RemovableHandle]]) -> Iterator[None]:
    """Keep the hooks that `register` puts on for the block. They are not the user's."""
    global _own_hooks
    with _LOCK:
        handles = register()
        _own_hooks += len(handles)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def stopping_at(nodes: list[Node]) -> AbstractContextManager[None]:
    """Let a backward pass give the cotangents that reach `nodes`, but not go on through them."""
    return own_hooks(lambda: [node.register_prehook(lambda g: (None,) * len(g)) for node in nodes])


def intercept_this_step(handler: Handler) -> None:
    """From a node's prehook, hand `handler` its operators, and the sums that its results join.

    No hook runs after those sums. The engine itself resets the thread's modes for each step.
    """
    torch._C._push_on_torch_dispatch_stack(_Interceptor(handler, as_trace=False))
