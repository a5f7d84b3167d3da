"""Small summaries of what a run read and returned, to show changes that no step or version does.

An input must keep its bits. A result may be rounded in another way, by other kernels or threads.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from functx._core.checks import describe
from functx._core.devices import product_eps
from functx._core.dtypes import accumulation_dtype, is_inexact
from functx._torch.calls import unseen
from functx._torch.intercepting import unwatched
from functx._torch.questions import is_plain
from functx._torch.running import outside_transforms
from functx._torch.trees import flatten_and_join
from functx._torch.wrappers import version_of, whole_batch

_SAMPLE = 2**13  # entries of an input. A change to others shows in the results, if f reads them.
_COLUMNS = 127  # a prime, so that no feature of a result stays in one column
_INTEGERS = {1: torch.uint8, 2: torch.int16}


class Fingerprints:
    """Those of a first run. It holds neither its inputs nor its outputs.

    Attributes:
        versions: Tensors that must not change in place, each with its version.
    """

    def __init__(
        self, inputs: Iterable[Tensor], outputs: dict[int, Tensor], dtypes: set[torch.dtype]
    ) -> None:
        self._dtypes = dtypes  # of all that the run made
        with _privately():
            plain = [debug_unwrap(x) for x in inputs]
            self.versions: list[tuple[Callable[[], Tensor | None], int]]
            self.versions = [(weakref.ref(x), version_of(x)) for x in plain]
            valued = list(filter(has_values, plain))
            self._inputs, self._checksums = list(map(weakref.ref, valued)), checksums(valued)
            batches = {at: whole_batch(y) for at, y in outputs.items()}
            self._sketches = {(at, y.shape): _sketch(y) for at, y in batches.items()}

    def check_versions(self) -> None:
        """Raise if an input has been changed in place."""
        for reference, version in self.versions:
            if (x := reference()) is not None and version_of(x) != version:
                raise _changed_in_place(describe(x))

    def match(self, outputs: dict[int, Tensor]) -> bool:
        """Whether `outputs` are those of the first run. Raises if an input has other bits."""
        with _privately():
            inputs = [x for ref in self._inputs if (x := ref()) is not None and has_values(x)]
            # An input has gone if an enclosing checkpoint made it anew, and checked the rest.
            new = checksums(inputs) if len(inputs) == len(self._inputs) else self._checksums
            if new.keys() != self._checksums.keys():
                raise _changed_in_place("a tensor")
            pairs: list[Any] = [(new[key], old) for key, old in self._checksums.items()]
            batches = [(at, whole_batch(y)) for at, y in outputs.items()]
            # A result that a `vmap` batches in only one of the runs is not compared.
            pairs += [(_sketch(y), self._sketches.get((at, y.shape))) for at, y in batches]
            for at in _unequal(pairs):
                if at < len(new):
                    raise _changed_in_place("a tensor")
                if not self._is_rounding(
                    batches[at - len(new)][1], pairs[at][0], pairs[at][1], inputs
                ):
                    return False
        return True

    def _is_rounding(self, y: Tensor, new: Tensor, old: Tensor, inputs: list[Tensor]) -> bool:
        """Whether half the digits of `y` agree, or all that survive a cancellation of `inputs`."""
        eps = max(product_eps(t, y.device) for t in {y.dtype, *self._dtypes} if is_inexact(t))
        sizes = [
            _norm(x) * math.sqrt(max(1, y.numel() / x.numel()))
            for x in inputs
            if is_inexact(x.dtype)
        ]
        floor = max(filter(math.isfinite, [_norm(new), *sizes]), default=0)
        return _norm(new - old) <= math.sqrt(eps) * _norm(y) + 4 * eps * floor


def checksums(tensors: list[Tensor], sample: int = _SAMPLE) -> dict[Any, Tensor]:
    """For each device and dtype, the sum of the bits of `tensors`, or of slices of large ones."""
    groups: dict[Any, list[Tensor]] = {}
    for x in tensors:
        while x.numel() > sample:
            length, share = max(x.shape), x.numel() // sample + 1
            run = max(1, length // share // 32)  # Neighbours come in one line of the cache.
            x = x.unfold(x.shape.index(length), run, run * share)
        groups.setdefault((x.device, x.dtype), []).append(x)
    return {key: _sum_of_bits(flatten_and_join(group)) for key, group in groups.items()}


def _sum_of_bits(x: Tensor) -> Tensor:
    """In words of at most 32 bits, since a sum that wraps around loses the signs."""
    x = x.resolve_conj().resolve_neg().as_strided([len(x)], [1])
    return x.view(_INTEGERS.get(x.itemsize, torch.int32)).sum()


def _sketch(y: Tensor) -> Tensor | None:
    """Entry `i` is the sum of every `_COLUMNS`-th entry of `y`, from the `i`-th on."""
    if not (has_values(y) and is_inexact(y.dtype) and y.itemsize > 1):
        return None
    y, whole = y.reshape(-1), y.numel() // _COLUMNS * _COLUMNS
    sums = y[:whole].view(-1, _COLUMNS).sum(0, dtype=accumulation_dtype(y.dtype))
    sums[: len(y) - whole] += y[whole:]
    return sums


def _unequal(pairs: list[tuple[Tensor | None, Tensor | None]]) -> list[int]:
    """The positions of the pairs that differ, with one wait for each device."""
    flags: dict[torch.device, dict[int, Tensor]] = {}
    for at, (new, old) in enumerate(pairs):
        if new is not None and old is not None and new.device == old.device:
            flags.setdefault(new.device, {})[at] = (new != old).any()
    read = [zip(own, torch.stack([*own.values()]).tolist(), strict=True) for own in flags.values()]
    return sorted(at for device in read for at, differs in device if differs)


def has_values(x: Tensor) -> bool:
    """A sharded parameter gives up its memory between uses, and a CUDA graph cannot wait."""
    if not is_plain(x) or x.is_meta or x.is_quantized or x.numel() == 0:
        return False
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return x.untyped_storage().nbytes() > 0 and not is_captured


def _norm(x: Tensor) -> float:
    """That of the finite entries."""
    x = x.detach().to(accumulation_dtype(x.dtype))
    return float(torch.linalg.vector_norm(x.nan_to_num(0, 0, 0)))


@contextmanager
def _privately() -> Iterator[None]:
    with unseen(), unwatched(), outside_transforms(), torch.no_grad():
        yield


def _changed_in_place(what: str) -> ValueError:
    return ValueError(
        f"checkpoint must run f again for the backward pass, but {what} has since been "
        "changed in place, perhaps through .data or NumPy, and f read it or returned it beside a "
        "view of it; change a clone of it, or wait until the backward pass is over"
    )
