"""Input as people pass it."""

import numpy as np
import pytest
import torch

from functx._core.checks import as_indices, as_tensor


def test_a_masked_array_is_refused_only_if_it_hides_something():
    with pytest.raises(TypeError, match=r"data is a masked array.*\.filled"):
        as_tensor(np.ma.masked_equal([1.0, -999.0], -999), "data")
    assert as_tensor(np.ma.masked_equal([1.0, 2.0], -999), "data").tolist() == [1, 2]


def test_an_unsigned_index_past_int64_does_not_become_negative():
    assert as_indices(np.array([3, 2**64 - 1], "u8"), "ids").tolist() == [3, 2**63 - 1]


@pytest.mark.parametrize("given", [range(0), range(5, 2), range(2, 9, 3), range(4, -5, -2)])
def test_a_range(given):
    got = as_tensor(given, "ids")
    assert (got.tolist(), got.dtype) == (list(given), torch.int64)


def test_a_range_that_could_not_be_allocated():
    with pytest.raises(ValueError, match="ids would take"):
        as_tensor(range(10**14), "ids")
