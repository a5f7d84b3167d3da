"""For tests that must also run under `--device`, which makes that device the default one."""

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext


def here(x):
    """`x` on the device under test."""
    return x.to(torch.get_default_device())


def drawn(draw, *args, **options):
    """`draw(...)` from a generator of the CPU, so that every device gets the same numbers."""
    return here(draw(*args, device="cpu", **options))


def only_on_the_cpu(reason):
    """Skip the rest of the test on any other device."""
    if torch.get_default_device().type != "cpu":
        pytest.skip(reason)


def assert_no_mode_is_left():
    """But for the function mode that sets the default device."""
    assert all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())
