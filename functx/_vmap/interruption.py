"""Ending a run early, to tell the schedule what to do instead."""

from dataclasses import dataclass
from typing import Any

from functx._effects.stopping import Stop


@dataclass(eq=False)
class Interruption(Stop):
    """With no reason given, the samples start again: the watcher has learnt something."""

    watcher: Any  # Calls nest, and each answers only to its own.
    failure: Exception | None = None  # which the samples may not meet one at a time
    loop_because: str | None = None  # They had better run one at a time.
    redrawn: bool = False  # A condition has come out otherwise than in an earlier run.
    error: Exception | None = None  # which would be the outcome on any route

    def __post_init__(self) -> None:
        self.watcher.interruption = (
            self.watcher.interruption or self
        )  # A bare `except` may hide it.
