"""The real objects for what the compiler is tracing, so that it can also be run eagerly.

The compiler itself converts only constants, and gets a tensor by running its graph on the user's
own data. Here an input is taken as it is, and a tensor that the graph computes is made up.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor

from functx._torch.tracing import traced_graph
from functx._torch.wrappers import is_recorded

_T = TypeVar("_T")


class NotRealError(Exception):
    """The trace has made an object that cannot be rebuilt."""


def rebuilt(name: str, free: str) -> Any:
    """The variable `name` of the frame that is being traced. Call it `while_tracing`.

    The variable `free` lists the tensors that may be made up besides the differentiated ones, or is
    None if all may.
    """
    from torch._dynamo import variables
    from torch._dynamo.guards import _get_closure_vars

    graph = traced_graph()
    scopes = {"L": graph.local_scope, "G": graph.global_scope, **_get_closure_vars()}
    functions: dict[int, FunctionType] = {}
    listed = graph.current_tx.symbolic_locals[free].realize()
    nodes = [x.as_proxy().node for x in listed.items] if listed.python_type() is list else None

    def real(x: Any) -> Any:
        if x is None:
            return None
        x = x.realize()
        if x.source is not None:
            path = x.source.name  # a method, in torch 2.11
            return eval(path() if callable(path) else path, scopes)
        if isinstance(x, variables.TensorVariable):
            node = x.as_proxy().node
            if not (nodes is None or node in nodes or is_recorded(node.meta["example_value"])):
                raise NotRealError("a constant that the graph computes")
            return _made_up(node.meta["example_value"])
        if isinstance(x, variables.SymNodeVariable):
            return x.sym_num.node.hint if hasattr(x.sym_num, "node") else x.sym_num
        if isinstance(x, variables.NestedUserFunctionVariable):
            return functions.get(id(x)) or closure(x)
        if isinstance(x, variables.UserMethodVariable):
            return MethodType(x.fn, real(x.obj))
        if isinstance(x, variables.FunctoolsPartialVariable):
            named = {key: real(y) for key, y in x.keywords.items()}
            return functools.partial(real(x.func), *map(real, x.args), **named)
        if issubclass(kind := x.python_type(), dict):
            return {real(key.vt): real(y) for key, y in getattr(x, "_base_vt", x).items.items()}
        if issubclass(kind, list | tuple):
            return getattr(kind, "_make", kind)(map(real, x.items))
        if not x.is_python_constant():
            raise NotRealError(kind.__name__)
        return x.as_python_constant()

    def closure(x: Any) -> FunctionType:
        traced = x.closure.items if x.closure else []
        cells = tuple(CellType() for _ in traced)
        f = FunctionType(x.get_code(), x.f_globals, None, real(x.defaults), cells)
        functions[id(x)], f.__kwdefaults__ = f, real(x.kwdefaults)
        for cell, own in zip(cells, traced, strict=True):
            cell.cell_contents = real(graph.side_effects.load_cell(own))
        return f

    return real(graph.current_tx.symbolic_locals[name])


def _made_up(like: Tensor) -> Tensor:
    shape = [size if isinstance(size, int) else size.node.hint for size in like.shape]
    dtype, device = like.dtype, like.device

    def make() -> Tensor:
        steps = torch.arange(torch.Size(shape).numel(), device=device).view(shape)
        return (steps.mul(2.4).cos() / 2 + 1).to(dtype)  # between 1/2 and 3/2, or 0 and 1

    return outside_the_trace(make)


def outside_the_trace(f: Callable[[], _T]) -> _T:
    """`f()` in a thread that has none of the transforms and modes that the trace has entered."""
    # Torch 2.16 has no such flag: it keeps one for each thread.
    not_compiling = patch.object(torch.compiler, "_is_compiling_flag", False, create=True)
    with not_compiling, ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result()
