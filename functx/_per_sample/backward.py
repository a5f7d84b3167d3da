"""One forward and one backward pass over some samples, giving each parameter's block."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.func import vjp, vmap

from functx._core import pytree
from functx._core.checks import accumulation_dtype
from functx._core.modes import outside_inference_mode
from functx._core.pytree import Flat
from functx._per_sample.blocks import Block, Factors, tensors_of
from functx._per_sample.inputs import Batch, check_fits, explaining_training_mode
from functx._per_sample.job import Job, Outputs, as_rows
from functx._per_sample.layers import Use, consumers_in, join, joined_size, keeps_ids, uses_of
from functx._per_sample.watching import Watching
from functx._portable import PortableKernels
from functx._torch.running import is_traced

Admit = Callable[[Outputs], None]


class Pass(NamedTuple):
    """The blocks of a Jacobian, and what `f` returned."""

    blocks: list[Block]
    outputs: Outputs
    aux: list[Tensor]


def differentiate(
    job: Job, params: Flat, batch: Batch, admit: Admit, expected: tuple[bool, ...]
) -> Pass:
    """The Jacobians of samples that take the same branches. `admit` sees the outputs first."""
    passes = []  # Only tensors can leave vmap. The rest is the same for all samples.

    def of_sample(*leaves: Tensor) -> tuple[list[list[Tensor]], list[Tensor]]:
        sample = pytree.unflatten(batch.skeleton, leaves)
        if is_traced():  # A trace has no graph to read, and no values to check the factors by.
            passes.append(_by_entries(job, params, sample, admit))
        else:
            passes.append(_by_factors(job, params, sample, admit, batch.size, expected))
        return [tensors_of([block]) for block in passes[0].blocks], passes[0].aux

    with outside_inference_mode(), explaining_training_mode(job.name != "ntk"):
        parts, aux = vmap(of_sample, randomness=job.randomness)(*batch.leaves)
    blocks = [
        Factors(part[0], part[1], block.height) if isinstance(block, Factors) else [*part, None][0]
        for block, part in zip(passes[0].blocks, parts, strict=True)
    ]
    return Pass(blocks, passes[0].outputs, aux)


def _by_entries(job: Job, params: Flat, sample: Any, admit: Admit) -> Pass:
    """One sample's Jacobian, as `jacrev` finds it."""
    seen = []

    def forward(*tracked: Tensor) -> tuple[Tensor, list[Tensor]]:
        tree = pytree.unflatten(params.skeleton, tracked)
        y, aux, outputs = as_rows(job, tree, sample, PortableKernels())
        seen.append(outputs)
        return y, aux

    y, pull, aux = vjp(forward, *params.leaves, has_aux=True)  # type: ignore[misc]
    admit(seen[0])
    return Pass([_matrix(_rows(x, seen[0])) for x in vmap(pull)(_basis(y))], seen[0], aux)


def _by_factors(
    job: Job, params: Flat, sample: Any, admit: Admit, samples: int, expected: tuple[bool, ...]
) -> Pass:
    """The same, with the backward pass stopped at the results of the layers worth factoring."""
    mode, seen = Watching(job.randomness != "same", expected), []

    def forward(*tracked: Tensor) -> tuple[Tensor, list[Tensor]]:
        sources = [get_gradient_edge(leaf) for leaf in tracked]
        y, aux, outputs = as_rows(job, pytree.unflatten(params.skeleton, tracked), sample, mode)
        seen.append((y, sources, outputs))  # `y` as it is here holds the graph.
        return y, aux

    aux: Any = vjp(forward, *params.leaves, has_aux=True)[-1]
    y, sources, outputs = seen.pop()
    admit(outputs)
    blocks: list[Block] = [None] * len(sources)
    if y.grad_fn is None or outputs.rows == 0:
        return Pass(blocks, outputs, aux)

    consumers = consumers_in(y.grad_fn)
    plan: dict[int, list[Use]] = {}  # no uses where the entries are wanted
    held = 0
    for at, (source, leaf) in enumerate(zip(sources, params.leaves, strict=True)):
        if source.node in consumers:
            uses = None if mode.saw_hook else uses_of(source.node, tuple(leaf.shape), consumers)
            size = outputs.rows * leaf.numel()
            worthwhile = uses and joined_size(uses, outputs.rows) < size and _safe(uses, job)
            plan[at] = uses if uses and worthwhile else []
            held += joined_size(plan[at], outputs.rows) if plan[at] else size
    check_fits(
        [samples, held + y.numel() ** 2],
        outputs.dtype(params.leaves),
        params.leaves,
        f"with {outputs.rows} outputs for each sample, the table of gradients",
        "pass a smaller chunk_size, or a mask that keeps fewer outputs",
    )

    edges = {
        at: [GradientEdge(use.node, 0) for use in uses] or [sources[at]]
        for at, uses in plan.items()
    }
    gradients = _pull(y, [edge for own in edges.values() for edge in own])
    for at, uses in plan.items():
        found = {
            k: _rows(x, outputs)
            for k in range(len(edges[at]))
            if (x := next(gradients)) is not None
        }
        if found and uses:
            blocks[at] = join([uses[k] for k in found], list(found.values()))
        elif found:
            blocks[at] = _matrix(found[0])
    return Pass(blocks, outputs, aux)


def _safe(uses: list[Use], job: Job) -> bool:
    """One-hot rows would spread an inf entry of the Jacobian over its column, as `0 * inf`."""
    spelled_out = any(use.is_lookup for use in uses) and not keeps_ids(uses)
    return not (spelled_out and job.name == "per_sample_jacrev")


def _pull(y: Tensor, edges: list[GradientEdge]) -> Iterator[Tensor | None]:
    """The gradient of each entry of `y` at each edge. A custom backward may send an edge None."""
    reached: list[bool] = []

    def pull(cotangent: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(
            y,
            edges,
            cotangent,
            retain_graph=False,
            create_graph=torch.is_grad_enabled(),  # which only outer transforms still record
            allow_unused=True,
        )
        reached.extend(x is not None for x in gradients)
        return [cotangent if x is None else x for x in gradients]

    gradients = vmap(pull)(_basis(y))
    return (x if found else None for x, found in zip(gradients, reached, strict=True))


def _basis(y: Tensor) -> Tensor:
    """One-hot cotangents. They are not batched, so the samples share what work they can."""
    return torch.eye(max(y.shape[0], 1), y.shape[0], dtype=y.dtype, device=y.device)


def _rows(gradients: Tensor, outputs: Outputs) -> Tensor:
    """One gradient for each output, from one for each row of `_basis`."""
    if outputs.rows == 0:
        return gradients[:0]
    if not any(outputs.are_complex):
        return gradients
    return torch.complex(*gradients.to(accumulation_dtype(gradients.dtype)).chunk(2))


def _matrix(gradients: Tensor) -> Tensor:
    return gradients.flatten(1) if gradients.ndim > 1 else gradients[:, None]
