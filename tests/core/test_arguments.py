"""`argnums` and aux, as every transform takes them."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from functx import masked_jacfwd, masked_jacrev, per_sample_jacrev, sparse_jacobian
from functx._core.arguments import FlatFunction, check_argnums

X = torch.tensor([1.0, 2.0])


def test_a_call_as_a_function_of_leaves():
    def f(a, tree, c, *, scale):
        return a + tree["x"] * tree["y"][0] * c * scale, {"count": 3, "seen": c}

    flat = FlatFunction(f, (1, {"x": X, "y": [2 * X]}, 3 * X), {"scale": 2}, (-1, 1), True)
    assert_close(flat.leaves, [3 * X, X, 2 * X])
    output, tensors = flat([X, X, X])
    assert_close(flat.with_aux(output, tensors), (1 + 2 * X**3, {"count": 3, "seen": X}))


@pytest.mark.parametrize("given", [(0, 1), [0, 1], range(2), [np.int64(0), torch.tensor(1)]])
def test_forms_of_argnums(given):
    assert check_argnums(given) == (0, 1)


@pytest.mark.parametrize("transform", [masked_jacrev, masked_jacfwd, sparse_jacobian])
def test_the_same_errors_everywhere(transform):
    with pytest.raises(IndexError, match="argnums holds 2, which is out of range"):
        transform(torch.mul, argnums=2)(X, X)
    with pytest.raises(ValueError, match="names argument 1 twice"):
        transform(torch.mul, argnums=[1, -1])(X, X)
    with pytest.raises(TypeError, match=r"must return a pair \(output, aux\)"):
        transform(torch.mul, has_aux=True)(X, X)


@pytest.mark.parametrize(
    "transform", [masked_jacrev, masked_jacfwd, sparse_jacobian, per_sample_jacrev]
)
def test_aux_may_hold_anything(transform):
    _, aux = transform(lambda x, y: (x * y, {"n": 3, "name": "run"}), has_aux=True)(X, X)
    assert aux == {"n": 3, "name": "run"}


@pytest.mark.parametrize("transform", [masked_jacrev, sparse_jacobian])
def test_torch_s_checkpoint_is_named(transform):
    def f(x):
        return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)

    with pytest.raises(RuntimeError, match=r"functx\.checkpoint"):
        transform(f)(X)
