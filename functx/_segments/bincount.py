"""A batched, differentiable `torch.bincount`."""

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_indices, as_int, as_tensor, describe
from functx._core.dtypes import cast
from functx._segments.arguments import partition, sum_dtype, widened
from functx._segments.segments import SMALL
from functx._segments.sums import ones_for, summed
from functx._torch.questions import is_eager

_NAMES = ("input", "length")


def bincount(
    input: TensorLike,
    /,
    weights: TensorLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    ignore_index: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Count each id along the last dim, or sum its weights.

    Bin `i` is `torch.where(input == i, weights, 0).sum(-1)`, in value and derivative.

    Examples:
        >>> weights = torch.tensor([0.5, 1.0, 2.0], requires_grad=True)
        >>> bincount([0, 2, 0], weights).detach()
        tensor([2.5000, 0.0000, 1.0000])
        >>> torch.vmap(bincount)(torch.tensor([[0, 0, 1], [2, 1, 2]]))
        tensor([[2, 1, 0],
                [0, 1, 2]])

    Args:
        input: Integer ids, `[..., N]`.
        weights: `[..., N]`. Its leading dims broadcast with those of `input`.
        minlength: The least number of bins.
        length: The exact number of bins. By default it is the largest id of the whole batch, a
            batch of torch's `vmap` included, plus one.
        ignore_index: An id whose entries are left out.
        dtype: The type to sum in and return. By default it is that of `weights.sum()`, or int64.

    Raises:
        TypeError: If the ids are not integers.
        IndexError: If an id other than `ignore_index` is negative or not below `length`.
        ValueError: If the shapes disagree, both `length` and `minlength` are given, or the bins
            would not fit in the device's memory.
    """
    minlength = as_int(minlength, "minlength", minimum=0)
    if minlength and length is not None:
        raise ValueError(
            f"got both length={length} and minlength={minlength}; pass length for an exact "
            "number of bins, or minlength for a least one"
        )
    ids = as_indices(input, "input", weights.device if isinstance(weights, Tensor) else None)
    ids = ids if ids.ndim else ids.unsqueeze(0)
    if weights is None:
        if length is None and ignore_index is None and dtype is None and _is_small(ids, minlength):
            return torch.bincount(ids, None, minlength)
        dtype = sum_dtype(torch.int64, dtype)
        terms = ones_for(ids)
    else:
        if not isinstance(weights, Tensor):
            weights = as_tensor(weights, "weights", ids.device, dtype)
        dtype = sum_dtype(weights.dtype, dtype)
        ids, terms = _broadcast(ids, widened(weights, dtype), weights)
    bins, ignored = partition(terms, ids, terms.ndim - 1, length, ignore_index, _NAMES, minlength)
    sums = summed(terms, bins)
    return cast(sums if ignored is None else sums[..., :-1].contiguous(), dtype)


def _is_small(ids: Tensor, minlength: int) -> bool:
    """Whether a short vector of ids is valid, and needs too few bins for memory to matter."""
    if not (is_eager() and ids.is_cpu and ids.ndim == 1 and 0 < ids.numel() < SMALL):
        return False
    low, high = ids.aminmax()
    return low.item() >= 0 and max(high.item(), minlength) < 2**20


def _broadcast(ids: Tensor, terms: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`ids` and `terms` at one shape, except that 1-D ids stay so."""
    terms = terms if terms.ndim else terms.unsqueeze(0)
    if ids.shape == terms.shape:
        return ids, terms
    leading = zip(ids.shape[-2::-1], terms.shape[-2::-1], strict=False)
    if ids.shape[-1] != terms.shape[-1] or any(a != b and a != 1 and b != 1 for a, b in leading):
        raise ValueError(
            f"weights must have shape [..., {ids.shape[-1]}], with leading dims that broadcast "
            f"against input of shape {tuple(ids.shape)}, got {describe(weights)}; "
            "give each id one weight"
        )
    if ids.ndim > 1:
        ids, terms = torch.broadcast_tensors(ids, terms)
    return ids, terms
