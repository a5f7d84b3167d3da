"""`patchwise` with a halo, a scale, or an `f` that drops the halo."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from benchmarks.harness import peak_bytes
from functx import patchwise
from tests import nesting
from tests.operators import operators_run
from tests.patches import plain

MODES = ["constant", "reflect", "replicate", "circular"]
WINDOWS = st.sampled_from([None, "hann", "gaussian", "tensor"])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Network(NamedTuple):
    module: nn.Module
    reach: int
    stride: int = 1
    scale: float = 1
    valid: bool = False


def network(kind, count):
    """A network of two channels in `count` dims."""
    conv, up, pool = (
        getattr(nn, f"{name}{count}d") for name in ("Conv", "ConvTranspose", "AvgPool")
    )

    def layers(*modules):
        return nn.Sequential(*[m for module in modules for m in (module, nn.Tanh())]).double()

    def same():
        return conv(2, 2, 3, padding=1)

    return {
        "padded": lambda: Network(layers(same(), same()), 2),
        "strided": lambda: Network(layers(conv(2, 2, 3, 2, 1), same()), 4, 2, 0.5),
        "pooled": lambda: Network(layers(conv(2, 2, 3, 3), same()), 3, 3, 1 / 3),
        "upsampling": lambda: Network(layers(same(), up(2, 2, 4, 2, 1)), 2, 1, 2),
        "rounding up": lambda: Network(layers(conv(2, 2, 3, 2, 1), up(2, 2, 2, 2)), 2, 2),
        "rounding down": lambda: Network(layers(same(), pool(2), up(2, 2, 3, 3)), 2, 2, 1.5),
        "unpadded": lambda: Network(layers(conv(2, 2, 3), conv(2, 2, 3)), 2, valid=True),
        "unpadded and strided": lambda: Network(layers(conv(2, 2, 4, 2)), 1, 2, 0.5, True),
        "unpadded U": lambda: Network(
            layers(conv(2, 2, 3), pool(2), conv(2, 2, 3), up(2, 2, 2, 2)), 3, 2, 1, True
        ),
    }[kind]()


def padded_by(x, halos, mode):
    for d, halo in enumerate(halos, x.ndim - len(halos)):
        x = plain.unfold(x, d, 1, padding=halo, padding_mode=mode)[..., 0]
    return x


KINDS = ["padded", "strided", "pooled", "upsampling", "rounding up", "rounding down"]
KINDS += ["unpadded", "unpadded and strided", "unpadded U"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(data=st.data())
def test_tiled_equals_whole(kind, data):
    count = data.draw(st.integers(1, 3))
    module, reach, stride, scale, valid = network(kind, count)

    def each(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(count)]

    steps = [stride * n for n in each(1, 3)]
    sizes = [step + stride * n for step, n in zip(steps, each(0, 2), strict=True)]
    halos = [reach + (0 if valid else stride * n) for n in each(0, 1)]
    x = randn(2, *each(stride, [40, 24, 13][count - 1]))
    mode, window = data.draw(st.sampled_from(MODES)), data.draw(WINDOWS)
    tiled = patchwise(
        module,
        tuple(range(-count, 0)),
        sizes,
        steps,
        halo=halos,
        scale=scale,
        valid=valid,
        padding_mode=mode,
        window=randn(*sizes).exp() if window == "tensor" else window,
        chunk_size=data.draw(st.none() | st.integers(1 if count < 3 else 8, 12)),
    )
    wanted = module(padded_by(x.requires_grad_(), halos, mode) if valid else x)
    with torch.no_grad():
        assert_close(tiled(x), wanted)
    inputs, cotangent = [x, *module.parameters()], torch.randn_like(wanted)
    got = tiled(x.requires_grad_())
    assert_close(got, wanted)
    if not valid:
        wanted = module(x)
    assert_close(*(torch.autograd.grad(y, inputs, cotangent) for y in (got, wanted)))


def mixing(tile):
    return tile.flatten().cumsum(0).sin().view(tile.shape) + tile.mean()


def by_a_loop(f, x, sizes, steps, halos, scale, window):
    """Each tile from its own window, or from the one that it shares at an end."""
    per_dim = []
    for n, k, s, h in zip(x.shape, sizes, steps, halos, strict=True):
        tiles = range(0, max(n - k, 0) + s, s)
        last = max(next(t for t in tiles if t + k + 2 * h >= n) - h, 0)
        starts = [min(max(t - h, 0), last) for t in tiles]
        ends = {a: n if a == last else t + k + h for t, a in zip(tiles, starts, strict=True)}
        per_dim.append([(t, a, k, ends[a] - a) for t, a in zip(tiles, starts, strict=True)])
    weights = plain.window_of(window, [k * scale for k in sizes])
    sums, total = (x.new_zeros([n * scale for n in x.shape]) for _ in range(2))
    for tile in itertools.product(*per_dim):
        y = f(x[tuple(slice(start, start + extent) for _, start, _, extent in tile)])
        y = y[tuple(slice((t - a) * scale, (t - a + k) * scale) for t, a, k, _ in tile)]
        place = tuple(slice(t * scale, (t + k) * scale) for t, _, k, _ in tile)
        weight = weights[tuple(map(slice, y.shape))]
        sums[place] += y * weight
        total[place] += weight
    return sums / total


@settings(max_examples=80)
@given(st.data(), WINDOWS, st.integers(1, 2), st.none() | st.integers(1, 6), st.booleans())
def test_any_function_is_blended_as_by_a_loop(data, window, scale, chunk_size, tracked):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(2)]

    def f(tile):
        return mixing(tile.repeat_interleave(scale, 0).repeat_interleave(scale, 1))

    x, steps, halos = randn(*pair(1, 14)), pair(1, 3), [data.draw(st.integers(1, 4))]
    sizes, halos = [s + n for s, n in zip(steps, pair(0, 2), strict=True)], [*halos, pair(0, 2)[0]]
    window = randn(*[k * scale for k in sizes]).exp() if window == "tensor" else window
    options = {"halo": halos, "scale": scale, "window": window, "chunk_size": chunk_size}
    tiled = patchwise(f, (0, 1), sizes, steps, check=False, **options)
    got = tiled(x.clone().requires_grad_(tracked))
    assert_close(got, by_a_loop(f, x, sizes, steps, halos, scale, window))


@pytest.mark.parametrize("valid", [False, True])
def test_nests(valid):
    def enlarged(x, gain):
        x = x if valid else F.pad(x, (1, 1))
        y = (x[:, 2:] * x[:, :-2] * gain[:, None]).sin()
        return torch.stack([y, y * y], -1).flatten(1)

    def tiled(x, gain):
        options = {"halo": 1, "scale": 2, "valid": valid, "window": "hann", "chunk_size": 2}
        return patchwise(lambda tile: enlarged(tile, gain), 1, 3, 2, **options)(x)

    def whole(x, gain):
        return enlarged(F.pad(x, (1, 1)) if valid else x, gain)

    args = randn(2, 8), randn(2)
    nesting.assert_nests(tiled, whole, *args, depth=2)
    nesting.assert_each_argument(tiled, whole, *args)
    nesting.assert_autograd(tiled, whole, *args)
    nesting.assert_dtypes(tiled, whole, *args, dtypes=[torch.float32, torch.float16])
    nesting.assert_compiles(tiled, whole, *args, fullgraph=True)
    nesting.assert_stays_on_meta(tiled, *args)


@pytest.mark.parametrize(
    ("extent", "options", "windows"),
    [
        (34, {}, [(0, 10), (6, 18), (14, 26), (22, 34)]),
        (29, {}, [(0, 10), (6, 18), (14, 26), (22, 29)]),
        (28, {}, [(0, 10), (6, 18), (14, 28)]),
        (13, {}, [(0, 10), (6, 13)]),
        (12, {}, [(0, 12)]),
        (3, {}, [(0, 3)]),
        (19, {"valid": True}, [(-2, 10), (6, 18), (14, 21)]),
        (17, {"valid": True}, [(-2, 10), (6, 19)]),
    ],
)
def test_the_windows_that_f_sees(extent, options, windows):
    seen = []

    def f(window):
        middle = len(window) // 2
        start = int(window[middle]) - middle
        seen.append((start, start + len(window)))
        return window[2:-2] if options else window

    x = torch.arange(float(extent))
    assert torch.equal(patchwise(f, 0, 8, 8, halo=2, chunk_size=1, check=False, **options)(x), x)
    assert sorted(seen) == windows


def test_windows_of_one_shape_run_together():
    shapes = []
    f = patchwise(lambda t: shapes.append(tuple(t.shape)) or t, (0, 1), 8, 8, halo=2, check=False)
    f(torch.ones(51, 45))
    assert sorted(shapes) == list(itertools.product((10, 12, 13), (7, 10, 12)))


@given(st.integers(1, 99), st.integers(1, 9), st.integers(0, 5), st.integers(1, 12))
def test_f_is_given_no_more_than_by_windows_that_are_moved_inward(n, step, overlap, halo):
    seen, window = [], step + overlap + 2 * halo
    options = {"halo": halo, "chunk_size": 1, "check": False}
    patchwise(lambda t: seen.append(len(t)) or t, 0, step + overlap, step, **options)(torch.ones(n))
    count = len(range(0, max(n - window, 0) + step, step))
    assert len(seen) <= count and sum(seen) <= count * window
    assert max(seen) <= window + halo


def test_a_chunk_holds_fewer_of_the_longer_windows():
    held = []

    def f(window):
        held.append(torch.func.debug_unwrap(window).numel())
        return window

    patchwise(f, (0, 1), 8, 8, halo=2, chunk_size=4)(torch.ones(52, 52))
    assert max(held) == 4 * 12 * 12


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("mode", "batch"), [(torch.enable_grad, [1]), (torch.inference_mode, [])])
def test_a_lone_window_of_a_volume_is_convolved_without_a_copy_for_each_weight(mode, batch):
    module = nn.Sequential(nn.Conv3d(8, 8, 3, 2, 1), nn.Conv3d(8, 4, 3, 1, 2, 2, groups=2))
    x = torch.randn(*batch, 8, 44, 20, 22, requires_grad=True)
    with mode(), operators_run() as ran:
        got = patchwise(module, (-3, -2, -1), 16, 16, halo=6, scale=0.5)(x)
    assert "mkldnn_convolution" in ran and "slow_conv3d" not in ran
    assert_close(got, module(x))
    if got.requires_grad:
        inputs = [x, *module.parameters()]
        gradients = (torch.autograd.grad(y.square().mean(), inputs) for y in (got, module(x)))
        assert_close(*gradients)


def test_each_output_has_its_own_scale():
    def f(x):
        half = F.avg_pool1d(x, 2)
        return {"same": x.sin(), "half": (half, -half), "more": {"up": x.repeat_interleave(3, 1)}}

    x = randn(2, 23)
    for scale in ({"half": 0.5, "more": {"up": 3}}, {"half": 0.5, "more": 2, "more.up": [3]}):
        for halo, window in itertools.product((0, 2), (None, torch.arange(1.0, 7))):
            options = {"halo": halo, "scale": scale, "window": window, "chunk_size": 2}
            assert_close(patchwise(f, 1, 6, 4, **options)(x), f(x))
    pair = patchwise(lambda x: (f(x)["half"][0], x), 1, 4, 4, scale={0: np.float32(0.5)})
    assert_close(pair(x), (f(x)["half"][0], x))


def test_each_dim_has_its_own_scale_and_halo():
    def f(x):
        return F.avg_pool2d(x, (3, 2), (1, 2), (1, 0))

    for width in (2, 9, 12, 15):
        x = randn(1, 11, width)
        assert_close(patchwise(f, (2, 1), 4, 4, halo=(0, 1), scale=(0.5, 1))(x), f(x))


def test_a_window_of_the_input_is_enlarged():
    def run(window):
        f = patchwise(lambda t: mixing(t.repeat(2)), 0, 3, 1, scale=2, window=window)
        return f(torch.arange(7.0))

    assert_close(run([1, 2, 5]), run([1, 1, 2, 2, 5, 5]))


def test_empty_input():
    for shape in [(0, 5), (5, 0)]:
        assert patchwise(torch.sin, (0, 1), 2, halo=1)(torch.ones(shape)).shape == shape


def test_the_input_is_kept_from_an_f_that_writes():
    x = torch.full((5,), -1.0)
    for size in (2, 8):
        assert patchwise(torch.relu_, 0, size, 2, halo=1)(x).tolist() == [0] * 5
    assert x.tolist() == [-1] * 5


@pytest.mark.parametrize("valid", [False, True])
def test_extra_memory_follows_the_chunk(valid):
    def f(tile):
        return F.avg_pool2d(tile[:, 2:-2, 2:-2] if valid else tile, 2)

    options = {"halo": 2, "scale": 0.5, "valid": valid, "padding_mode": "reflect"}
    tiled, extra = patchwise(f, (1, 2), 16, 16, chunk_size=4, **options), []
    for side in (101, 197):
        x = torch.randn(64, side, side)
        extra.append(peak_bytes(lambda x=x: tiled(x)) - tiled(x).nbytes)
    assert extra[1] < 1.25 * extra[0]


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda t: t.repeat(4), {}, r"extents \(8,\) .* shape \(32,\); .*pass scale=4$"),
        (lambda t: t[::2], {"halo": 2, "scale": 2}, r"\(10,\) into \(20,\) .*pass scale=0\.5$"),
        (lambda t: t[3:-3], {}, "pass valid=True and halo=3"),
        (lambda t: t[3:-3], {"halo": 2, "valid": True}, "pass valid=True and halo=3"),
        (lambda t: t, {"halo": 2, "valid": True}, "pass valid=False"),
        (lambda t: t[:12].repeat(1 if len(t) == 12 else 2), {"halo": 2}, "pass scale=2"),
        (lambda t: t, {"scale": {"a": 2}}, "names the output 'a', but f returns one tensor"),
        (lambda t: {"b": t}, {"scale": {"a": 2}}, r"the outputs \['b'\]"),
    ],
)
def test_other_extents_are_refused_with_what_would_fit(f, options, message):
    with pytest.raises(ValueError, match=message):
        patchwise(f, 0, 8, 8, **options)(torch.ones(29))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": 0.25, "halo": 5}, ValueError, "halo=5 .* 1.25 .* multiple of 4, such as halo=8"),
        ({"scale": 1 / 3}, ValueError, "such as size=9"),
        ({"scale": {"a": 0.125}}, ValueError, "such as step=8"),
        ({"scale": 0}, ValueError, "scale must be positive"),
        ({"scale": float("nan")}, ValueError, "scale must be positive"),
        ({"scale": "2"}, TypeError, "scale must be a number"),
        ({"scale": (2, 2)}, ValueError, "has 2 entries, but dim has 1"),
        ({"halo": -1}, ValueError, "halo must be at least 0"),
        ({"halo": 1.5}, TypeError, "halo must be an int"),
        ({"valid": "valid"}, TypeError, "valid must be True or False"),
        ({"scale": 2, "window": torch.ones(12)}, ValueError, r"shape \(8,\) of a patch"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        patchwise(torch.sin, 0, 8, 4, **options)
