"""What torch's parser makes of a call, against what its schemas say."""

import pytest
import torch
from torch.testing import assert_close

from functx._torch.signatures import bind, signature_of

X = torch.arange(6.0).view(2, 3)
CALLS = [
    (torch.hinge_embedding_loss, (X, X), {}, 4),
    (torch.ops.aten.hinge_embedding_loss, (X,), {"target": X}, 4),
    (torch.Tensor.where, (X,), {"other": -X, "condition": X > 2}, 3),
    (torch.add, (), {"x1": X, "x2": X, "alpha": 2}, 2),
    (torch.linalg.vector_norm, (), {"x": X, "keepdims": True, "axis": 0}, 4),
]


@pytest.mark.parametrize(("func", "args", "kwargs", "count"), CALLS)
def test_a_bound_call_is_the_same_call(func, args, kwargs, count):
    ordered, named = bind(signature_of(func), args, kwargs)
    assert len(ordered) == count
    assert_close(func(*ordered, **named), func(*args, **kwargs))
