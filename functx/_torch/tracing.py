"""What the compiler's front end has traced so far, which it has no public way to show."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from functx._torch.constants import while_tracing


def traced_graph() -> Any:
    """The compiler's `OutputGraph`. Call it from a function that runs `while_tracing`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def _steps() -> list[Any]:
    return [node for node in traced_graph().graph.nodes if node.op.startswith("call_")]


@while_tracing
def steps_traced() -> int:
    """How many calls the graph holds."""
    return len(_steps())


def calls_traced(start: int) -> list[tuple[Any, tuple[Any, ...], dict[str, Any], Any]]:
    """Each call from `start` on, and its result, in meta tensors and in the sizes of this trace."""

    def known(x: Any) -> Any:
        return x.node.hint or 0 if isinstance(x, torch.SymInt) else x

    def example(node: Any) -> Any:
        x = node.meta.get("example_value")
        if isinstance(x, Tensor):
            return torch.empty([*map(known, x.shape)], device="meta")
        return known(x)

    return [
        (x.target, map_arg(x.args, example), dict(map_arg(x.kwargs, example)), example(x))
        for x in _steps()[start:]
    ]


@while_tracing
def calls_builtin_abs(start: int) -> bool:
    """Whether a call from `start` on is Python's `abs` of a tensor, which no mode is shown."""
    steps = [x for x in _steps()[start:] if isinstance(x.meta.get("example_value"), Tensor)]
    return any(step.target in (abs, operator.abs, "__abs__") for step in steps)


@while_tracing
def reads_earlier_tensors(first: int, last: int, start: int) -> bool:
    """Whether a call from `start` on takes a tensor that one from `first` to `last` has made."""
    steps = _steps()
    earlier = {x for x in steps[first:last] if isinstance(x.meta.get("example_value"), Tensor)}
    return any(earlier.intersection(step.all_input_nodes) for step in steps[start:])
