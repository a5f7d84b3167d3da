"""Detection is exact for functx's own operations, whatever fast path they take outside it."""

import pytest
import torch

import functx
from tests.sparse.test_rules import assert_hessian_holds, assert_tight, weights

IDS = torch.tensor([2, 0, 2, 3, 0, 2])
IMAGE = (4, 5)
REDUCTIONS = ("sum", "mean", "prod", "max", "min", "logsumexp", "var", "std")


def through_a_tree(x):
    flat, restore = functx.ravel_pytree({"b": x[2:], "a": x[:2].T})
    return restore(flat.roll(1))["a"]


CASES = {
    "ravel_pytree": (IMAGE, through_a_tree),
    "bincount": ((2, 6), lambda x: functx.bincount(IDS, x)),
    "bincount, ignoring": ((6,), lambda x: functx.bincount(IDS, x, length=3, ignore_index=3)),
    "unfold": (IMAGE, lambda x: functx.unfold(x, (0, 1), 2, 2, padding="cover")),
    "unfold, reflecting": (
        IMAGE,
        lambda x: functx.unfold(x, 1, 2, dilation=2, padding=1, padding_mode="reflect"),
    ),
    "normalized_unfold": (IMAGE, lambda x: functx.normalized_unfold(x, (0, 1), 3, 2)),
    "scale_grad": ((6,), lambda x: functx.scale_grad(x * x.roll(1), weights(6, holes=True))),
    "dedup": ((6,), lambda x: functx.dedup(lambda a, b: a.sin() * b)(x, x.roll(1))),
    "dedup of rows": (IMAGE, functx.dedup(lambda x: x.cumsum(1), dim=0)),
    "dedup of fixed keys": ((4,), lambda x: functx.dedup(lambda ids: x[ids] ** 2)(IDS)),
    "masked_jacrev": ((4,), functx.masked_jacrev(lambda x: x.sin() * x.roll(1), [3, 1])),
    "masked_jacfwd": ((4,), functx.masked_jacfwd(lambda x: x.sin() * x.roll(1), [3, 1])),
    **{
        f"segment {how}": (
            (6, 2),
            lambda x, how=how: functx.segment_reduce(x, IDS, how, fill_value=0),
        )
        for how in REDUCTIONS
    },
    "segment_softmax": ((6, 2), lambda x: functx.segment_softmax(x, IDS % 3)),
    "fold": ((3, 2, 2, 3), lambda x: functx.fold(x, (4, 5), (0, 1), (1, 2))),
    "fold, blending": ((3, 3), lambda x: functx.fold(x, (7,), 0, 2, reduce="mean", window="hann")),
    "patchwise": (IMAGE, lambda x: functx.patchwise(lambda t: t * t.flip(1), 1, 3, 2)(x)),
    "patchwise in chunks": (
        IMAGE,
        lambda x: functx.patchwise(lambda t: t.cumsum(0), (0, 1), 3, 2, chunk_size=3)(x),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_jacobian_is_tight(name):
    assert_tight(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_hessian_holds(name):
    assert_hessian_holds(*CASES[name])


def test_unique_is_dense_and_says_so():
    """Any input may land at any place among the sorted values."""
    with pytest.warns(UserWarning, match="dense"):
        found = functx.jacobian_sparsity(lambda x: functx.unique(x, size=4))(torch.zeros(4))
    assert found.to_dense().all()
