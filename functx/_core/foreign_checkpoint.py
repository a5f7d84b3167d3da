"""Saying why a transform failed when `f` uses `torch.utils.checkpoint`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils import checkpoint

_REFUSING_ITS_CALL = (
    torch.autograd.graph.saved_tensors_hooks.__enter__.__code__,  # use_reentrant=False
    torch.autograd.Function.apply.__code__,  # use_reentrant=True
)


@contextmanager
def explaining_torch_checkpoint() -> Iterator[None]:
    """Point to functx's checkpoint if torch refuses its own. Where an error came from tells."""
    try:
        yield
    except RuntimeError as error:
        if not _is_refusal(error):
            raise
        raise ValueError(
            "f uses torch.utils.checkpoint, which this transform cannot differentiate; write "
            "functx.checkpoint(block)(x) in its place, or for a transformers model call "
            "gradient_checkpointing_disable()"
        ) from error


def _is_refusal(error: RuntimeError) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if codes[-1] is checkpoint.CheckpointFunction.backward.__code__:
        return True
    return codes[-1] in _REFUSING_ITS_CALL and codes[-2].co_filename == checkpoint.__file__
