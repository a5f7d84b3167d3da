"""Bins and segments."""

import warnings
from functools import partial

import torch

from benchmarks.harness import Side, Work, case
from functx import bincount, segment_reduce, segment_softmax


def with_gradient(f, x: torch.Tensor, cotangent: torch.Tensor) -> Side:
    """A side that runs `f` forward and backward."""
    x = x.detach().requires_grad_()

    def side():
        y = f(x)
        return y.detach(), *torch.autograd.grad(y, x, cotangent)

    return side


@case(
    "`bincount`: 4M weights, 1,000 bins, forward and backward",
    target=1.2,
    against="`scatter_reduce`",
)
def weighted_bincount(scale: int) -> Work:
    ids, weights = torch.randint(1000, (4_000_000 * scale,)), torch.randn(4_000_000 * scale)
    zeros, cotangent = torch.zeros(1000), torch.randn(1000)

    def side(f):
        return with_gradient(f, weights, cotangent)

    return Work(
        side(lambda w: bincount(ids, w, length=1000)),
        {
            "`scatter_reduce`": side(lambda w: zeros.scatter_reduce(0, ids, w, "sum")),
            "`index_add`": side(lambda w: zeros.index_add(0, ids, w)),
        },
    )


@case("`vmap(bincount)`: 8192 × 128 ids, 64 bins", target=15)
def batched_bincount(scale: int) -> Work:
    ids = torch.randint(64, (8192 * scale, 128))

    def looped():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(lambda row: torch.bincount(row, minlength=64))(ids)

    return Work(
        lambda: torch.vmap(lambda row: bincount(row, length=64))(ids),
        {"`vmap(torch.bincount)`": looped},
        profile_baselines=False,
    )


@case("Segment max: 4M values, 1,000 segments, forward and backward", target=3)
def segment_max(scale: int) -> Work:
    ids, x = torch.randint(1000, (4_000_000 * scale,)), torch.randn(4_000_000 * scale)
    lowest, cotangent = torch.full((1000,), -torch.inf), torch.randn(1000)

    def side(f):
        return with_gradient(f, x, cotangent)

    return Work(
        side(lambda x: segment_reduce(x, ids, "max", 1000)),
        {'`scatter_reduce("amax")`': side(lambda x: lowest.scatter_reduce(0, ids, x, "amax"))},
    )


def rows_in_segments(reduce: str, scale: int) -> Work:
    """Rows of 64, against the same formula on each of torch's two pairs of kernels."""
    count, size = 500_000 * scale, 50_000 * scale
    ids, x = torch.randint(size, (count,)), torch.randn(count, 64)
    index = ids[:, None].expand(count, 64)
    cotangent = torch.randn(count if reduce == "softmax" else size, 64)

    def ours(x):
        if reduce == "softmax":
            return segment_softmax(x, ids, size)
        return segment_reduce(x, ids, reduce, size)

    def plain(add, spread):
        def f(x):
            if reduce == "softmax":
                top = x.new_full((size, 64), -torch.inf).scatter_reduce_(
                    0, index, x.detach(), "amax"
                )
                x = (x - spread(top)).exp_()
            sums = add(x.new_zeros(size, 64), x)
            if reduce == "mean":
                return sums / torch.bincount(ids, minlength=size).clamp(min=1)[:, None]
            return x / spread(sums) if reduce == "softmax" else sums

        return with_gradient(f, x, cotangent)

    baselines = {
        "`index_add`": plain(
            lambda z, x: z.index_add_(0, ids, x), lambda y: y.index_select(0, ids)
        ),
        "`scatter_add`": plain(
            lambda z, x: z.scatter_add_(0, index, x), lambda y: y.gather(0, index)
        ),
    }
    too_large = reduce == "softmax" and scale > 1
    return Work(with_gradient(ours, x, cotangent), {} if too_large else baselines)


@case("Segment sum: 500k rows of 64, 50k segments, forward and backward", target=1)
def rows_sum(scale: int) -> Work:
    return rows_in_segments("sum", scale)


@case("Segment mean of the same", target=1)
def rows_mean(scale: int) -> Work:
    return rows_in_segments("mean", scale)


@case("Segment softmax of the same", target=1)
def rows_softmax(scale: int) -> Work:
    return rows_in_segments("softmax", scale)


def small_cases(name: str, title: str, build, backward: bool = True) -> None:
    """Register `build() -> (ours, bare spellings, x)` forward only, and with a backward pass."""
    passes = {"": "forward only", "_backward": "forward and backward"}
    for suffix in passes if backward else [""]:

        def work(_: int, backward: bool = bool(suffix)) -> Work:
            ours, bare, x = build()

            def side(f):
                if backward:
                    return with_gradient(f, x, cotangent)
                return lambda: f(x)

            cotangent = torch.randn_like(ours(x)) if backward else None
            return Work(side(ours), {label: side(f) for label, f in bare.items()})

        work.__name__ = f"{name}_small{suffix}"
        case(f"Small {title}, {passes[suffix]}", target=1 / 4, scales=(1,))(work)


def _small_bincount():
    ids = torch.randint(16, (512,))
    bare = {"`index_add_`": lambda w: w.new_zeros(16).index_add_(0, ids, w)}
    return lambda w: bincount(ids, w, length=16), bare, torch.randn(512)


def _small_counts(weighted: bool = False):
    weights = torch.randn(512) if weighted else None
    bare = {"`torch.bincount`": lambda ids: torch.bincount(ids, weights)}
    return lambda ids: bincount(ids, weights), bare, torch.randint(16, (512,))


def _small_segments(reduce: str, size: int | None = 16, tracked: bool = False):
    ids = torch.randperm(64) % 16

    def summed(x):
        return x.new_zeros(16, 8).index_add_(0, ids, x)

    def largest(x):
        index = ids[:, None].expand(64, 8)
        return x.new_full((16, 8), -torch.inf).scatter_reduce_(0, index, x, "amax")

    def softmax(x):
        weights = (x - largest(x.detach()).index_select(0, ids)).exp()
        return weights / summed(weights).index_select(0, ids)

    def ours(x):
        if reduce == "softmax":
            return segment_softmax(x, ids, 16)
        return segment_reduce(x, ids, reduce, size)

    bare = {
        "sum": {"`index_add_`": summed},
        "max": {"`scatter_reduce_`": largest},
        "softmax": {"`scatter_reduce_` and `index_add_`": softmax},
    }
    return ours, bare[reduce], torch.randn(64, 8, requires_grad=tracked)


small_cases("bincount", "`bincount`: 512 weights, 16 bins", _small_bincount)
for _reduce in ("sum", "max", "softmax"):
    _title = f"segment {_reduce}: 64 rows of 8, 16 segments"
    small_cases(f"segment_{_reduce}", _title, partial(_small_segments, _reduce))
for _name, _title, _build in (
    ("bincount_counts", "`bincount` without `length`: 512 ids", _small_counts),
    ("bincount_weights", "`bincount` without `length`: 512 weights", partial(_small_counts, True)),
    ("segment_sum_unsized", "sum without `num_segments`", partial(_small_segments, "sum", None)),
    ("segment_max_tracked", "max that requires grad", partial(_small_segments, "max", 16, True)),
):
    small_cases(_name, _title, _build, backward=False)
