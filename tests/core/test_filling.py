import math

import numpy as np
import pytest
import torch

from functx._core.filling import as_fill_value


@pytest.mark.parametrize(
    ("value", "dtype", "wanted"),
    [
        (-math.inf, torch.float16, -math.inf),
        (65504, torch.float16, 65504.0),
        (np.float32(3), torch.uint8, 3),
        (True, torch.bool, 1),
        (2**64 - 1, torch.uint64, 2**64 - 1),
        (np.complex64(1j), torch.complex64, 1j),
    ],
)
def test_a_value_that_fits_becomes_a_python_number(value, dtype, wanted):
    got = as_fill_value(value, dtype)
    assert (got, type(got)) == (wanted, type(wanted))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (-1e9, torch.float16),
        (1e300j, torch.complex64),
        (1j, torch.float32),
        (0.5, torch.int64),
        (math.nan, torch.int64),
        (-1, torch.uint8),
        (2, torch.bool),
    ],
)
def test_a_value_that_would_change_is_refused(value, dtype):
    with pytest.raises(ValueError, match=f"{dtype} result cannot hold fill_value"):
        as_fill_value(value, dtype)
