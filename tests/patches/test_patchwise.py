import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import vmap
from torch.testing import assert_close

from benchmarks.harness import peak_bytes
from functx import patchwise
from tests import nesting
from tests.patches import plain


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def mixing(tile):
    """Every entry depends on all others, and on its place."""
    return tile.flatten().cumsum(0).sin().view(tile.shape) + tile.mean()


def test_is_lawful():
    def of(g, **options):
        def tiled(x, gain):
            def f(tile):
                return (tile * tile.flip(1)).unsqueeze(0) * gain[:, None, None]

            return g(f, (-1, -2), (3, 2), (2, 1), padding_mode="reflect", window="hann", **options)(
                x
            )

        return tiled

    f, oracle = of(patchwise, chunk_size=2), of(plain.patchwise)
    nesting.assert_lawful(f, oracle, randn(3, 4), randn(2), fullgraph=True)


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_window_tensor_nests(chunk_size):
    def of(g, **options):
        return lambda x, window: g(mixing, (0,), (3,), (2,), window=window, **options)(x)

    f, oracle = of(patchwise, chunk_size=chunk_size), of(plain.patchwise)
    nesting.assert_each_argument(f, oracle, randn(6), randn(3).exp())
    nesting.assert_autograd(f, oracle, randn(6), randn(3).exp())


def test_generates_code_for_rows_that_end_within_a_step():
    f = patchwise(torch.tanh, (1, 2), (20, 24), (17, 12), padding_mode="reflect", chunk_size=3)
    nesting.assert_generates_code(f, torch.tanh, randn(2, 37, 41), wrt=(), fullgraph=True)


def test_compiles_without_derivatives_and_with_a_default_device(device):
    options = {"dim": (0, 1), "size": (3, 2), "step": (2, 2), "padding_mode": "circular"}
    f, oracle = patchwise(mixing, **options, chunk_size=2), plain.patchwise(mixing, **options)
    with device:
        nesting.assert_compiles(f, oracle, randn(4, 5), wrt=(), fullgraph=True)


