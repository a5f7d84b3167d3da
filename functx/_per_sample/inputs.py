"""Checking the function, the parameters and the batch, and adapting a module to one sample."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from functx._core import memory, pytree
from functx._core.checks import as_tensor, describe
from functx._core.pytree import Flat, Skeleton, Tree
from functx._torch.modules import mixes_the_batch
from functx._torch.running import in_transform, is_traced
from functx._torch.wrappers import whole_batch


class Batch(NamedTuple):
    """The arguments that hold the samples, taken apart."""

    leaves: list[Tensor]
    skeleton: Skeleton

    @property
    def size(self) -> int:
        return self.leaves[0].shape[0]

    def part(self, rows: slice | Tensor) -> "Batch":
        return Batch([leaf[rows] for leaf in self.leaves], self.skeleton)


def as_batch(args: tuple[Any, ...], dtype: torch.dtype | None = None, name: str = "batch") -> Batch:
    """`args` as tensors that agree in the length of dim 0, for parameters of type `dtype`."""
    args = tuple(
        [as_tensor(arg, name, meets=dtype) if _is_list_of_numbers(arg) else arg for arg in args]
    )
    leaves, skeleton = pytree.flatten(args)
    if not leaves:
        raise TypeError(f"{name} holds no tensor; pass the samples after params, along dim 0")
    for at, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor) and hasattr(leaf, "__array__"):
            leaves[at] = leaf = as_tensor(leaf, name)
        if not isinstance(leaf, Tensor) or leaf.ndim == 0:
            raise TypeError(
                f"{pytree.leaf_name(name, skeleton, at)} must be a tensor with the samples along "
                f"dim 0, got {describe(leaf)}; let f close over whatever all samples share"
            )
        if leaf.shape[0] != leaves[0].shape[0]:
            raise ValueError(
                f"{pytree.leaf_name(name, skeleton, at)} holds {leaf.shape[0]} samples and "
                f"{pytree.leaf_name(name, skeleton, 0)} holds {leaves[0].shape[0]}; give them one "
                "length along dim 0, or let f close over whatever all samples share"
            )
    return Batch(leaves, skeleton)


def _is_list_of_numbers(arg: Any) -> bool:
    if not isinstance(arg, list | range) or len(arg) == 0:
        return False
    return isinstance(arg[0], int | float) or _is_list_of_numbers(arg[0])


def as_params(params: Tree, f: Callable[..., Any]) -> Flat:
    """`params` taken apart, once they are known to suit `f`."""
    leaves, skeleton = pytree.flatten(params)
    if not leaves:
        raise ValueError("params holds no tensor; pass at least one parameter to differentiate")
    for at, leaf in enumerate(leaves):
        if not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
            fix = "let f close over it"
            if isinstance(leaf, nn.Module):
                fix = "use params_of(module)"
            elif isinstance(leaf, Tensor) and leaf.is_complex():
                fix = "pass torch.view_as_real of it, and undo that in f"
            raise TypeError(
                f"{pytree.leaf_name('params', skeleton, at)} must be a real floating-point "
                f"tensor, got {describe(leaf)}; {fix}"
            )
    if isinstance(f, nn.Module):
        _check_fit(params, f)
        _check_no_batch_statistics(f)
    return Flat(leaves, skeleton)


def _check_fit(params: Tree, module: nn.Module) -> None:
    fix = "pass params_of(module), or some of its entries"
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict when f is a module, got {describe(params)}; {fix}")
    own = {
        **dict(module.named_buffers(remove_duplicate=False)),
        **dict(module.named_parameters(remove_duplicate=False)),
    }
    for name, value in params.items():
        if name not in own:
            raise ValueError(f"params has the key {name!r}, which the module lacks; {fix}")
        if not isinstance(value, Tensor) or value.shape != own[name].shape:
            raise ValueError(
                f"params[{name!r}] is {describe(value)}, but the module's has shape "
                f"{tuple(own[name].shape)}; {fix}"
            )


def _check_no_batch_statistics(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if mixes_the_batch(layer):
            state = "is in training mode" if layer.training else "has no running statistics"
            raise ValueError(
                f"{type(layer).__name__} '{name}' of f {state}, so it mixes the samples of a "
                "batch; call .eval() on a BatchNorm that tracks its statistics, or use GroupNorm"
            )


def check_batch_first(module: nn.Module) -> None:
    """Refuse a stock module that would take a batch of one for a sequence of one."""

    def is_stock(layer: nn.Module) -> bool:  # Any other forward may do its own transposing.
        return type(layer).forward.__module__.startswith("torch.nn.")

    layers = list(module.modules())
    deciding = layers if isinstance(module, nn.Sequential) else [module]
    if all(map(is_stock, deciding)) and not all(getattr(m, "batch_first", True) for m in layers):
        raise ValueError(
            f"f is a {type(module).__name__} with batch_first=False, which does not take a batch "
            "along dim 0; build it with batch_first=True, or pass a function of one sample"
        )


def call_on_sample(f: Callable[..., Any], params: Tree, sample: tuple[Any, ...]) -> Tree:
    """`f(params, *sample)`, where a module is given a batch of one."""
    if not isinstance(f, nn.Module):
        return f(params, *sample)
    if type(f) in (nn.RNN, nn.LSTM, nn.GRU):  # Their states would have the batch along dim 1.
        return functional_call(f, params, sample)
    outputs = functional_call(f, params, pytree.tree_map(lambda x: x[None], sample))
    return pytree.tree_map(_without_batch_dim, outputs)


def _without_batch_dim(output: Any) -> Any:
    if not isinstance(output, Tensor) or output.ndim == 0:
        return output
    if output.shape[0] != 1:
        raise ValueError(
            f"the module f returned {describe(output)} for a batch of one, which does not have "
            "the batch along dim 0; pass a function of one sample that calls functional_call"
        )
    return output.squeeze(0)


@contextmanager
def explaining_training_mode(takes_randomness: bool) -> Iterator[None]:
    """Say what to do about the errors that dropout and BatchNorm cause under `vmap`."""
    try:
        yield
    except RuntimeError as error:
        if "randomness error mode" in str(error):
            allow = ', or pass randomness="different" or "same"' if takes_randomness else ""
            raise ValueError(
                "f draws random numbers, as dropout does in training mode; "
                f"call .eval() on the model{allow}"
            ) from error
        if any(text in str(error) for text in ("mutate a captured Tensor", "the running_mean")):
            raise ValueError(
                "f changes a tensor that it did not make, as BatchNorm does in training mode; "
                "call .eval() on the model, or use GroupNorm"
            ) from error
        raise


def check_randomness(randomness: object) -> None:
    """Refuse anything that `vmap` would."""
    if randomness not in ("error", "different", "same"):
        raise ValueError(
            f'randomness must be "error", "different" or "same", got {describe(randomness)}'
        )


def check_fits(
    shape: list[int], dtype: torch.dtype, sources: Sequence[Tensor], what: str, fix: str
) -> None:
    """Refuse a tensor, computed from `sources`, that the machine could never hold."""
    if not is_traced() and in_transform():  # There is one for each example of an outer `vmap`.
        outer = [whole_batch(x).shape[: -x.ndim or None] for x in sources]
        shape = [*max(outer, key=math.prod), *shape]
    needed = math.prod(shape) * dtype.itemsize
    memory.check_fits(needed, sources[0].device, f"{what} of shape {shape}", fix)
