"""Which path a transform took, as the `"functx"` logger tells it."""

import logging
from contextlib import contextmanager


@contextmanager
def slow_paths():
    """A list that gains the logger's message each time that a fast path is left."""
    messages, logger = [], logging.getLogger("functx")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def only_fast_paths():
    """Fail if any transform in the block leaves its fast path."""
    with slow_paths() as messages:
        yield
    assert not messages, messages
