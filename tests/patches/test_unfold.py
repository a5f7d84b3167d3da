from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functionalize, grad, linearize, vjp, vmap
from torch.testing import assert_close

from functx import normalized_unfold, patch_counts, unfold
from tests import nesting
from tests.operators import operators_run
from tests.patches import plain

MODES = ["constant", "reflect", "replicate", "circular"]
PAIRS = [(unfold, plain.unfold), (normalized_unfold, plain.normalized_unfold)]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(("f", "oracle"), PAIRS)
def test_is_lawful(f, oracle):
    options = {"dim": (2, 0), "size": (3, 2), "step": (2, 1), "padding": ((1, 0), 0)}
    options["padding_mode"] = "reflect"
    f, oracle, smooth = partial(f, **options), partial(oracle, **options), f is unfold
    nesting.assert_lawful(f, oracle, randn(3, 2, 5), fullgraph=True, finite_diff=smooth)


def test_generates_code():
    options = {"dim": (1, 2), "size": 3, "step": 2, "padding": "same", "dilation": (1, 2)}
    options["padding_mode"] = "reflect"
    f, oracle = partial(normalized_unfold, **options), partial(plain.normalized_unfold, **options)
    nesting.assert_generates_code(f, oracle, randn(2, 5, 6), fullgraph=True)


def test_compiles_for_changing_shapes():
    torch.compiler.reset()
    f = partial(normalized_unfold, dim=(1, 2), size=3, step=2, padding="same")
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(2, 7, 8), (3, 10, 9)]:
        x = randn(*shape).requires_grad_()
        assert_close(*(torch.autograd.grad(g(x).sin().sum(), x) for g in (compiled, f)))


@settings(max_examples=120)
@given(plain.geometries(), st.sampled_from(MODES), st.sampled_from(PAIRS))
def test_any_geometry_matches_the_loop(geometry, mode, pair):
    shape, options = geometry
    f, oracle = (partial(g, **options, padding_mode=mode) for g in pair)
    x = randn(*shape)
    wanted, pull = vjp(oracle, x)
    cotangent = torch.randn_like(wanted)
    assert torch.equal(f(x), wanted)
    got, got_pull = vjp(f, x)
    assert torch.equal(got, wanted)
    assert_close(got_pull(cotangent), pull(cotangent))
    assert_close(torch.autograd.grad(f(x.requires_grad_()), x, cotangent), pull(cotangent))
    counts = patch_counts(shape, **options, padding_mode=mode)
    assert_close(counts.expand(shape), plain.patch_counts(shape, **options, padding_mode=mode))


@pytest.mark.parametrize("mode", MODES)
def test_agrees_with_torch_in_two_dims(mode):
    x = randn(2, 3, 7, 8)
    got = unfold(x, (2, 3), (3, 2), (2, 1), dilation=(1, 2), padding=(1, 2), padding_mode=mode)
    wanted = F.unfold(F.pad(x, (2, 2, 1, 1), mode), (3, 2), (1, 2), 0, (2, 1))
    assert torch.equal(got.permute(0, 1, 4, 5, 2, 3).reshape(wanted.shape), wanted)


def test_long_runs_stay_a_view_when_differentiated():
    x = randn(2, 40).requires_grad_()
    assert unfold(x, 1, 16, 8).data_ptr() == x.data_ptr()
    assert normalized_unfold(x, 1, 16, 8).data_ptr() == x.data_ptr()
    assert unfold(x, 1, 3).is_contiguous()
    assert unfold(randn(4, 4), (0, 1), 3).is_contiguous()
    for f, oracle in PAIRS:
        f, oracle = (partial(g, dim=(1, 0), size=(16, 2), step=(8, 1)) for g in (f, oracle))
        nesting.assert_autograd(f, oracle, randn(3, 33))
        nesting.assert_dtypes(f, oracle, randn(3, 33))
        jacobian = partial(torch.autograd.functional.jacobian, inputs=randn(3, 33), vectorize=True)
        assert_close(jacobian(f), jacobian(oracle))


@pytest.mark.parametrize(("images", "banded"), [(1, True), (6, False)])
def test_few_images_share_the_index_of_one_band(images, banded):
    f, oracle = (partial(g, dim=(1, 2), size=2) for g in PAIRS[0])
    nesting.assert_nests(f, oracle, randn(images, 3, 2), depth=2)
    with operators_run() as ran:
        f(randn(images, 3, 2))
    assert ("index_select" in ran) == banded


def test_all_three_dims():
    patches = unfold(torch.arange(12).view(3, 2, 2), (0, 1, 2), 2)
    assert patches.shape == (2, 1, 1, 2, 2, 2)
    assert patches.flatten(1).tolist() == [list(range(8)), list(range(4, 12))]


def test_an_unused_element_gets_zero():
    loss = grad(lambda x: normalized_unfold(x, 0, 3, 2).square().sum())
    assert loss(torch.arange(1.0, 7)).tolist() == [2, 4, 6, 8, 10, 0]
    assert loss(torch.ones(10)).tolist() == [2] * 9 + [0]


