"""torch's fused recurrent kernels, spelled in operations that every transform supports.

Each function takes the arguments of the kernel that it stands for.
"""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.modes import is_autocast
from functx._portable.rules import always, replaces
from functx._torch.frames import flattens_recurrent_weights
from functx._torch.kernels import pack_padded, pad_packed
from functx._torch.running import outside_transforms
from functx._torch.wrappers import is_batched, layers, whole_batch

# A step takes the input's and the hidden state's contributions to the gates, and the old state.
Step = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    write, keep, new, show = (from_input + from_hidden).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return [show.sigmoid() * memory.tanh(), memory]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (reset_i, keep_i, new_i), (reset_h, keep_h, new_h) = (
        gates.chunk(3, -1) for gates in (from_input, from_hidden)
    )
    new = (new_i + (reset_i + reset_h).sigmoid() * new_h).tanh()
    return [new + (keep_i + keep_h).sigmoid() * (state[0] - new)]


def _tanh_step(from_input: Tensor, from_hidden: Tensor, _: Sequence[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).tanh()]


def _relu_step(from_input: Tensor, from_hidden: Tensor, _: Sequence[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).relu()]


def _narrowed(state: Sequence[Tensor]) -> list[Tensor]:
    """The state as a fused kernel under autocast takes it. Products narrow everything else."""
    device = state[0].device
    if not is_autocast(device) or state[0].dtype == torch.float64:
        return list(state)
    return [part.to(torch.get_autocast_dtype(device.type)) for part in state]


def _cell(
    step: Step,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    state = [hx] if isinstance(hx, Tensor) else hx
    state = state if input.is_cpu else _narrowed(state)
    wanted = (input.shape[0], w_hh.shape[1])
    if any(part.shape != wanted for part in state):  # The operations below would broadcast it.
        shapes = [tuple(part.shape) for part in state]
        raise ValueError(f"the cell's hidden state must have shape {wanted}, got {shapes}")
    state = step(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def _sweep(
    step: Step,
    data: Tensor,
    sizes: list[int],
    state: list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer. `data` holds `sizes[t]` rows for each time `t` in turn."""
    w_ih, w_hh, *rest = weights
    b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
    steps = F.linear(data, w_ih, b_ih).split(sizes)
    outputs = []
    for from_input in steps[::-1] if reverse else steps:
        count = from_input.shape[0]  # Only the first `count` sequences are this long.
        everyone = count == state[0].shape[0]
        old = state if everyone else [part[:count] for part in state]
        new = step(from_input, F.linear(old[0], w_hh, b_hh), old)
        if projection:
            new[0] = F.linear(new[0], rest[-1])
        outputs.append(new[0])
        if not everyone:
            new = [torch.cat([a, b[count:]]) for a, b in zip(new, state, strict=True)]
        state = new
    return torch.cat(outputs[::-1] if reverse else outputs), state


def _stack(
    step: Step,
    data: Tensor,
    sizes: list[int],
    hx: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    first = [hx] if isinstance(hx, Tensor) else hx
    first = first if data.is_cpu else _narrowed(first)
    directions = 2 if bidirectional else 1
    each = len(weights) // (depth * directions)
    last = []
    for layer in range(depth):
        if layer and dropout and train:
            data = F.dropout(data, dropout)
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            own, state = weights[at * each : (at + 1) * each], [part[at] for part in first]
            output, state = _sweep(step, data, sizes, state, own, has_biases, direction == 1)
            outputs.append(output)
            last.append(state)
        data = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return data, *[torch.stack(parts) for parts in zip(*last, strict=True)]


def _network(step: Step, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if not isinstance(args[2], bool):  # the overload for a PackedSequence
        return _stack(step, x, [int(size) for size in args[0]], *args[1:])
    hx, *args_, batch_first = args
    if step is _lstm_step and hx[0].shape == hx[1].shape and _may_use_onednn(x):
        hx = _narrowed(hx)
    x = x.transpose(0, 1) if batch_first else x
    time, batch = x.shape[:2]
    output, *state = _stack(step, x.flatten(0, 1), [batch] * time, hx, *args_)
    output = torch.unflatten(output, 0, (time, batch))
    return output.transpose(0, 1) if batch_first else output, *state


def _may_use_onednn(x: Tensor) -> bool:
    """Its LSTM, which has no projections, is the CPU's only fused kernel."""
    if not (is_autocast(x.device) and x.is_cpu and x.dtype == torch.float32):
        return False
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


@replaces(pack_padded, when=always)
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Pack the positions, which no transform touches, and fetch the values by them."""
    lengths = _plain(lengths)
    with outside_transforms():
        positions = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
        positions, sizes = pack_padded(positions, lengths, batch_first)
    return x.flatten(0, 1)[positions], sizes


@replaces(pad_packed, when=always)
def _pad(
    data: Tensor, sizes: Tensor, batch_first: bool, value: float, length: int
) -> tuple[Tensor, Tensor]:
    sizes = _plain(sizes)
    with outside_transforms():
        positions = torch.arange(data.shape[0], device=data.device)
        positions, lengths = pad_packed(positions, sizes, batch_first, -1, length)
    filler = torch.full((1, *data.shape[1:]), value, dtype=data.dtype, device=data.device)
    return torch.cat([data, filler])[positions], lengths


def _plain(lengths: Tensor) -> Tensor:
    if is_batched(lengths):
        raise ValueError(
            "the lengths of a PackedSequence set its shape, so they cannot differ between "
            "samples; run the layer on padded sequences, and index its output by the lengths"
        )
    return whole_batch(lengths)


def _asked_by_a_recurrent_module(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or not any(layers(x)):
        return False
    return flattens_recurrent_weights()


@replaces(Tensor.data_ptr, when=always, only=_asked_by_a_recurrent_module)
def _data_ptr(_: Tensor) -> int:
    """With cuDNN, a module asks where its weights lie, and a transform's tensors lie nowhere.

    Weights that all have one address are taken to overlap, and are left as they are.
    """
    return 0


for _name, _step in [
    ("lstm", _lstm_step),
    ("gru", _gru_step),
    ("rnn_tanh", _tanh_step),
    ("rnn_relu", _relu_step),
]:
    replaces(_name, when=always)(update_wrapper(partial(_network, _step), _network))
    replaces(f"{_name}_cell", when=always)(update_wrapper(partial(_cell, _step), _cell))
