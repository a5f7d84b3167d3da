"""The readers of stack frames that are not about autograd or the compiler."""

import inspect
import os
import traceback
from itertools import islice
from pathlib import Path

import torch
from torch.nn import RNNBase

_LIBRARIES = tuple(f"{own}{os.sep}" for own in (Path(__file__).parents[1], *torch.__path__))
_SHORTCUTS = {
    ("transformers.masking_utils", f"_ignore_{kind}_mask_sdpa")
    for kind in ("causal", "bidirectional")
}


def where_raised(error: BaseException) -> str:
    """For a message: ` at file:line`, the last place outside torch and functx on its way."""
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    own = [f" at {file}:{line}" for file, line in places if not file.startswith(_LIBRARIES)]
    return own[-1] if own else ""


def asks_for_a_shortcut() -> bool:
    """Whether the condition being decided is Hugging Face's, of whether to leave out a mask.

    No is right for any sample, and is what it answers in a trace. Splitting would run the longest
    sample of nearly every padded batch on its own.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return (
        frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SHORTCUTS
    )


def flattens_recurrent_weights() -> bool:
    """Whether a recurrent module is asking where its weights lie. Anyone else needs the truth."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), 16)
    return any(frame.f_code is RNNBase.flatten_parameters.__code__ for frame, _ in frames)
