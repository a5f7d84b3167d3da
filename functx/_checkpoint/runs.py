"""One call of `f`, recorded so that it can be repeated as a pure function of what it read."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from functx._checkpoint.reads import FirstRun, SecondRun, not_repeatable
from functx._core.checks import describe
from functx._core.draws import Draw, Draws
from functx._portable import PortableKernels
from functx._torch.calls import Calls, function_modes, under_only, unseen
from functx._torch.modules import before_each_module, buffer_table
from functx._torch.settings import eager_stance
from functx._torch.substituting import address_of, batched_like, unwrappings
from functx._torch.trees import torch_pytree
from functx._torch.wrappers import derivatives_of, is_batched, version_of


class Call:
    """Runs `f(*args, **kwargs)`.

    Attributes:
        result: What `f` returned.
        outputs: The tensors in it that `f` made, by their position among its leaves.
        inputs: The arguments' tensors and the others that `f` read, as they were before it ran.
        storages: The memory that `f` allocated.
        rerun: From such inputs to such outputs. It holds no tensor of either.
        obstacle: Why `f` cannot be run again, or None.
    """

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        run, draws = FirstRun(), Draws()
        # functx's own trees would turn every mapping into a dict, and `f` may rely on its type.
        given, structure = torch_pytree.tree_flatten((args, kwargs))
        arguments = run.resolved(given, func=None)
        if arguments is not given:
            args, kwargs = torch_pytree.tree_unflatten(arguments, structure)
        with eager_stance(), draws.repeating(run.run_operator) as drawn, Calls(run.handle, True):
            self.result = f(*args, **kwargs)
        self.obstacle = run.obstacle or _obstacle(run, drawn)
        if self.obstacle:
            return
        self._leaves, self._structure = torch_pytree.tree_flatten(self.result)
        self.storages = run.storages - {None, *run.sharing}
        with unseen():
            leaves = enumerate(self._leaves)
            self.outputs = {at: y for at, y in leaves if isinstance(y, Tensor) and run.has_made(y)}
            self.inputs = [
                batched_like(unwrappings(x), run.before[at]) if at in run.before else x
                for at, x in enumerate(run.tensors)
            ]
            self.rerun = Rerun(f, arguments, structure, run, self.outputs, draws, _kinds(drawn))

    def result_with(self, outputs: dict[int, Tensor]) -> Any:
        """`result`, with other tensors at some positions."""
        leaves = [outputs.get(at, leaf) for at, leaf in enumerate(self._leaves)]
        return torch_pytree.tree_unflatten(leaves, self._structure)


class Rerun:
    """Runs `f` again, on given inputs, in the surroundings of its first run."""

    def __init__(
        self,
        f: Callable[..., Any],
        arguments: list[Any],
        structure: Any,
        run: FirstRun,
        outputs: dict[int, Tensor],
        draws: Draws,
        drawn: list[tuple[str, torch.device]],
    ) -> None:
        self.f, self.structure, self.draws, self.drawn = f, structure, draws, drawn
        self.notes, self.written = run.notes, set(run.before)
        self.shapes = {at: y.shape for at, y in outputs.items()}
        tensors = [(at, x) for at, x in enumerate(arguments) if isinstance(x, Tensor)]
        self.positions = {at: run.positions[address_of(x)] for at, x in tensors}
        self.others = [None if at in self.positions else x for at, x in enumerate(arguments)]
        unwritten = [debug_unwrap(x) for at, x in enumerate(run.tensors) if at not in run.before]
        self.versions = [(weakref.ref(x), version_of(x)) for x in unwritten]
        self.modes, self.autocast = _lasting_modes(), _autocast_settings()

    def __call__(self, inputs: Sequence[Tensor], chosen: list[int]) -> list[Tensor]:
        self._check_unchanged()
        inputs = [x.clone() if at in self.written else x for at, x in enumerate(inputs)]
        leaves = list(self.others)
        for at, position in self.positions.items():
            leaves[at] = inputs[position]
        args, kwargs = torch_pytree.tree_unflatten(leaves, self.structure)
        run = SecondRun(inputs, self.notes)
        with (
            eager_stance(),
            torch.enable_grad(),
            _autocasting(self.autocast),
            _discarding_assignments(self.f, run),
            under_only([*self.modes, Calls(run.handle, True)]),
            self.draws.repeating(run.run_operator) as drawn,
        ):
            result = self.f(*args, **kwargs)
        outputs = dict(enumerate(torch_pytree.tree_leaves(result)))
        if run.unread:
            raise not_repeatable("read fewer tensors")
        if _kinds(drawn) != self.drawn:
            raise not_repeatable("drew other random numbers")
        if any(getattr(outputs.get(at), "shape", None) != self.shapes[at] for at in chosen):
            raise not_repeatable("returned other results")
        return [outputs[at] for at in chosen]

    def _check_unchanged(self) -> None:
        for reference, version in self.versions:
            if (x := reference()) is not None and version_of(x) != version:
                raise ValueError(
                    f"checkpoint must run f again for the backward pass, but {describe(x)} that f "
                    "read has since been changed in place; change a clone of it, or wait until the "
                    "backward pass is over"
                )


def _obstacle(run: FirstRun, drawn: list[Draw]) -> str | None:
    if any(draw.name in ("aten::_cudnn_rnn", "aten::miopen_rnn") for draw in drawn):
        return "the dropout of a fused recurrent layer has a random state of its own"
    aliased = {at for views in run.sharing.values() if len(views) > 1 for at in views}
    for at in sorted(run.before):
        if any(derivatives_of(x := run.tensors[at])):
            return f"it writes to {describe(x)}, which is differentiated"
        if at in run.pinned | aliased:
            return f"it writes to {describe(x)}, and also reads that through another tensor"
    for x in (run.tensors[at] for at in sorted(run.pinned)):
        if any(derivatives_of(x)) or is_batched(x):
            return f"it gives a transform {describe(x)} that is not among its arguments"
    with unseen():
        if any(debug_unwrap(x).is_inference() for x in run.tensors):
            return "it reads a tensor that was made in inference mode"
    return None


def _kinds(drawn: list[Draw]) -> list[tuple[str, torch.device]]:
    return [(draw.name, draw.device) for draw in drawn]


def _lasting_modes() -> list[TorchFunctionMode]:
    """The function modes that decide what `f` computes. functx's others only watch it."""
    return [
        PortableKernels() if isinstance(mode, PortableKernels) else mode
        for mode in function_modes()
        if isinstance(mode, PortableKernels) or not type(mode).__module__.startswith("functx.")
    ]


def _autocast_settings() -> list[tuple[str, torch.dtype, bool]]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = filter(torch.amp.is_autocast_available, ["cpu", getattr(accelerator, "type", "meta")])
    return [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]


@contextmanager
def _autocasting(settings: list[tuple[str, torch.dtype, bool]]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype, enabled in settings:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled))
        yield


@contextmanager
def _discarding_assignments(f: Callable[..., Any], run: SecondRun) -> Iterator[None]:
    """Undo each `module.name = tensor` of the second run, and none of another thread."""
    tables: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def remember(module: nn.Module) -> None:
        for table in (vars(module), buffer_table(module)):
            tables.setdefault(id(table), (table, dict(table)))

    if isinstance(owner := getattr(f, "__self__", None), nn.Module):
        remember(owner)
    try:
        with before_each_module(remember):
            yield
    finally:
        for table, old in tables.values():
            for name, x in list(table.items()):
                is_new = isinstance(x, Tensor) and name in old and x is not old[name]
                if is_new and (run.has_made(x) or address_of(x) in run.given):
                    table[name] = old[name]
