"""What a user's Function leaves on its `ctx`, with the tensors apart, for the transforms."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from functx._core.pytree import flatten
from functx._torch.calls import map_tensors, tensors_in

_HOLE = torch.empty(0, device="meta")


def emptied(value: Any) -> Any:
    """`value`, without holding on to its tensors."""
    return refilled(value, [_HOLE] * len(tensors_in(value)))


def refilled(value: Any, items: Iterable[Any]) -> Any:
    """`value` with `items` in the places of its tensors. Without any, it is the same object."""
    rest = iter(items)
    return map_tensors(lambda _: next(rest), value) if tensors_in(value) else value


def blank_context(needs_input_grad: Sequence[bool]) -> Any:
    """A `ctx` that belongs to no graph. Its methods only set attributes."""
    ctx: Any = FunctionCtx()
    ctx.needs_input_grad = tuple(needs_input_grad)
    return ctx


class Context:
    """The attributes of a `blank_context` that was filled in.

    Attributes:
        places: Where each of its tensors is in the list `known`, to which the others are appended.
        dirty: The places of the inputs that were written into.
        fixed: The places of the outputs that have no derivative.
    """

    def __init__(self, ctx: Any, known: list[Any]) -> None:
        def place_of(x: Tensor) -> int:
            if not any(x is y for y in known):
                known.append(x)
            return next(at for at, y in enumerate(known) if x is y)

        attributes = dict(vars(ctx))
        self.dirty, self.fixed = (
            [place_of(x) for x in attributes.pop(name, ())]
            for name in ("dirty_tensors", "non_differentiable")
        )
        self.wants_zeros = attributes.get("materialize_grads", True)
        self.places = [place_of(x) for x in tensors_in(attributes)]
        self.attributes = {name: emptied(value) for name, value in attributes.items()}

    def restored(self, tensors: Iterable[Tensor], needs: Sequence[bool], for_jvp: bool) -> Any:
        """The `ctx` for a rule, with `tensors` in the order of `places`."""
        ctx, rest = blank_context(()), iter(tensors)
        vars(ctx).update({name: refilled(value, rest) for name, value in self.attributes.items()})
        ctx.needs_input_grad = tuple(needs)
        ctx.saved_tensors = getattr(ctx, "saved_for_forward" if for_jvp else "to_save", ())
        return ctx

    def refuse_hidden_tensors(self, name: str, inputs: Sequence[Any]) -> None:
        """A batched tensor in a closure or an object would later be read by another `vmap`."""
        for x in flatten(self.attributes).leaves:
            may_hold = hasattr(x, "__dict__") and not isinstance(x, Tensor | type | Enum)
            if may_hold and not any(x is given for given in flatten(inputs).leaves):
                raise NotImplementedError(
                    f"{name} keeps a {type(x).__name__} on its ctx, in which vmap cannot follow "
                    "tensors; keep them with save_for_backward, or use functx.vmap"
                )
