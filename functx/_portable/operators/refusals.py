"""Calls that a transform cannot run, where torch's error does not say what to write instead."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from functx._portable.operators.reading import batched
from functx._portable.rules import Function, differentiated, may_be_batched, surrounds
from functx._torch.redirecting import set_
from functx._torch.running import in_forward_ad, in_transform, running_transforms
from functx._torch.wrappers import batch_levels, derivatives_of, whole_batch


def _refuse(*operators: str | Function, message: str, **conditions: Any) -> None:
    @surrounds(*operators, **conditions)
    def refusal(*_: Any, **__: Any) -> None:
        raise NotImplementedError(message)


def _shares_statistics(input: Tensor, statistics: Sequence[Any], updates: Any) -> bool:
    given = [x for x in statistics if isinstance(x, Tensor)]
    return bool(updates) and any(not batch_levels(input) <= batch_levels(x) for x in given)


def _layer_updates(input: Tensor, *statistics: Any, **named: Any) -> bool:
    statistics = (*statistics[:2], named.get("running_mean"), named.get("running_var"))
    return _shares_statistics(
        input, statistics, named.get("training", named.get("use_input_stats"))
    )


def _kernel_updates(input: Tensor, *args: Any, **_: Any) -> bool:
    """After the weight and the bias come the statistics and the flag, or a flag alone."""
    return len(args) > 4 and _shares_statistics(input, args[2:4], args[4])


_STATISTICS = (
    "under vmap, every example would update the same running statistics; put the layer in eval "
    "mode, give it track_running_stats=False, or batch its buffers too"
)
_refuse(F.batch_norm, F.instance_norm, when=batched, only=_layer_updates, message=_STATISTICS)
_refuse(
    *("batch_norm", "instance_norm", "native_batch_norm", "_native_batch_norm_legit"),
    when=batched,
    only=_kernel_updates,
    message=_STATISTICS,
)
_refuse(
    "_batch_norm_with_update",
    when=batched,
    message="vmap cannot run _batch_norm_with_update; call torch.nn.functional.batch_norm",
)


def _has_tangent(x: Tensor) -> bool:
    return in_forward_ad() and not is_compiling() and bool(derivatives_of(x).levels)


def _moves_entries(input: Tensor, *args: Any, **named: Any) -> bool:
    """`vmap` resizes the memory of the whole batch, so entries would pass between the examples."""
    size = args if args and isinstance(args[0], int) else (*args, *named.values())[0]
    count = size.numel() if isinstance(size, Tensor) else math.prod(size)
    return input.numel() > 0 and not (count == input.numel() and whole_batch(input).is_contiguous())


_refuse(
    *("resize_", "resize_as_"),
    when=lambda tensors: batched(tensors[:1]),
    only=_moves_entries,
    message="vmap cannot resize a tensor in place; use reshape, a slice or pad",
)
# `vmap` has no rule for these two, and runs them on a passing view of each example.
_refuse(
    *(set_, "set_"),
    when=lambda tensors: may_be_batched(tensors[:1]),
    message="vmap cannot run set_; use copy_, or assign the variable",
)
_refuse(
    "as_strided_",
    when=lambda tensors: may_be_batched(tensors[:1]) or _has_tangent(tensors[0]),
    message="vmap and forward mode cannot run as_strided_; use as_strided",
)


def _in_any_vmap(_: Sequence[Tensor]) -> bool:
    return not is_compiling() and any(t.kind == "Vmap" for t in running_transforms())


_refuse(
    *("rrelu", "rrelu_"),
    when=_in_any_vmap,
    only=lambda input, lower=0, upper=0, training=False, generator=None: training,
    message="vmap and jacfwd cannot run rrelu in training; draw the slopes with torch.rand, and "
    "write torch.where(x > 0, x, slopes * x)",
)
_refuse(
    torch.sparse.mm,
    "_sparse_mm",
    sparse=True,
    when=lambda tensors: in_transform() and differentiated(tensors),
    only=lambda sparse, dense, reduce=None: reduce is not None,
    message="no transform can differentiate sparse.mm with reduce=; gather the rows of the dense "
    "matrix, and call functx.segment_reduce",
)
UNINITIALIZED = "a lazy module cannot make its parameters inside a transform; call it once before"
_refuse(  # Under `grad` it would crash the process.
    Tensor.data.__set__,  # type: ignore[attr-defined]
    when=lambda tensors: in_transform() and torch.nn.parameter.is_lazy(tensors[0]),
    message=UNINITIALIZED,
)
_refuse(
    "to_sparse",
    when=lambda tensors: batched(tensors) or _has_tangent(tensors[0]),
    message="a sparse tensor can be neither batched nor given a tangent; keep the tensor dense, or "
    "use functx.SparseMatrix",
)
