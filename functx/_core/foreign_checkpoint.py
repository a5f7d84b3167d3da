"""Saying why a transform failed when `f` uses `torch.utils.checkpoint`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils import checkpoint

_SETTING_HOOKS = torch.autograd.graph.saved_tensors_hooks.__enter__.__code__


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
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames[-1].f_code is _SETTING_HOOKS:
        return frames[-2].f_globals is vars(checkpoint)
    if frames[-1].f_code is checkpoint.CheckpointFunction.backward.__code__:
        return True
    # `Function.apply` refuses the reentrant kind. It has a frame only in some versions of torch.
    caller = frames[-2 if frames[-1].f_globals is vars(torch.autograd.function) else -1]
    return caller.f_globals is vars(checkpoint) and bool(caller.f_locals.get("use_reentrant"))