def test_normalized_values_keep_their_bits():
    x = torch.tensor([-0.0, torch.inf, 1e-45, -torch.inf, torch.nan, 3e38], requires_grad=True)
    assert torch.equal(*(f(x, 0, 3).view(torch.int32) for f in (normalized_unfold, unfold)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", ["constant", "replicate"])
def test_half_gradients_are_summed_in_float32(dtype, mode):
    x = torch.ones(1, dtype=dtype, requires_grad=True)
    size = 3000 if mode == "constant" else 1
    options = {"dim": 0, "size": size, "padding": 2999, "padding_mode": mode}
    count = patch_counts((1,), **options)
    for f, wanted in [(unfold, count.to(dtype)), (normalized_unfold, torch.ones_like(x))]:
        assert torch.equal(grad(lambda x, f=f: f(x, **options).sum())(x), wanted)
        assert torch.equal(torch.autograd.grad(f(x, **options).sum(), x)[0], wanted)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.complex64], ids=str)
def test_any_dtype(dtype, mode):
    x, options = torch.arange(12).view(3, 4) % 3, {"padding": 1, "padding_mode": mode}
    for f in (unfold, normalized_unfold):
        wanted = plain.unfold(x, (0, 1), 2, **options).to(dtype)
        assert_close(f(x.to(dtype), (0, 1), 2, **options), wanted)


def test_complex_derivatives():
    x = torch.randn(5, dtype=torch.complex128)
    assert_close(*(grad(lambda x, f=f: f(x, 0, 3).sin().abs().sum())(x) for f in PAIRS[1]))


def test_empty_input_lists_and_no_dims():
    x = randn(0, 5, 4)
    assert grad(lambda x: normalized_unfold(x, (1, 2), 2).sum())(x).shape == x.shape
    assert unfold(x, (1, 2), 2).shape == (0, 4, 3, 2, 2)
    assert unfold([1, 2, 3], 0, np.int64(2)).tolist() == [[1, 2], [2, 3]]
    assert unfold(torch.ones(0), 0, 2, padding=1).tolist() == [[0, 0]]
    assert grad(lambda x: normalized_unfold(x, (), 2))(torch.tensor(3.0)) == 1


def test_linearize_and_functionalize():
    f, oracle = (partial(g, dim=(0, 1), size=2, padding=1) for g in PAIRS[1])
    x, tangent = randn(3, 4), randn(3, 4)
    with pytest.warns(UserWarning, match="get_attr"):  # from torch's constant folding
        push = linearize(f, x)[1]
    for _ in range(2):
        assert_close(push(tangent), torch.func.jvp(oracle, (x,), (tangent,))[1])
    got = grad(functionalize(lambda x: f(x).sin().sum()))(x)
    assert_close(got, grad(lambda x: oracle(x).sin().sum())(x))


def test_counts_broadcast_and_cost_only_the_axis():
    assert patch_counts((8, 3, 5, 6), (-1, 2), 2).shape == (1, 1, 5, 6)
    assert patch_counts((5,), 0, 2, device="meta").is_meta
    assert patch_counts((10**6,), 0, 10**5).max() == 10**5


def test_counts_nest_and_compile():
    f, oracle = (lambda x, g=g: x * g(x.shape, 1, 3, 2) for g in (patch_counts, plain.patch_counts))
    nesting.assert_nests(f, oracle, randn(2, 6), depth=2)
    nesting.assert_compiles(f, oracle, randn(2, 6), fullgraph=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 7}, ValueError, r"size 7 .* dim 1 of shape \(4, 6\) has 6"),
        ({"dilation": 3}, ValueError, "spans 7"),
        ({"step": 0}, ValueError, "step must be at least 1, got 0"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2.0}, TypeError, "size must be an int"),
        ({"dim": 2}, IndexError, "dim=2 is out of range"),
        ({"dim": (1, -1)}, ValueError, "twice"),
        ({"size": (2, 2)}, ValueError, "has 2 entries, but dim has 1"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": "valid"}, ValueError, "entry of padding .* got 'valid'"),
        ({"padding": (1, 2, 3)}, ValueError, "entry of padding"),
        ({"dim": (1,), "padding": (1, 2)}, ValueError, "nesting pairs"),
        ({"padding_mode": "zeros"}, ValueError, "padding_mode must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    options = {"dim": 1, "size": 3, **options}
    for f in (unfold, normalized_unfold, lambda x, **rest: patch_counts(x.shape, **rest)):
        with pytest.raises(error, match=message):
            f(randn(4, 6), **options)
        with pytest.raises(error, match=message):
            vmap(partial(f, **options))(randn(2, 4, 6))


def test_bad_shapes():
    with pytest.raises(TypeError, match=r"such as x\.shape"):
        patch_counts(torch.ones(4), 0, 2)
    with pytest.raises(ValueError, match="nothing to copy"):
        unfold(torch.ones(0), 0, 2, padding=1, padding_mode="circular")
