"""One call of `f`, recorded so that it can be repeated as a pure function of what it read."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from functx._checkpoint.reads import FirstRun, SecondRun, not_repeatable
from functx._core.checks import describe
from functx._core.draws import Draws
from functx._portable import PortableKernels
from functx._torch.modules import before_each_module
from functx._torch.settings import eager_stance
from functx._torch.substituting import (
    address_of,
    attribute_tables,
    batched_like,
    function_modes,
    unseen,
    unwrappings,
)
from functx._torch.trees import torch_pytree
from functx._torch.wrappers import derivatives_of, is_batched, version_of


class Call:
    """Runs `f(*args, **kwargs)`.

    Attributes:
        result: What `f` returned.
        outputs: The tensors in it that `f` made, by their position among its leaves.
        inputs: The arguments' tensors and the others that `f` read, as they were before it ran.
        rerun: From such inputs to such outputs. It holds no tensor of either.
        obstacle: Why `f` cannot be run again, or None.
    """

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        run = FirstRun()
        # functx's own trees would turn every mapping into a dict, and `f` may rely on its type.
        given, structure = torch_pytree.tree_flatten((args, kwargs))
        leaves = run.resolved(given, func=None)
        if leaves is not given:
            args, kwargs = torch_pytree.tree_unflatten(leaves, structure)
        self.rerun = Rerun(f, leaves, structure, run)
        with eager_stance(), self.rerun.draws.repeating(run.run_operator) as drawn, run:
            self.result = f(*args, **kwargs)
        self._leaves, self._structure = torch_pytree.tree_flatten(self.result)
        self.obstacle = _obstacle(run)
        with unseen():
            leaves = enumerate(self._leaves)
            self.outputs = {at: y for at, y in leaves if isinstance(y, Tensor) and run.has_made(y)}
            self.inputs = [
                batched_like(unwrappings(x), run.before[at]) if at in run.before else x
                for at, x in enumerate(run.tensors)
            ]
            self.rerun.finish(run, [(draw.name, draw.device) for draw in drawn])

    def result_with(self, outputs: dict[int, Tensor]) -> Any:
        """`result`, with other tensors at some positions."""
        leaves = [outputs.get(at, leaf) for at, leaf in enumerate(self._leaves)]
        return torch_pytree.tree_unflatten(leaves, self._structure)


class Rerun:
    """Runs `f` again, on given inputs, in the surroundings of its first run."""

    def __init__(self, f: Callable[..., Any], leaves: list[Any], structure: Any, run: FirstRun):
        self.f, self.structure, self.draws = f, structure, Draws()
        self.reads, self.objects, self.verdicts = run.reads, run.objects, run.verdicts
        with unseen():
            tensors = [(at, x) for at, x in enumerate(leaves) if isinstance(x, Tensor)]
            self.arguments = {at: run.positions[address_of(x)] for at, x in tensors}
        self.leaves = [None if at in self.arguments else x for at, x in enumerate(leaves)]
        self.modes = function_modes()
        self.modes = [
            PortableKernels() if isinstance(m, PortableKernels) else m for m in self.modes
        ]
        # functx's other modes only watch the first run, and would keep its tensors alive.
        self.modes = [m for m in self.modes if type(m) is PortableKernels or not _is_own(m)]
        accelerator = torch.accelerator.current_accelerator()
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ["cpu", *([accelerator.type] if accelerator else [])]
            if kind in ("cpu", "cuda", "mps", "xpu")
        ]

    def finish(self, run: FirstRun, drawn: list[Any]) -> None:
        """Note how the first run left things."""
        self.draws_made, self.written = drawn, set(run.before)
        unwritten = [debug_unwrap(x) for at, x in enumerate(run.tensors) if at not in run.before]
        self.versions = [(weakref.ref(x), version_of(x)) for x in unwritten]

    def __call__(self, inputs: Sequence[Tensor], chosen: list[int]) -> list[Tensor]:
        self._check_unchanged()
        with ExitStack() as stack:
            stack.enter_context(eager_stance())
            stack.enter_context(torch.enable_grad())
            for kind, dtype, enabled in self.autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            inputs = [x.clone() if at in self.written else x for at, x in enumerate(inputs)]
            leaves = list(self.leaves)
            for at, position in self.arguments.items():
                leaves[at] = inputs[position]
            args, kwargs = torch_pytree.tree_unflatten(leaves, self.structure)
            run = SecondRun(inputs, self.reads, self.objects, self.verdicts)
            stack.enter_context(_discarding_assignments(self.f, run))
            for mode in self.modes:
                stack.enter_context(mode)
            with self.draws.repeating(run.run_operator) as drawn, run:
                result = self.f(*args, **kwargs)
        if run.unread:
            raise not_repeatable("read fewer tensors")
        if [(draw.name, draw.device) for draw in drawn] != self.draws_made:
            raise not_repeatable("drew other random numbers")
        outputs = torch_pytree.tree_leaves(result)
        return [outputs[at] for at in chosen]

    def _check_unchanged(self) -> None:
        for reference, version in self.versions:
            if (x := reference()) is not None and version_of(x) != version:
                raise ValueError(
                    f"checkpoint must run f again for the backward pass, but {describe(x)} that f "
                    "read has since been changed in place; change a clone of it, or wait until the "
                    "backward pass is over"
                )


def _obstacle(run: FirstRun) -> str | None:
    if run.obstacle:
        return run.obstacle
    for at in sorted(run.before):
        x = run.tensors[at]
        if any(derivatives_of(x)):
            return f"it writes to {describe(x)}, which is differentiated"
        if at in run.pinned or any(
            at in views and len(views) > 1 for views in run.sharing.values()
        ):
            return f"it writes to {describe(x)}, and also reads that through another tensor"
    for x in (run.tensors[at] for at in sorted(run.pinned)):
        if any(derivatives_of(x)) or is_batched(x):
            return f"it gives a transform {describe(x)} that is not among its arguments"
    with unseen():
        if any(debug_unwrap(x).is_inference() for x in run.tensors):
            return "it reads a tensor that was made in inference mode"
    return None


@contextmanager
def _discarding_assignments(f: Callable[..., Any], run: SecondRun) -> Iterator[None]:
    """Undo each `module.name = tensor` of the second run."""
    tables: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def remember(module: nn.Module) -> None:
        for table in attribute_tables(module):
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


def _is_own(mode: object) -> bool:
    return type(mode).__module__.startswith("functx.")
