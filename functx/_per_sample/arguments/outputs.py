"""What to differentiate: the outputs of `f` that a request selects."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.arguments import split_aux, split_tensors
from functx._core.checks import describe
from functx._core.dtypes import is_inexact
from functx._core.pytree import Skeleton, Tree
from functx._masked import Mask, choose, take
from functx._per_sample.arguments.batch import widest
from functx._per_sample.arguments.request import Request


class Outputs(NamedTuple):
    """The masked outputs of one sample, whose entries in order are the O rows of its Jacobian."""

    shapes: list[tuple[int, ...]]
    are_complex: list[bool]
    skeleton: Skeleton
    aux_count: int  # of tensors
    aux: Callable[[Sequence[Any]], Tree]  # puts tensors in their places

    @property
    def rows(self) -> int:
        return sum([math.prod(shape) for shape in self.shapes])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a lone output, or else all rows in one dim."""
        return self.shapes[0] if len(self.shapes) == 1 else (self.rows,)

    def dtype(self, leaves: Sequence[Tensor]) -> torch.dtype:
        """The type of the Jacobian with respect to `leaves`."""
        dtype = widest(leaves)
        return torch.promote_types(dtype, torch.complex64) if any(self.are_complex) else dtype

    def check_like(self, first: "Outputs") -> None:
        """Refuse outputs that cannot be stacked with those of the first sample."""
        aux = [pytree.flatten(x.aux([None] * x.aux_count)) for x in (self, first)]
        if [*self[:4], aux[0].skeleton] != [*first[:4], aux[1].skeleton]:
            raise ValueError(
                "f and mask must give equally many outputs, of one type and in one structure and "
                f"key order, for every sample, got the shapes {first.shapes} and {self.shapes}; "
                "pass indices padded to one length, or group the samples by count"
            )
        for ours, theirs in zip(aux[0].leaves, aux[1].leaves, strict=True):
            if isinstance(ours, int | float | complex | str) and repr(ours) != repr(theirs):
                raise ValueError(
                    f"aux holds {describe(theirs)} for one sample and {describe(ours)} for "
                    "another; return it as a tensor, so that it can be stacked"
                )


def kept(request: Request, result: Any, mask: Mask) -> tuple[Tree, Tree]:
    """The output and the aux in what `f` returned, less the unused entries of a mapping."""
    output, aux = split_aux(result, request.has_aux)
    if request.of_loss:
        output = _loss_in(output)
    elif isinstance(mask, Mapping) and isinstance(output, Mapping) and set(mask) <= set(output):
        output = {key: x for key, x in output.items() if key in mask}
    return output, aux


def masked(
    request: Request, output: Tree, aux: Tree, mask: Mask
) -> tuple[Tensor, list[Tensor], Outputs]:
    """The masked outputs in one tensor, the tensors of aux, and how to put both back."""
    chosen = choose(output, mask)
    values = [take(choice.leaf, choice.positions) for choice in chosen.choices]
    _check_outputs(request, chosen, values)
    shapes, are_complex = [tuple(x.shape) for x in values], [x.is_complex() for x in values]
    skeleton = pytree.flatten(chosen.tree(values)).skeleton
    tensors, join = split_tensors(aux)
    y = values[0] if len(values) == 1 else torch.cat([x.flatten() for x in values])
    return y, tensors, Outputs(shapes, are_complex, skeleton, len(tensors), join)


def _loss_in(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if isinstance(loss, Tensor):
        return loss
    got = f"the keys {list(output)}" if isinstance(output, Mapping) else describe(output)
    raise (ValueError if isinstance(output, Mapping) else TypeError)(
        f'f must return a scalar loss, or a mapping whose entry "loss" is that, got {got}; pass a '
        "Hugging Face model its labels, and has_aux=True for a pair (loss, aux)"
    )


def _check_outputs(request: Request, chosen: Any, values: list[Tensor]) -> None:
    if not values or (request.one_output and len(values) > 1):
        names = [pytree.dotted(path) for path in pytree.paths(chosen.skeleton)]
        raise ValueError(
            f"{request.name} needs one output tensor, but f returns {len(values)}: {names}; return "
            "one, or pick one with a dict as mask"
        )
    for choice in chosen.choices:
        if not is_inexact(choice.leaf.dtype):
            raise TypeError(
                f"{choice.name} is {describe(choice.leaf)}, which has no derivative; leave it "
                "out, or return it as aux"
            )
    if request.of_loss and (values[0].ndim or values[0].is_complex()):
        raise ValueError(
            f"the loss of one sample must be a real scalar, got {describe(values[0])}; reduce it "
            "with .sum() or .mean()"
        )
