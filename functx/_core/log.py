"""The `"functx"` logger, which says when a transform leaves its fast path."""

import logging

import torch

_LOGGER = logging.getLogger("functx")


def log_slow_path(message: str, *values: object) -> None:
    """Say at `INFO` which fast path is not taken, and why. `values` fill the `%s` in `message`."""
    if not torch.compiler.is_dynamo_compiling():  # A call to a logger would break the graph.
        _LOGGER.info(message, *values)


def is_logging() -> bool:
    """Whether anyone listens, for a reason that takes work to find."""
    return not torch.compiler.is_dynamo_compiling() and _LOGGER.isEnabledFor(logging.INFO)
