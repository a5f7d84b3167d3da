from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, vmap
from torch.testing import assert_close

from functx import bincount, jacobian_sparsity
from tests import nesting
from tests.operators import operators_run

IDS = torch.tensor([3, 0, 3, 1, 0])


def plain(ids, weights, length):
    return torch.stack([torch.where(ids == i, weights, 0).sum(-1) for i in range(length)], -1)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_is_lawful():
    f, oracle = partial(bincount, length=5), partial(plain, length=5)
    nesting.assert_lawful(f, oracle, IDS, randn(5), fullgraph=True)


def test_nests_with_a_size_read_from_the_ids():
    oracle = partial(plain, length=4)
    nesting.assert_nests(bincount, oracle, IDS, randn(2, 5), depth=2)
    nesting.assert_autograd(bincount, oracle, IDS, randn(2, 5))
    nesting.assert_compiles(bincount, oracle, IDS, randn(2, 5))


def test_generates_code_with_broadcasting_and_ignored_ids():
    ids = torch.tensor([[0, -1, 2], [2, 2, -1]])
    f, oracle = partial(bincount, length=3, ignore_index=-1), partial(plain, length=3)
    nesting.assert_each_argument(f, oracle, ids, randn(2, 1, 3))
    nesting.assert_generates_code(f, oracle, ids, randn(2, 1, 3), fullgraph=True)


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(0, 12))
def test_equals_torch(ids, minlength):
    ids, weights = torch.tensor(ids, dtype=torch.int64), randn(len(ids))
    assert_close(bincount(ids, None, minlength), torch.bincount(ids, None, minlength))
    wanted = torch.bincount(ids, weights, minlength).double()
    assert_close(bincount(ids, weights, minlength), wanted)


@given(
    st.lists(st.integers(0, 4), max_size=8), st.sampled_from([-100, 0, 2, 4, 255]), st.booleans()
)
def test_ignored_ids_count_for_nothing(ids, ignore_index, present):
    kept = torch.tensor([i for i in ids if i != ignore_index], dtype=torch.int64)
    got = bincount(ids + [ignore_index] * present, ignore_index=ignore_index)
    assert_close(got, torch.bincount(kept))


def test_weights_with_a_second_derivative():
    y = torch.tensor([0.1, 1.1, 2.1, 3.1], requires_grad=True)
    bins = bincount([1, 5, 7, 1], y * y, minlength=8)
    assert_close(bins, torch.tensor([0, 9.62, 0, 0, 0, 1.21, 0, 4.41]))
    (first,) = torch.autograd.grad(bins.sum(), y, create_graph=True)
    assert_close(first, 2 * y)
    assert torch.autograd.grad(first.sum(), y)[0].tolist() == [2] * 4


def test_the_size_comes_from_the_whole_batch():
    ids = torch.tensor([[[0, 0]], [[3, 1]]])
    assert vmap(vmap(bincount))(ids).tolist() == [[[2, 0, 0, 0]], [[0, 1, 0, 1]]]
    assert torch.equal(bincount(ids), vmap(bincount, 1, 1)(ids))


def test_half_precision_is_summed_in_float32():
    ids, ones = torch.zeros(600, dtype=torch.int64), torch.ones(600, dtype=torch.bfloat16)
    assert_close(bincount(ids, ones), torch.tensor([600], dtype=torch.bfloat16))
    assert bincount(ids, dtype=torch.bfloat16).item() == 600
    assert grad(lambda w: bincount(ids[:, None], w).sum())(ones[:1]).item() == 600


def test_dtypes():
    weights = torch.tensor([2.0**24] + [1.0] * 8)
    assert bincount([0] * 9, weights, dtype=torch.float64).item() == 16777224
    for dtype in (torch.bool, torch.uint8, torch.int32, torch.float16, torch.complex64):
        weights = torch.ones(300, dtype=dtype)
        assert_close(bincount([0] * 300, weights), weights.sum(0, keepdim=True))
    assert bincount([0, 0], [2**60, 1]).item() == 2**60 + 1


def test_other_kinds_of_input():
    assert bincount(np.array([2, 0, 2], np.uint8)[::-1], np.ones(3)).tolist() == [1, 0, 2]
    assert bincount(torch.tensor(1, dtype=torch.int32), torch.tensor(2.0)).tolist() == [0, 2]
    assert bincount([]).shape == (0,)
    assert bincount([1], ignore_index=2**64).tolist() == [0, 1]
    assert bincount(torch.zeros(0, 4, dtype=torch.int64), length=3).shape == (0, 3)
    got = bincount([0, 1, 2, -1], [torch.inf, torch.nan, 1, torch.nan], ignore_index=-1)
    assert_close(got, torch.tensor([torch.inf, torch.nan, 1]), equal_nan=True)


