"""The tensors that autograd has saved for a backward pass.

`saved_tensors_hooks` would reach them too, but `torch.func` refuses to run inside it.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import dropwhile, takewhile
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from functx._torch.graph import nodes_below, nodes_so_far, saved_tensor_names

_TRANSFORMS_FILE = eager_transforms.__file__
_END_OF_GRAD = ["_autograd_grad", "grad_and_value_impl"]


class Saved(NamedTuple):
    """One saved tensor: the attribute `name` of `node`, or the item `at` of that."""

    node: Node
    name: str
    at: int | None
    handle: Any  # takes `register_hooks(pack, unpack)`
    owner: Any  # In torch 2.11 a custom Function's node lives only as long as what follows it.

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
        is_custom = isinstance(self.node, BackwardCFunction)
        value = getattr(self.node, "saved_tensors" if is_custom else f"_saved_{self.name}")
        return value if self.at is None else value[self.at]


def saved_since(count: int, outputs: list[Tensor], inputs: Iterable[Tensor]) -> list[Saved]:
    """What the nodes between `inputs` and `outputs` hold, if made since `count`, oldest first."""
    made, ends = range(count, nodes_so_far()), {x.grad_fn for x in inputs}

    def is_inside(node: Any) -> bool:
        return node not in ends and node._sequence_nr() in made

    nodes: Iterable[Any] = nodes_below([y.grad_fn for y in outputs], through=is_inside)
    found = []
    for node in sorted(filter(is_inside, nodes), key=lambda node: node._sequence_nr()):
        is_custom = isinstance(node, BackwardCFunction)
        for name in ["tensors"] if is_custom else saved_tensor_names(node.__class__):
            handles = getattr(node, f"_raw_saved_{name}")
            listed = enumerate(handles) if isinstance(handles, tuple) else [(None, handles)]
            owner = outputs if is_custom else None
            found += [Saved(node, name, at, handle, owner) for at, handle in listed]
    return found


def is_last_pass(thread: int) -> bool:
    """Whether the running backward pass is the one with which a `torch.func.grad` ends.

    `grad` has that pass keep the graph and record another, though it then discards both. Only the
    call stack tells it from a pass that `f` starts. A device runs it in a thread of its own, while
    `thread`, which made the graph, waits.
    """
    engine = torch.autograd.graph._engine_run_backward.__code__
    for own in dict.fromkeys([threading.get_ident(), thread]):
        codes = _call_stack(own)
        if engine in codes:
            callers = takewhile(lambda code: code is not engine, codes[codes.index(engine) + 1 :])
            # Function modes come between the engine and the transform that started it.
            starters = dropwhile(lambda code: code.co_filename != _TRANSFORMS_FILE, callers)
            return [code.co_name for code in starters][:2] == _END_OF_GRAD
    return False


def release_saved(ctx: Any) -> None:
    """Free the tensors that a custom Function saved, although the pass keeps the graph."""
    for handle in ctx._raw_saved_tensors:
        handle.register_hooks(lambda _: None, lambda _: None)


def watch_hooks(x: Tensor) -> Callable[[], bool]:
    """A function that says whether `x` has since been given a hook, even once `x` has gone.

    Only the table of its hooks tells, which is made here as `register_hook` would make it.
    """
    if x._backward_hooks is None:
        x._backward_hooks = OrderedDict()
        x.grad_fn._register_hook_dict(x)  # type: ignore[union-attr]
    hooks = x._backward_hooks
    known = set(hooks)
    return lambda: not known.issuperset(hooks)


def _call_stack(thread: int) -> list[CodeType]:
    codes, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        codes.append(frame.f_code)
        frame = frame.f_back
    return codes


def is_packing() -> bool:
    """Whether hooks take the tensors that are saved for backward, as under checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
