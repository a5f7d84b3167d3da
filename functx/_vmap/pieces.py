"""A piece is what a task gave for some of the samples. Together they make up the batch."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functx._torch.products import over_first_dim

Rows: TypeAlias = slice | list[int]
# From the tensors of one sample to those of its result, and whatever else describes that.
Task: TypeAlias = Callable[[list[Tensor]], tuple[list[Tensor], Any]]


class Piece(NamedTuple):
    """The result for the samples at `rows`, which its tensors have along dim 0."""

    rows: Rows
    tensors: list[Tensor]
    form: Any


def together(task: Task, batch: list[Tensor], rows: Rows, randomness: str) -> Piece:
    """`task` under one `vmap`."""
    forms = []  # Only tensors can leave `vmap`. The rest is the same for all samples.

    def tensors_of(sample: list[Tensor]) -> list[Tensor]:
        tensors, form = task(sample)
        forms.append(form)
        return tensors

    tensors = over_first_dim(tensors_of, taken(batch, rows), randomness)
    return Piece(rows, list(tensors), forms[0])


def taken(tensors: list[Tensor], rows: Rows) -> list[Tensor]:
    """`x[rows]` of each."""
    if isinstance(rows, slice):
        return [x if (rows.start, rows.stop) == (0, x.shape[0]) else x[rows] for x in tensors]
    index = as_index(rows)
    return [x.index_select(0, index.to(x.device)) for x in tensors]


def listed(rows: Rows) -> list[int]:
    """`rows` as a list."""
    return list(range(rows.start, rows.stop)) if isinstance(rows, slice) else rows


def count_of(rows: Rows) -> int:
    """How many `rows` there are."""
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def order_of(rows_of_pieces: Sequence[Rows]) -> Tensor | None:
    """Where each sample in turn is among those of the pieces. None if they are in order."""
    if all(isinstance(rows, slice) for rows in rows_of_pieces):
        return None
    return as_index(chain.from_iterable(map(listed, rows_of_pieces))).argsort()


def as_index(rows: Iterable[int]) -> Tensor:
    """`torch.tensor(rows)` on the CPU, in a fifth of its time."""
    return torch.frombuffer(array("q", rows), dtype=torch.int64)


def joined(parts: Sequence[Tensor], order: Tensor | None) -> Tensor:
    """One tensor for each piece, as one for the batch."""
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return whole if order is None else whole[order.to(whole.device)]
