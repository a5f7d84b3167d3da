"""What the ranks of a process group tell each other for a kernel.

They send their samples, not their Jacobians: differentiating a sample again costs a few operations
for each parameter, which is less than sending that many numbers.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from functx._core import pytree
from functx._core.checks import describe
from functx._core.pytree import Flat
from functx._core.rounding import tolerance
from functx._per_sample.arguments.batch import Batch
from functx._per_sample.jacobian.sample_jacobian import SampleJacobian
from functx._torch.running import outside_transforms, running_transforms
from functx._torch.wrappers import layers, whole_batch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ERRORS = (TypeError, ValueError, IndexError)


class Message(NamedTuple):
    """One rank's samples, and what all ranks must agree on."""

    samples: list[Tensor]
    shared: dict[str, Any]

    @staticmethod
    def of(params: Flat, samples: Batch, **options: Any) -> "Message":
        for leaf in samples.tensors:
            if _is_followed(leaf):
                raise ValueError(
                    "with group, the samples go to other ranks, where no derivative or vmap can "
                    "follow them; make them outside any transform and detach them"
                )
        leaves = [whole_batch(leaf) for leaf in [*samples.tensors, *params.leaves]]
        count = len(samples.tensors)
        with outside_transforms():
            copies = [leaf.to("cpu", copy=True) for leaf in leaves[:count]]
            checksums = [_checksum(leaf) for leaf in leaves[count:]]
        names = map(pytree.dotted, pytree.paths(params.skeleton))
        shared = {"params": dict(zip(names, checksums, strict=True)), **options}
        shared["the structure of the batch"] = pytree.flatten(samples.join(range(count)))
        return Message(copies, shared)


def check_group(group: object) -> None:
    """Refuse anything but a process group that this rank belongs to."""
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a process group that holds this rank, got {describe(group)}; after "
            "init_process_group, pass torch.distributed.group.WORLD"
        )


def on_device(device: torch.device | None) -> AbstractContextManager[Any]:
    """Make `device` the current one, on which NCCL gathers objects."""
    accelerator = torch.accelerator.current_accelerator()
    if device is None or accelerator is None or device.type != accelerator.type:
        return nullcontext()
    return torch.accelerator.device_index(device.index)


def exchange(message: Message, own: Batch, group: Any) -> list[Batch]:
    """The samples of all ranks in rank order, with `own` itself in this rank's place."""
    messages = _from_all(message, group)
    for rank, other in enumerate(messages):
        for name, value in other.shared.items():
            if value != messages[0].shared[name]:
                raise ValueError(
                    f"ranks 0 and {rank} of group differ in {name}; give all ranks the same, as "
                    "only the samples may differ"
                )
    parts = []
    for other, _ in messages:
        pairs = zip(other, own.tensors, strict=True)
        parts.append(own.holding([x.to(like.device) for x, like in pairs]))
    parts[dist.get_rank(group)] = own
    return parts


def mark_of(J: SampleJacobian) -> Tensor:
    """`J` times a fixed vector, which is the same on ranks with the same function and mask."""
    with torch.no_grad():
        like = J._empty.real
        steps = torch.arange(J.shape[-1], dtype=torch.int64, device=like.device)
        vector = (steps * 2654435761 % 1021).to(like.dtype) / 512 - 1
        mark = whole_batch(J.jvp(vector).flatten())
    with outside_transforms():
        return mark.cpu()


def check_same_marks(marks: list[Tensor], group: Any) -> None:
    """Raise on every rank unless all have found the same Jacobians for the columns."""
    with outside_transforms():
        first, *others = _from_all(torch.cat(marks, -1), group)
        for rank, other in enumerate(others, 1):
            same = other.shape == first.shape
            if same and first.numel():  # Ranks may have other kernels, or other hardware.
                gaps = (other - first).abs().nan_to_num(0, 0, 0)
                size = first.abs().nan_to_num(0, 0, 0).max()
                same = gaps.max() <= tolerance(first.dtype, first.device) ** 0.6 * size
            if not same:
                raise ValueError(
                    f"ranks 0 and {rank} of group get different Jacobians for the same samples; "
                    "give all ranks the same f, mask and buffers, as only the samples may differ"
                )


@contextmanager
def failing_together(group: Any) -> Iterator[None]:
    """Raise on every rank if the body raises on any, so that none waits for one that has left."""
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
        _from_all((kind, str(error)), group)
        raise
    for rank, failure in enumerate(_from_all(None, group)):
        if failure is not None:
            raise failure[0](f"on rank {rank} of group: {failure[1]}")


def _from_all(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    with outside_transforms():
        dist.all_gather_object(values, value, group)
    return values


def _is_followed(x: Tensor) -> bool:
    """Whether `x` may be batched or carry a derivative."""
    for transform, wrapper in layers(x):
        # `unpack_dual` shows the tangent of the innermost transform only.
        hidden = transform.kind == "Jvp" and transform != running_transforms()[-1]
        if hidden or transform.kind == "Vmap" or wrapper.requires_grad:
            return True
    return (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None


def _checksum(x: Tensor) -> tuple[tuple[int, ...], int]:
    """The shape, and the sum of the bits as integers, which no order of summing can change."""
    return tuple(x.shape), int(x.view(_INTEGERS[x.element_size()]).sum())
