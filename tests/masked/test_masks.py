"""Masks against torch's own indexing."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import vmap
from torch.testing import assert_close

from functx._masked import check_mask
from tests.masked.selecting import select
from tests.nesting import loop

X = torch.arange(120.0).view(2, 3, 4, 5)
FLAGS = [True, False, False, True, True]


@pytest.mark.parametrize(
    "mask",
    [
        FLAGS,
        torch.tensor(FLAGS),
        np.array(FLAGS),
        [False] * 5,
        X[0, 0] % 3 == 0,
        torch.tensor(True),
        torch.tensor(False),
        [4, -1, 0, 4],
        [0, 1, 1],
        [[0, 1], [3, 2]],
        [],
        np.array([3, 1], dtype=np.int32),
        torch.tensor([3, 1], dtype=torch.int32),
        torch.tensor(-2),
        np.int64(2),
        slice(1, None, 2),
        slice(4, 2),
        slice(-100, 100),
        range(1, 4),
        range(4, -3, -2),
        (),
        (2,),
        (-1, slice(None)),
        ([0, 2], [1, 4]),
        ([0, 2], slice(1, 3), [1, 4]),
        (1, slice(None), [1, 4]),
        ([0, 2], 1, [1, 4]),
        ([0, 2], None, [1, 4]),
        (torch.tensor([[0], [2]]), FLAGS),
    ],
    ids=repr,
)
def test_equals_indexing(mask):
    entries = mask if isinstance(mask, tuple) else (mask,)
    assert_close(select(X, mask), X[(..., *entries)])


@settings(max_examples=300)
@given(st.data())
def test_random_tuples_equal_indexing(data):
    entries = []
    for size in X.shape[-data.draw(st.integers(1, 4)) :]:
        index, bound = st.integers(-size, size - 1), st.none() | st.integers(-7, 7)
        two_flags = st.permutations([True] * 2 + [False] * (size - 2))
        entry = st.one_of(
            index,
            index.map(torch.tensor),
            st.builds(slice, bound, bound, st.integers(1, 3)),
            st.tuples(index, index).map(list),
            index.map(lambda i: torch.tensor([[i], [-1], [0]])),
            two_flags.map(torch.tensor),
        )
        entries += [data.draw(entry)] + [None] * data.draw(st.sampled_from([0, 0, 0, 1]))
    assert_close(select(X, tuple(entries)), X[(..., *entries)])


def test_forms_that_torch_lacks():
    assert_close(select(X, slice(None, None, -2)), X[..., [4, 2, 0]])
    assert_close(select(X, np.arange(5)[::-1]), X.flip(-1))
    assert_close(select(X, torch.tensor([3], dtype=torch.int16)), X[..., [3]])
    assert_close(select(X, (..., 1)), X[..., 1])
    assert select(X, None) is X
    assert select(X, ...) is X


@pytest.mark.parametrize("x_dim", [None, 0, 1])
@pytest.mark.parametrize(
    "masks",
    [
        torch.tensor([1, -1]),
        torch.tensor([[1, 1, 4], [-5, 0, 2]]),
        torch.tensor([FLAGS, FLAGS[::-1]]),
        torch.zeros(2, 5, dtype=torch.bool),
        torch.stack([X[0, 0] % 2 == 0, X[0, 0] % 2 == 1]),
    ],
)
def test_batched_masks(masks, x_dim):
    x = X.transpose(0, 1) if x_dim == 1 else X
    wanted = loop(lambda x, mask: x[..., mask], (x_dim, 0))(x, masks)
    assert_close(vmap(select, (x_dim, 0))(x, masks), wanted)
    assert_close(vmap(select, (x_dim, -1))(x, masks.movedim(0, -1)), wanted)
    twice = vmap(vmap(select, (x_dim, 0)), (None, 1))(x, torch.stack([masks, masks], 1))
    assert_close(twice, torch.stack([wanted, wanted]))


def test_trees():
    pair = namedtuple("pair", ["u", "v"])
    tree = {"z": X, "cache": object(), "a": {"p": pair(X[0], X[1]), "none": None}}
    got = select(tree, {"a": [1], "z": ...})
    assert list(got) == ["z", "a"]
    assert_close(got, {"z": X, "a": {"p": pair(X[0, ..., [1]], X[1, ..., [1]]), "none": None}})
    assert_close(select(tree, {"a": {"p": {"v": (0,)}}}), {"a": {"p": {"v": X[1, ..., 0]}}})
    assert_close(select((X, -X), {1: [2]}), {1: -X[..., [2]]})


@pytest.mark.parametrize("transform", [lambda f: f, vmap])
@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (1, TypeError, r"bare int 1.*\[1\].*argnums=1"),
        (True, TypeError, "bare bool"),
        ([0.0, 1.0], TypeError, "booleans or indices.*float32"),
        (torch.ones(5, dtype=torch.uint8), TypeError, r"uint8.*\.bool\(\)"),
        ("ab", TypeError, "mask must be a tensor"),
        ([[0], [1, 2]], TypeError, "rectangular"),
        (slice(0.5), TypeError, "each bound of mask"),
        (slice(0, 3, 0), ValueError, "step is 0"),
        ([5], IndexError, "index 5.*size 5"),
        ((-6,), IndexError, "index -6"),
        (range(9), IndexError, "index 5"),
        ([True, False], IndexError, r"booleans of shape \(2,\).*\(5,\)"),
        (torch.ones(5, 4, dtype=torch.bool), IndexError, r"\(5, 4\).*\(4, 5\)"),
        ([1, 0, 0, 1, 1], ValueError, r"ambiguous; use \.bool\(\)"),
        (torch.ones(4, 5, dtype=torch.int64), ValueError, "ambiguous"),
        ((0, 1, 2, 3, 4), IndexError, "indexes 5 dims.*use a list"),
        ((0, ...), IndexError, r"slice\(None\)"),
        (([0, 1], [0, 1, 2]), IndexError, "do not broadcast"),
        ({"a": [0]}, TypeError, "has no keys"),
    ],
)
def test_bad_masks(mask, error, message, transform):
    with pytest.raises(error, match=message):
        transform(lambda x: select(x, mask))(X)


def test_bad_batched_masks():
    with pytest.raises(ValueError, match=r"equally many.*from 1 to 3"):
        vmap(select)(X, torch.tensor([FLAGS, [True] + [False] * 4]))
    with pytest.raises(IndexError, match="index 7"):
        vmap(select)(X, torch.tensor([[0, 1], [7, 2]]))
    with pytest.raises(ValueError, match="ambiguous"):
        vmap(select)(X, torch.tensor([FLAGS, FLAGS]).long())


def test_errors_name_the_leaf():
    with pytest.raises(IndexError, match=r"mask\['\{b\}'\] holds the index 9.*'\{b\}\.1' of the"):
        select({"{b}": [torch.ones(10), X]}, {"{b}": [9]})
    with pytest.raises(ValueError, match=r"key 'c'.*choose from \['b'\]"):
        select({"b": X}, {"c": [0]})
    with pytest.raises(TypeError, match="'b' of the output must be a tensor, got str"):
        select({"b": "text"}, [0])
    with pytest.raises(TypeError, match=r"mask\['b'\] cannot be the bare"):
        check_mask({"b": 0})


def test_two_indices_into_two_entries_are_not_ambiguous():
    assert_close(select(torch.tensor([5.0, 7.0]), [1, 0]), torch.tensor([7.0, 5.0]))
