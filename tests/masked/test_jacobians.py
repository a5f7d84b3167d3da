"""Masked Jacobians against `jacrev` and `jacfwd` of the indexed function."""

import gc
import itertools
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from functx import masked_jacfwd, masked_jacrev, params_of
from tests.masked.selecting import select
from tests.nesting import loop

both = pytest.mark.parametrize("masked", [masked_jacrev, masked_jacfwd])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def table(x):
    """From `[..., 4]` to `[3, 5]`, every output depending on every input."""
    weight = torch.arange(15.0 * x.numel(), dtype=x.dtype).sin().view(15, -1)
    return (weight @ x.flatten()).tanh().view(3, 5)


def indexed(x, mask):
    return x if mask is None else x[(..., *(mask if isinstance(mask, tuple) else (mask,)))]


@both
@pytest.mark.parametrize("chunk_size", [None, 1, 4])
@pytest.mark.parametrize(
    ("mask", "input_mask"),
    [
        (None, None),
        ([True, False, False, True, True], None),
        (np.array([4, -1, 0]), [3, 3, -4]),
        (torch.tensor(2), torch.tensor(-1)),
        (torch.arange(15).view(3, 5) % 4 == 0, (1, slice(1, 3))),
        (([0, 2], [1, 4]), torch.eye(2, 4, dtype=torch.bool)),
        (slice(1, None, 2), range(2)),
        ((1, 2), (0, 3)),
        ([], [1]),
        ([1], []),
    ],
    ids=str,
)
def test_equals_the_indexed_jacobian(masked, mask, input_mask, chunk_size):
    def plain(x):
        shape = indexed(table(x), mask).shape
        full = jacrev(table)(x).permute(2, 3, 0, 1)
        rows = indexed(full, mask).movedim((0, 1), (-2, -1))
        assert rows.shape == (*shape, 2, 4)
        return indexed(rows, input_mask)

    jacobian = masked(table, mask, input_mask=input_mask, chunk_size=chunk_size)
    xs = randn(2, 3, 2, 4)
    assert_close(jacobian(xs[0, 0]), plain(xs[0, 0]))
    assert_close(vmap(vmap(jacobian), 1)(xs), loop(loop(plain, (0,)), (1,))(xs))


@both
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("x_dim", [None, 0])
def test_masks_of_each_example(masked, x_dim, chunk_size):
    x = randn(4) if x_dim is None else randn(2, 4)
    rows = torch.tensor([[True, False, True, False, False], [False, False, False, True, True]])
    columns = torch.tensor([[3, 0, 3], [-1, 1, 2]])

    def ours(x, rows, columns):
        return masked(table, rows, input_mask=columns, chunk_size=chunk_size)(x)

    def plain(x, rows, columns):
        return jacrev(lambda x: table(x)[..., rows])(x)[..., columns]

    in_dims = (x_dim, 0, 0)
    assert_close(vmap(ours, in_dims)(x, rows, columns), loop(plain, in_dims)(x, rows, columns))
    rows[1, 0] = True
    with pytest.raises(ValueError, match="equally many"):
        vmap(ours, in_dims)(x, rows, columns)


@both
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_trees_argnums_and_aux(masked, chunk_size):
    pair = namedtuple("pair", ["u", "v"])

    def f(p, power, x):
        y = p["w"] * x**power + p["b"].sum()
        return {"y": y, "more": pair(y.sin(), x[:3])}, {"mean": y.mean()}

    args = {"w": randn(4), "b": randn(2, 3)}, 2, randn(4)
    plain = jacrev(lambda *a: f(*a)[0], (2, 0))(*args)

    got, aux = masked(f, argnums=(-1, 0), has_aux=True, chunk_size=chunk_size)(*args)
    assert_close((got, aux), (plain, f(*args)[1]))
    assert type(got["more"]) is pair

    options = {"argnums": (2, 0), "has_aux": True, "chunk_size": chunk_size}
    got, _ = masked(f, {"more": [2, 0]}, input_mask=(..., {"b": (1,)}), **options)(*args)
    wanted = [(dx[[2, 0]], {"b": dp["b"][[2, 0], :, 1]}) for dx, dp in plain["more"]]
    assert_close(got, {"more": pair(*wanted)})


