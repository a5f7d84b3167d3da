"""Under `torch.func`: a pure function whose derivatives each run it again.

With `R(f)` for a call of `f` that saves only its inputs, each rule is another such call:

    vjp of R(f) = R(vjp of f)      jvp of R(f) = R(jvp of f)      vmap of R(f) = R(vmap of f)

So the backward pass keeps nothing either, which matters because `torch.func.grad` records it.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.func import debug_unwrap, jvp, vjp, vmap

from functx._checkpoint.first_run import FirstRun
from functx._checkpoint.guises import Guise, dressed
from functx._checkpoint.later_hooks import LaterHooks
from functx._checkpoint.rerun import Rerun
from functx._core.eager import uncompiled
from functx._torch.calls import unseen
from functx._torch.running import in_forward_ad, running_transforms
from functx._torch.saved import is_last_pass, release_saved
from functx._torch.substituting import batched_by_all, level_of, unwrappings, without_transforms
from functx._torch.trees import torch_pytree
from functx._torch.wrappers import is_legacy_batched, is_recorded, storage_id, version_of

Pure: TypeAlias = Callable[..., tuple[Tensor, ...]]


def _this_thread() -> int:
    return threading.get_ident()


@dataclass
class _First:
    """What a first run has left: how many results, and the tensors in it that may be hooked."""

    count: int = 0
    hooks: LaterHooks | None = None


class _Recomputed(torch.autograd.Function):
    """`f(*inputs)`. The last `first.count` of `tensors` are its results, if the caller has them.

    The first input has no entries. It is batched by the `vmap`s that `f` drew its numbers under.
    """

    @staticmethod
    def forward(f: Pure, first: _First, *tensors: Tensor) -> tuple[Tensor, ...]:
        known = first.count
        results = tensors[-known:] if known else uncompiled(f)(*(x.detach() for x in tensors))
        return tuple([y.detach() for y in results])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.f, ctx.first, *tensors = inputs
        ctx.save_for_backward(*tensors[: len(tensors) - ctx.first.count])
        ctx.save_for_forward(*tensors[: len(tensors) - ctx.first.count])
        ctx.thread = uncompiled(_this_thread)()
        ctx.set_materialize_grads(False)  # Zeros would turn an unused output's inf into NaN.

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, used = ctx.saved_tensors, _present(cotangents)
        wrt = [at for at in range(len(inputs)) if ctx.needs_input_grad[2 + at]]
        grads: dict[int, Tensor] = {}
        if ctx.first.hooks:
            ctx.first.hooks.check(list(used))
        recompute = _recompute
        if is_last_pass(ctx.thread):
            release_saved(ctx)
            recompute = _recompute_for_outer_levels
        if used and wrt:
            pullback = _Pullback(ctx.f, len(inputs), wrt, list(used))
            grads = dict(zip(wrt, recompute(pullback, *inputs, *used.values()), strict=True))
        return None, None, *(grads.get(at) for at in range(len(inputs) + ctx.first.count))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        f, count, moving = ctx.f, len(ctx.saved_tensors), _present(tangents)
        wrt = list(moving)

        def pushforward(*tensors: Tensor) -> tuple[Tensor, ...]:
            inputs = tensors[:count]
            # A dual tensor cannot be made of one whose entries overlap.
            primals = [x.clone() if _is_expanded(x := inputs[at]) else x for at in wrt]
            with torch.enable_grad():  # Else a pullback takes kernels that have no forward mode.
                return jvp(_of_some(f, inputs, wrt), tuple(primals), tensors[count:])[1]

        return _recompute(pushforward, *ctx.saved_tensors, *moving.values())

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], f: Pure, first: _First, *tensors: Tensor) -> Any:
        known = first.count
        dims, out_dims = (in_dims[2:-known], in_dims[-known:]) if known else (in_dims[2:], 0)
        if isinstance(f, _Pullback) and all(dim is None for dim in dims[: f.count]):
            batched: Pure = replace(f, cotangent_dims=(*f.cotangent_dims, dims[f.count :]))
        else:
            randomness = "same" if dims[0] is None else info.randomness
            batched = vmap(f, dims, out_dims, randomness=randomness)
        return _Recomputed.apply(batched, first, *tensors), out_dims


@dataclass
class _Pullback:
    """The vjp of `f`, as a function of its `count` inputs and the cotangents of the outputs `used`.

    A `vmap` of the cotangents alone, as in `jacrev`, stays outside `f`, which never ran under it.
    """

    f: Pure
    count: int
    wrt: list[int]
    used: list[int]
    cotangent_dims: tuple[tuple[int | None, ...], ...] = ()  # for each such vmap, innermost first

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, cotangents = tensors[: self.count], tensors[self.count :]

        def used_outputs(*primals: Tensor) -> tuple[Tensor, ...]:
            outputs = _of_some(self.f, inputs, self.wrt)(*primals)
            return tuple([outputs[at] for at in self.used])

        def pull(*cotangents: Tensor) -> tuple[Tensor, ...]:
            return product(cotangents, retain_graph=torch.is_grad_enabled())

        product = vjp(used_outputs, *(inputs[at] for at in self.wrt))[1]
        for dims in self.cotangent_dims:
            pull = vmap(pull, dims)
        return pull(*cotangents)


def attach_derivatives(first: FirstRun) -> Any:
    """The result of a first run, on a graph of one node in place of its own."""
    with unseen():
        distinct = {id(y): at for at, y in first.outputs.items() if is_recorded(y)}.values()
        storages = {at: storage_id(first.outputs[at]) for at in distinct}
        # A view of an input stays one, so that a write to either reaches the other's derivative.
        chosen = [
            at
            for at, own in storages.items()
            if own is None or first.has_allocated(first.outputs[at])
        ]
        if not chosen:
            return first.result
        rerun, counts = Rerun(first), Counter(storages.values())
        known = [first.outputs[at].detach() for at in chosen]
        # Outputs that share their memory lose that link, so they must not be written to.
        for at, y in zip(chosen, map(debug_unwrap, known), strict=True):
            if storages[at] is not None and counts[storages[at]] > 1:
                rerun.fingerprints.versions.append((partial(debug_unwrap, y), version_of(y)))

    def f(_: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(rerun(inputs, chosen))

    marker = batched_by_all() if rerun.drawn else torch.empty(0, dtype=torch.bool)
    hooks = LaterHooks(first.steps, [rerun.ends[at] for at in chosen])
    outputs = _Recomputed.apply(
        f, _First(len(known), hooks), marker, *first.inputs.values(), *known
    )
    leaves, structure = torch_pytree.tree_flatten(first.result)
    with unseen():
        olds = [leaves[at] for at in chosen]
        new = {
            id(x): dressed(y, Guise(type(x), vars(x))) for x, y in zip(olds, outputs, strict=True)
        }
        leaves = [new.get(id(x), x) for x in leaves]
        first.result, first.outputs, olds = None, {}, []  # This frees all that nothing else holds.
        hooks.watch(outputs, first.returned)
    return torch_pytree.tree_unflatten(leaves, structure)


def is_dual_level_open() -> bool:
    """Whether the user has opened a level of forward mode, inside which `jvp` refuses to run."""
    return in_forward_ad() and all(transform.kind != "Jvp" for transform in running_transforms())


def _recompute(f: Pure, *inputs: Tensor) -> tuple[Tensor, ...]:
    if is_dual_level_open() or any(is_legacy_batched(x) for x in inputs):
        return uncompiled(f)(
            *(x.view_as(x) if x.layout == torch.strided else x.clone() for x in inputs)
        )
    return _Recomputed.apply(f, _First(), *inputs)


def _recompute_for_outer_levels(f: Pure, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`_recompute`, where the innermost transform will take no further derivative."""
    level = len(running_transforms())
    outer = [unwrappings(x)[level_of(x) == level] for x in inputs]
    if level > 1 or any(map(is_recorded, outer)):
        return _recompute(f, *outer)
    # Nothing records this call, and `apply` would be a tenth of what checkpoint itself costs.
    with without_transforms(), torch.no_grad():
        return _Recomputed.forward(f, _First(), *outer)


def _of_some(f: Pure, inputs: Sequence[Tensor], wrt: list[int]) -> Pure:
    """`f` as a function of its inputs at `wrt`."""

    def of_some(*primals: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(wrt, primals, strict=True))
        return f(*(given.get(at, x) for at, x in enumerate(inputs)))

    return of_some


def _is_expanded(x: Tensor) -> bool:
    return x.layout == torch.strided and 0 in debug_unwrap(x).stride()


def _present(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {at: x for at, x in enumerate(tensors) if x is not None}
