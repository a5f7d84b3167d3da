"""Differentiating a batch in parts: the caller's chunks, and the samples that branch alike."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from functx._core.pytree import Flat
from functx._per_sample.backward import Admit, Pass, differentiate
from functx._per_sample.blocks import map_block, stacked
from functx._per_sample.inputs import Batch
from functx._per_sample.job import Job, Outputs
from functx._per_sample.watching import Diverged
from functx._torch.running import running_transforms


class Passes:
    """Differentiates a batch, a chunk at a time. `admit` may refuse what a forward pass gave."""

    def __init__(self, job: Job, params: Flat, batch: Batch, admit: Admit | None = None) -> None:
        self.job, self.params, self.batch, self.admit = job, params, batch, admit
        self.first: Outputs | None = None

    def __call__(self, rows: slice) -> Pass:
        with self._same_draws(rows):
            return self._run(self.batch.part(rows))

    def _run(self, batch: Batch, taken: tuple[bool, ...] = ()) -> Pass:
        if batch.size == 0:  # Many operations fail under an empty vmap, and the shapes are needed.
            zeros = [x.new_zeros(1, *x.shape[1:]) for x in batch.leaves]
            return _picked(self._run(Batch(zeros, batch.skeleton)), slice(0))
        expected = taken if self.job.randomness == "different" else ()
        try:
            return differentiate(self.job, self.params, batch, self._check, expected)
        except Diverged as diverged:
            if diverged.level <= len(running_transforms()):  # an enclosing call's samples
                raise
            groups, taken = diverged.groups, diverged.taken
        parts = [self._run(batch.part(group), (*taken, at == 0)) for at, group in enumerate(groups)]
        sizes = [len(group) for group in groups]
        blocks = [stacked(own, sizes) for own in zip(*[p.blocks for p in parts], strict=True)]
        aux = [torch.cat(own) for own in zip(*[p.aux for p in parts], strict=True)]
        return _picked(Pass(blocks, parts[0].outputs, aux), torch.cat(groups).argsort())

    def _check(self, outputs: Outputs) -> None:
        if self.first is None:
            self.first = outputs
        elif list(outputs) != list(self.first):  # torch 2.11 cannot trace the bare comparison.
            raise ValueError(
                "f and mask must give equally many outputs, of one type and in one structure and "
                "key order, for every sample, got the shapes "
                f"{self.first.shapes} and {outputs.shapes}; pass indices padded to one length, or "
                "group the samples by count"
            )
        if self.admit is not None:
            self.admit(outputs)

    def _same_draws(self, rows: slice) -> AbstractContextManager[Any]:
        """With `randomness="same"`, rewind the generator after each chunk but the last."""
        if self.job.randomness != "same" or rows.stop == self.batch.size:
            return nullcontext()
        device = self.params.leaves[0].device
        if device.type in ("cpu", "meta"):
            return torch.random.fork_rng([])
        return torch.random.fork_rng([device], device_type=device.type)


def _picked(whole: Pass, samples: slice | Tensor) -> Pass:
    blocks = [map_block(lambda x: x[samples], block) for block in whole.blocks]
    return Pass(blocks, whole.outputs, [x[samples] for x in whole.aux])
