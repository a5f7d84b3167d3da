"""Ending a run of `f` from inside, once a watcher knows that it is of no use."""


class Stop(BaseException):
    """It is no `Exception`, so that `f` does not catch it."""
