"""Under plain autograd: the graph stays as it is, and the tensors that it saved are dropped.

The first of them that a backward pass asks for makes `f` run again, to build a twin graph that
holds them all. Hooks, custom Functions and higher derivatives thus work as they do without it.
"""

from dataclasses import dataclass
from typing import cast
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from functx._checkpoint.first_run import FirstRun
from functx._checkpoint.rerun import Rerun
from functx._checkpoint.second_run import not_repeatable
from functx._core.eager import uncompiled
from functx._torch.calls import unseen
from functx._torch.graph import nodes_so_far
from functx._torch.intercepting import unwatched
from functx._torch.saved import Saved, saved_since
from functx._torch.substituting import without_transforms


def drop_saved_tensors(run: FirstRun, first_node: int) -> None:
    """Free the tensors that `run` made and its graph saved. The graph began at `first_node`."""
    with unseen(), unwatched():
        saved = saved_since(first_node, list(run.outputs.values()), run.inputs.values())
        graph = _Graph(run, saved)
        for at, own in enumerate(saved):
            content = own.content
            if isinstance(content, _Slot):  # A checkpoint inside this one need keep nothing.
                content.graph, graph.slots[at] = graph, content
            elif content is not None and not own.is_packed and run.has_allocated(content):
                graph.slots[at] = slot = _Slot(graph, content.shape)
                own.handle.register_hooks(lambda _, slot=slot: slot, lambda s: s.graph.unpack(s))


@dataclass(eq=False)
class _Slot:
    """What a node holds in place of a tensor."""

    graph: "_Graph"
    shape: torch.Size
    twin: Saved | None = None


class _Graph:
    """Builds the twin of a graph. It lives until the last of its slots is released."""

    def __init__(self, run: FirstRun, saved: list[Saved]) -> None:
        self.rerun, self.inputs, self.outputs = Rerun(run), run.inputs, list(run.outputs)
        self.layout = _layout(saved)
        self.slots: WeakValueDictionary[int, _Slot] = WeakValueDictionary()
        self.in_use: WeakSet[_Slot] = WeakSet()

    def unpack(self, slot: _Slot) -> Tensor:
        if slot.twin is None:
            uncompiled(self._refill)()
        twin = cast(Saved, slot.twin)
        # The twin graph is freed as the pass moves on. Until then a node may ask again.
        for earlier in list(self.in_use):
            if earlier.twin is None or earlier.twin.node is not twin.node:
                earlier.twin = None
                self.in_use.remove(earlier)
        self.in_use.add(slot)
        value = twin.unpack()
        if value is None or value.shape != slot.shape:
            raise not_repeatable("computed tensors of other shapes")
        return value.detach()

    def _refill(self) -> None:
        with without_transforms(), torch.inference_mode(False):
            inputs = [
                x.detach().requires_grad_(read.requires_grad) for read, x in self.inputs.items()
            ]
            first_node = nodes_so_far()
            saved = saved_since(first_node, self.rerun(inputs, self.outputs), inputs)
        if _layout(saved) != self.layout:
            raise not_repeatable("ran other operations")
        self.in_use.clear()
        for at, slot in list(self.slots.items()):
            slot.twin = saved[at]


def _layout(saved: list[Saved]) -> list[tuple[str, str]]:
    return [(own.node.name(), own.name) for own in saved]
