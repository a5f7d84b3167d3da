"""What masked control flow needs: single samples of a batch, and what a call may write."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from functx._torch.constants import while_tracing
from functx._torch.running import transform_count

_MODES = torch._C._TorchDispatchModeKey
# Python's operators that write, and have no schema
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
_AUGMENTED = {"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)}


def has_values(x: Tensor) -> bool:
    """`can_read_values`, but true during the detection of a pattern, which follows branches."""
    tracer, fake = map(torch._C._get_dispatch_mode, (_MODES.PROXY, _MODES.FAKE))
    is_recording = tracer is not None and not getattr(tracer, "as_trace", False)
    return not (is_recording or fake is not None or torch.jit.is_tracing() or x.is_meta)


def one_sample(x: Tensor, positions: dict[int, int]) -> Tensor:
    """The constant that `x` is at a position in each of some `vmap`s, given by their levels.

    Indexing cannot reach a dim that a `vmap` hides. Call it where no function mode sees it.
    """
    wrappers = []
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            wrappers.append((_functorch.maybe_get_level(x), _functorch.maybe_get_bdim(x)))
        elif _functorch.is_functionaltensor(x):
            torch._sync(x)
        x = _functorch.get_unwrapped(x)
    kept: list[int] = []  # the levels of the leading dims
    with torch._C._DisableFuncTorch():
        x = x.detach()
        for level, dim in reversed(wrappers):
            if level in positions:
                x = x.select(len(kept) + dim, positions[level])
            else:
                x = x.movedim(len(kept) + dim, len(kept))
                kept.append(level)
    for level in kept:
        x = _functorch._add_batch_dim(x, 0, level)
    return x


@contextmanager
def back_at(level: int) -> Iterator[None]:
    """Suspend the transforms inside the one at `level`, so that they wrap no result."""
    with ExitStack() as suspended:
        for _ in range(transform_count() - level):
            suspended.enter_context(temporarily_pop_interpreter_stack())
        yield


@while_tracing
def may_be_view(name: str) -> bool:
    """Whether the function of this name may return memory of its first argument."""
    aliases = [y.alias_info for schema in _schemas_of(name) for y in schema.returns]
    return name in ("__get__", "__getitem__") or any(alias is not None for alias in aliases)


@while_tracing
def writes_to_its_first(name: str) -> bool:
    """Whether the function of this name works in place, in a form that the compiler can ask."""
    return name in _AUGMENTED or any(schema.arguments[0].is_write for schema in _schemas_of(name))


def _schemas_of(name: str) -> list[Any]:
    """Those without `out=` that start with a tensor. TorchScript has others, for lists."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    schemas = [s for s in schemas if s.arguments and not any(x.is_out for x in s.arguments)]
    return [s for s in schemas if isinstance(s.arguments[0].type, torch.TensorType)]
