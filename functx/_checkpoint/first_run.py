"""Running a function as it is, and noting what it reads, writes and draws."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.func import debug_unwrap
from torch.nn.parameter import is_lazy

from functx._checkpoint.guises import Guise, guise_of
from functx._checkpoint.steps import Steps
from functx._core.checks import describe
from functx._effects.draws import Draws
from functx._effects.reads import QUERIES, SHAPE_QUERIES, Read, Reads
from functx._effects.snapshot import Snapshot
from functx._effects.writes import written_by_operator
from functx._torch.calls import Calls, tensors_in, unseen
from functx._torch.functions import apply_function
from functx._torch.intercepting import handlers
from functx._torch.operators import Operator, name_of
from functx._torch.questions import is_plain
from functx._torch.running import is_traced, running_transforms
from functx._torch.settings import as_written
from functx._torch.substituting import (
    ENDED,
    address_of,
    are_of_vmap,
    batched_like,
    level_of,
    substitute_of,
    unwrappings,
)
from functx._torch.trees import torch_pytree
from functx._torch.wrappers import derivatives_of, is_batched, storage_id

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class FirstRun(Reads):
    """Runs `f(*args, **kwargs)`.

    Attributes:
        result: What `f` returned.
        outputs: The tensors in it that `f` made, by their position among its leaves.
        inputs: The arguments' tensors and the others that `f` read, as they were before it ran.
        written: Those that it wrote to.
        arguments: The leaves of the arguments, with its `Read` for each tensor.
        dtypes: The types that it computed in.
        returned: The tensors that its calls returned under a transform, while they live.
        guises: Of the inputs that have one.
        obstacle: Why `f` cannot be run again, or None.
    """

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        super().__init__()
        self.f, self.draws = f, Draws()
        self.steps = Steps(self.outside)
        self.inputs: dict[Read, Tensor] = {}
        self.written: dict[Read, Tensor] = {}  # with the plain value that each had
        self.dtypes: set[torch.dtype] = set()
        self.returned: list[weakref.ref[Tensor]] = []
        self.guises: dict[Read, Guise] = {}
        self.obstacle: str | None = None
        self._originals: list[Tensor] = []  # held, so that their addresses stay theirs
        self._plain: dict[int, Read] = {}  # by the address of the input without its wrappers
        self._pinned: set[Read] = set()  # wrapped by a `grad` or `jvp` in `f`, which no mode sees
        self._rewrapped: dict[int, Tensor] = {}  # results of calls that ran no operator

        # functx's own trees would turn every mapping into a dict, and `f` may rely on its type.
        given, self.structure = torch_pytree.tree_flatten((args, kwargs))
        own = [substitute_of(x) if isinstance(x, Tensor) else x for x in given]
        if any(x is not y for x, y in zip(given, own, strict=True)):
            args, kwargs = torch_pytree.tree_unflatten(own, self.structure)
        with unseen():
            self.arguments = [
                self._read_of(x, x, True) if isinstance(x, Tensor) else x for x in own
            ]
        self.snapshot = Snapshot(f, *own)
        watching = Calls(self._call, substitutes=True)
        with as_written(), self.draws.repeating(self._operator) as self.drawn, watching:
            self.result = f(*args, **kwargs)

        leaves = enumerate(torch_pytree.tree_leaves(self.result))
        with unseen():
            self.outputs = {at: y for at, y in leaves if isinstance(y, Tensor) and self._is_own(y)}
            self.obstacle = self.obstacle or self._obstacle_in_inputs()
            for read, before in self.written.items():
                self.inputs[read] = batched_like(unwrappings(self.inputs[read]), before)

    def _is_own(self, x: Tensor) -> bool:
        """Whether `x` is a result of this run, or a transform's wrapper of one."""
        if self._rewrapped and any(address_of(y) in self._rewrapped for y in unwrappings(x)):
            return True
        return self.has_made(x)

    def _read_of(self, original: Tensor, given: Tensor, is_argument: bool = False) -> Read:
        if (address := address_of(original)) not in self.outside:
            read = Read(weakref.ref(original), given.shape, given.requires_grad, is_argument)
            # A checkpoint inside this one passes `given` on, in place of the original.
            self.outside[address] = self.outside[address_of(given)] = read
            self.inputs[read] = given
            if (is_argument or not is_plain(given)) and (guise := guise_of(given)):
                self.guises[read] = guise
            self._originals.append(original)
            self._plain.setdefault(address_of(debug_unwrap(given)), read)
            self.sharing.setdefault(storage_id(given), []).append(read)
        return self.outside[address]

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in SHAPE_QUERIES:
            return func(*args, **kwargs)
        with unseen():
            outside = [x for x in tensors_in(*args, *kwargs.values()) if not self._is_own(x)]
        self.steps.in_call = True  # An operator that saves an input is not one of `f`.
        for x in outside:
            self._note_use(x, func)
        result = self.steps.call(func, args, kwargs)
        if func in QUERIES:
            return result
        self.obstacle = self.obstacle or self._obstacle_in_call(func)
        with unseen():
            # Under a transform, a call that does nothing may still return a new wrapper.
            for y in tensors_in(result):
                if not (self._is_own(y) or address_of(y) in self.outside):
                    self._rewrapped[address_of(y)] = y
                if self.level:
                    self.returned.append(weakref.ref(y))
        return result

    def _note_use(self, x: Tensor, func: Any) -> None:
        if is_lazy(x):
            self.obstacle = "it initialises a lazy module"
            return
        substitute = substitute_of(x)  # An enclosing checkpoint may be in its second run.
        with unseen():
            wrappers, given = self.peel(substitute, func)
            read = self._read_of(given if substitute is x else self._under(x, wrappers), given)
        if read.first_use is None and func not in QUERIES:
            read.first_use = func
        read.is_exposed = read.is_exposed or bool(wrappers) or func is apply_function
        if not (read.is_argument or are_of_vmap(wrappers)):
            self._pinned.add(read)
        if func == _SET_DATA:
            self._save(read)

    def _under(self, x: Tensor, wrappers: list[Tensor]) -> Tensor:
        """What `x` holds inside wrappers like those of its substitute, and any that ended."""
        return [y for y in unwrappings(x) if level_of(y) != ENDED][len(wrappers)]

    def _operator(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.steps.in_call and name_of(op) != "aten::lift_fresh":
            for x in tensors_in(args, kwargs):
                if (known := self._plain.get(address_of(x))) and known.is_argument:
                    known.is_exposed = True
                elif not self.has_made(x):
                    self.obstacle = f"it runs {name_of(op)} outside Python, not on an argument"
        for x in () if op.is_view else written_by_operator(op, args, kwargs):
            for read in self.sharing.get(storage_id(x), ()):
                self._save(read)
        results = tensors_in(result := op(*args, **kwargs))
        self.steps.operator(op, args, results)
        for y in results:
            self.dtypes.add(y.dtype)
            if address_of(y) not in self._plain:
                self.note_result(y, op.is_view)
        return result

    def _save(self, read: Read) -> None:
        """Keep the value of an input that is about to be written to."""
        if read not in self.written:
            with unseen():
                self.written[read] = debug_unwrap(self.inputs[read]).clone()

    def _obstacle_in_call(self, func: Any) -> str | None:
        if is_traced():  # A trace follows tensors by their identity.
            return "it runs a trace, such as the detection of a sparsity pattern"
        if not handlers():
            return "it hides operators, as functx does when it fills a cache of its own"
        if func is grad and 0 < self.level == len(running_transforms()):
            return "it calls torch.autograd.grad on the graph of a transform around it"
        return None

    def _obstacle_in_inputs(self) -> str | None:
        if any(draw.name in ("aten::_cudnn_rnn", "aten::miopen_rnn") for draw in self.drawn):
            return "the dropout of a fused recurrent layer has a random state of its own"
        aliased = {read for views in self.sharing.values() if len(views) > 1 for read in views}
        for read, x in self.inputs.items():
            if read in self.written and any(derivatives_of(x)):
                return f"it writes to {describe(x)}, which is differentiated"
            if read in self.written and read in self._pinned | aliased:
                return f"it writes to {describe(x)}, and also reads that through another tensor"
            if read in self._pinned and (any(derivatives_of(x)) or is_batched(x)):
                return f"it gives a transform {describe(x)} that is not among its arguments"
            if debug_unwrap(x).is_inference():
                return "it reads a tensor that was made in inference mode"
        return None
