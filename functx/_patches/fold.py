"""From patches back to the tensor that they tile."""

from collections.abc import Sequence

from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe, is_inexact
from functx._patches.geometry import Ints, Padding, as_shape, axes_of, resolve_dims
from functx._patches.kernels import crop, overlap_add
from functx._patches.windows import Blend, check_window


def fold(
    patches: TensorLike,
    /,
    shape: Sequence[int],
    dim: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    reduce: str = "sum",
    window: TensorLike | str | None = None,
) -> Tensor:
    """Put patches back in their places, adding or averaging them where they overlap.

    The sum is the adjoint of zero-padded `unfold`: `vjp(lambda x: unfold(x, ...), x)[1](patches)`.
    The mean is `fold(patches * window) / fold(ones_like(patches) * window)`, or 0 where there is no
    weight, so it inverts `unfold` wherever there is a patch.

    Examples:
        >>> patches = [[1.0, 2.0, 3.0], [7.0, 8.0, 9.0]]
        >>> fold(patches, (5,), 0, 2)
        tensor([ 1.,  2., 10.,  8.,  9.])
        >>> fold(patches, (5,), 0, 2, reduce="mean")
        tensor([1., 2., 5., 8., 9.])

    Args:
        patches: Laid out as `unfold` returns them. The last dims give the size of a patch.
        shape: The whole shape of the result.
        dim: One dim of `shape`, or a tuple of different ones.
        step: As in `unfold`.
        dilation: As in `unfold`.
        padding: As in `unfold`. What lies in the padding is dropped.
        reduce: `"sum"` or `"mean"`. Integers are summed in int64, as by `torch.sum`.
        window: The weights of the mean: `"hann"`, `"gaussian"`, or a tensor shaped like one patch,
            with no negative entry. The named ones are positive everywhere.

    Raises:
        TypeError: For the mean of integers.
        ValueError: If `patches` does not fit `shape`, or `window` is given with `"sum"`.
    """
    if not isinstance(reduce, str) or reduce not in ("sum", "mean"):
        raise ValueError(f'reduce must be "sum" or "mean", got {describe(reduce)}')
    if window is not None and reduce == "sum":
        raise ValueError('window weights a mean, but reduce is "sum"; pass reduce="mean"')
    patches, shape = as_tensor(patches, "patches"), as_shape(shape)
    if not is_inexact(patches.dtype):
        if reduce == "mean":
            raise TypeError(f'reduce="mean" needs floats, got {describe(patches)}; use .float()')
        patches = patches.long()
    dims = resolve_dims(dim, len(shape), of="shape")
    if patches.ndim != len(shape) + len(dims):
        raise ValueError(
            f"patches must have {len(shape) + len(dims)} dims, those of shape {tuple(shape)} and "
            f"one more for each in dim={dim}, got {describe(patches)}; pass the whole shape"
        )
    sizes = list(patches.shape[len(shape) :])
    axes = axes_of(shape, dim, sizes, step, dilation, padding)
    wanted = [*shape, *sizes]
    for axis in axes:
        wanted[axis.dim] = axis.patches
    if list(patches.shape) != wanted:
        raise ValueError(
            f"patches must have shape {tuple(wanted)} to tile shape {tuple(shape)}, got "
            f"{describe(patches)}; pass the step, dilation and padding that unfold was given"
        )
    if reduce == "sum":
        return crop(overlap_add(patches, axes), axes).to(patches.dtype).contiguous()

    check_window(window, sizes)
    mean = Blend(window, axes, patches).share(patches, axes, [0] * len(axes), [1] * len(axes))
    return mean.to(patches.dtype).contiguous()
