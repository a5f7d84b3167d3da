"""Leaves made under a transform: from a list, or by `requires_grad_`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import _C, Tensor
from torch._C import DispatchKey, _functorch
from torch._functorch import eager_transforms

from functx._torch.wrappers import is_recorded


def is_reading_a_list() -> bool:
    """Whether torch is copying a list into a new tensor, for which it shuts these keys out.

    Of `torch.Tensor([x])` a mode sees only `float(x)`, and nothing else tells the two apart.
    """
    keys = DispatchKey.FuncTorchDynamicLayerFrontMode, DispatchKey.Functionalize, DispatchKey.Python
    return all(map(_C._dispatch_tls_is_dispatch_key_excluded, keys))


def with_no_key_shut_out() -> AbstractContextManager[None]:
    """While torch reads a list, a tangent can be asked for only in this context."""
    nothing = _C.DispatchKeySet(DispatchKey.Undefined)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), nothing)


def may_require_grad() -> bool:
    """Whether torch allows `requires_grad_` under a transform, as it does for `grad` itself."""
    return _functorch.get_inplace_requires_grad_allowed()


def require_grad(x: Tensor) -> Tensor:
    """`x.requires_grad_()` for a wrapper of the innermost `grad`, which torch forbids to users."""
    with eager_transforms.enable_inplace_requires_grad(True):
        return x.requires_grad_()


def at_own_level(f: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]) -> list[Tensor]:
    """`f(inputs)` as inside `grad`, but tracking only the inputs that are tracked already.

    Under a `vmap`, autograd then sees one sample. `vjp` would track all inputs, in grad mode.
    """
    with eager_transforms.grad_increment_nesting() as level:
        wrapped = [eager_transforms._wrap_for_grad(x, level) for x in inputs]
        for x, wrapper in zip(inputs, wrapped, strict=True):
            if is_recorded(x):
                require_grad(wrapper)
        return [eager_transforms._unwrap_for_grad(y, level) for y in f(wrapped)]
