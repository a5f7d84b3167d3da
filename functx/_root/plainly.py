"""Running any Python, SciPy included, on plain tensors, whatever transforms are running."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.utils.weak import WeakIdKeyDictionary

from functx._effects.reads import peel, substituting
from functx._torch.calls import Calls
from functx._torch.running import in_transform
from functx._torch.substituting import are_of_vmap, batched_like, level_of
from functx._torch.wrappers import whole_batch

BATCHED_CLOSURE = (
    "custom_root solves one example at a time, so it cannot use a tensor that vmap batches and "
    "that residual, solver or solve closes over; pass that tensor in args"
)


def for_each_example(f: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
    """`f(*tensors)`, called with no transform running, once for each example of every `vmap`.

    Neither `tensors` nor the results carry derivatives.
    """
    return _ForEachExample.apply(f, *tensors) if in_transform() else f(*tensors)


class _ForEachExample(torch.autograd.Function):
    @staticmethod
    def forward(f: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(f(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], f: Any, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        if info.batch_size == 0:
            raise ValueError(
                "custom_root got an empty batch from vmap; give it an example to solve"
            )
        pairs = list(zip(tensors, in_dims[1:], strict=True))
        results = [
            for_each_example(f, *[x if dim is None else x.select(dim, at) for x, dim in pairs])
            for at in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


class Closure:
    """The tensors that a function closes over, and that autograd or a transform tracks."""

    def __init__(self) -> None:
        self._tracked = WeakIdKeyDictionary()  # Weak, so that intermediate results drop out.
        self._wrapped = in_transform()

    def noting(self) -> Calls:
        """A context in which to run the function, to learn what it reads."""

        def note(x: Tensor) -> Tensor:
            if x.requires_grad or debug_unwrap(x) is not x:
                self._tracked[x] = True
            return x

        return substituting(note)

    @contextmanager
    def detached(self, grad_mode: bool) -> Iterator[None]:
        """Inside `for_each_example`, have operations read plain tensors in place of those."""
        with torch.set_grad_enabled(grad_mode):
            if not (self._wrapped or self._tracked):
                yield
                return
            try:
                with substituting(self._untracked):
                    yield
            except RuntimeError as error:
                if self._wrapped:
                    error.add_note(
                        "This ran in custom_root, under a transform. A tensor made under that one "
                        "must come through args, if it is to be an argument of grad or jacrev here."
                    )
                raise

    def _untracked(self, x: Tensor) -> Tensor:
        """`x`, with a plain tensor for the one from outside that it is, or that a `vmap` maps."""
        wrappers, outside = peel(x, 0, self._tracked.__contains__)
        if not (are_of_vmap(wrappers) and (outside in self._tracked or level_of(outside) > 0)):
            return x
        plain = whole_batch(outside)
        if plain.ndim > outside.ndim:
            raise ValueError(BATCHED_CLOSURE)
        return batched_like(wrappers, plain)