@both
def test_what_is_not_differentiated_passes_through(masked):
    def f(p, count, *, scale):
        count += 1  # as a module updates a buffer
        return {"y": p["x"][p["order"]] * scale, "note": "text"}, (None, 3, p["order"])

    p, count = {"order": torch.tensor([2, 0, 1]), "x": randn(3)}, torch.zeros(())
    jacobian = masked(f, {"y": [0]}, input_mask={"x": ...}, has_aux=True)
    got, aux = jacobian(p, count, scale=2.0)
    assert_close(got, {"y": {"x": torch.tensor([[0.0, 0.0, 2.0]], dtype=torch.float64)}})
    assert_close(aux, (None, 3, p["order"]))
    assert count == 1


@both
def test_job_5(masked):
    decoder = nn.Sequential(
        nn.Linear(200, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 3004)
    ).double()
    z, mask = randn(1110 if masked is masked_jacrev else 5, 200), torch.randperm(3004) < 170
    with torch.no_grad():
        first, second = decoder[0](z)[:, None] > 0, decoder[:3](z)[:, None] > 0
        wanted = (decoder[4].weight[mask] * second) @ decoder[2].weight * first @ decoder[0].weight
        got = vmap(masked(decoder, mask))(z)
    assert got.shape == wanted.shape
    assert got.sub_(wanted).abs_().max() < 1e-12

    def f(params, z):
        return functional_call(decoder, params, z)

    jacobian = vmap(masked(f, mask.nonzero()[:, 0].tolist(), argnums=1), (None, 0))
    assert_close(jacobian(params_of(decoder), z[:5]), wanted[:5])


@both
def test_odd_inputs(masked):
    x = randn(4)
    assert_close(masked(torch.sin)(x[0]), x[0].cos())
    assert_close(masked(table, [1])(x[:1].expand(4)), jacrev(table)(x[0].repeat(4))[:, [1]])
    assert masked(lambda e: e.sum() + x, [0, 2])(x[:0]).shape == (2, 0)
    assert vmap(masked(table, [1]))(randn(0, 4)).shape == (0, 3, 1, 4)
    assert_close(vmap(masked(lambda _: x, [1]))(randn(2, 3)), x.new_zeros(2, 1, 3))
    got = masked(lambda p: p["a"].sin(), [1])(nn.ParameterDict({"a": x.clone()}))
    assert_close(got, {"a": x.cos().diag()[[1]]})


def test_dtypes_follow_torch_when_f_casts():
    x = torch.randn(3)
    assert_close(masked_jacrev(torch.Tensor.double)(x), jacrev(torch.Tensor.double)(x))
    assert_close(masked_jacfwd(torch.Tensor.double)(x), jacfwd(torch.Tensor.double)(x))


def test_forward_mode_keeps_the_input_from_f():
    x = torch.tensor([1.0, 2.0])
    assert_close(masked_jacfwd(torch.Tensor.square_, chunk_size=1)(x), (2 * x).diag())
    assert x.tolist() == [1.0, 2.0]


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_forward_mode_refuses_a_different_draw_for_each_chunk(chunk_size):
    with pytest.raises(RuntimeError, match="random"):
        masked_jacfwd(nn.Dropout(), chunk_size=chunk_size)(randn(4))


@both
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # from torch's own folding
def test_linearize_and_functionalize(masked):
    x, v = randn(4), randn(4)
    value, tangent = jvp(jacrev(lambda x: table(x)[..., [1, 3]]), (x,), (v,))
    assert_close(torch.func.functionalize(masked(table, [1, 3]))(x), value)
    if masked is masked_jacrev:  # linearize refuses a nested jvp
        assert_close(torch.func.linearize(masked(table, [1, 3]), x)[1](v), tangent)


@both
def test_keeps_the_name_and_docstring(masked):
    for progress in (False, True):
        jacobian = masked(table, [0], progress=progress)
        assert (jacobian.__name__, jacobian.__doc__) == ("table", table.__doc__)


@both
def test_progress_counts_chunks(masked, capsys):
    x = randn(2, 6)
    got = vmap(masked(torch.sin, chunk_size=2, progress=True))(x)
    assert_close(got, x.cos().diag_embed())
    bar = capsys.readouterr().err
    assert masked.__name__ in bar
    assert "3/3" in bar
    masked(torch.sin, chunk_size=2)(x)
    assert capsys.readouterr().err == ""


