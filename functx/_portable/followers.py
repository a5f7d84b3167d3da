"""Rules with a memory: after certain calls, they see every later call of `f`.

A function that makes none of those calls pays nothing for them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from functx._torch.calls import CallHandler


class Follower:
    """One is made for each call of `transformable` in which it is needed."""

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call, of a function that it `follows`, is the first that it must see."""
        raise NotImplementedError

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call. `proceed(func, args, kwargs)` makes one by the other rules."""
        raise NotImplementedError

    def is_idle(self) -> bool:
        """Whether it has nothing to remember after its first call, so that it need see no more."""
        return False

    def returned(self, result: Any) -> Any:
        """What `transformable` returns in place of the result of `f`."""
        return result


FOLLOWERS: dict[Any, list[type[Follower]]] = {}
KINDS: list[type[Follower]] = []  # Each sees the calls with which the later ones proceed.

_K = TypeVar("_K", bound=type[Follower])


def follows(*functions: Any) -> Callable[[_K], _K]:
    """Ask the decorated class at each call of `functions` whether it starts."""

    def register(kind: _K) -> _K:
        KINDS.append(kind)
        for func in dict.fromkeys(functions):
            FOLLOWERS.setdefault(func, []).append(kind)
        return kind

    return register
