"""The one module that touches torch's private API.

Each name says why the public API does not do, and has a test in `tests/core/private/` that fails
when torch changes it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import torch.utils._pytree
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch import eager_transforms
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# What `torch.func` takes as a tree is defined by this module's registry, which is where libraries
# such as transformers put their containers. It is also the flattener that the compiler traces.
torch_pytree = torch.utils._pytree


def flatten_and_join(tensors: list[Tensor]) -> Tensor:
    """`torch.cat([x.flatten() for x in tensors])`, at half the cost for small tensors.

    It makes no Python object for each view. Of a single tensor it returns a view, not a copy.
    """
    return torch._C._nn.flatten_dense_tensors(tensors)


# Transforms, and the wrappers that they put on tensors


class Transform(NamedTuple):
    """A running `torch.func` transform. Levels count from 1, the outermost."""

    kind: Literal["Vmap", "Grad", "Jvp", "Functionalize"]
    level: int


def in_transform() -> bool:
    """Whether any `torch.func` transform is running, which torch has no public way to ask."""
    return torch._C._are_functorch_transforms_active()


def running_transforms() -> list[Transform]:
    """The running transforms, outermost first: they decide which fast paths are exact."""
    stack = _functorch.get_interpreter_stack() or []
    return [Transform(entry.key().name, entry.level()) for entry in stack]  # type: ignore[arg-type]


def layers(x: Tensor) -> Iterator[tuple[Transform, Tensor]]:
    """Each transform that wraps `x`, innermost first, with `x` as that transform sees it.

    Only the wrappers tell whether a tensor is batched or tracked by an outer transform.
    """
    kinds = {transform.level: transform for transform in running_transforms()}
    while _functorch.is_functorch_wrapped_tensor(x):
        transform = kinds.get(_functorch.maybe_get_level(x))
        if transform is not None:  # A wrapper can outlive its transform, and is then inert.
            yield transform, x
        x = _functorch.get_unwrapped(x)


def is_batched(x: Tensor) -> bool:
    """Whether any running `vmap` batches `x`."""
    return any(transform.kind == "Vmap" for transform, _ in layers(x))


class Derivatives(NamedTuple):
    """Who is taking derivatives with respect to a tensor."""

    autograd: bool  # `requires_grad`, underneath all transforms
    levels: set[int]  # the levels of `torch.func` transforms, and 0 for `forward_ad`


def derivatives_of(x: Tensor) -> Derivatives:
    """Who differentiates `x`. Its own attributes speak only of the innermost transform."""
    recording, stack, levels = torch.is_grad_enabled(), running_transforms(), set()
    for transform, view in layers(x):
        if transform.kind == "Jvp":
            tracked = _has_tangent(view, inner_transforms=len(stack) - 1 - stack.index(transform))
        else:
            tracked = transform.kind == "Grad" and recording and view.requires_grad
        if tracked:
            levels.add(transform.level)
    x = torch.func.debug_unwrap(x)
    if in_forward_ad() and _has_tangent(x, inner_transforms=len(stack)):
        levels.add(0)
    return Derivatives(recording and x.requires_grad, levels)


def _has_tangent(x: Tensor, inner_transforms: int) -> bool:
    with ExitStack() as suspended:
        for _ in range(inner_transforms):
            suspended.enter_context(temporarily_pop_interpreter_stack())
        return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def whole_batch(x: Tensor) -> Tensor:
    """The plain tensor under all of `x`'s wrappers, with the dims of every `vmap` in front.

    The outermost `vmap` comes first. Use it under `outside_transforms`, for values that carry no
    derivative: it is how a size that depends on data is read where `.item()` is forbidden.
    """
    batch_dims = []
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            batch_dims.append(_functorch.maybe_get_bdim(x))
        elif _functorch.is_functionaltensor(x):
            torch._sync(x)
        x = _functorch.get_unwrapped(x)
    with outside_transforms():
        for done, dim in enumerate(reversed(batch_dims)):
            x = x.movedim(done + dim, done)
        return x.detach()


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Run operations on plain tensors without `grad` and `jvp` wrapping their results."""
    with torch._C._DisableFuncTorch():
        yield


def forward_grad_enabled() -> AbstractContextManager[None]:
    """Let an outer forward pass differentiate the `jvp` rule of a custom Function.

    torch switches forward mode off inside such a rule, so `jacfwd(jacfwd(f))` is silently zero.
    """
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def in_forward_ad() -> bool:
    """Whether a `forward_ad.dual_level` is open, so that any plain tensor may carry a tangent."""
    return torch.autograd.forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether operations are being recorded or faked, so that values must not steer Python.

    `torch.compiler.is_compiling` misses `make_fx`, on which `torch.func.linearize` is built.
    """
    if torch.compiler.is_compiling():
        return True
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


_BEFORE_2_13 = torch.__version__ < "2.13"  # torch's version string compares as a version


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11 the public call says so of any compile."""
    return torch.compiler._is_exporting_flag if _BEFORE_2_13 else torch.compiler.is_exporting()