@pytest.mark.parametrize(("copies", "backward"), [(1, "gather"), (2000, "index_select")])
def test_a_large_call_pairs_the_faster_kernels_and_can_be_vectorised(copies, backward):
    ids, weights = IDS.repeat(copies), randn(5 * copies).requires_grad_()
    with operators_run() as ran:
        bincount(ids, weights).sum().backward()
    assert {"gather", "index_select", "index_add"} & set(ran) == {backward}
    jacobian = partial(torch.autograd.functional.jacobian, inputs=weights, vectorize=True)
    assert_close(jacobian(partial(bincount, ids)), jacobian(partial(plain, ids, length=4)))


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([0, -2], {}, IndexError, "input holds the id -2"),
        ([-1, -2], {"ignore_index": -1}, IndexError, "input holds the id -2"),
        ([-1, -2, 3], {"ignore_index": -2}, IndexError, "input holds the id -1"),
        ([0, 3], {"length": 3}, IndexError, r"id 3, which is outside range\(3\).*length"),
        ([0, 1, 2], {"length": 2}, IndexError, r"id 2, which is outside range\(2\)"),
        ([0, 1, -1], {"length": 2}, IndexError, "id -1"),
        (
            [0, -1],
            {"length": 2, "weights": torch.ones(32, 2).T.contiguous().T},
            IndexError,
            "id -1",
        ),
        ([0, -1], {"length": 2, "weights": torch.ones(0, 2)}, IndexError, "id -1"),
        ([-1, 3], {"length": 3, "ignore_index": -1}, IndexError, "id 3"),
        ([0.0, 1.0], {}, TypeError, "input must hold integers"),
        ([True], {}, TypeError, "input must hold integers"),
        ([0, 10**15], {}, ValueError, "id 1000000000000000, .* limit of .* length"),
        ([2**63 - 1], {}, ValueError, "limit of"),
        ([0], {"length": 10**15}, ValueError, "length is 1000000000000000"),
        ([0], {"minlength": 10**15}, ValueError, "minlength is 1000000000000000"),
        ([0], {"length": 2, "minlength": 1}, ValueError, "both length=2 and minlength=1"),
        ([0], {"length": -1}, ValueError, "length must be at least 0"),
        ([0], {"ignore_index": 0.5}, TypeError, "ignore_index must be an int"),
        ([0], {"dtype": "float"}, TypeError, "dtype must be a dtype"),
        ([0], {"weights": [1j], "dtype": torch.float32}, TypeError, "imaginary"),
        ([0, 1], {"weights": [1.0]}, ValueError, r"weights must have shape \[\.\.\., 2\]"),
        ([[0], [1]], {"weights": torch.ones(3, 1)}, ValueError, "broadcast"),
    ],
)
def test_bad_arguments(ids, options, error, message):
    f, ids = lambda ids: bincount(ids, **options), torch.tensor(ids)
    with pytest.raises(error, match=message):
        f(ids)
    with pytest.raises(error, match=message):
        vmap(f)(torch.stack([torch.zeros_like(ids), ids]))


def test_ids_are_read_once_where_the_kernel_checks_them():
    with operators_run() as ran:
        assert vmap(partial(bincount, length=4))(IDS[None]).tolist() == [[2, 1, 0, 2]]
    assert not {"aminmax", "lt", "item"} & set(ran)


def test_the_backward_pass_is_shared_among_threads():
    ids, cotangent = torch.randint(7, (2**17 + 2,)), randn(7)
    weights = randn(len(ids)).requires_grad_()
    torch.set_num_threads(3)
    try:
        with operators_run() as ran:
            (got,) = torch.autograd.grad(bincount(ids, weights), weights, cotangent)
    finally:
        torch.set_num_threads(1)
    assert torch.equal(got, cotangent[ids]) and "gather" in ran


@pytest.mark.parametrize("extra", [0, 5])
def test_a_long_vector_is_summed_in_blocks_that_threads_do_not_change(extra):
    ids, weights = torch.randint(7, (2**20 + extra,)), torch.randn(2**20 + extra)
    with operators_run() as ran:
        got = bincount(ids, weights, length=8)
    assert ran["scatter_add_"] == 3 and "sum" in ran
    assert_close(got, torch.bincount(ids, weights.double(), 8).float())
    assert_close(bincount(ids), torch.bincount(ids))
    torch.set_num_threads(3)
    try:
        assert torch.equal(bincount(ids, weights, length=8), got)
    finally:
        torch.set_num_threads(1)
    for at in (0, -1):
        with pytest.raises(IndexError, match="input holds the id 8,"):
            bincount(ids.index_fill(0, torch.tensor(at), 8), weights, length=8)


def test_a_bad_id_is_refused_when_compiled():
    torch.compiler.reset()
    f = torch.compile(vmap(lambda i: bincount(i, length=3)), fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="id 3"):
        f(torch.tensor([[0, 1], [3, 1]]))


def test_a_tracer_of_real_values_can_read_the_size():
    pytest.importorskip("scipy")
    assert jacobian_sparsity(lambda weights: bincount(IDS, weights))(randn(5)).nnz == 5


def test_the_size_must_be_given_where_ids_have_no_values():
    with pytest.raises(ValueError, match="pass length"):
        bincount(IDS.to("meta"))
