"""A forward derivative from a backward rule alone.

The rule gives `Jᵀu`, so `⟨Jᵀu, t⟩` has the gradient `Jt` in `u`. That holds if the rule is linear
and all of it is recorded. Then `⟨u, Jt⟩` is the same number again, which is checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.guards import checked
from functx._core.modes import outside_inference_mode
from functx._portable.rules import widened


def transposed(
    name: str,
    backward: Callable[[list[Tensor]], Sequence[Tensor | None]],
    outputs: list[tuple[torch.Size, torch.dtype, torch.device]],
    tangents: Sequence[Tensor | None],
) -> list[Tensor]:
    """The tangents of `outputs`, for a `backward` from their cotangents to those of the inputs."""
    message = (
        f"{name} has no forward derivative, and its backward cannot stand in for one: that takes "
        "torch operators that are linear in the gradient; use reverse mode, or define a jvp"
    )
    probes = [_probe(*output) for output in outputs]
    moving = [t for t in tangents if t is not None]
    is_recorded: list[bool] = []

    def pairing(probes: list[Tensor]) -> tuple[Tensor, Tensor]:
        pairs = zip(backward(probes), tangents, strict=False)
        used = [(g, t) for g, t in pairs if g is not None and t is not None]
        is_recorded.extend(g.requires_grad for g, _ in used)
        terms = _terms(used or [(0 * probes[0], 0 * probes[0])])
        return terms.sum(), terms

    try:
        with outside_inference_mode():
            found, terms = torch.func.grad(pairing, has_aux=True)(probes)
    except (torch.OutOfMemoryError, NotImplementedError):
        raise
    except RuntimeError as error:  # as from `.numpy()` of a cotangent that requires grad
        raise NotImplementedError(message) from error

    terms = torch.cat([terms, -_terms(list(zip(probes, found, strict=True)))]).detach()
    eps = max(torch.finfo(x.dtype).eps for x in (*probes, *moving))
    allowed = eps ** (1 / 3) * _length(terms) + torch.finfo(terms.dtype).tiny / eps
    if all(is_recorded):  # Terms that cancel inside the rule leave an error of its inputs' size.
        allowed = allowed + 16 * eps * sum(map(_length, moving))
    gap = terms.sum().abs()
    found[0] = checked(found[0], gap > allowed, gap, message, error="NotImplementedError")
    return found


def _probe(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A cotangent without a pattern, that leaves the random generators alone."""
    steps = torch.arange(1, shape.numel() + 1, dtype=torch.float32, device=device)
    return (2 * (steps * steps).sin()).to(dtype).view(shape)


def _length(x: Tensor) -> Tensor:
    """The Euclidean norm, also where squares would underflow."""
    sizes = F.pad(
        widened(x.detach()).abs().flatten(), (0, 1), value=torch.finfo(torch.float32).tiny
    )
    return torch.linalg.vector_norm(sizes / sizes.max()) * sizes.max()


def _terms(pairs: list[tuple[Any, Any]]) -> Tensor:
    return torch.cat([(widened(a).conj() * widened(b)).real.flatten() for a, b in pairs])
