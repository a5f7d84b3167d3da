"""unique against `torch.unique`, NumPy and a Python loop."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jacfwd, vmap
from torch.testing import assert_close

from functx import unique
from functx._dedup import groups
from tests import nesting
from tests.dedup.operands import largest_operands
from tests.default_device import drawn

NAN, INF = math.nan, math.inf
X = torch.tensor([2.0, 5.0, 2.0, 3.0, 2.0], dtype=torch.float64)
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
EVERYTHING = {"return_index": True, "return_inverse": True, "return_counts": True}


def assert_matches_torch(x, dim=None):
    values, index, inverse, counts = unique(x, dim=dim, **EVERYTHING)
    wanted = torch.unique(x, return_inverse=True, return_counts=True, dim=dim)
    assert_close((values, inverse, counts), wanted, rtol=0, atol=0)
    assert np.array_equal(index.cpu(), np.unique(inverse.cpu(), return_index=True)[1])
    assert_close(unique(x, dim=dim), values, rtol=0, atol=0)


def draw(dtype, shape, seed):
    """Random bits, so that every sign and exponent comes up."""
    generator = torch.Generator().manual_seed(seed)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    bits = drawn(torch.randint, 256, size, dtype=torch.uint8, generator=generator)
    x = bits > 127 if dtype == torch.bool else bits.view(dtype)
    return x.nan_to_num(-0.0, INF, -INF) if dtype.is_floating_point else x


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    total=st.sampled_from([1, 7, 3000, 20_000]),
    distinct=st.integers(1, 5000),
    seed=st.integers(0, 99),
)
def test_values_match_torch(dtype, total, distinct, seed):
    picks = np.random.default_rng(seed).integers(distinct, size=total)
    pool = draw(dtype, (distinct,), seed)
    assert_matches_torch(pool.view(torch.uint8).view(distinct, -1)[picks].view(dtype)[:, 0])


@given(
    dtype=st.sampled_from([d for d in DTYPES if d.is_signed or d.itemsize == 1]),
    total=st.sampled_from([1, 9, 1200]),
    width=st.integers(1, 5),
    alphabet=st.integers(1, 6),
    dim=st.sampled_from([0, 1, -1]),
    seed=st.integers(0, 99),
)
def test_slices_match_torch(dtype, total, width, alphabet, dim, seed):
    picks = np.random.default_rng(seed).integers(alphabet, size=(2 * total, width, 2))
    assert_matches_torch(draw(dtype, (alphabet,), seed)[picks].movedim(0, dim), dim)


def one_repeat_in_a_million():
    x = torch.randperm(10**6)
    x[123] = x[987_654]
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randint(3000, (10**5,)) << 50,
        lambda: torch.randint(3000, (10**5,)) + 2**62,
        lambda: torch.randint(1000, (10**5,), dtype=torch.int32) << 21,
        lambda: torch.randint(3000, (10**5,)).sort()[0].double(),
        lambda: torch.ones(10**5),
        lambda: torch.randperm(10**5).float(),
        lambda: torch.cat([torch.zeros(10**5), torch.randn(10**4)]),
        one_repeat_in_a_million,
    ],
)
def test_hard_inputs(make):
    assert_matches_torch(make())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_words_that_all_collide(dtype):
    modulus = 2 ** torch.iinfo(dtype).bits
    multiplier = groups._MULTIPLIERS[0] % (modulus // 2)
    codes = np.arange(50, dtype=object)  # They differ in their low bits, so they share a slot.
    words = (codes * pow(multiplier, -1, modulus) + modulus // 2) % modulus - modulus // 2
    words = torch.tensor(list(words), dtype=dtype)
    assert groups._codes(words, groups._MULTIPLIERS[0]).tolist() == list(codes)
    assert_matches_torch(words[torch.randint(50, (20_000,))])


def test_table_that_is_far_too_small():
    words = torch.randint(-(2**31), 2**31, (10**5,), dtype=torch.int32).repeat(2)
    members, inverse = groups.find_groups([words[:, None]], groups.Estimate(1, few_repeats=False))
    assert torch.equal(words[members][inverse], words)
    assert len(members) == len(words.unique())


def test_rows_whose_fingerprints_collide():
    """A fingerprint weighs the columns, and a row with high bits that is rare goes unfolded."""
    first, second = groups._fingerprints([torch.eye(2, dtype=torch.int64)])
    rows = torch.randint(9, (20_000, 2))
    rows[1:8] = torch.stack([second, -first]) * torch.arange(1, 8)[:, None]
    assert not groups._fingerprints([rows])[1:8].any()
    assert_matches_torch(rows, dim=0)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_repeated_input_is_hashed_and_distinct_input_is_not(shape):
    signs = torch.randint(2, (10**5, *shape)).double() * 2 - 1
    with largest_operands() as sizes:
        unique(signs, dim=0)
    assert sizes["aten::sort"] <= 8
    with largest_operands() as sizes:
        assert len(unique(torch.randn_like(signs), dim=0)) == 10**5
    assert sizes["aten::sort"] == 10**5 and "aten::gather" not in sizes  # a hash table's look-up


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_small_call_is_one_operator(dtype):
    x = torch.randint(50, (64, 8)).to(dtype)
    with largest_operands() as sizes:
        unique(x, return_inverse=True, return_counts=True)
    assert list(sizes) == ["aten::_unique2"]


@pytest.mark.parametrize("repeats", [1, 1000])
@pytest.mark.parametrize("equal_nan", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_nan_and_zeros_match_numpy(repeats, equal_nan, dtype):
    x = torch.tensor([3, NAN, -0.0, 1, -NAN, 0.0, INF, 3, -INF]).repeat(repeats).to(dtype)
    got = unique(x, equal_nan=equal_nan, **EVERYTHING)
    wanted = np.unique(x.numpy(force=True), equal_nan=equal_nan, **EVERYTHING)
    assert_close(got, tuple(map(torch.tensor, wanted)), equal_nan=True)
    assert unique(x, equal_nan=equal_nan)[1].real.signbit()  # the first of the zeros


def test_nan_along_a_dim():
    x = torch.tensor([3, NAN, 1, 3, NAN, 1])
    assert_close(unique(x, dim=0), torch.tensor([1, 3, NAN, NAN]), equal_nan=True)
    rows = torch.tensor([[1, NAN], [NAN, 0], [1, 2], [1, NAN], [0, 5]])
    assert unique(rows, dim=0, return_index=True)[1].tolist() == [4, 2, 0, 3, 1]
    assert unique(rows, dim=0, return_counts=True, equal_nan=True)[1].tolist() == [1, 1, 2, 1]


def test_complex_and_float8():
    z = torch.tensor([1 + 2j, 1 - 2j, 0j, 1 + 2j]).conj()
    assert unique(z).tolist() == [0, 1 - 2j, 1 + 2j]
    assert unique(torch.tensor([2, -1, 2.0]).to(torch.float8_e4m3fn)).tolist() == [-1, 2]


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize(
    ("shape", "dim", "count"), [((), None, 1), ((0,), None, 0), ((0, 2), 0, 0), ((3, 0), 0, 1)]
)
def test_empty_and_scalar_input(shape, dim, count, size):
    x = torch.ones(shape, requires_grad=True)
    values, _, inverse, counts = unique(x, dim=dim, size=size, split_grad=True, **EVERYTHING)
    assert len(values) == len(counts) == (size or count)
    assert inverse.shape == (shape if dim is None else shape[:1])
    assert torch.autograd.grad(values.sum(), x)[0].shape == shape


def test_lists_and_arrays():
    assert unique([3, 1, 3]).tolist() == unique(np.array([3, 1, 3])[::-1]).tolist() == [1, 3]


def test_gradient_of_the_values_that_occur_once():
    def loss(x):
        values, counts = unique(x, return_counts=True)
        return values[counts == 1].square().sum()

    assert (loss(X), grad(loss)(X).tolist()) == (34, [0, 10, 0, 6, 0])


def test_values_keep_their_bits_when_differentiated():
    x = torch.tensor([0.1, 0.1, 0.1, -0.0, INF, INF, NAN], requires_grad=True)
    values = unique(x)
    assert torch.equal(values[:3].detach().view(torch.int32), x[[3, 0, 4]].view(torch.int32))
    values.backward(torch.tensor([1.0, 3, 4, 5]))
    assert x.grad.tolist() == [1, 1, 1, 1, 2, 2, 5]


def test_size_works_per_example():
    x = torch.tensor([[4, 4, 9, 1], [7, 7, 7, 2]])
    assert vmap(lambda row: unique(row, size=3))(x).tolist() == [[1, 4, 9], [2, 7, 0]]
    got = vmap(lambda row: unique(row, size=3, fill_value=-5, **EVERYTHING))(x)
    assert [part[1].tolist() for part in got] == [[2, 7, -5], [3, 0, -1], [1, 1, 1, 0], [1, 3, 0]]
    large = torch.randint(20, (300, 30))
    wanted = [torch.cat([u := row.unique(), torch.zeros(20 - len(u)).long()]) for row in large]
    assert_close(vmap(lambda row: unique(row, size=20))(large), torch.stack(wanted))


def plain(x, dim, size=None):
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    same = (rows[:, None] == rows).reshape(len(rows), len(rows), -1).all(-1)
    firsts = sorted(
        {int(row.long().argmax()) for row in same},
        key=lambda i: [v.item() for v in rows[i].detach().flatten()],
    )
    values = [rows[same[i]].mean(0) for i in firsts]
    padding = [torch.full_like(rows[0], 7).detach()] * ((size or len(values)) - len(values))
    counts = [int(same[i].sum()) for i in firsts] + [0] * len(padding)
    return torch.stack(values + padding).movedim(0, dim or 0), torch.tensor(counts)


@pytest.mark.parametrize("dim", [None, -1])
def test_nests_with_size(dim):
    nesting.assert_lawful(
        lambda x: unique(x, dim=dim, size=7, fill_value=7, return_counts=True),
        lambda x: plain(x, dim, 7),
        torch.stack([X, X * X / 4]),
        fullgraph=True,
        finite_diff=False,
    )


def test_nests_without_size():
    f, g = (lambda x, _: unique(x, return_counts=True)), (lambda x, _: plain(x, None))
    for check in (nesting.assert_nests, nesting.assert_each_argument, nesting.assert_compiles):
        check(f, g, X, torch.arange(2), batched=[1])
    for check in (nesting.assert_autograd, nesting.assert_dtypes):
        check(f, g, X, torch.arange(2))
    nesting.assert_finite_differences(unique, X.cumsum(0).flip(0))


def test_generated_code():
    nesting.assert_generates_code(
        lambda x: unique(x, dim=1, size=4, fill_value=7),
        lambda x: plain(x, 1, 4)[0],
        torch.stack([X, X * X / 4]),
        fullgraph=True,
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler reads it at a graph break.
def test_values_and_inverse_together_point_to_dedup():
    def recipe(x, **options):
        values, inverse = unique(x, return_inverse=True, **options)
        return values.square()[inverse][0]

    x = X.clone().requires_grad_()
    compiled = torch.compile(lambda x: recipe(x, size=3), backend="aot_eager")
    assert recipe(x) == 4
    for differentiate in (
        lambda: recipe(x).backward(),
        lambda: grad(recipe)(X),
        lambda: jacfwd(recipe)(X),
        lambda: vmap(grad(lambda x: recipe(x, size=3)))(X[None]),
        lambda: compiled(x).backward(),
    ):
        with pytest.raises(ValueError, match=r"dedup\(f\).*split_grad=True"):
            differentiate()
    assert_close(grad(recipe)(X, split_grad=True), (X == 2).double() * 4 / 3)
    assert_close(
        grad(lambda x: (x * unique(x, return_inverse=True)[1]).sum())(X),
        X.new_tensor([0, 2, 0, 1, 0]),
    )


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 2}, ValueError, "3 distinct values, more than size=2"),
        ({"size": -1}, ValueError, "size must be at least 0"),
        ({"size": 10**15}, ValueError, "would take.*pass a smaller size"),
        ({"size": 3, "dim": 1}, IndexError, "dim=1 is out of range"),
        ({"size": 3, "fill_value": 0.5}, ValueError, "int64 result cannot hold fill_value=0.5"),
        ({"size": 3, "fill_value": torch.tensor(0.5)}, ValueError, "cannot hold fill_value=0.5"),
        ({"size": 3, "fill_value": NAN}, ValueError, "fill_value=nan"),
        ({"size": 3, "fill_value": "a"}, TypeError, "fill_value must be a number"),
    ],
)
def test_bad_input(options, error, message, batched):
    with pytest.raises(error, match=message):
        vmap(lambda x: unique(x, **options))(X.long()[None]) if batched else unique(
            X.long(), **options
        )


@pytest.mark.parametrize("wrap", [float, np.float32, torch.tensor])
def test_a_fill_value_may_not_overflow(wrap):
    with pytest.raises(ValueError, match=r"float16 result cannot hold fill_value=-1"):
        unique(X.half(), size=4, fill_value=wrap(-1e9))
    assert unique(X.half(), size=4, fill_value=wrap(-INF)).tolist() == [2, 3, 5, -INF]


def test_vmap_needs_size():
    with pytest.raises(ValueError, match="pass size="):
        vmap(unique)(X[None])
