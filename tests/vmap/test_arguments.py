"""The arguments of `vmap`, and what it makes of results."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from functx import vmap
from tests.vmap.plain import counted, one_at_a_time, randn

Pair = namedtuple("Pair", "a b")


def branching(tree, y, scale=1):
    x = tree["x"][0] if tree["x"][0].sum() > 0 else -tree["x"][0]
    return {"sum": x + y * tree["k"] * scale, "pair": Pair(x.sum(), y)}


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize("out_dims", [0, {"sum": 1, "pair": Pair(0, None)}])
def test_dims_are_those_of_torch(out_dims, chunk_size):
    def plain(tree, y, scale):
        return {
            "sum": tree["x"][0] * tree["x"][0].sum().sign() + y * 2 * scale,
            "pair": pair(tree, y),
        }

    def pair(tree, y):
        return Pair(tree["x"][0].sum().abs(), y)

    in_dims, args = ({"x": -1, "k": None}, None), ({"x": [randn(3, 7)], "k": 2}, randn(3))
    got = vmap(branching, in_dims, out_dims, chunk_size=chunk_size)(*args, scale=3)
    assert_close(got, torch.vmap(plain, in_dims, out_dims)(*args, scale=3))
    assert type(got["pair"]) is Pair


def test_arrays_lists_and_modules():
    got = vmap(lambda x, i: x[i], (np.int64(1), 0))(np.eye(3, dtype=np.float32)[::-1], [2, 0, -3])
    assert got.tolist() == [1, 0, 1]
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    assert_close(vmap(layer, out_dims=(-1,))(x), layer(x).T)


def test_numbers_become_tensors():
    x = torch.tensor([-1.0, 2, -3], dtype=torch.float64)
    got = vmap(lambda x: (x if x > 0 else 0.1, 1 if x > 0 else 0.5, bool(x > 0), 7, None))(x)
    wanted = x.new_tensor([0.1, 2, 0.1]), torch.tensor([0.5, 1, 0.5]), x > 0, torch.full((3,), 7)
    assert_close(got, (*wanted, None), rtol=0, atol=0)
    with one_at_a_time():
        assert_close(vmap(lambda x: np.exp(x.cpu().numpy()))(x), x.exp())


def test_an_empty_batch():
    assert vmap(lambda x: x.repeat(2) if x[0] > 0 else x.repeat(2) + 1)(randn(0, 3)).shape == (0, 6)


def test_chunks_and_progress(capsys):
    f, x = counted(torch.sin), randn(7)
    assert_close(vmap(f, chunk_size=3, progress=True)(x), x.sin())
    assert f.runs == 3
    assert "3/3" in capsys.readouterr().err


X = torch.tensor([[1.0, 2], [-1, 2], [3, -4]])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: vmap(3), TypeError, "takes a function"),
        (lambda: vmap(abs, randomness="yes"), ValueError, "randomness must be"),
        (lambda: vmap(abs, chunk_size=0), ValueError, "chunk_size must be at least 1"),
        (lambda: vmap(abs, (0, 0))(X), ValueError, "in_dims has 2 entries, but f got 1"),
        (lambda: vmap(abs, ({"a": 0},))({"b": X}), ValueError, r"does not fit.*\{'b': \*\}"),
        (lambda: vmap(abs, 2)(X), IndexError, r"in_dims=2 is out of range for args\[0\]"),
        (lambda: vmap(abs, (0.5,))(X), TypeError, "must be an int"),
        (lambda: vmap(abs, None)(X), ValueError, "no tensor to map over"),
        (lambda: vmap(abs)(), ValueError, "no tensor to map over"),
        (lambda: vmap(pow)(X, 2), TypeError, r"args\[1\] is int 2.*None in in_dims"),
        (lambda: vmap(pow)(X, {"y": X.T}), ValueError, r"args\[1\]\['y'\] holds 2 samples.* 3"),
        (lambda: vmap(lambda x: [x[x > 0]])(X), ValueError, r"result\[0\].*\(1,\).*\(2,\)"),
        (lambda: vmap(lambda x: x if x[0] > 0 else (x,))(X), ValueError, r"\* for one.*\(\*,\)"),
        (lambda: vmap(lambda x: "text")(X), TypeError, "str 'text', which cannot be stacked"),
        (lambda: vmap(abs, 0, None)(X), ValueError, "differs between samples"),
        (lambda: vmap(abs, 0, 3)(X), IndexError, "out_dims=3 is out of range"),
        (lambda: vmap(abs, 0, (0, 0))(X), ValueError, "out_dims=.0, 0. does not fit"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