@both
@pytest.mark.parametrize("transform", [lambda f: f, vmap])
@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        (3, {}, TypeError, "takes a function"),
        (table, {"mask": 1}, TypeError, "argnums=1"),
        (table, {"mask": [5]}, IndexError, "mask holds the index 5.*the output"),
        (table, {"mask": [True] * 4}, IndexError, "booleans of shape"),
        (table, {"mask": [1, 0, 1, 0, 0]}, ValueError, r"\.bool\(\)"),
        (table, {"input_mask": 0}, TypeError, "input_mask cannot be the bare int"),
        (table, {"input_mask": [4]}, IndexError, "input_mask holds the index 4.*argument 0"),
        (table, {"argnums": (0,), "input_mask": [0]}, ValueError, "a tuple of 1 masks"),
        (table, {"argnums": (0,), "input_mask": ([9],)}, IndexError, r"input_mask\[0\]"),
        (table, {"argnums": 1}, IndexError, "argnums holds 1.*1 positional"),
        (table, {"argnums": (0, -1)}, ValueError, "argument 0 twice"),
        (table, {"argnums": 0.5}, TypeError, "argnums must be an int"),
        (table, {"argnums": ()}, ValueError, "argnums is empty"),
        (table, {"mask": range(10**12)}, IndexError, "mask holds the index 5"),
        (table, {"mask": range(-(10**12), 0)}, IndexError, "mask holds the index -1000000000000"),
        (table, {"mask": np.array([2**64 - 1], "u8")}, IndexError, "mask holds the index"),
        (table, {"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        (table, {"has_aux": True}, TypeError, r"\(output, aux\)"),
        (torch.argsort, {}, TypeError, "the output must be real floating point.*int64"),
        (torch.fft.fft, {}, TypeError, "view_as_real"),
        (lambda x: None, {}, ValueError, "no tensor in the outputs"),
        (lambda x: {"y": x}, {"mask": {}}, ValueError, "no tensor in the outputs"),
        (lambda x: (x, 1.0), {}, TypeError, "'1' of the output must be a tensor"),
    ],
)
def test_bad_arguments(masked, transform, f, options, error, message):
    x = randn(2, 4)
    before = x.clone()
    with pytest.raises(error, match=message):
        transform(masked(f, **options))(x)
    assert_close(x, before)


@both
def test_inputs_that_have_no_derivative(masked):
    with pytest.raises(TypeError, match="'n' of argument 0 must be real floating point"):
        masked(lambda p: p["x"])({"x": randn(2), "n": torch.arange(2)})
    with pytest.raises(TypeError, match=r"argument 0 must be a tensor, got float.*as_tensor"):
        masked(torch.sin)(1.0)


def test_dict_mask_names_a_field_of_a_torch_result():
    x = torch.tensor([[1.0, 2.0], [4.0, 3.0]])
    J = masked_jacrev(lambda v: v.max(1), {"values": [1]})(x)
    assert J["values"].tolist() == [[[0, 0], [1, 0]]]


def test_slices_select_as_in_python():
    ends = (None, -9, -5, -2, -1, 0, 1, 4, 5, 9)
    for start, stop, step in itertools.product(ends, ends, (None, 2, -1, -3)):
        got = select(torch.arange(5), slice(start, stop, step))
        assert got.tolist() == list(range(5))[start:stop:step]


@both
def test_argnums_may_be_a_list(masked):
    x, y = randn(3), randn(3)
    assert_close(masked(torch.mul, [1], argnums=[1, 0])(x, y), (x.diag()[[1]], y.diag()[[1]]))


@both
def test_the_output_is_freed_without_the_collector(masked):
    def f(x):
        y = x.sin()
        outputs.append(weakref.ref(y))
        return {"y": y}

    outputs, jacobian = [], masked(f, {"y": [3]})
    jacobian(randn(9))  # The first call imports, which leaves garbage of its own.
    gc.disable()
    try:
        jacobian(randn(9))
        assert outputs[-1]() is None
    finally:
        gc.enable()
