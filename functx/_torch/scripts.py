"""Running the graph of a TorchScript function in Python, so that a mode sees its operators."""

import operator
import re
import warnings
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch

from functx._torch.calls import unseen
from functx._torch.operators import Operator


def _raise(message: str, kind: str | None = None) -> None:
    raise torch.jit.Error(f"{kind}: {message}" if kind else message)


# Nodes that `torch.ops` cannot run: it copies containers, and knows no generic types.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::Enter": lambda context: context.__enter__(),
    "prim::Exit": lambda context: context.__exit__(None, None, None),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::RaiseException": _raise,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda x: x,
    "aten::Bool": bool,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::_set_item": operator.setitem,
    "aten::append": list.append,
    "aten::format": str.format,
    "aten::len": len,
    "aten::list": list,
    "aten::warn": lambda message, _: warnings.warn(message, stacklevel=1),
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
}
_STRUCTURE = {"Constant", "GetAttr", "If", "ListUnpack", "Loop", "SetAttr", "TupleConstruct"}
_STRUCTURE = {f"prim::{name}" for name in (*_STRUCTURE, "TupleUnpack")}
_IS_GENERIC = re.compile(r"\bt(Val)?\b|\bAny\b|\.\.\.|\[\]\(\w+!\)")


def unknown_nodes(graph: Any) -> list[str]:
    """The kinds of the nodes that `run_graph` cannot run."""
    others = [
        node for node in _nodes(graph) if not (node.kind() in _STRUCTURE or _is_no_grad(node))
    ]
    return [node.kind() for node in others if _function(node.kind(), node.schema()) is None]


def operators_in(graph: Any) -> list[Operator]:
    """The operators on tensors that `graph` calls."""
    schemas = [node.schema() for node in _nodes(graph)]
    return [_operator(schema) for schema in schemas if "Tensor" in schema]


def run_graph(script: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a `ScriptFunction` or `ScriptMethod` returns. `graph` is its `inlined_graph`."""
    args = (script.owner, *args) if isinstance(script, torch.ScriptMethod) else args
    wanted = script.schema.arguments
    rest = [a for a in wanted[len(args) :] if a.name in kwargs or a.has_default_value()]
    if kwargs.keys() - {a.name for a in rest} or len(args) + len(rest) != len(wanted):
        raise TypeError(f"the arguments do not fit the TorchScript function {script.schema}")
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # An error may skip an `Exit`.
        return _run(graph, [*args, *(kwargs.get(a.name, a.default_value) for a in rest)], {})[0]


def _is_no_grad(node: Any) -> bool:
    """Whether it makes the one kind of object that has a counterpart in Python."""
    return node.kind() == "prim::CreateObject" and str(node.output().type()).endswith(".no_grad")


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _run(block: Any, inputs: Iterable[Any], values: dict[int, Any]) -> list[Any]:
    def assign(names: Iterable[Any], results: Iterable[Any]) -> None:
        values.update(zip([name.unique() for name in names], results, strict=True))

    assign(block.inputs(), inputs)
    for node in block.nodes():
        assign(node.outputs(), _results(node, [values[x.unique()] for x in node.inputs()], values))
    return [values[x.unique()] for x in block.outputs()]


def _results(node: Any, inputs: list[Any], values: dict[int, Any]) -> Iterable[Any]:
    match node.kind():
        case "prim::If":
            return _run(list(node.blocks())[0 if inputs[0] else 1], [], values)
        case "prim::Loop":
            (most, goes_on, *carried), step = inputs, 0
            while goes_on and step < most:
                goes_on, *carried = _run(next(node.blocks()), [step, *carried], values)
                step += 1
            return carried
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return inputs[0]
        case "prim::TupleConstruct":
            return [_tuple_type(node.output().type().str())(inputs)]
        case "prim::Constant":  # A function that was inlined leaves one without a value.
            is_function = node.output().type().kind() == "FunctionType"
            return [None if is_function else node.output().toIValue()]
        case "prim::GetAttr":
            return [inputs[0].getattr(node.s("name"))]
        case "prim::CreateObject":
            return [torch.no_grad()]
        case "prim::SetAttr":
            if not isinstance(inputs[0], torch.no_grad):
                inputs[0].setattr(node.s("name"), inputs[1])
            return []
    result = _function(node.kind(), node.schema())(*inputs)
    return [result] * node.outputsSize() if node.outputsSize() < 2 else result


@cache
def _tuple_type(text: str) -> Any:
    """Only its text, `NamedTuple(a : Tensor, b : (int, int))`, gives the names of the fields."""
    if not text.startswith("NamedTuple("):
        return tuple
    fields = re.finditer(r"(\w+) : ", text)
    depths = {
        field: text.count("(", 0, field.start()) - text.count(")", 0, field.start())
        for field in fields
    }
    names = [field[1] for field in depths if depths[field] == 1]
    return namedtuple("ScriptTuple", names)._make  # type: ignore[attr-defined]


@cache
def _function(kind: str, schema: str) -> Any:
    """What runs a node on its inputs, or None."""
    if kind in _IN_PYTHON:
        return _IN_PYTHON[kind]
    if schema == "(no schema)" or _IS_GENERIC.search(schema):
        return _ON_LISTS.get(kind)
    op = _operator(schema)
    names = [a.name for a in op._schema.arguments if a.kwarg_only]
    return partial(_call, op, names, "Tensor" in schema)


def _call(op: Operator, names: list[str], is_on_tensors: bool, *inputs: Any) -> Any:
    count = len(inputs) - len(names)
    args, kwargs = inputs[:count], dict(zip(names, inputs[count:], strict=True))
    if is_on_tensors:
        return op(*args, **kwargs)
    with unseen():  # Arithmetic on numbers goes by the names of operators that have rules.
        return op(*args, **kwargs)


def _operator(schema: str) -> Operator:
    parsed = torch._C.parse_schema(schema)
    namespace, name = parsed.name.split("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), parsed.overload_name or "default")
