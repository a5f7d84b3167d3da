"""Finding what one more product cannot: entries that are tiny, or zero with a derivative.

In a sum, a small entry drowns in the rounding of a large one. So the audit seeds parts of each
colour, chosen so that every row is seeded once without any given other. A column that by the
pattern has no entry in a part must then be zero, with nothing beside it. Entries need no threshold
to be told from rounding: they scale with the seed, and rounding does not.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from functx._core.guards import RefusalError
from functx._sparse.checking import Product, missing, require, with_spill
from functx._sparse.indices import summed, taken
from functx._sparse.plan import Plan, uneven
from functx._torch.products import over_first_dim
from functx._torch.questions import anywhere, may_be_differentiated
from functx._torch.running import outside_transforms
from functx._torch.slopes import slopes_of
from functx._torch.wrappers import whole_batch

_CHUNK_NUMBERS = 2**21
_SCALES = [2 ** (0.618034 * step % 1) for step in range(12)]  # from 1, and no two round alike


def audit(product: Product, plan: Plan, dtype: torch.dtype, chunk_size: int | None) -> None:
    """Raise if the matrix, or a derivative that is being taken of it, leaves the pattern."""
    if len(plan.rows) == len(plan.colors) * plan.width:
        return
    longest = max(len(plan.rows), len(plan.colors), plan.width)
    for parts in _parts(plan, chunk_size or max(1, _CHUNK_NUMBERS // longest)):
        is_free = summed(taken(parts.float(), plan.rows), plan.columns, plan.width) == 0

        def strays(scale: float, parts: Tensor = parts, is_free: Tensor = is_free) -> Tensor:
            seeds = (scale * plan.probe * parts).to(dtype)
            return torch.where(is_free, over_first_dim(lambda v: [product(v[0])], [seeds])[0], 0)

        if (real := _beyond_rounding(strays)) and anywhere(real[0]):
            with outside_transforms():
                raise RefusalError(missing(plan.kind).format(value=int(real[0].nonzero()[0, -1])))
        if real:
            raise RefusalError(
                "pattern misses an entry that is zero here, but whose derivative is being taken; "
                "detect it again, with no zeros in the tensors that are differentiated"
            )


def is_explained(
    values: Tensor,
    again: Callable[[float], Tensor],
    product: Product,
    plan: Plan,
    dtype: torch.dtype,
) -> bool:
    """Whether `values` give the product with the probe, and its derivatives, but for rounding.

    `again(s)` takes them with seeds that are `s` times as large, so that they round otherwise.
    """
    return not (
        _beyond_rounding(lambda s: _gap(values, product, plan, dtype, s))
        and _beyond_rounding(lambda s: _gap(again(s), product, plan, dtype, s))
    )


def requiring_symmetry(values: Tensor, product: Product, plan: Plan, dtype: torch.dtype) -> Tensor:
    """In a trace, `values`, unless two probes find a column off by more than any type rounds."""
    first, second = [_gap(values, product, plan, dtype, s).detach() / s for s in _SCALES[:2]]
    sizes = summed(values.detach().to(first.dtype).square(), plan.columns, plan.width).sqrt()
    suspect = (first.abs() > with_spill(sizes) / 16) & ((second - first).abs() < first.abs() / 32)
    message = (
        "this Hessian is not symmetric in column {value}, as a hook or a backward pass in f is the "
        "gradient of no function; use sparse_jacobian(grad(f)), or do not compile this call"
    )
    return require(values, suspect, message)


def has_slope(y: Tensor) -> bool:
    """Whether a derivative that is being taken of `y` is not zero."""
    return any(anywhere(x != 0) for x in _with_slopes(y, 1)[1:])


def _parts(plan: Plan, chunk_size: int) -> Iterator[Tensor]:
    """Chunks of `[parts, height]` flags. Of two rows of one colour, each is in a part alone.

    A row's parts are the bits of its Berger code: its number in its colour, and how many zeros
    that has. No such code has all the bits of another.
    """
    colors, order = plan.colors.sort(stable=True)
    numbers = torch.arange(1, len(order) + 1, device=order.device)
    numbers = numbers.scatter(0, order, numbers - torch.searchsorted(colors, colors))
    length = int(numbers.max()).bit_length()
    bits = [(numbers >> at & 1).bool() for at in range(length)]
    zeros = length - torch.stack(bits).sum(0)
    codes = torch.stack(bits + [(zeros >> at & 1).bool() for at in range(length.bit_length())])
    for chunk in summed(codes.float(), plan.colors, plan.count).nonzero().split(chunk_size):
        yield codes[chunk[:, 0]] & (plan.colors == chunk[:, 1:])


def _gap(values: Tensor, product: Product, plan: Plan, dtype: torch.dtype, scale: float) -> Tensor:
    seed = (scale * plan.probe).to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    predicted = summed(values * taken(seed.to(wide), plan.rows), plan.columns, plan.width)
    return product(seed) - predicted


def _beyond_rounding(scaled: Callable[[float], Tensor]) -> list[Tensor]:
    """Where `scaled(s)` and each of its slopes is not zero and grows with `s`; [] if nowhere."""
    first = _with_slopes(scaled(1), 1)
    with outside_transforms():
        real = [(x != 0) & ~x.isnan() for x in first]
    for scale in _SCALES[1:]:
        if not any(map(anywhere, real)):
            break
        again = _with_slopes(scaled(scale) / scale, scale)
        with outside_transforms():
            real = [
                flags & torch.isclose(x, y, rtol=1 / 8, atol=0)
                for flags, x, y in zip(real, again, first, strict=True)
            ]
    return real if any(map(anywhere, real)) else []


def _with_slopes(y: Tensor, scale: float) -> list[Tensor]:
    """`y` and its slopes as plain tensors. The `scale` changes only how they round."""

    def weights(x: Tensor) -> Tensor:
        return uneven(x.numel(), x.device).view(x.shape)

    slopes = slopes_of(y, weights, scale) if may_be_differentiated(y) else []
    return [whole_batch(x) for x in (y, *slopes)]
