"""Checks and conversions of arguments whose faults show without reading a tensor's values."""

import operator
import sys
from collections.abc import Callable, Iterator, MappingView
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from functx._core.devices import widest_float
from functx._core.dtypes import is_inexact, is_integer
from functx._core.memory import check_fits

# A tensor, a NumPy array, a number or a nested list. NumPy is optional, so it cannot be named.
TensorLike: TypeAlias = Any

_DOUBLES = (torch.float64, torch.complex128)

_F = TypeVar("_F", bound=Callable[..., Any])


def describe(value: object) -> str:
    """Say what was received, briefly enough for an error message."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    kind = type(value).__name__
    if isinstance(value, torch.nn.Module | Iterator | MappingView):  # Their reprs say no more.
        return f"an object of type {kind}"
    text = repr(value)
    return f"{kind} {text if len(text) <= 60 else text[:57] + '...'}"


def as_tensor(
    value: TensorLike,
    name: str,
    device: torch.device | None = None,
    meets: torch.dtype | None = None,
) -> Tensor:
    """A tensor of `value`, on `device` if one is given. A tensor keeps its derivatives.

    Python floats keep all their digits if the type that they will meet, `meets`, can hold them.
    """
    if isinstance(value, Tensor):
        return value if device is None else value.to(device)
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        if any(isinstance(item, Tensor) and item.dtype in _DOUBLES for item in value):
            meets = torch.float64
        items = [as_tensor(item, name, device, meets) for item in value]
        if any(item.shape != items[0].shape for item in items):
            shapes = [tuple(item.shape) for item in items]
            raise ValueError(f"{name} holds tensors of shapes {shapes}; give them one shape")
        return torch.stack(items)
    if isinstance(value, range):
        check_fits(8 * len(value), device or torch.device("cpu"), name, "pass a shorter range")
        return torch.arange(len(value), device=device) * value.step + value.start
    if not torch.compiler.is_compiling() and hasattr(value, "__array__"):
        value = _readable_array(value, name, device)
    try:
        tensor = torch.as_tensor(value, device=device)
        if meets in _DOUBLES and is_inexact(tensor.dtype) and not hasattr(value, "dtype"):
            wide = torch.promote_types(tensor.dtype, torch.float64)
            return torch.as_tensor(value, dtype=wide, device=device)
        return tensor
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a tensor, a NumPy array or a rectangular list of numbers, "
            f"got {describe(value)}"
        ) from error


def _readable_array(value: Any, name: str, device: torch.device | None) -> Any:
    """A copy, as torch refuses reversed or byte-swapped arrays, and warns about read-only ones."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and type(value) is not numpy.ndarray and numpy.ma.is_masked(value):
        raise TypeError(
            f"{name} is a masked array, and a tensor would hold the values that it hides; "
            "pass .filled(value), or drop the masked entries with .compressed()"
        )
    array = value.__array__()
    dtype = array.dtype.newbyteorder("=")
    if device is not None and widest_float(device) != torch.float64:
        dtype = {"float64": "float32", "complex128": "complex64"}.get(dtype.name, dtype)
    return array.astype(dtype, order="C")


def is_list_of_numbers(value: Any) -> bool:
    """Whether `value` is data for `as_tensor`, rather than a tree."""
    if not isinstance(value, list | range) or len(value) == 0:
        return False
    return isinstance(value[0], int | float) or is_list_of_numbers(value[0])


def as_indices(value: TensorLike, name: str, device: torch.device | None = None) -> Tensor:
    """An int64 tensor of `value`, which must hold integers."""
    indices = as_tensor(value, name, device)
    if indices.dtype == torch.int64:
        return indices
    untyped = not hasattr(value, "dtype") and indices.numel() == 0  # `[]` converts to float
    if not (untyped or is_integer(indices.dtype)):
        raise TypeError(
            f"{name} must hold integers, got {describe(indices)}; convert it with .long()"
        )
    if indices.dtype == torch.uint64:  # Past int64 it must stay out of range, and not wrap to -1.
        return torch.where(indices.long() < 0, 2**63 - 1, indices.long())
    return indices.long()


def as_int(value: Any, name: str, minimum: int | None = None) -> int:
    """`value` as an int of at least `minimum`. NumPy integers and 0-d integer tensors will do."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    if not isinstance(value, int | torch.SymInt):
        try:
            value = operator.index(value)
        except (TypeError, RuntimeError):
            raise TypeError(f"{name} must be an int, got {describe(value)}") from None
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return value


def resolve_dim(dim: Any, ndim: int, name: str = "dim", of: str = "the input") -> int:
    """`dim` as a position in `range(ndim)`."""
    dim = as_int(dim, name)
    if not -ndim <= dim < ndim:
        fix = f"use a dim from {-ndim} to {ndim - 1}" if ndim else "add one with .unsqueeze(0)"
        raise IndexError(f"{name}={dim} is out of range for {of}, which has {ndim} dims; {fix}")
    return operator.index(dim) % ndim  # Compiled, `1 in dims` is false of a symbolic 1.


def check_dtype(dtype: object, name: str = "dtype") -> None:
    """Refuse anything but None or a torch dtype."""
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a dtype such as torch.float64, got {describe(dtype)}")


def check_callable(f: object, transform: str) -> None:
    """Refuse a first argument that is not a function."""
    if not callable(f):
        raise TypeError(
            f"{transform} takes a function, got {describe(f)}; write {transform}(f, ...)(x)"
        )


def named_after(f: Callable[..., Any], wrapper: _F) -> _F:
    """Give `wrapper` the name and docstring of `f`.

    `functools.wraps` would also copy the attributes of a module, and the compiler cannot trace it.
    """
    if not torch.compiler.is_compiling():
        wrapper.__name__ = getattr(f, "__name__", type(f).__name__)
        wrapper.__qualname__ = getattr(f, "__qualname__", wrapper.__name__)
        wrapper.__doc__ = f.__doc__
        if type(wrapper) is FunctionType:
            origin: Any = getattr(f, "__code__", type(f))
            wrapper.__code__ = _own_code(wrapper.__code__, wrapper.__qualname__, origin)
    return wrapper


@lru_cache(maxsize=1024)
def _own_code(code: CodeType, *_: object) -> CodeType:
    """A copy for each `f`. The compiler gives up on a code object for good, after a graph break."""
    return code.replace()
