"""A module in place of `f`: checking that it suits, and sharing it between threads."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from torch import Tensor, nn

from functx._core.checks import describe
from functx._core.pytree import Tree
from functx._torch.modules import buffer_table, mixes_the_batch, parameter_table

Place: TypeAlias = tuple[dict[str, Any], str, str]  # a module's table, a name in it, and a key

_released = threading.Condition()
_borrowers: dict[nn.Module, int] = {}  # the thread that has swapped each module's parameters


def adds_batch_dim(f: object) -> bool:
    """Whether `f` gets a batch of one. A recurrent layer's states would have it along dim 1."""
    return isinstance(f, nn.Module) and type(f) not in (nn.RNN, nn.LSTM, nn.GRU)


@contextmanager
def borrowed(f: object) -> Iterator[None]:
    """Keep other threads' calls waiting, since `holding` changes a module for all."""
    thread = threading.get_ident()
    layers = list(f.modules()) if isinstance(f, nn.Module) else []
    with _released:
        _released.wait_for(lambda: all(_borrowers.get(m, thread) == thread for m in layers))
        own = {layer: thread for layer in layers if layer not in _borrowers}
        _borrowers.update(own)
    try:
        yield
    finally:
        with _released:
            for layer in own:
                del _borrowers[layer]
            _released.notify_all()


def places_of(layers: list[tuple[str, nn.Module]], params: Tree) -> list[Place]:
    """Each place in a module that an entry of `params` fills, those of tied weights included.

    Refuses `params` that are not the module's, and a module that mixes its samples.
    """
    fix = "pass params_of(module), or some of its entries"
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict when f is a module, got {describe(params)}; {fix}")
    own, places = {}, []
    for path, layer in layers:
        if mixes_the_batch(layer):
            state = "is in training mode" if layer.training else "has no running statistics"
            raise ValueError(
                f"{type(layer).__name__} '{path}' of f {state}, so it mixes the samples of a "
                "batch; call .eval() on a BatchNorm that tracks its statistics, or use GroupNorm"
            )
        for table in (parameter_table(layer), buffer_table(layer)):
            for name, value in table.items():
                own[f"{path}.{name}" if path else name] = value
                places.append((table, name))
    keys: dict[Tensor, str] = {}
    for name, value in params.items():
        if own.get(name) is None:
            raise ValueError(f"params has the key {name!r}, which the module lacks; {fix}")
        if not isinstance(value, Tensor) or value.shape != own[name].shape:
            raise ValueError(
                f"params[{name!r}] is {describe(value)}, but the module's has shape "
                f"{tuple(own[name].shape)}; {fix}"
            )
        if own[name] in keys:
            raise ValueError(
                f"params has both {keys[own[name]]!r} and {name!r}, which are tied; {fix}"
            )
        keys[own[name]] = name
    return [(table, name, keys[table[name]]) for table, name in places if table[name] in keys]


@contextmanager
def holding(places: list[Place], params: Tree) -> Iterator[None]:
    """What `functional_call` does around a call, without looking up each name again."""
    before = [table[name] for table, name, _ in places]
    try:
        for table, name, key in places:
            table[name] = params[key]
        yield
    finally:
        for (table, name, _), x in zip(places, before, strict=True):
            table[name] = x


def check_batch_first(module: nn.Module) -> None:
    """Refuse a stock module that would take a batch of one for a sequence of one."""

    def is_stock(layer: nn.Module) -> bool:  # Any other forward may do its own transposing.
        return (getattr(layer.forward, "__module__", None) or "").startswith("torch.nn.")

    layers = list(module.modules())
    deciding = layers if isinstance(module, nn.Sequential) else [module]
    if all(map(is_stock, deciding)) and not all(getattr(m, "batch_first", True) for m in layers):
        raise ValueError(
            f"f is a {type(module).__name__} with batch_first=False, which does not take a batch "
            "along dim 0; build it with batch_first=True, or pass a function of one sample"
        )


def without_batch_dim(output: Any) -> Any:
    """A leaf of what a module returned for a batch of one, less that dim."""
    if not isinstance(output, Tensor) or output.ndim == 0:
        return output
    if output.shape[0] != 1:
        raise ValueError(
            f"the module f returned {describe(output)} for a batch of one, which does not have "
            "the batch along dim 0; pass a function of one sample that calls functional_call"
        )
    return output.squeeze(0)
