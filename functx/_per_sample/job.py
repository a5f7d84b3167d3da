"""What to differentiate: a transform's arguments, and the outputs that they select."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.checks import check_callable, describe, is_inexact
from functx._core.chunking import check_chunk_size
from functx._core.pytree import Skeleton, Tree
from functx._masked.heads import call_and_choose
from functx._masked.masks import Mask, check_mask
from functx._masked.positions import take
from functx._per_sample import inputs

_PAIR_COST = 64  # of two tokens, relative to that of one entry of the output


class Job(NamedTuple):
    """What a transform was asked to differentiate, and how."""

    name: str
    f: Callable[..., Any]
    mask: Mask
    chunk_size: int | None
    randomness: str = "error"
    has_aux: bool = False
    one_output: bool = True

    def checked(self) -> "Job":
        """The job, unless an argument is bad."""
        check_callable(self.f, self.name)
        inputs.check_randomness(self.randomness)
        if not callable(self.mask):
            check_mask(self.mask)
        if isinstance(self.f, nn.Module):
            inputs.check_batch_first(self.f)
        return self._replace(chunk_size=check_chunk_size(self.chunk_size))


class Outputs(NamedTuple):
    """The masked outputs of one sample, whose entries in order are the O rows of its Jacobian."""

    shapes: list[tuple[int, ...]]
    are_complex: list[bool]
    skeleton: Skeleton
    aux_skeleton: Skeleton

    @property
    def rows(self) -> int:
        return sum([math.prod(shape) for shape in self.shapes])

    def dtype(self, leaves: Sequence[Tensor]) -> torch.dtype:
        """The type of the Jacobian with respect to `leaves`."""
        dtype = widest(leaves)
        return torch.promote_types(dtype, torch.complex64) if any(self.are_complex) else dtype


def widest(leaves: Sequence[Tensor]) -> torch.dtype:
    """The type that `leaves` promote to."""
    dtype = leaves[0].dtype
    for leaf in leaves:
        dtype = torch.promote_types(dtype, leaf.dtype)
    return dtype


def as_rows(
    job: Job, params: Tree, sample: Tree, mode: AbstractContextManager[Any]
) -> tuple[Tensor, list[Tensor], Outputs]:
    """Run `f` in `mode`. The masked outputs come as one vector: real parts, then imaginary ones."""

    def run() -> Tree:
        own = pytree.tree_map(Tensor.clone, sample)  # An in-place first layer writes to this.
        with mode:
            return inputs.call_on_sample(job.f, params, own)

    mask = job.mask(*sample) if callable(job.mask) else job.mask
    chosen, values, aux = call_and_choose(run, mask, job.has_aux)
    if not values or (job.one_output and len(values) > 1):
        names = [pytree.dotted(path) for path in pytree.paths(chosen.skeleton)]
        caller = "flat=True" if job.name == "per_sample_jacrev" and values else job.name
        raise ValueError(
            f"{caller} needs one output tensor, but f returns {len(values)}: {names}; return one, "
            "or pick one with a dict as mask"
        )
    for at, choice in enumerate(chosen.choices):
        if not is_inexact(choice.leaf.dtype):
            raise TypeError(
                f"{choice.name} is {describe(choice.leaf)}, which has no derivative; leave it "
                "out, or return it as aux"
            )
        # Pruning a head makes a token of each selected entry, and tokens cost their square.
        if _PAIR_COST * values[at].numel() ** 2 > choice.leaf.numel():
            values[at] = take(choice.leaf, choice.positions)
    aux_leaves, aux_skeleton = pytree.flatten(aux)
    for at, leaf in enumerate(aux_leaves):
        if not isinstance(leaf, Tensor):
            name = pytree.leaf_name("aux", aux_skeleton, at)
            raise TypeError(f"{name} must be a tensor, got {describe(leaf)}; convert or drop it")

    y = torch.cat([x.flatten() for x in values])
    shapes, are_complex = [tuple(x.shape) for x in values], [x.is_complex() for x in values]
    skeleton = pytree.flatten(chosen.tree(values)).skeleton
    outputs = Outputs(shapes, are_complex, skeleton, aux_skeleton)
    return torch.cat([y.real, y.imag]) if y.is_complex() else y, aux_leaves, outputs
