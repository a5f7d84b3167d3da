"""Quick kernels for a graph that is differentiated just once.

`transformable` spells attention and LayerNorm out, because it cannot know that. And `vmap` turns a
fused kernel into several passes over memory. Each rule here takes the arguments of the function
that it stands for, and returns None if it does not apply.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import debug_unwrap

from functx._core.modes import is_autocast
from functx._per_sample.arguments.bypassing import OwnParameters
from functx._per_sample.arguments.problem import Problem
from functx._torch.calls import tensors_in
from functx._torch.intercepting import handlers
from functx._torch.questions import is_eager
from functx._torch.running import in_forward_ad, transform_count
from functx._torch.saved import is_packing
from functx._torch.wrappers import is_batched, is_view
from functx._vmap import Interruption, Randomness, Watcher

_LARGE = 2**15  # entries of all samples, from which a pass over them takes longer than a rule
_LARGE_EXPERTS = 2**19  # entries of their weights


def _is_large(x: Any) -> bool:
    """Whether `x` is a large batch on the CPU, with no graph under its wrappers."""
    if type(x) is not Tensor or (plain := debug_unwrap(x)).numel() < _LARGE:
        return False
    return x.is_cpu and is_batched(x) and not plain.requires_grad


def _have_one_type(x: Tensor, *others: Tensor) -> bool:
    return all(y.dtype == x.dtype for y in others)


def _plus_bias(product: Tensor, bias: Tensor) -> Tensor:
    return product + bias if is_view(product) else product.add_(bias)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if bias is None or bias.ndim != 1 or not (_is_large(input) and _have_one_type(input, bias)):
        return None
    return _plus_bias(F.linear(input, weight), bias)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor | None:
    if scales or not (_is_large(mat1) and _have_one_type(mat1, input)):
        return None
    return _plus_bias(torch.mm(mat1, mat2), input)


def _layer_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if not _have_one_type(input, *tensors_in(args, kwargs)):
        return None
    return torch.layer_norm(input, *args, **kwargs)


_FUSED: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
}
_ANY_ORDER = {F.linear, torch.addmm}
# One backward pass without `vmap` is right through these as they are.
_NATIVE = {F.layer_norm, torch.layer_norm, F.instance_norm, F.embedding_bag, F.grid_sample}
_NATIVE |= {F.scaled_dot_product_attention, F.multi_head_attention_forward}
_NATIVE |= {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class KernelWatcher(Watcher):
    """Uses those kernels until it turns out that the graph is differentiated again.

    Attributes:
        is_plain: Whether no transform or trace is running around the call.
        unrecorded: The tensors that were read without a graph, as reentrant checkpointing does.
    """

    def __init__(self, randomness: Randomness, problem: Problem) -> None:
        super().__init__(randomness)
        self.problem, self.is_plain = problem, is_eager() and not in_forward_ad()
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in problem.params.leaves)
        self._is_first_order, self._has_relied_on_that = self.is_plain and not tracked, False

    def start_run(self, branches: Any) -> None:
        super().start_run(branches)
        self.unrecorded: dict[int, Tensor] = {}
        self.parameters = OwnParameters()
        self._has_relied_on_that = False
        self._depth = transform_count() + (branches is not None or not self.is_plain)  # with `vjp`

    def sees_all(self) -> bool:
        return is_packing() or (self.branches is None and not torch.is_grad_enabled())

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.branches is None:
            if self.is_plain and not torch.is_grad_enabled():
                self.unrecorded |= {id(x): x for x in tensors_in(args, kwargs) if x.requires_grad}
            if func in _NATIVE and self._may_choose():
                self._has_relied_on_that = True
                return func(*args, **kwargs)
        elif "grouped_mm" in getattr(func, "__name__", ""):
            # Under `vmap`, every expert works on as many tokens as the busiest could get.
            if self.is_plain and args[1].numel() > _LARGE_EXPERTS:
                raise self.loop("each has its own share of tokens for each expert")
        elif func in _FUSED:
            may_fuse = self._may_choose() and not (handlers() or is_autocast(self.problem.device))
            if may_fuse and (result := _FUSED[func](*args, **kwargs)) is not None:
                self._has_relied_on_that |= func not in _ANY_ORDER
                return result
        return super().run(func, types, args, kwargs)

    def before_module(self, module: nn.Module) -> None:
        super().before_module(module)
        if not self.problem.layers:
            self.parameters.before_module(module)

    def _may_choose(self) -> bool:
        """Not inside a transform of `f`'s own, nor once a rule has to see every call."""
        is_ours = transform_count() == self._depth and not in_forward_ad()
        return self._is_first_order and is_ours and not self.followers

    def needs_higher_orders(self) -> None:
        """The graph will be differentiated more than once."""
        self._is_first_order = False
        if self._has_relied_on_that:
            raise Interruption(self)

    def loop(self, reason: str) -> Interruption:
        """What to raise if the samples of this model had better run one at a time, from now on."""
        self.problem.request.setbacks.lasting = reason
        return Interruption(self, loop_because=reason)

    def on_autograd(self, func: Any, args: Any, kwargs: Any) -> None:
        self.needs_higher_orders()


@contextmanager
def casting_afresh() -> Iterator[None]:
    """Autocast would keep every run's casts of the weights."""
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
