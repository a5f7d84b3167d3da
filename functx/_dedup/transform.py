"""`dedup` and `Dedup`: find the distinct slices, run `f` on those, and copy the results back."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from functx._core.checks import as_int, check_callable, describe, named_after
from functx._core.eager import uncompiled
from functx._core.pytree import Tree
from functx._dedup.call import Argnums, Call, OutputMismatch, check_argnums
from functx._dedup.distinct import distinct_slices
from functx._dedup.elementwise import to_first_order, under_autograd
from functx._dedup.independence import check_against_plain, refusing_dependence
from functx._dedup.spread import spread
from functx._dedup.stops import StopAtBatch, StopAtNoGrad, Stopped, batching_levels
from functx._torch.running import in_forward_ad, is_exporting, is_traced, running_transforms
from functx._torch.wrappers import derivatives_of


def dedup(
    f: Callable[..., Any],
    /,
    argnums: Argnums = None,
    *,
    dim: int | None = None,
    allow_random: bool = False,
    check: bool = False,
) -> Callable[..., Any]:
    """Make `f` run once for each distinct value or row, with every derivative unchanged.

    Plain spelling: `f` itself. Values count as equal when their bits are.

    Examples:
        >>> x = torch.tensor([2.0, 5.0, 2.0, 3.0, 2.0], requires_grad=True)
        >>> def cube(values):
        ...     print(len(values), "values")
        ...     return values**3
        >>> y = dedup(cube)(x)
        3 values
        >>> torch.autograd.grad(y[0], x)
        (tensor([12.,  0.,  0.,  0.,  0.]),)

    Args:
        f: With `dim=None`, an elementwise function. It gets its key tensors broadcast and
            flattened to `[U]`, and returns a tree of `[U, ...]`.
        argnums: The positions or names of the arguments that form the key. By default all
            tensors do. The other arguments reach `f` untouched.
        dim: Deduplicate slices along this dim, such as the rows of a batch. `f` must treat them
            independently, and its outputs must have them along the same dim. Scalars and tensors
            of extent 1 along `dim` are shared by all slices.
        allow_random: Let `f` draw random numbers, which duplicates then share.
        check: Also run `f` on everything, and raise if the results differ.

    Raises:
        ValueError: If the key tensors' sizes disagree, an output lacks the deduplicated dim, or
            `f` draws random numbers or runs BatchNorm in training mode.
    """
    options = _checked_options(f, argnums, dim, allow_random, check)

    def deduplicated(*args: Any, **kwargs: Any) -> Any:
        return _call(f, args, kwargs, *options)

    return named_after(f, deduplicated)


class Dedup(nn.Module):
    """`dedup` as a module, with the same arguments.

    If `f` is a module it becomes the submodule `f`, so its state dict's keys gain the prefix `f.`.

    Examples:
        >>> layer = Dedup(torch.nn.Linear(3, 2), dim=0)
        >>> layer(torch.ones(1000, 3)).shape
        torch.Size([1000, 2])
        >>> list(layer.state_dict())
        ['f.weight', 'f.bias']
    """

    def __init__(
        self,
        f: Callable[..., Any],
        /,
        argnums: Argnums = None,
        *,
        dim: int | None = None,
        allow_random: bool = False,
        check: bool = False,
    ) -> None:
        super().__init__()
        options = _checked_options(f, argnums, dim, allow_random, check)
        self.argnums, self.dim, self.allow_random, self.check = options
        self.f = f
        self.training = getattr(f, "training", True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """`f(*args, **kwargs)`, computed once for each distinct value or slice."""
        return _call(self.f, args, kwargs, self.argnums, self.dim, self.allow_random, self.check)

    def extra_repr(self) -> str:
        options = {
            name: getattr(self, name) for name in ("argnums", "dim", "allow_random", "check")
        }
        shown = [f"{k}={v!r}" for k, v in options.items() if v is not None and v is not False]
        name = [] if isinstance(self.f, nn.Module) else [getattr(self.f, "__name__", repr(self.f))]
        return ", ".join(name + shown)


def _checked_options(
    f: Callable[..., Any], argnums: Argnums, dim: int | None, allow_random: bool, check: bool
) -> tuple[tuple[int | str, ...] | None, int | None, bool, bool]:
    check_callable(f, "dedup")
    if allow_random and check:
        raise ValueError(
            f"check=True cannot compare the results of a random f, and got {describe(f)} with "
            "allow_random=True; pass only one of the two"
        )
    return check_argnums(argnums), None if dim is None else as_int(dim, "dim"), allow_random, check


def _call(*arguments: Any) -> Tree:
    return _run(*arguments) if is_exporting() else uncompiled(_run)(*arguments)


def _run(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    argnums: tuple[int | str, ...] | None,
    dim: int | None,
    allow_random: bool,
    check: bool,
) -> Tree:
    call = Call(f, args, kwargs, argnums, dim)
    device = call.keys[0].device
    # A recorded graph must be right for other data too, and these others have no values to read.
    if is_traced() or torch.jit.is_tracing() or device.type == "meta":
        return call.result(call(call.keys))
    with refusing_dependence(f, device, allow_random):
        outputs = _deduplicated(call, elementwise=dim is None)
        if outputs is None:
            return call.result(call(call.keys))
    result = call.result(outputs)
    if check:
        # Not under `no_grad`, where some layers compute something else and `f` may not run at all.
        plain = call([key.clone() for key in call.keys])
        with torch.no_grad():
            check_against_plain(outputs, plain)
    return result


def _deduplicated(call: Call, elementwise: bool) -> list[Tensor] | None:
    """The outputs for all slices, or None where `f` has to run on everything."""
    derivatives = [derivatives_of(key) for key in call.keys]
    tracked = [at for at, of_key in enumerate(derivatives) if any(of_key)]
    by_autograd = any(of_key.autograd for of_key in derivatives)
    levels = set().union(*[of_key.levels for of_key in derivatives])
    kinds = {transform.kind for transform in running_transforms()}
    above_first_order = len(levels) > 1 or (by_autograd and (kinds - {"Vmap"} or in_forward_ad()))
    if above_first_order or (tracked and not elementwise) or "Functionalize" in kinds:
        return None
    found = distinct_slices(call.keys)
    if found is None:
        return None
    inverse, distinct = found
    costly = len(distinct[0]) > len(inverse)  # Only a vmapped batch has that many.
    forward_mode = levels - {t.level for t in running_transforms() if t.kind == "Grad"}

    def f(parts: Sequence[Tensor]) -> list[Tensor]:
        with ExitStack() as stops:
            if costly:
                stops.enter_context(StopAtBatch(batching_levels(inverse)))
            if forward_mode:
                stops.enter_context(StopAtNoGrad(derivatives_of(parts[0]).levels))
            return call(_with_real_parts(distinct, tracked, parts))

    try:
        if not tracked:
            return [spread(y, inverse) for y in f([])]
        path = under_autograd if by_autograd else to_first_order
        return path(f, _real_parts(call.keys, tracked), _real_parts(distinct, tracked), inverse)
    except Stopped:
        return None
    except OutputMismatch:
        if len(distinct[0]) == 1:  # A `squeeze()` in `f` drops a batch of one.
            return None
        raise


def _real_parts(keys: list[Tensor], chosen: list[int]) -> list[Tensor]:
    """The chosen keys, a complex one as two, since `f` need not be holomorphic."""
    parts: list[Tensor] = []
    for at in chosen:
        parts += [keys[at].real, keys[at].imag] if keys[at].is_complex() else [keys[at]]
    return parts


def _with_real_parts(
    keys: list[Tensor], chosen: list[int], parts: Sequence[Tensor]
) -> list[Tensor]:
    keys, remaining = list(keys), iter(parts)
    for at in chosen:
        part = next(remaining)
        keys[at] = torch.complex(part, next(remaining)) if keys[at].is_complex() else part
    return keys
