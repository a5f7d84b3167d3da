"""The wrappers that transforms put on a tensor: who batches it, and who differentiates it."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from functx._torch.running import Transform, in_forward_ad, outside_transforms, running_transforms
from functx._torch.substituting import ENDED, of_substitute


def layers(x: Tensor) -> Iterator[tuple[Transform, Tensor]]:
    """Each transform that wraps `x`, innermost first, with `x` as that transform sees it.

    Only the wrappers tell whether a tensor is batched or tracked by an outer transform.
    """
    kinds = {transform.level: transform for transform in running_transforms()}
    while _functorch.is_functorch_wrapped_tensor(x):
        transform = kinds.get(_functorch.maybe_get_level(x))
        if transform is not None:  # A wrapper can outlive its transform, and is then inert.
            yield transform, x
        x = _functorch.get_unwrapped(x)


def is_batched(x: Tensor) -> bool:
    """Whether any running `vmap` batches `x`."""
    return len(batch_levels(x)) > 0


def is_batched_at(x: Tensor, level: int) -> bool:
    """`level in batch_levels(x)` while that `vmap` runs, for where that would take too long."""
    while (own := _functorch.maybe_get_level(x)) > level or own == ENDED:
        x = _functorch.get_unwrapped(x)
    return own == level


@of_substitute
def batch_levels(x: Tensor) -> set[int]:
    """The levels of the `vmap`s that batch `x`."""
    levels = set()
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            levels.add(_functorch.maybe_get_level(x))
        x = _functorch.get_unwrapped(x)
    return levels


class Derivatives(NamedTuple):
    """Who is taking derivatives with respect to a tensor."""

    autograd: bool  # `requires_grad`, underneath all transforms
    levels: set[int]  # the levels of `torch.func` transforms, and 0 for `forward_ad`


@of_substitute
def derivatives_of(x: Tensor) -> Derivatives:
    """Who differentiates `x`. Its own attributes speak only of the innermost transform."""
    recording, stack, levels = torch.is_grad_enabled(), running_transforms(), set()
    for transform, view in layers(x):
        inner_transforms = len(stack) - 1 - stack.index(transform)
        if transform.kind == "Jvp" and _has_tangent(view, inner_transforms):
            levels.add(transform.level)
        if transform.kind == "Grad" and recording and view.requires_grad:
            levels.add(transform.level)
        # A dual tensor that is made inside `grad` keeps its tangent on that transform's wrapper.
        if transform.kind == "Grad" and in_forward_ad() and _has_tangent(view, inner_transforms):
            levels.add(0)
    x = torch.func.debug_unwrap(x)
    if in_forward_ad() and not x.is_inference() and _has_tangent(x, inner_transforms=len(stack)):
        levels.add(0)
    return Derivatives(recording and x.requires_grad, levels)


def _has_tangent(x: Tensor, inner_transforms: int) -> bool:
    with ExitStack() as suspended:
        for _ in range(inner_transforms):
            suspended.enter_context(temporarily_pop_interpreter_stack())
        return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


@of_substitute
def whole_batch(x: Tensor) -> Tensor:
    """The plain tensor under all of `x`'s wrappers, with the dims of every `vmap` in front.

    The outermost `vmap` comes first. Use it under `outside_transforms`, for values that carry no
    derivative: it is how a size that depends on data is read where `.item()` is forbidden.
    """
    batch_dims = []
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            batch_dims.append(_functorch.maybe_get_bdim(x))
        elif _functorch.is_functionaltensor(x):
            torch._sync(x)
        x = _functorch.get_unwrapped(x)
    with outside_transforms():
        for done, dim in enumerate(reversed(batch_dims)):
            x = x.movedim(done + dim, done) if dim else x
        return x.detach()


def is_legacy_batched(x: Tensor) -> bool:
    """Whether `x` is batched by `is_grads_batched` or `vectorize`, which use an older `vmap`.

    Such a tensor hides its `requires_grad`, so a custom Function would silently cut its graph.
    """
    return _functorch.is_legacy_batchedtensor(x)


def version_of(x: Tensor) -> int:
    """A count of the in-place writes to `x` and its views, which nothing public reveals."""
    return 0 if x.is_inference() else x._version


@of_substitute
def is_recorded(x: Tensor) -> bool:
    """Whether any reverse pass tracks `x`. `requires_grad` speaks for one wrapper only."""
    while not x.requires_grad and _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x.requires_grad


def storage_id(x: Tensor) -> int | None:
    """A number that `x` shares with its aliases while any of them lives, under any wrappers.

    `data_ptr` is the same for all empty tensors, and raises for those that have no storage.
    """
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return torch._C._storage_address(x) if torch._C._has_storage(x) else None  # type: ignore[attr-defined]


def is_view(x: Tensor) -> bool:
    """Whether autograd takes `x` for a view, so that a write to it changes its base's graph."""
    return x._is_view()


def history_since(x: Tensor) -> int | None:
    """The `nodes_so_far` at which `x`, or what it is a view of, got its graph. None for a leaf."""
    node: Any = (x if x._base is None else x._base).grad_fn
    return None if node is None else node._sequence_nr()
