"""TorchScript, whose own interpreter would run its operators without their rules."""

from typing import Any

import torch

from functx._portable.followers import FOLLOWERS
from functx._portable.rules import RULES
from functx._torch.running import in_forward_ad, in_transform
from functx._torch.scripts import operators_in, run_graph, unknown_nodes


def call_script(call: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`call(script, *args, **kwargs)`, where `call` is torch's."""
    if torch.jit.is_tracing() or not (torch.is_grad_enabled() or in_transform() or in_forward_ad()):
        return call(script, *args, **kwargs)
    graph = script.inlined_graph
    if not (unknown := unknown_nodes(graph)):
        return run_graph(script, graph, args, kwargs)
    for op in operators_in(graph):
        if op in FOLLOWERS or op in RULES:
            raise NotImplementedError(
                f"{op} needs a rule, which cannot reach into TorchScript that uses {unknown[0]}; "
                "call the Python function or module that the script was made from"
            )
    return call(script, *args, **kwargs)
