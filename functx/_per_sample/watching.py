"""What `f` does that its autograd graph does not show: hooks, and branches on a sample's values."""

from typing import Any

from torch import Tensor

from functx._portable import PortableKernels
from functx._torch.running import outside_transforms, running_transforms
from functx._torch.wrappers import layers, whole_batch

_WAYS_TO_HOOK = {Tensor.register_hook, Tensor.grad_fn.__get__}  # type: ignore[union-attr]


class Diverged(BaseException):  # so that no `except Exception` in `f` swallows it
    """The samples of the `vmap` at `level` disagree on a condition, and must be run apart."""

    def __init__(self, level: int, groups: list[Tensor], taken: tuple[bool, ...]) -> None:
        super().__init__()
        self.level, self.groups = level, groups  # where the condition is true, and where false
        self.taken = taken  # the verdicts before this one


class Watching(PortableKernels):
    """Make one directly inside the `vmap` over the samples. They must repeat `expected`."""

    def __init__(self, may_diverge: bool, expected: tuple[bool, ...]) -> None:
        super().__init__()
        self.expected, self.taken = expected, expected[:0]
        self.level, self.may_diverge = running_transforms()[-1].level, may_diverge
        # A hook can change a gradient between a layer's result and its weight.
        self.saw_hook = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _WAYS_TO_HOOK:
            self.saw_hook = True
        elif func is Tensor.__bool__ and (verdict := self._decide(args[0])) is not None:
            return verdict
        return super().__torch_function__(func, types, args, kwargs)

    def _decide(self, condition: Tensor) -> bool | None:
        """The truth of `condition` if all samples share it. None leaves it to torch."""
        levels = [transform.level for transform, _ in layers(condition) if transform.kind == "Vmap"]
        if not levels or condition.numel() != 1:
            return None
        values = whole_batch(condition)
        with outside_transforms():
            flags = values.flatten() != 0
            at = len(self.taken)
            if at < len(self.expected) and (flags != self.expected[at]).any():
                # Drawing until the samples agree would make the likelier side likelier still.
                raise ValueError(
                    "f branches on a random number, which changes when the samples that disagree "
                    "are run apart; use torch.where, pass chunk_size=1, or draw it outside f and "
                    "pass it with the batch"
                )
            if flags.all() or not flags.any():
                self.taken += (bool(flags.all()),)
                return self.taken[-1]
            if self.may_diverge and levels == [self.level]:
                groups = [flags.nonzero()[:, 0], (~flags).nonzero()[:, 0]]
                raise Diverged(self.level, groups, self.taken)
        return None
