"""`patchwise` refuses a halo that is too small and a job that is too large, and nothing else."""

import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap
from torch.testing import assert_close

from functx import fold, patch_counts, patchwise, unfold

TOO_SMALL = "f reaches further than halo"


def blur(reach, dims=2, **options):
    dilation = options.get("dilation", 1)
    return getattr(nn, f"Conv{dims}d")(1, 1, 2 * reach // dilation + 1, padding=reach, **options)


def impulse(*shape):
    x = torch.zeros(shape)
    x.view(-1)[9] = 1
    return x


# Each with the halo that just covers it.
REACHES = {
    "convolution": (lambda: blur(4, bias=False), 2, 4),
    "deep": (lambda: nn.Sequential(*[m for _ in range(4) for m in (blur(1), nn.Tanh())]), 2, 4),
    "dilated": (lambda: blur(9, dilation=9), 2, 9),
    "dilation of shapes": (lambda: lambda x: F.max_pool2d(x, 7, 1, 3), 2, 3),
    "erosion in one dim": (lambda: lambda x: -F.max_pool1d(-x, 7, 1, 3), 1, 3),
    "causal": (lambda: lambda x: F.pad(x, (3, -3)), 1, 3),
    "anticausal": (lambda: lambda x: F.pad(x, (-3, 3)), 1, 3),
    "reflecting": (lambda: blur(3, 3, padding_mode="replicate"), 3, 3),
}


@pytest.mark.parametrize("make", [torch.randn, impulse], ids=["noise", "blank"])
@pytest.mark.parametrize("name", REACHES)
def test_a_halo_is_refused_just_when_it_is_too_small(name, make):
    build, count, reach = REACHES[name]
    f, x, dims = build(), make(1, *[40] * count), tuple(range(1, count + 1))
    assert_close(patchwise(f, dims, 12, 12, halo=reach)(x), f(x))
    for halo in (1, reach - 1):
        with pytest.raises(ValueError, match=f"{TOO_SMALL}={halo} along dim 1"):
            patchwise(f, dims, 12, 12, halo=halo)(x)


def echo(x):
    y = x.clone()
    y[..., 300:] += x[..., :-300] / 2
    return y


def pooled(layer):
    return nn.Sequential(nn.AvgPool1d(4), layer, nn.Upsample(scale_factor=4))


# Each reaches 300 entries, and nothing nearer.
LEAPS = {
    "dilated": lambda: blur(300, 1, dilation=300),
    "same": lambda: nn.Conv1d(1, 1, 3, padding="same", dilation=300),
    "by name": lambda: lambda x: F.conv1d(input=x, weight=x.new_ones(1, 1, 3), **SPARSELY),
    "transposed": lambda: nn.ConvTranspose1d(1, 1, 3, **SPARSELY),
    "after pooling": lambda: pooled(blur(75, 1, dilation=75)),
    "delayed": lambda: lambda x: x + F.pad(x, (300, 0))[..., : x.shape[-1]],
    "echo": lambda: echo,
}
SPARSELY = {"padding": 300, "dilation": 300}


@pytest.mark.parametrize("name", LEAPS)
def test_a_leap_past_a_whole_window_is_seen(name):
    f, x = LEAPS[name](), torch.randn(1, 1, 1000)
    assert_close(patchwise(f, 2, 16, 16, halo=304)(x), f(x))
    tiled = patchwise(f, 2, 16, 16, halo=4)
    with pytest.raises(ValueError, match=f"{TOO_SMALL}=4"):
        tiled(x)


@pytest.mark.parametrize("name", ["after pooling", "delayed", "echo"])
def test_a_leap_is_seen_by_compiled_code(name):
    tiled, x = patchwise(LEAPS[name](), 2, 40, 40, halo=4), torch.randn(1, 1, 400)
    torch.compiler.reset()
    with pytest.raises((RuntimeError, ValueError), match=f"{TOO_SMALL}=4"):
        torch.compile(tiled, backend="eager", fullgraph=True, dynamic=name == "delayed")(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(dtype):
    f = nn.Sequential(nn.Conv2d(3, 32, 5, padding=2), nn.GELU(), nn.Conv2d(32, 2, 3, padding=1))
    f, x = f.to(dtype), torch.randn(3, 30, 30, dtype=dtype)
    assert_close(
        patchwise(f, (1, 2), 8, 8, halo=3)(x), f(x), rtol=0, atol=torch.finfo(dtype).eps * 8
    )
    with pytest.raises(ValueError, match=TOO_SMALL):
        patchwise(f, (1, 2), 8, 8, halo=2)(x)


def test_the_dim_is_named_and_one_without_seams_is_free():
    f, x = nn.Conv2d(1, 1, (3, 9), padding=(1, 4)), torch.randn(1, 30, 30)
    with pytest.raises(ValueError, match=f"{TOO_SMALL}=1 along dim 2"):
        patchwise(f, (1, 2), 8, 8, halo=1)(x)
    assert_close(patchwise(f, (1, 2), (8, 30), (8, 30), halo=1)(x), f(x))


def test_a_stride_that_the_halo_breaks():
    def f(x):
        return F.interpolate(F.avg_pool1d(x, 4, ceil_mode=True), scale_factor=4)[..., : x.shape[-1]]

    x = torch.randn(1, 1, 64)
    assert_close(patchwise(f, 2, 8, 8, halo=4)(x), f(x))
    with pytest.raises(ValueError, match="multiples of f's stride"):
        patchwise(f, 2, 8, 8, halo=6)(x)


def test_a_network_that_drops_only_part_of_its_reach():
    f = nn.Sequential(nn.Conv1d(1, 1, 5), blur(1, 1))
    with pytest.raises(ValueError, match=TOO_SMALL):
        patchwise(f, 1, 8, 8, halo=2, valid=True)(torch.randn(1, 40))


def test_global_pooling_runs_without_a_halo_or_unchecked():
    def f(x):
        return x - x.mean()

    x = torch.arange(24.0)
    with pytest.raises(ValueError, match="halo=0"):
        patchwise(f, 0, 8, 8, halo=2)(x)
    assert patchwise(f, 0, 8, 8)(x)[8] == patchwise(f, 0, 8, 8, halo=2, check=False)(x)[8] == -3.5


def by_fourier(x):
    n = x.shape[-1] + 2
    spectrum = torch.fft.rfft(x, n) * torch.fft.rfft(x.new_tensor([1, -2, 1]), n)
    return torch.fft.irfft(spectrum, n)[..., 1:-1]


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_rounding_and_draws_are_no_seams(chunk_size):
    x, options = torch.randn(8, 200), {"halo": 1, "chunk_size": chunk_size}
    got = patchwise(by_fourier, 1, 16, 16, **options)(x + 1000)
    assert_close(got, by_fourier(x + 1000), rtol=0, atol=0.01)
    assert patchwise(lambda t: F.dropout(t), 1, 16, 16, **options)(x).eq(0).any()
    for _ in range(10):  # A trial then has one entry to compare.
        patchwise(lambda t: F.dropout(t, 0.2), 0, 4, 4, **options)(x[0, :12])
    narrow = patchwise(lambda t: by_fourier(t.double()).half().float(), 1, 16, 16, **options)
    assert_close(narrow(x), by_fourier(x), rtol=0, atol=0.01)


def test_ids_and_missing_values():
    f = nn.Sequential(nn.Embedding(5, 1), nn.Flatten(1), blur(2, 1))
    ids, x = torch.randint(5, (1, 40)), torch.randn(1, 40)
    x[0, 20] = torch.nan
    for g, given in ((f, ids), (f[2], x)):
        assert_close(patchwise(g, 1, 8, 8, halo=2)(given), g(given), equal_nan=True)
        with pytest.raises(ValueError, match=TOO_SMALL):
            patchwise(g, 1, 8, 8, halo=1)(given)


def test_transforms_and_the_compiler_are_refused_too():
    tiled, xs = patchwise(blur(2, 1), 1, 8, 8, halo=1), torch.randn(2, 1, 24)
    torch.compiler.reset()
    compiled = torch.compile(tiled, fullgraph=True, backend="eager")
    for run in (
        vmap(tiled),
        lambda xs: grad(lambda x: tiled(x).sum())(xs[0]),
        lambda xs: compiled(xs[0]),
    ):
        with pytest.raises(ValueError, match=TOO_SMALL):
            run(xs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_followed(dtype):
    f = nn.Sequential(blur(1), nn.Tanh(), nn.ConvTranspose2d(1, 2, 3, padding=1))
    x = torch.randn(1, 20, 20)
    with torch.autocast(x.device.type, dtype):
        got, wanted = patchwise(f, (1, 2), 8, 8, halo=2)(x), f(x)
    assert got.dtype == dtype
    assert_close(got, wanted, rtol=0, atol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_sizes_may_be_arrays(array):
    f, x = nn.Sequential(blur(1), nn.AvgPool2d((1, 2))), torch.randn(1, 20, 20)
    dims, sizes = array([1, 2]), array([8, 4])
    tiled = patchwise(f, dims, sizes, sizes, halo=array([1, 2]), scale=array([1, 0.5]))
    assert_close(tiled(x), f(x))
    patches = unfold(x, dims, sizes, sizes // 2, padding=array([[0, 0], [0, 0]]))
    assert_close(fold(patches, array(x.shape), dims, sizes // 2, reduce="mean"), x)
    assert patch_counts(array(x.shape), dims, sizes).equal(patch_counts(x.shape, (1, 2), (8, 4)))


@pytest.mark.parametrize("tracked", [False, True])
def test_an_impossible_job_is_refused_before_f_runs(tracked):
    x = torch.ones((), requires_grad=tracked).expand(1, 20000, 20000)
    with pytest.raises(ValueError, match="tiles that are held at once"):
        patchwise(lambda _: pytest.fail("f ran"), (1, 2), 256, halo=8)(x)


@pytest.mark.parametrize(
    ("f", "size", "step", "halo", "advice"),
    [
        (lambda t: t[::2], 8, 8, 2, "0.5"),
        (lambda t: t[::3], 9, 6, 3, "1/3"),
        (lambda t: {"a": t, "b": (t[::2],)}, 8, 4, 0, "{'b.0': 0.5}"),
        (lambda t: t[::2], 8, 1, 0, None),
        (lambda t: t[::2], 8, 8, 3, None),
        (lambda t: t[1:-1], 8, 8, 2, None),
        (lambda t: t[:0], 8, 8, 0, None),
    ],
)
def test_a_scale_is_advised_only_if_it_works(f, size, step, halo, advice):
    x = torch.randn(36)
    with pytest.raises(ValueError, match="f must") as error:
        patchwise(f, 0, size, step, halo=halo)(x)
    assert re.findall("scale=(.*)", str(error.value)) == ([advice] if advice else [])
    if advice:
        assert_close(patchwise(f, 0, size, step, halo=halo, scale=eval(advice))(x), f(x))


def test_an_exact_scale_is_advised_only_if_it_works():
    with pytest.raises(ValueError, match="as scale=1/3"):
        patchwise(torch.sin, 0, 9, 6, scale=0.33)
    with pytest.raises(ValueError, match=r"output; use a multiple of 2, such as step=2$"):
        patchwise(torch.sin, 0, 8, scale=0.5)


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("noisy", [F.dropout, lambda y: y + 100 * random.random()])
def test_draws_do_not_hide_a_seam(noisy, chunk_size):
    def blurred(tile):
        return noisy(F.avg_pool1d(tile, 5, 1, 2))

    x = torch.randn(8, 200)
    assert patchwise(blurred, 1, 16, 16, halo=2, chunk_size=chunk_size)(x).shape == x.shape
    with pytest.raises(ValueError, match="reaches further than halo=1"):
        patchwise(blurred, 1, 16, 16, halo=1, chunk_size=chunk_size)(x)


def test_draws_whose_count_follows_the_values_are_no_seam():
    x = 20 * torch.rand(8, 200)
    assert patchwise(torch.poisson, 1, 16, 16, halo=1, chunk_size=1)(x).shape == x.shape
