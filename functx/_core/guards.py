"""Checks of a tensor's values that also raise under `vmap`, tracing and the compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.opaque import define_operator
from functx._torch.questions import anywhere
from functx._torch.running import is_traced


class RefusalError(ValueError):
    """A fault in `f` or its pattern that a compiled call could miss, and so rehearses for."""


class MissingEntryError(ValueError):
    """An entry outside a pattern, which is large enough for compiled code to find too."""


_ERRORS = {x.__name__: x for x in (ValueError, IndexError, NotImplementedError, MissingEntryError)}


def checked(
    x: Tensor,
    bad: Tensor,
    culprits: Tensor,
    message: str,
    numbers: Sequence[int] = (),
    error: str = "ValueError",
) -> Tensor:
    """Return `x`, or raise if any entry of `bad` is true.

    Go on with the returned tensor: the compiler drops a check whose result is unused.

    Args:
        x: What to return.
        bad: Where the input is at fault.
        culprits: Values shaped like `bad`. The first bad one fills `{value}` in the message.
        message: A format string.
        numbers: Sizes for `{0}`, `{1}`, ... in the message. They stay symbolic when compiled.
        error: "ValueError", "IndexError", "NotImplementedError" or "MissingEntryError".
    """
    if is_traced():
        passed = torch.ops.functx.check(bad, culprits.detach(), message, list(numbers), error)
        return torch.where(passed, x, torch.zeros_like(x))
    if anywhere(bad):
        torch.ops.functx.check(bad, culprits.detach(), message, list(numbers), error)
    return x


def _check(bad: Tensor, culprits: Tensor, message: str, numbers: list[int], error: str) -> Tensor:
    if bad.any():
        bad, culprits = torch.broadcast_tensors(bad, culprits)
        raise _ERRORS[error](message.format(*numbers, value=culprits[bad][0].item()))
    return bad.new_ones(())


def _check_batch(
    _: Any, in_dims: tuple[int | None, ...], bad: Tensor, culprits: Tensor, *rest: Any
) -> tuple[Tensor, None]:
    bad, culprits = (
        x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
        for x, dim in zip((bad, culprits), in_dims[:2], strict=True)
    )
    return torch.ops.functx.check(bad, culprits, *rest), None


define_operator(
    "check(Tensor bad, Tensor culprits, str message, SymInt[] numbers, str error) -> Tensor",
    _check,
    lambda bad, *_: bad.new_empty(()),
    _check_batch,
)
