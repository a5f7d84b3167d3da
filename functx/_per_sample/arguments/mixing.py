"""Refusing a module that mixes the samples of a batch, which a batch of one would hide.

One sample is run between two different pairs of neighbours, with the same draws.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.guards import RefusalError
from functx._core.log import log_slow_path
from functx._core.rounding import differing
from functx._effects.generators import Generators
from functx._per_sample.arguments.batch import Batch
from functx._per_sample.arguments.modules import holding
from functx._per_sample.arguments.outputs import kept
from functx._per_sample.arguments.problem import Problem
from functx._torch.calls import Calls
from functx._torch.questions import anywhere
from functx._torch.settings import ignoring_warning
from functx._vmap import Carried, Randomness, Schedule, Setbacks, Watcher

_READS = {Tensor.__bool__, Tensor.__int__, Tensor.__index__}
_NO_GRAPH = "None of the inputs have requires_grad"  # which torch's checkpoint warns of
_PASSED = weakref.WeakKeyDictionary[nn.Module, set[Any]]()  # the settings that each has passed in


def refuse_mixing(problem: Problem, batch: Batch, foreign: Generators, reached: Any) -> None:
    """Raise if a sample's outputs depend on the others. `foreign` are as the call found them."""
    module: Any = problem.request.f
    setting = (
        *[(id(layer), layer.training) for _, layer in problem.layers],
        *[(x.ndim, x.dtype) for x in batch.tensors],
    )
    if setting in _PASSED.get(module, ()) or (other := _unlike_the_first(batch)) is None:
        return
    draws = problem.request.randomness != "error" or foreign.drawn() is not None
    randomness = Randomness("same" if draws else "error", problem.device, reached)
    watcher, carried = Watcher(randomness), Carried(reached)
    try:
        with (
            Schedule("", watcher, carried, Setbacks()).running(),
            torch.no_grad(),
            ignoring_warning(_NO_GRAPH),
        ):
            runs = [_run(problem, batch.part([n, 0, n]), watcher, carried) for n in (other, 0)]
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # It is written for a batch of one, and has nothing to mix.
        log_slow_path("f is not checked for mixing, as it fails on three samples: %r", error)
        runs = []
    watcher.state.journal.undo()
    carried.found.undo()
    randomness.rewind()
    eps = max(torch.finfo(dtype).eps for dtype in problem.layout.dtypes)
    if runs and runs[0][1] == runs[1][1]:  # A branch on the whole batch is taken as each sample's.
        for among_others, among_copies in zip(runs[0][0], runs[1][0], strict=True):
            rows = among_copies[1:2] if draws else among_copies
            if anywhere(differing(among_others[1:2], rows, eps)[0]):
                raise RefusalError(
                    f"the module f, a {type(module).__name__}, mixes the samples along dim 0, as "
                    "a layer without batch_first=True or a mean over the batch does; correct "
                    "that, or if each sample is meant to run alone, pass a function that calls "
                    "functional_call(module, params, x[None])"
                )
    _PASSED.setdefault(module, set()).add(setting)


def _unlike_the_first(batch: Batch) -> int | None:
    pairs = ((n, x) for n in range(1, min(batch.size, 16)) for x in batch.tensors)
    return next((n for n, x in pairs if anywhere(x[n] != x[0])), None)


def _run(
    problem: Problem, batch: Batch, watcher: Watcher, carried: Carried
) -> tuple[list[Tensor], list[Any]]:
    """The outputs that have a row for each sample, and what `f` read into Python."""
    request, reads = problem.request, []

    def noting(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func in _READS:
            reads.append(result)
        return result

    params = pytree.unflatten(problem.params.skeleton, [*map(_not_zero, problem.params.leaves)])
    args, named = batch.arguments(batch.tensors)
    carried.found.undo()
    watcher.state.start_run()
    watcher.randomness.start_run()
    watcher.start_run(None)
    with holding(problem.places, params), watcher, Calls(noting):
        result = request.f(*args, **named)
    output = kept(request._replace(of_loss=False), result, request.mask)[0]
    leaves = [y for y in pytree.flatten(output).leaves if isinstance(y, Tensor)]
    return [y for y in leaves if y.shape[:1] == (3,) and y.is_floating_point()], reads


def _not_zero(x: Tensor) -> Tensor:
    """A gate that starts at zero would hide what it lets through once it is trained."""
    if anywhere(x != 0):
        return x
    return torch.arange(x.numel(), device=x.device).view(x.shape).cos().to(x.dtype) / 8
