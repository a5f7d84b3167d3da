"""Giving labels to the results of each operator as it runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tag, Tensor

from functx._sparse.detection.graph import FIXED, VARYING, Graph, highest, is_live
from functx._sparse.detection.rules import rule_for
from functx._sparse.detection.shadows import Shadows
from functx._sparse.detection.step import Step
from functx._torch.calls import tensors_in
from functx._torch.graph import running_node
from functx._torch.intercepting import intercepting
from functx._torch.operators import (
    Operator,
    decomposition_of,
    name_of,
    named_arguments,
    pure_form_of,
    written_arguments,
)
from functx._torch.running import in_forward_ad, running_transforms
from functx._torch.wrappers import storage_id

_UNINITIALISED = {
    *("aten::empty", "aten::empty_like", "aten::empty_permuted", "aten::empty_strided"),
    *("aten::new_empty", "aten::new_empty_strided"),
}


class Tracer:
    """The state of one detection.

    Attributes:
        notes: What had to be taken as dense, for warnings.
        all_dense: Whether something happened after which no label can be trusted.
        leaked: Whether a varying number has left torch, so that it may come back as a constant.
        inspected: Whether the arguments of the running call have been searched for weights.
        escapes: For each autograd node in which live numbers left torch, their label.
    """

    def __init__(self) -> None:
        self.graph = Graph()
        self.shadows = Shadows(self.graph)
        self.notes: dict[str, None] = {}
        self.all_dense = self.leaked = self.inspected = False
        kinds = {transform.kind for transform in running_transforms()}
        self._differentiated = "Grad" in kinds or in_forward_ad()
        self.escapes: dict[Any, Tensor] = {}
        self._decomposing: list[Operator] = []

    def watching(self) -> AbstractContextManager[None]:
        """The block in which operators get labels."""
        return intercepting(self._run, as_trace=True)

    def note(self, reason: str) -> None:
        """Keep a warning for when the detection is over."""
        self.notes[reason] = None

    def give_up(self, reason: str) -> None:
        """Take the whole pattern as dense."""
        self.all_dense = True
        self.note(f"{reason}, so the whole pattern counts as dense")

    def union_of(self, tensors: list[Tensor]) -> Tensor:
        """One label for all elements of `tensors`."""
        labels = [self.graph.union_over(self.shadows.read(x)) for x in tensors]
        return self.graph.union(torch.tensor(FIXED), *labels)

    def leak(self, x: Tensor) -> None:
        """Account for the values of `x` being read by Python or NumPy."""
        shadow, label = self.shadows.find(x), self.union_of([x])
        if shadow is None or label == FIXED:
            return
        self.leaked = True
        if is_live(label):
            node = running_node()
            self.escapes[node] = self.graph.union(self.escapes.get(node, label), label)
        elif not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool):
            # `x[x.argmax()]` reaches torch as a slice at a plain int.
            self.give_up(f"f reads an index or a size from its input's values ({shadow.source})")

    def _run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        inputs = tensors_in(args, kwargs)
        for x in inputs:
            if self._may_be_trained(x) and self.shadows.find(x) is None:
                self.shadows.mark_varying(x)
        shadowed = any(self.shadows.find(x) for x in inputs)
        unknown = (
            name in _UNINITIALISED
            or Tag.nondeterministic_seeded in op.tags
            or (self.leaked and name == "aten::lift_fresh")  # `torch.tensor` or `from_numpy`
        )
        suspect = self.leaked and any(isinstance(x, float) for x in (*args, *kwargs.values()))
        if not (shadowed or unknown or suspect) or Tag.inplace_view in op.tags:
            return op(*args, **kwargs)

        arguments = named_arguments(op, args, kwargs)
        if written := written_arguments(op):
            targets = tensors_in([arguments[key] for key in written])
            labels = self._labels_of_write(op, args, kwargs, len(targets))
            result = op(*args, **kwargs)
            results = [*targets, *(x for x in tensors_in(result) if not _aliases(x, targets))]
            labels += labels[-1:] * (len(results) - len(labels))
            self._write(results, labels, name, unknown or suspect)
            return result

        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if name == "aten::_local_scalar_dense" and not isinstance(result, bool):
            self.leak(args[0])  # A bool can only choose a Python branch.
        if any(x.is_meta for x in tensors_in(results)):
            return result  # torch works out some shapes that way.
        if name in _UNINITIALISED or name == "aten::lift_fresh":
            self._write(results, [self.shadows.read(result)], name, unknown)
        elif not all(_aliases(x, inputs) for x in tensors_in(results)):
            self._check_shape(op, arguments)
            blame = partial(self._blame, op)
            step = Step(op, arguments, results, self.graph, self.shadows, self.leaked, blame)
            self._write(results, self._labels(step, args, kwargs), name, unknown or suspect)
            if step.options is not False:
                self.shadows.choose(results[-1], None if step.options is True else step.options)
        return result

    def _may_be_trained(self, x: Tensor) -> bool:
        """For TorchScript, whose operators come here without passing a `TorchFunctionMode`.

        Here an outer transform's wrappers are gone, so under one any tensor may be a weight.
        """
        scripted = self._differentiated and not self.inspected and running_node() is None
        return x.requires_grad or (scripted and x.is_floating_point())

    def _labels(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The labels of each result: by a rule, or by simpler operators, or as if dense."""
        op, count = step.op, len(step.results)
        if rule := rule_for(op):
            labels = rule(step, *step.arguments.values())
            return [labels] * count if isinstance(labels, Tensor) else list(labels)
        is_whole = op in self._decomposing or not _may_be_respelled(args, kwargs)
        decomposition = None if is_whole else decomposition_of(op)
        found = decomposition and self._labels_of_call(op, partial(decomposition, *args, **kwargs))
        if found and len(found) == count and all(map(_fits, found, step.results)):
            return found
        return [self._dense(op, tensors_in(step.arguments))] * count

    def _labels_of_write(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], count: int
    ) -> list[Any]:
        """The labels that an in-place or `out=` operator writes: those of its pure form."""
        if _may_be_respelled(args, kwargs) and (pure := pure_form_of(op)):
            rest = {key: x for key, x in kwargs.items() if key not in written_arguments(op)}
            if len(found := self._labels_of_call(op, partial(pure, *args, **rest))) == count:
                return found
        return [self._dense(op, tensors_in(args, kwargs))] * count

    def _labels_of_call(self, op: Operator, call: Callable[[], Any]) -> list[Any]:
        """The labels of the results of `call`, which computes `op` another way."""
        self._decomposing.append(op)
        try:
            with self.watching():
                result = call()
        finally:
            self._decomposing.pop()
        results = result if isinstance(result, list | tuple) else [result]
        return [self.shadows.read(x) if isinstance(x, Tensor) else None for x in results]

    def _dense(self, op: Operator, inputs: list[Tensor]) -> Tensor:
        label = self.union_of(inputs)
        if is_live(label):
            self._blame(op, "has no sparsity rule")
        return label

    def _blame(self, op: Operator, reason: str) -> None:
        name = name_of(self._decomposing[0] if self._decomposing else op)
        node = running_node()
        self.note(f"{name}{f' (in {node.name()})' if node else ''} {reason}, so it counts as dense")

    def _check_shape(self, op: Operator, arguments: dict[str, Any]) -> None:
        """A shape that follows the values moves everything that is joined to it later."""
        if Tag.dynamic_output_shape in op.tags:
            deciders = tensors_in(arguments.get("mask", next(iter(arguments.values()))))
            if "indices" in arguments:
                indices = tensors_in(arguments["indices"])
                deciders = [x for x in indices if x.dtype in (torch.bool, torch.uint8)]
            if any(highest(self.shadows.read(x)) != FIXED for x in deciders):
                self.give_up(f"{name_of(op)} selects by the input's values (torch.where does not)")

    def _write(self, results: list[Any], labels: list[Any], source: str, varies: bool) -> None:
        for x, label in zip(results, labels, strict=True):
            if isinstance(x, Tensor) and label is not None:
                if varies:
                    label = label.clamp(min=VARYING)
                elif x.is_floating_point() and x.layout == torch.strided:
                    # A fixed zero times a varying infinity is NaN here, but not everywhere.
                    label = torch.maximum(label, x.isnan().cpu())
                self.shadows.write(x, label, source)


def _may_be_respelled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """torch's other spellings of an operator take neither a sparse tensor nor a generator."""
    is_dense = all(x.layout == torch.strided for x in tensors_in(args, kwargs))
    return is_dense and not any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))


def _aliases(x: Tensor, others: list[Tensor]) -> bool:
    """Whether `x` shares its memory, and therefore its labels, with one of `others`."""
    return x.layout == torch.strided and storage_id(x) in map(storage_id, others)


def _fits(labels: Tensor | None, result: Any) -> bool:
    return result is None or (labels is not None and labels.shape == result.shape)
