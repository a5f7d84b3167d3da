"""What the option `randomness` means when `f` runs more than once.

Under `"same"` every run starts from the same states. Under `"different"` a sample that has taken a
branch because of its draw must not draw afresh: it draws until it takes that branch again, which
keeps the odds.
"""

from typing import Any

import torch
from torch import Tensor

from functx._core.checks import describe
from functx._effects.draws import Draw, Source, set_state, state_of
from functx._effects.generators import Generators
from functx._torch.calls import unseen
from functx._torch.running import outside_transforms


def check_randomness(randomness: object) -> None:
    """Refuse an unknown option."""
    if randomness not in ("error", "different", "same"):
        got = describe(randomness)
        raise ValueError(f'randomness must be "error", "different" or "same", got {got}')


class Randomness:
    """The default generators of the CPU and of `device`, and any other that `f` uses.

    They are rewound, rather than repeated by `Draws`, because torch's checkpoint does the same.

    Attributes:
        foreign: The generators of `random` and NumPy.
        path: Under `"different"`, how the conditions of this run have come out.
        is_deciding: Whether the value that is being read will be the next of those.
    """

    def __init__(self, option: str, device: torch.device | None, reached: Any) -> None:
        """`device` is None if tensors have no values. `f` can use the objects in `reached`."""
        self.option, self.has_values = option, device is not None
        self.foreign = Generators(reached)
        self.path: list[bool] = []
        self.is_deciding = False
        self._defaults = set() if device is None else {torch.device("cpu"), device}
        self._states: dict[Source, Tensor] = {}
        self._expected: tuple[bool, ...] = ()

    def start_run(self, path: tuple[bool, ...] = (), is_watched: bool = False) -> None:
        """`f` is about to run on samples that are bound to `path`.

        With `is_watched`, a draw that is forbidden will raise by itself.
        """
        self.path, self._expected = [], path
        if self.option == "same" and self._states:
            self.rewind()
            self.foreign.rewind()
        elif self.option != "error" or not (is_watched or self._states):
            self._states = {device: state_of(device) for device in self._defaults}

    def notice(self, draw: Draw) -> None:
        """`draw` is about to be made."""
        if self.option == "error":
            raise ValueError(
                "f draws random numbers, as dropout does in training mode; call .eval() on the "
                'model, or pass randomness="different" or "same" (ntk has no such option)'
            )
        if self.has_values and draw.source not in self._states and draw.device.type != "meta":
            self._states[draw.source] = state_of(draw.source)

    def has_drawn(self) -> bool:
        """Whether anyone has drawn from torch during this run, which may be another thread."""
        with unseen(), outside_transforms():
            return not all(torch.equal(state_of(key), x) for key, x in self._states.items())

    def rewind(self) -> None:
        """Take back the draws of this run. Where `f` may not draw, they are another thread's."""
        if self.option == "error":
            self._states = {}
        for source, state in self._states.items():
            set_state(source, state)

    def binds_samples(self) -> bool:
        """Whether the `path` so far may depend on the samples' own draws."""
        return self.option == "different" and self.has_drawn()

    def is_repeating(self) -> bool:
        """Whether the next condition must come out as it did in an earlier run."""
        return len(self.path) < len(self._expected)

    def follows(self, outcome: bool) -> bool:
        """Add a condition to the `path`. False if it had come out otherwise."""
        self.path.append(outcome)
        return self._expected[len(self.path) - 1 : len(self.path)] != (not outcome,)
