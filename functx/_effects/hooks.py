"""Whether a call put a hook on its autograd graph, so that no step of that may be skipped."""

from collections.abc import Callable

from functx._torch.hooks import has_traced_hook, hooks_so_far
from functx._torch.questions import can_read_graph


def watch_for_hooks() -> Callable[[], bool]:
    """A function that says whether a hook may have been registered since this call."""
    if not can_read_graph():
        return lambda: can_read_graph() or has_traced_hook()  # A graph break loses track.
    before = hooks_so_far()
    return lambda: hooks_so_far() != before