@settings(max_examples=100)
@given(
    plain.geometries(),
    st.sampled_from(["constant", "reflect", "replicate", "circular"]),
    st.sampled_from([None, "hann", "gaussian", "tensor"]),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_any_tiling_matches_the_loop(geometry, mode, window, chunk_size, tracked):
    shape, options = geometry
    dim, size = options["dim"], options["size"]
    step = tuple(map(min, size, options["step"]))
    window = randn(*size).exp() if window == "tensor" else window
    x, options = randn(*shape).requires_grad_(tracked), {"padding_mode": mode, "window": window}
    got = patchwise(mixing, dim, size, step, chunk_size=chunk_size, **options)(x)
    assert_close(got, plain.patchwise(mixing, dim, size, step, **options)(x))


@pytest.mark.parametrize(
    "window", [None, "hann", torch.ones(16, 16)], ids=["none", "hann", "tensor"]
)
def test_extra_memory_follows_the_chunk(window):
    f = patchwise(torch.tanh, (0, 1), 16, 8, padding_mode="reflect", window=window, chunk_size=8)
    extra = []
    for side in (68, 132):
        x = torch.randn(side, side, 32)
        extra.append(peak_bytes(lambda x=x: f(x)) - x.nbytes)
    assert extra[1] < 1.25 * extra[0]


@pytest.mark.parametrize("window", ["gaussian", torch.arange(24.0)[:, None] * torch.ones(16)])
def test_a_large_result_is_divided_in_slabs(window):
    x = randn(3, 300, 500)
    got, wanted = (
        patchwise(mixing, (1, 2), (24, 16), (20, 16), window=window, chunk_size=n)(x)
        for n in (40, None)
    )
    assert_close(got, wanted)


def test_a_chunk_of_one_runs_any_function():
    def f(tile):
        return {"tile": tile.relu_() if tile.sum() > 0 else tile, "none": None}

    for tracked in (False, True):
        x = torch.tensor([-1.0, 2, -3, 1], requires_grad=tracked)
        got = patchwise(f, 0, 2, 2, chunk_size=1)(x)
        assert (got["tile"].tolist(), got["none"]) == ([0, 2, -3, 1], None)
        assert x.tolist() == [-1, 2, -3, 1]


def test_each_tile_has_its_own_random_draws():
    assert len(patchwise(torch.rand_like, 0, 1)(torch.ones(5)).unique()) == 5


def test_a_module_gets_its_gradients():
    conv, x = torch.nn.Conv2d(2, 3, 3, padding=1).double(), randn(2, 7, 6)
    f = patchwise(conv, (1, 2), 4, 2, chunk_size=2)
    oracle = plain.patchwise(conv, (1, 2), (4, 4), (2, 2))
    assert_close(*(torch.autograd.grad(g(x).square().sum(), conv.weight) for g in (f, oracle)))
    assert (f.__name__, f.__doc__) == ("Conv2d", conv.__doc__)


def test_empty_input():
    assert patchwise(torch.sin, 1, 2, chunk_size=2)(torch.ones(0, 5)).shape == (0, 5)
    assert patchwise(torch.sin, 0, 2)(torch.ones(0, 5)).shape == (0, 5)


def test_progress_counts_chunks(capsys):
    patchwise(torch.sin, 0, 2, 2, chunk_size=2, progress=True)(torch.ones(12))
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda t: t[:, 1:], ValueError, r"keep a tile's extents \(3,\) .* shape \(2, 2\)"),
        (lambda t: {"a": t, "b": t.sum()}, ValueError, "leaf 'b' of the output of f has shape"),
        (lambda t: t.long(), TypeError, "must return floating tensors"),
        (lambda t: None, TypeError, "must return floating tensors"),
    ],
)
def test_bad_functions(f, error, message, chunk_size):
    tiled = patchwise(f, 1, 3, chunk_size=chunk_size)
    with pytest.raises(error, match=message):
        tiled(randn(2, 5))
    with pytest.raises(error, match=message):
        vmap(tiled)(randn(4, 2, 5))


def test_results_must_agree_between_tiles():
    tiled = patchwise(lambda t: t[: int(t[0, 0])], 1, 1, chunk_size=1)
    with pytest.raises(ValueError, match="same tree and shapes"):
        tiled(torch.tensor([[2.0, 1], [0, 0]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 4}, "leaves gaps"),
        ({"dim": ()}, "names no dim"),
        ({"chunk_size": 0}, "chunk_size must be at least 1"),
        ({"window": "box"}, "window must be one of"),
        ({"padding_mode": "zeros"}, "padding_mode must be one of"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        patchwise(torch.sin, **{"dim": 0, "size": 3, **options})


def test_stock_sequence_layers_run_on_tiles():
    lstm = torch.nn.LSTM(4, 4)
    attention = torch.nn.TransformerEncoderLayer(4, 2, 8).eval()
    x = torch.randn(9, 4)
    for f in (lambda tile: lstm(tile)[0], attention):
        with torch.no_grad():
            wanted = patchwise(f, 0, 5, 2, chunk_size=1)(x)
            torch.testing.assert_close(patchwise(f, 0, 5, 2)(x), wanted)


@pytest.mark.parametrize("f", [lambda t: t if t.sum() > 0 else -t, torch.nn.BatchNorm1d(4)])
def test_f_that_vmap_refuses_is_pointed_to_single_tiles(f):
    with pytest.raises((RuntimeError, ValueError), match="chunk_size=1"):
        patchwise(f, 0, 5, 2)(torch.randn(9, 4))


@pytest.mark.parametrize("kind", [RuntimeError, torch.OutOfMemoryError, KeyError])
def test_an_error_of_f_is_passed_on(kind):
    error = kind("file vmap_model.pt is corrupt")

    def f(tile):
        raise error

    with pytest.raises(kind) as caught:
        patchwise(f, 0, 2)(torch.ones(4))
    assert caught.value is error
