"""What a function mode asks about the tensors that it remembers, eagerly and under the compiler."""

import torch
from torch import Tensor
from torch._C import _functorch

from functx._torch.constants import only_inlined, while_tracing
from functx._torch.questions import can_read_values, is_plain
from functx._torch.substituting import substitute_of
from functx._torch.tracing import traced_graph
from functx._torch.wrappers import version_of


def can_read_cheaply(x: Tensor) -> bool:
    """Whether the values of `x` may steer Python, at no cost of a sync."""
    return can_read_values(x) and is_plain(x) and x.is_cpu


def extremes(x: Tensor, absolute: bool = False) -> tuple[float, float] | None:
    """The least and greatest entry over all examples, or None if reading them would cost a sync.

    No mode sees the reading, so a run that is recorded does not depend on it.
    """
    if not can_read_cheaply(x):
        return None
    x = substitute_of(x) if torch._C._len_torch_function_stack() else x
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_functionaltensor(x):
            return None
        x = _functorch.get_unwrapped(x)
    hidden = torch._C
    with hidden.DisableTorchFunction(), hidden._DisableFuncTorch(), hidden._DisableTorchDispatch():
        if not x.numel():
            return None
        x = x.detach()
        low, high = (x.abs() if absolute or x.is_complex() else x).aminmax()
        return low.item(), high.item()


def may_be_set(flags: Tensor) -> bool:
    """False if no flag is set in any example, and that is cheap to see."""
    return flags.numel() > 0 and ((found := extremes(flags)) is None or bool(found[1]))


def writes_to(x: Tensor) -> int:
    """A count of the writes to `x` and its views, under any wrappers and when compiled."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_writes_to_x()
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_functionaltensor(x):
            return torch._functionalize_mutation_counter(x)
        x = _functorch.get_unwrapped(x)
    return version_of(x)


@while_tracing
def _traced_writes_to_x() -> int:
    """Traced, `_version` is a number that no branch may read. Its fake tensor has a real one."""
    variable = traced_graph().current_tx.symbolic_locals["x"]
    return version_of(torch.func.debug_unwrap(variable.as_proxy().node.meta["example_value"]))


@while_tracing
def traced_graph_id() -> str:
    """Names the graph that is being traced. Each branch of a `torch.cond` is one of its own.

    Only objects that were made in the same graph may be changed there, or keep its tensors.
    """
    graph = traced_graph()
    return f"{graph.dynamo_compile_id} {id(graph.current_tracer)}"


@only_inlined
def saving_hook() -> object:
    """What takes the tensors that are saved for backward, as under torch's checkpoint, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def operator_watcher() -> object:
    """The innermost dispatch mode, or None."""
    depth = torch._C._len_torch_dispatch_stack()
    return torch._C._get_dispatch_stack_at(depth - 1) if depth else None
