"""What to differentiate: a transform's arguments, and the outputs that they select."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.checks import check_callable, describe, is_inexact
from functx._core.chunking import check_chunk_size
from functx._core.pytree import Flat, Skeleton, Tree
from functx._masked.masks import Mask, check_mask, select
from functx._per_sample import inputs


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


def as_rows(job: Job, result: Tree, sample: Tree) -> tuple[Tensor, list[Tensor], Outputs]:
    """The masked outputs as one real vector: all real parts, then any imaginary ones."""
    aux = None
    if job.has_aux:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"with has_aux=True, f must return a pair (output, aux), got {describe(result)}"
            )
        result, aux = result
    aux_leaves, aux_skeleton = pytree.flatten(aux)
    for at, leaf in enumerate(aux_leaves):
        if not isinstance(leaf, Tensor):
            name = pytree.leaf_name("aux", aux_skeleton, at)
            raise TypeError(f"{name} must be a tensor, got {describe(leaf)}; convert or drop it")

    mask = job.mask
    if callable(mask):
        mask = mask(*sample)
    leaves, skeleton = pytree.flatten(select(result, mask))
    if not leaves or (job.one_output and len(leaves) > 1):
        names = [pytree.dotted(path) for path in pytree.paths(skeleton)]
        caller = "flat=True" if job.name == "per_sample_jacrev" and leaves else job.name
        raise ValueError(
            f"{caller} needs one output tensor, but f returns {len(leaves)}: {names}; return one, "
            "or pick one with a dict as mask"
        )
    for at, leaf in enumerate(leaves):
        if not is_inexact(leaf.dtype):
            raise TypeError(
                f"{pytree.leaf_name('the output', skeleton, at)} is {describe(leaf)}, which has "
                "no derivative; leave it out, or return it as aux"
            )
    y = torch.cat([leaf.flatten() for leaf in leaves])
    shapes, are_complex = [tuple(x.shape) for x in leaves], [x.is_complex() for x in leaves]
    outputs = Outputs(shapes, are_complex, skeleton, aux_skeleton)
    return torch.cat([y.real, y.imag]) if y.is_complex() else y, aux_leaves, outputs


def same_draws(job: Job, params: Flat, rows: slice, total: int) -> AbstractContextManager[Any]:
    """With `randomness="same"`, rewind the generator after each chunk but the last."""
    if job.randomness != "same" or rows.stop == total:
        return nullcontext()
    device = params.leaves[0].device
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
