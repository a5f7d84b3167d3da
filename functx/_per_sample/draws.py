"""What the option `randomness` means when `f` runs more than once."""

import torch
from torch import Tensor

from functx._effects.draws import Draw, Source, set_state, state_of
from functx._torch.running import outside_transforms


class Generators:
    """The states of the default generators of the CPU and of `device`, and of any that `f` uses.

    They are rewound, rather than repeated by `Draws`, because torch's checkpoint does the same.
    """

    def __init__(self, randomness: str, device: torch.device, has_values: bool) -> None:
        self.randomness, self.has_values = randomness, has_values
        self.defaults = {torch.device("cpu"), device} if has_values else set()
        self.states: dict[Source, Tensor] = {}

    def start_run(self) -> None:
        """`f` is about to run."""
        if self.randomness == "same" and self.states:
            self.rewind()
        else:
            self.states = {device: state_of(device) for device in self.defaults}

    def notice(self, draw: Draw) -> None:
        """`draw` is about to be made."""
        if self.randomness == "error":
            raise ValueError(
                "f draws random numbers, as dropout does in training mode; call .eval() on the "
                'model, or pass randomness="different" or "same" (ntk has no such option)'
            )
        if self.has_values and draw.source not in self.states and draw.device.type != "meta":
            self.states[draw.source] = state_of(draw.source)

    def have_advanced(self) -> bool:
        """Whether anyone has drawn during this run, which may be another thread."""
        with outside_transforms():
            return not all(torch.equal(state_of(key), x) for key, x in self.states.items())

    def rewind(self) -> None:
        """Take back the draws of this run. Where `f` may not draw, they are another thread's."""
        for source, state in self.states.items() if self.randomness != "error" else ():
            set_state(source, state)
