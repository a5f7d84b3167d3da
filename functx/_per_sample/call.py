"""One call of a transform: mapping a function over the Jacobians of pieces of the batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from functx._core import pytree
from functx._core.chunking import chunked
from functx._core.memory import check_fits
from functx._core.modes import is_autocast
from functx._core.pytree import Tree
from functx._per_sample import modules
from functx._per_sample.blocks import cat, from_tensors
from functx._per_sample.inputs import Batch, as_params
from functx._per_sample.jacobian import SampleJacobian
from functx._per_sample.job import Job, Outputs, kept, masked
from functx._per_sample.layout import Layout
from functx._torch.modules import named_layers
from functx._torch.products import over_first_dim
from functx._torch.questions import can_read_graph, can_read_values, examples_of

SMALL = 2**16  # entries of a block that take less time to build than to factor

Rows = slice | list[int]


class Pass(NamedTuple):
    """What one forward and one backward pass gave."""

    blocks: list[list[Tensor]]  # the tensors of each parameter's
    values: Tensor
    aux: list[Tensor]
    outputs: Outputs

    def map(self, f: Callable[[Tensor], Tensor]) -> "Pass":
        blocks = [[f(x) for x in block] for block in self.blocks]
        return Pass(blocks, f(self.values), [f(x) for x in self.aux], self.outputs)


class Piece(NamedTuple):
    """The Jacobian and the outputs of the samples at `rows` of a batch."""

    rows: Rows
    jacobian: SampleJacobian
    values: Tensor


class Mapped(NamedTuple):
    """What `Call.map` gave for each piece."""

    results: list[Any]
    order: Tensor | None  # of the batch's samples among those of the pieces; None if the same
    outputs: Outputs
    aux: list[list[Tensor]]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """One tensor for each piece, as one for the batch."""
        whole = cat(parts)
        return whole if self.order is None else whole[self.order.to(whole.device)]

    def joined_aux(self) -> Tree:
        return self.outputs.aux([self.joined(parts) for parts in zip(*self.aux, strict=True)])


class Call:
    """What the eager and the compiled routes share. Each has its own `run`.

    Attributes:
        held: How many samples' Jacobians the caller holds at once, if more than a piece's.
        check: May refuse the outputs of `f` before any backward pass.
        layers: Those of `f` by path, if it is a module.
        names: For each name in that module that `params` replace, the key that does.
    """

    def __init__(self, job: Job, params: Tree) -> None:
        self.job, self.params, self.held = job, as_params(params, job.f), 1
        self.check: Callable[[Outputs], None] | None = None
        self.layers = named_layers(job.f) if isinstance(job.f, nn.Module) else []
        leaves, skeleton = self.params
        self.names = modules.replaced_names(self.layers, params) if self.layers else {}
        self.device = leaves[0].device
        self.layout = Layout(skeleton, [tuple(x.shape) for x in leaves], [x.dtype for x in leaves])
        # Factors are summed in float32, so in half precision they pay at any size.
        self.is_narrow = is_autocast(self.device) or any(x.itemsize < 4 for x in leaves)
        self.has_values = can_read_values(*leaves)
        splits = job.randomness != "same" or self.has_values  # A trace cannot repeat a draw.
        self.chunk_size = job.chunk_size if splits else None

    def run(self, batch: Batch, chunk: slice, deliver: Callable[[Rows, Pass], None]) -> None:
        """Call `deliver` until each sample of `chunk` has been among its rows."""
        raise NotImplementedError

    def map(self, consume: Callable[[Piece], Any], batch: Batch, progress: bool = True) -> Mapped:
        """`consume` of each piece of `batch`, a chunk after another. The pieces are not kept."""
        results, auxes, rows_of_pieces = [], [], []
        seen: list[Outputs] = []

        def deliver(rows: Rows, done: Pass) -> None:
            if batch.size == 0:
                done = done.map(lambda x: x[:0])
            if seen:
                done.outputs.check_like(seen[0])
            else:
                seen.append(done.outputs)
            results.append(consume(Piece(rows, self._jacobian(done), done.values)))
            auxes.append(done.aux)
            rows_of_pieces.append(rows)

        source = batch
        if batch.size == 0:  # Many operations fail under an empty vmap, and the shapes are needed.
            source = batch.holding([x.new_zeros(1, *x.shape[1:]) for x in batch.tensors])
        bar = progress and self.job.progress
        with chunked(source.size, self.chunk_size, bar, self.job.name) as chunks:
            for chunk in chunks:
                self.run(source, chunk, deliver)
        return Mapped(results, order_of(rows_of_pieces), seen[0], auxes)

    def evaluate(
        self, tracked: Sequence[Tensor], batch: Batch, sample: Sequence[Tensor], mode: Any
    ) -> tuple[Tensor, list[Tensor], Outputs]:
        """Run `f` in `mode` on one sample of `batch`, and mask its result."""
        job, mask, params = self.job, self.job.mask, pytree.unflatten(self.params.skeleton, tracked)
        if callable(mask):
            args, named = batch.arguments(sample)
            mask = mask(*args, **named)
        batched = modules.adds_batch_dim(job.f)
        with mode:
            own = [(x.unsqueeze(0) if batched else x).clone() for x in sample]  # `f` may write.
            args, named = batch.arguments(own)
            if isinstance(job.f, nn.Module):
                swapped = {name: params[key] for name, key in self.names.items()}
                result = functional_call(job.f, swapped, args, named, tie_weights=False)
            else:
                result = job.f(params, *args, **named)
        output, aux = kept(job, result, mask)
        if batched:
            output, aux = pytree.tree_map(modules.without_batch_dim, (output, aux))
        return masked(job, output, aux, mask)

    def vmapped(self, of_sample: Callable[[list[Tensor]], Pass], batch: Batch) -> Pass:
        """`vmap(of_sample)` of `batch`."""
        seen = []  # Only tensors can leave `vmap`. The rest is the same for all samples.

        def tensors(sample: list[Tensor]) -> list[Tensor]:
            own = of_sample(sample)
            seen.append(([len(block) for block in own.blocks], own.outputs))
            return [own.values, *[x for block in own.blocks for x in block], *own.aux]

        values, *rest = over_first_dim(tensors, batch.tensors, self.job.randomness)
        blocks = []
        for count in seen[0][0]:
            blocks.append(rest[:count])
            rest = rest[count:]
        return Pass(blocks, values, rest, seen[0][1])

    def smallest(self, batch: Batch) -> int:
        """The most entries of one sample's block that are not worth factoring."""
        return 0 if self.is_narrow else SMALL // max(self.held, batch.size)

    def check_fits(
        self, shape: list[int], outputs: Outputs, batch: Batch, what: str, fix: str
    ) -> None:
        """Refuse a tensor of the Jacobian's type that the machine could never hold."""
        if can_read_graph():
            if self.has_values and (count := examples_of(*self.params.leaves, *batch.tensors)) > 1:
                shape = [count, *shape]  # There is one for each example of a `vmap`.
            needed = math.prod(shape) * outputs.dtype(self.params.leaves).itemsize
            check_fits(needed, self.device, f"{what} of shape {shape}", fix)

    def _jacobian(self, done: Pass) -> SampleJacobian:
        leaves, outputs = self.params.leaves, done.outputs
        blocks = [from_tensors(own, x.numel()) for own, x in zip(done.blocks, leaves, strict=True)]
        done.blocks.clear()  # The Jacobian alone holds them, and may free them as it is used.
        shape = done.values.shape[0], *outputs.shape, 0
        empty = torch.empty(shape, dtype=outputs.dtype(leaves), device=self.device)
        return SampleJacobian(blocks, empty, self.layout, len(shape))


def order_of(rows_of_pieces: Sequence[Rows]) -> Tensor | None:
    """Where each sample in turn is among those of the pieces. None if they are in order."""
    if all(isinstance(rows, slice) for rows in rows_of_pieces):
        return None
    return torch.tensor([row for rows in rows_of_pieces for row in listed(rows)]).argsort()


def listed(rows: Rows) -> list[int]:
    """`rows` as a list."""
    return list(range(rows.start, rows.stop)) if isinstance(rows, slice) else rows
