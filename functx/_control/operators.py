"""`torch.cond` and `torch.while_loop`, which become functx's inside its transforms."""

from collections.abc import Sequence
from typing import Any

import torch

from functx._control.branches import cond
from functx._control.loops import while_loop
from functx._portable import BODIES
from functx._torch.higher_order import (
    CONTROL_FLOW,
    cond_operator,
    structure_of_carry,
    while_loop_operator,
)
from functx._torch.questions import can_read_graph
from functx._torch.trees import torch_pytree


def _while_loop(cond_fn: Any, body_fn: Any, leaves: Sequence[Any], fixed: Sequence[Any]) -> Any:
    def step(*leaves: Any) -> list[Any]:
        return torch_pytree.tree_leaves(body_fn(*leaves, *fixed))

    last = while_loop(lambda *leaves: cond_fn(*leaves, *fixed), step, leaves)
    structure = structure_of_carry(body_fn)
    return last if structure is None else torch_pytree.tree_unflatten(last, structure)[0]


CONTROL_FLOW.update({torch.cond: cond, torch.while_loop: while_loop})
for _operator, _body in ((cond_operator, cond), (while_loop_operator, _while_loop)):
    CONTROL_FLOW[_operator], BODIES[_operator] = _body, (_body, lambda _: can_read_graph())
