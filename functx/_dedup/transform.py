"""`dedup` and `Dedup`: find the distinct slices, run `f` on those, and copy the results back.

The mathematics of the last step is in `lift.py`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from functx._core.arguments import check_argnums
from functx._core.checks import as_int, check_callable, describe, named_after
from functx._core.eager import uncompiled
from functx._core.log import log_slow_path
from functx._core.pytree import Tree
from functx._dedup.call import Argnums, Call
from functx._dedup.comparing import check_against_plain
from functx._dedup.cotangents import require_no_nan_from_zeros
from functx._dedup.distinct import distinct_slices
from functx._dedup.elementwise import copied, under_autograd, under_transforms
from functx._dedup.mixing import Slices
from functx._dedup.probe import Function, Probed
from functx._dedup.runs import Runs
from functx._dedup.watching import NeedsAll, refusing_as_with_repeats, stopping
from functx._portable import transformable
from functx._torch.graph import nodes_so_far
from functx._torch.questions import can_read_values
from functx._torch.running import (
    in_forward_ad,
    in_transform,
    is_exporting,
    is_functionalized,
    running_transforms,
)
from functx._torch.wrappers import batch_levels, derivatives_of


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

    Plain spelling: `f` itself. Values count as equal when their bits are. `f` first gets a few of
    them, as a probe. If it mixes them, or has to run on everything for another reason, it does, and
    the logger `"functx"` says why.

    Examples:
        >>> x = torch.tensor([2.0, 5.0, 2.0, 3.0, 2.0], requires_grad=True)
        >>> y = dedup(lambda values: values**3)(x)
        >>> torch.autograd.grad(y[0], x)
        (tensor([12.,  0.,  0.,  0.,  0.]),)
        >>> _ = dedup(lambda values: print(len(values)) or values.exp())(torch.arange(1000) % 100)
        16
        100

    Args:
        f: With `dim=None`, an elementwise function. It gets its key tensors broadcast and
            flattened to `[U]`, and returns a tree of `[U, ...]`.
        argnums: The positions or names of the arguments that form the key. By default all
            tensors do. The other arguments reach `f` untouched.
        dim: Deduplicate slices along this dim, such as the rows of a batch. The outputs must
            have them along the same dim. Scalars and tensors of extent 1 along `dim` are shared by
            all slices.
        allow_random: Let `f` draw random numbers, which duplicates then share.
        check: Also run `f` on everything, and raise if the results differ.

    Raises:
        ValueError: If the key tensors' sizes disagree, an output lacks the deduplicated dim, or
            `f` draws from torch's default generator, runs BatchNorm in training mode, or depends
            on state that cannot be put back.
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
        options = {k: getattr(self, k) for k in ("argnums", "dim", "allow_random", "check")}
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
    argnums = None if argnums is None else check_argnums(argnums, names=True)
    return argnums, None if dim is None else as_int(dim, "dim"), allow_random, check


def _call(*arguments: Any) -> Tree:
    return _run(*arguments) if is_exporting() else uncompiled(_run)(*arguments)


def _run(f: Callable[..., Any], args: Any, kwargs: Any, *options: Any) -> Tree:
    argnums, dim, allow_random, check = options
    call = Call(f, args, kwargs, argnums, dim)
    # A recorded graph must be right for other data too.
    traced = not can_read_values(*call.keys)
    try:
        if traced:
            raise NeedsAll("the call is traced, or its tensors have no values")
        return call.result(_deduplicated(f, (args, kwargs), call, allow_random, check))
    except NeedsAll as stop:
        reason = str(stop)
    # Out here, the traceback does not hold what `f` has computed.
    log_slow_path("dedup runs f on all %s %s: %s", call.keys[0].shape[0], call.unit, reason)
    with nullcontext() if traced else refusing_as_with_repeats(f, allow_random):
        return call.result(_with_true_derivatives(call)(call.keys))


def _with_true_derivatives(call: Call) -> Function:
    """The same on every path, so that a derivative does not depend on whether values repeat."""
    tracked = not is_exporting() and any(any(derivatives_of(key)) for key in call.keys)
    return transformable(call) if tracked or in_transform() else call


def _deduplicated(
    f: Callable[..., Any], arguments: Any, call: Call, allow_random: bool, check: bool
) -> list[Tensor]:
    """`call` on its keys, from their distinct slices, or `NeedsAll` with the state as it was."""
    run = _planned(_with_true_derivatives(call), call.keys, call.elementwise)
    runs = Runs(f, arguments, allow_random)
    probed = Probed(runs, len(call.keys[0]), call.elementwise, check)
    try:
        if check:  # Not under `no_grad`, where some layers compute something else or do not run.
            with runs.watching(Slices([]), compiled=True):
                plain = [y.detach() for y in _with_true_derivatives(call)(call.keys)]
            runs.undo()
        outputs = run(probed)
        if check:
            with torch.no_grad():
                check_against_plain(outputs, plain)
        if probed.mixing:
            raise NeedsAll(probed.mixing)
    except NeedsAll:
        runs.undo()
        raise
    return outputs


def _planned(
    f: Function, keys: list[Tensor], elementwise: bool
) -> Callable[[Probed], list[Tensor]]:
    """How to get `f(keys)` from their distinct slices, as far as is known before `f` runs."""
    derivatives = [derivatives_of(key) for key in keys]
    tracked = [at for at, of_key in enumerate(derivatives) if any(of_key)]
    by_autograd = any(of_key.autograd for of_key in derivatives)
    levels = set().union(*[of_key.levels for of_key in derivatives])
    kinds = {transform.level: transform.kind for transform in running_transforms()}
    if is_functionalized():
        raise NeedsAll("the call is functionalized")
    if tracked and not elementwise:
        raise NeedsAll(
            "they are differentiated, and each needs a backward pass of its own; if they come from "
            "a layer such as an embedding, move that layer inside dedup"
        )
    if by_autograd and (set(kinds.values()) - {"Vmap"} or in_forward_ad()):
        raise NeedsAll("they require grad inside a transform, so the order needed is not known")

    inverse, distinct = distinct_slices(keys)
    merged, outgrown = batch_levels(inverse), len(distinct[0]) > len(inverse)
    forward = any(kinds.get(level) != "Grad" for level in levels)

    def run(probed: Probed) -> list[Tensor]:
        probed.merged = bool(merged)

        def evaluate(values: list[Tensor], own: int | None) -> list[Tensor]:
            def watched(keys: list[Tensor]) -> list[Tensor]:
                stops = stopping(merged, outgrown, own, forward)
                with stops if merged or forward else nullcontext():
                    return f(keys)

            inputs = dict(enumerate(distinct)) | dict(zip(tracked, values, strict=True))
            start, outputs = nodes_so_far(), probed(watched, list(inputs.values()))
            if merged:
                require_no_nan_from_zeros(outputs, start, merged, own)
            return outputs

        if not tracked:
            return [copied(y, probed, inverse) for y in evaluate([], None)]
        chosen = [keys[at] for at in tracked], [distinct[at] for at in tracked]
        if kinds and not by_autograd:
            return under_transforms(evaluate, probed, *chosen, inverse, forward, len(levels))
        return under_autograd(evaluate, probed, *chosen, inverse, forward)

    return run
