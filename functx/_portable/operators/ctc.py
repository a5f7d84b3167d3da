"""Connectionist temporal classification.

torch's kernel has no forward or second derivative. Its gradient is true only if the argument comes
straight from a `log_softmax`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.dtypes import cast
from functx._core.guards import checked
from functx._core.modes import is_autocast
from functx._portable.rules import largest, looks_inside, replaces, transformed, widened

_NEVER = -1e30  # stands for the logarithm of zero, which would make derivatives NaN

looks_inside(F.ctc_loss, when=transformed)


def _negative_log_likelihood(
    log_probs: Tensor, labels: Tensor, frames: Tensor, counts: Tensor, blank: int
) -> Tensor:
    """`alpha[n, s]` sums the paths that have come to place `s` of the labels, blanks between."""
    blanks = torch.full_like(labels, blank)
    places = F.pad(torch.stack([blanks, labels], -1).flatten(1), (0, 1), value=blank)
    may_skip = places != F.pad(places, (2, 0), value=blank)[:, :-2]
    scores = log_probs.gather(2, places.expand(len(log_probs), -1, -1))
    running = torch.arange(len(scores), device=frames.device)[:, None, None] < frames[:, None]
    scores = torch.where(running, scores, 0).clamp(min=_NEVER)
    alpha = F.pad(torch.zeros_like(scores[0, :, :1]), (0, places.shape[1] - 1), value=_NEVER)
    for score, goes_on in zip(scores.unbind(), running.unbind(), strict=True):
        before = F.pad(alpha, (2, 0), value=_NEVER)
        paths = [alpha, before[:, 1:-1], torch.where(may_skip, before[:, :-2], _NEVER)]
        alpha = torch.where(goes_on, _log_sum(torch.stack(paths)) + score, alpha)
    ends = torch.stack([2 * counts, 2 * counts + 1], 1)
    return -_log_sum(F.pad(alpha, (1, 0), value=_NEVER).gather(1, ends).T)


def _log_sum(x: Tensor) -> Tensor:
    """The weights in the derivative of `logsumexp` do not sum to one near `_NEVER`."""
    largest = x.detach().amax(0)
    return (x - largest).exp().sum(0).log() + largest


def _fits(log_probs: Tensor, targets: Tensor, *_: Any, **__: Any) -> bool:
    return log_probs.ndim in (2, 3) and log_probs.numel() > 0 and targets.ndim in (1, 2)


@replaces("ctc_loss", when=transformed, only=_fits)
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    x = widened(log_probs if log_probs.ndim == 3 else log_probs[:, None])
    frames, counts = (_lengths(given, x) for given in (input_lengths, target_lengths))
    if not 0 <= blank < x.shape[2]:
        raise ValueError(f"blank must be one of the {x.shape[2]} classes, got {blank}")
    message = "input_lengths must lie between 0 and {0}, got {value}"
    frames = checked(frames, (frames < 0) | (frames > len(x)), frames, message, [len(x)])
    labels, counts = _padded_labels(targets.to(x.device).long(), counts, blank)
    losses = _negative_log_likelihood(x, labels, frames, counts, blank)
    losses = torch.where(losses > -_NEVER / 2, 0 if zero_infinity else torch.inf, losses)
    losses = losses if is_autocast(x.device) else cast(losses, log_probs.dtype)
    if reduction == 0:
        return losses.reshape(log_probs.shape[1:-1])
    return (losses / counts.clamp(min=1)).mean() if reduction == 1 else losses.sum()


def _lengths(given: Any, x: Tensor) -> Tensor:
    lengths = given if isinstance(given, Tensor) else torch.tensor(given)
    if lengths.numel() != x.shape[1] or lengths.is_floating_point():
        raise ValueError(f"ctc_loss takes an integer length for each of {x.shape[1]} sequences")
    return lengths.to(x.device).long().reshape(-1)


def _padded_labels(targets: Tensor, counts: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """A row of labels for each sequence, from rows or from all of them end to end."""
    room, is_flat = targets.shape[-1], targets.ndim == 1
    bad = (counts < 0) | (counts.sum() != room if is_flat else counts > room)
    message = "target_lengths do not fit targets of length {0}; one of them is {value}"
    counts = checked(counts, bad, counts, message, [room])
    longest = largest(counts, room)
    at = torch.arange(longest, device=counts.device)
    if is_flat:
        targets = targets[((counts.cumsum(0) - counts)[:, None] + at).clamp(max=room - 1)]
    return torch.where(at < counts[:, None], targets[:, :longest], blank), counts
