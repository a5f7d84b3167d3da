"""Under plain autograd: the graph stays as it is, and the tensors that it saved are dropped.

The first of them that a backward pass asks for makes `f` run again, to build a twin graph that
holds them all. Hooks, custom Functions and higher derivatives thus work as they do without it.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from functx._checkpoint.runs import Call, not_repeatable
from functx._core.eager import uncompiled
from functx._torch.operators import unwatched
from functx._torch.saved import Saved, node_count, saved_since
from functx._torch.substituting import storage_of, unseen, without_transforms


def drop_saved_tensors(call: Call, first_node: int) -> None:
    """Free what the graph of `call` has saved, but for its inputs. It began at `first_node`."""
    with unseen(), unwatched():
        saved = saved_since(first_node, call.outputs.values(), call.inputs)
        graph, kept = _Graph(call, saved), {storage_of(x) for x in call.inputs}
        for at, own in enumerate(saved):
            content = own.content
            if isinstance(content, _Slot):  # A checkpoint inside this one need keep nothing.
                graph.adopt(content, at)
            elif content is not None and not own.is_packed and storage_of(content) not in kept:
                slot = graph.adopt(_Slot(graph, content.shape), at)
                own.handle.register_hooks(lambda _, slot=slot: slot, _Slot.unpack)


@dataclass(eq=False)
class _Slot:
    """What a node holds in place of a tensor."""

    graph: "_Graph"
    shape: torch.Size
    twin: Saved | None = None

    def unpack(self) -> Tensor:
        if self.twin is None:
            uncompiled(self.graph.refill)()
        twin, self.twin = self.twin, None  # The twin graph is freed as the backward pass goes.
        assert twin is not None
        value = twin.unpack()
        if value is None or value.shape != self.shape:
            raise not_repeatable("computed tensors of other shapes")
        return value.detach()


class _Graph:
    """Builds the twin of a graph. It lives until the last of its slots is released."""

    def __init__(self, call: Call, saved: list[Saved]) -> None:
        self.rerun, self.inputs, self.outputs = call.rerun, call.inputs, list(call.outputs)
        self.layout = _layout(saved)
        self.slots: weakref.WeakValueDictionary[int, _Slot] = weakref.WeakValueDictionary()

    def adopt(self, slot: _Slot, at: int) -> _Slot:
        slot.graph, self.slots[at] = self, slot
        return slot

    def refill(self) -> None:
        with without_transforms(), torch.inference_mode(False):
            tracked = zip(self.inputs, self.rerun.notes.reads, strict=True)
            inputs = [x.detach().requires_grad_(read.requires_grad) for x, read in tracked]
            first_node = node_count()
            saved = saved_since(first_node, self.rerun(inputs, self.outputs), inputs)
        if _layout(saved) != self.layout:
            raise not_repeatable("ran other operations")
        for at, slot in list(self.slots.items()):
            slot.twin = saved[at]


def _layout(saved: list[Saved]) -> list[tuple[str, str]]:
    return [(own.node.name(), own.name) for own in saved]
