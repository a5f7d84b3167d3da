"""Sparing a function that has fallen to the loop most of its later false starts."""


class Setbacks:
    """The falls of one transformed function. The loop is right for any `f`, so this is a guess.

    After `n` falls in a row, `2ⁿ⁻¹ - 1` calls go straight to the loop, and at most 31.

    Attributes:
        lasting: A reason that lies in the model itself, for which its samples are quicker alone.
    """

    def __init__(self) -> None:
        self._falls, self._skips, self._reason = 0, 0, ""
        self.lasting: str | None = None

    def reason_to_skip(self) -> str | None:
        """Why this call should not try to run its samples together, if it should not."""
        if self._skips <= 0:
            return None
        self._skips -= 1
        return self._reason

    def note(self, reason: str | None) -> None:
        """A call that has tried has failed under `vmap` for this reason, or has not."""
        self._falls = 0 if reason is None else min(self._falls + 1, 6)
        self._skips, self._reason = 2**self._falls // 2 - 1, reason or ""