def is_legacy_batched(x: Tensor) -> bool:
    """Whether `x` is batched by `is_grads_batched` or `vectorize`, which use an older `vmap`.

    Such a tensor hides its `requires_grad`, so a custom Function would silently cut its graph.
    """
    return _functorch.is_legacy_batchedtensor(x)


def version_of(x: Tensor) -> int:
    """A count of the in-place writes to `x` and its views, which nothing public reveals."""
    return 0 if x.is_inference() else x._version


def is_recorded(x: Tensor) -> bool:
    """Whether any reverse pass tracks `x`. `requires_grad` speaks for one wrapper only."""
    while not x.requires_grad and _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x.requires_grad


def vjp_of_first(f: Callable[..., Any], *args: Any) -> Any:
    """`vjp` with `has_aux`, for the first argument alone.

    The public `vjp` differentiates every argument, and forbids `f` to write to a tensor that it
    closes over. `jacrev` lets `f` write to its other arguments, such as a module's buffers.
    """
    return eager_transforms._vjp_with_argnums(f, *args, argnums=0, has_aux=True)


def pull_back(outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor]) -> Any:
    """What the function that `vjp` returns does, for where a closure cannot be passed."""
    return eager_transforms._autograd_grad(
        outputs, inputs, cotangents, retain_graph=True, create_graph=torch.is_grad_enabled()
    )


def jvp_of_first(f: Callable[..., Any], args: tuple[Any, ...], tangent: Any) -> Any:
    """`jvp` with `has_aux`, for the first argument alone, for the reason of `vjp_of_first`."""
    return eager_transforms._jvp_with_argnums(f, args, (tangent,), argnums=(0,), has_aux=True)


# Modules

# Stock modules call these kernels, so they are what a `TorchFunctionMode` gets to replace.
# `TransformerEncoder` reads its padding mask's values with the first, which `vmap` cannot do.
is_left_aligned = torch._nested_tensor_from_mask_left_aligned
weight_norm = torch._weight_norm
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence


def mixes_the_batch(module: nn.Module) -> bool:
    """Whether `module` itself takes statistics over its batch.

    The public normalisation layers share only private base classes.
    """
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.training or module.running_mean is None
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        return module.training and module.track_running_stats
    return False


@contextmanager
def before_each_module(inspect: Callable[[nn.Module], None]) -> Iterator[None]:
    """Call `inspect` on every module that this thread is about to run eagerly.

    `register_module_forward_pre_hook` files each hook under a new key, which would recompile any
    compiled module on every call.
    """
    hooks: dict[Any, Any] = nn.modules.module._global_forward_pre_hooks
    thread = threading.get_ident()
    key = f"functx {thread}"

    def hook(module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            inspect(module)

    outer = hooks.get(key)
    hooks[key] = hook
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            yield
    finally:
        if outer is None:
            del hooks[key]
        else:
            hooks[key] = outer


# The autograd graph


def saved(node: Node, name: str) -> Any:
    """The argument `name` of the operation that `node` differentiates.

    The graph is the only complete record of what was done with a parameter, and these attributes
    are the only way to read it.
    """
    return getattr(node, f"_saved_{name}")


def saved_dim(dim: int, ndim: int) -> int:
    """A dim that `saved` returned, as a position. Negative ones come back as unsigned numbers."""
    return (dim - 2**64 if dim >= 2**63 else dim) % ndim


def result_shape(node: Node) -> tuple[int, ...]:
    """The shape of the first result of the operation that `node` differentiates."""
    return tuple(node._input_metadata[0].shape)


# Operators

Operator: TypeAlias = torch._ops.OpOverload


class Watcher(TorchDispatchMode):
    """Hands each operator to `handler`, below autograd and the transforms.

    Nothing public sees the operators of a backward pass.
    """

    def __init__(self, handler: Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handler = handler
        # The slot of a tracer. `is_traced` looks there, so functx's own operations take the paths
        # that values do not steer.
        self._mode_key = torch._C._TorchDispatchModeKey.PROXY

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator spends seconds importing the compiler.

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handler(op, args, kwargs or {})


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide operations from every dispatch mode, such as that of an enclosing trace."""
    with _disable_current_modes():
        yield


def name_of(op: Operator) -> str:
    """`aten::add` for every overload of `add`."""
    return op._schema.name


def named_arguments(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call in the schema's order, with the defaults that the call left out."""
    return {
        argument.name: args[at]
        if at < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for at, argument in enumerate(op._schema.arguments)
    }


def written_arguments(op: Operator) -> list[str]:
    """The names of the arguments that `op` writes into."""
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """torch's own spelling of `op` in simpler operators, which spares writing a rule for it."""
    from torch._decomp import decomposition_table

    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose
    # The table's entries use `prims` operators, each of which keeps its spelling in `impl_aten`.
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


def running_node() -> Any:
    """The node whose backward pass is running, or None: it names the operation to blame."""
    return torch._C._current_autograd_node()


def below_autograd() -> bool:
    """Whether the caller is inside a kernel written in Python, where asking for a tangent fails."""
    key = torch._C.DispatchKey.AutogradFunctionality
    return torch._C._dispatch_tls_is_dispatch_key_excluded(key)
