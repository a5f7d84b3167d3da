"""Refusing a hook that would miss a part of its gradient, once one node stands for a whole graph.

That is a hook on a tensor from which `f` computed a result, and which is also used outside `f`.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from functx._checkpoint.steps import Source, Steps
from functx._torch.saved import watch_hooks
from functx._torch.substituting import unwrappings


class LaterHooks:
    """Those on the tensors of a first run, which took `steps` to the results at `ends`."""

    def __init__(self, steps: Steps, ends: list[Source]) -> None:
        self._steps, self._ends = steps, ends
        self._watched: list[tuple[Source, Callable[[], bool]]] = []

    def watch(
        self, results: Sequence[Tensor], others: Sequence[Callable[[], Tensor | None]]
    ) -> None:
        """Watch the new `results`, and those of the run's `others` that are still alive."""
        left = [(self._steps.source_of(x), x) for other in others if (x := other()) is not None]
        if left and (hooked := self._steps.hooked()):
            hooked &= self._steps.differentiated_by(self._ends)
            for source, x in left:
                if x.requires_grad and hooked & {source, *self._steps.differentiated_by([source])}:
                    x.register_hook(_refuse)
        if len(results) > 1:
            left += zip(self._ends, results, strict=True)
        self._watched = [
            (source, watch_hooks(layer))
            for source, x in left
            for layer in unwrappings(x)
            if isinstance(source, int) and layer.grad_fn is not None
        ]

    def check(self, used: list[int]) -> None:
        """Raise if the gradient of a result at `used` would have passed such a hook."""
        hooked = {source for source, is_hooked in self._watched if is_hooked()}
        if hooked and hooked & self._steps.differentiated_by([self._ends[at] for at in used]):
            _refuse()


def _refuse(*_: object) -> None:
    raise ValueError(
        "a hook would get only a part of its gradient, which under torch.func comes in two: from "
        "inside a checkpointed f, and from a tensor that left f; register the hook inside f, and "
        "have f return each tensor that is used afterwards"
    )
