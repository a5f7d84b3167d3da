"""dedup and unique."""

import itertools

import torch
from torch import nn
from torch.func import grad, jvp

from benchmarks.harness import Work, case, pretrained
from functx import dedup, unique

PLAIN, BY_HAND = "plain `f`", "`torch.unique` by hand"


def thirty_steps(x: torch.Tensor) -> torch.Tensor:
    y = x
    for _ in range(30):
        y = 0.9 * torch.sin(y) + x
    return y


def repeated(total: int, distinct: int) -> torch.Tensor:
    """`total` floats in random order, of which exactly `distinct` differ."""
    one = torch.tensor(1.0).view(torch.int32)
    gap = max(2**23 // distinct, 1)
    values = (one + torch.arange(distinct, dtype=torch.int32) * gap).view(torch.float32)
    return values[torch.randperm(total) % distinct]


def elementwise(total: int, distinct: int) -> Work:
    x, cotangent = repeated(total, distinct).requires_grad_(), torch.randn(total)

    def step(f):
        y = f(x)
        return y.detach(), torch.autograd.grad(y, x, cotangent)

    def by_hand():
        values, inverse = torch.unique(x.detach(), return_inverse=True)
        table = thirty_steps(values.requires_grad_())
        (derivative,) = torch.autograd.grad(table.sum(), values)
        return table.detach()[inverse], cotangent * derivative[inverse]

    baselines = {PLAIN: lambda: step(thirty_steps), BY_HAND: by_hand}
    return Work(lambda: step(dedup(thirty_steps)), baselines)


@case(
    "`dedup`: 1M values, 101 distinct, 30 steps of `sin`, forward and backward",
    target=10,
    against=PLAIN,
)
def dedup_few(scale: int) -> Work:
    return elementwise(scale * 10**6, 101)


for percent in (0.01, 0.1, 1, 10, 25, 50, 75, 89):

    def share(scale: int, percent: float = percent) -> Work:
        return elementwise(scale * 10**6, round(scale * percent * 10**4))

    share.__name__ = f"dedup_share_{percent}"
    case(f"The same, {percent}% distinct", scales=(1,))(share)


@case("The same, all distinct", target=0.85, against=PLAIN)
def dedup_all_distinct(scale: int) -> Work:
    return elementwise(scale * 10**6, scale * 10**6)


@case(
    "`dedup`: 100k values, 101 distinct, 30 steps of `sin`, a Hessian-vector product", scales=(1,)
)
def dedup_second_order(scale: int) -> Work:
    x, vector = repeated(scale * 10**5, 101), torch.randn(scale * 10**5)

    def product(f):
        return jvp(grad(lambda x: f(x).sum()), (x,), (vector,))[1]

    def by_hand():
        values, inverse = torch.unique(x, return_inverse=True)
        return (
            vector * grad(lambda u: grad(lambda v: thirty_steps(v).sum())(u).sum())(values)[inverse]
        )

    baselines = {PLAIN: lambda: product(thirty_steps), BY_HAND: by_hand}
    return Work(lambda: product(dedup(thirty_steps)), baselines)


def wide_output(features: int, percent: int) -> Work:
    """One layer, so that the work on each number of the output is `features` multiply-adds."""
    layer, total = nn.Linear(features, 2048), 4096
    distinct = total * percent // 100
    x = torch.randn(distinct, features)[torch.randperm(total) % distinct]
    cotangent = torch.randn(total, 2048)

    def step(f):
        y = f(x)
        return y.detach(), torch.autograd.grad(y, list(layer.parameters()), cotangent)

    def by_hand(x):
        rows, inverse = torch.unique(x, return_inverse=True, dim=0)
        return layer(rows).index_select(0, inverse)

    baselines = {PLAIN: lambda: step(layer), BY_HAND: lambda: step(by_hand)}
    return Work(lambda: step(dedup(layer, dim=0)), baselines, profile_baselines=False)


for features, percent in itertools.product((16, 256), (1, 50, 89)):

    def wide(scale: int, features: int = features, percent: int = percent) -> Work:
        return wide_output(features, percent)

    wide.__name__ = f"dedup_wide_{features}_{percent}"
    title = f"`dedup`: `Linear({features}, 2048)` on 4,096 rows, {percent}% distinct, with backward"
    case(title, scales=(1,))(wide)


def minilm(total: int, distinct: int, plain: bool = True) -> Work:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = pretrained(AutoModel, name).eval(), AutoTokenizer.from_pretrained(name)
    sentences = [
        f"Order {number} left the warehouse on Monday, but the customer says that it never arrived."
        for number in range(distinct)
    ]
    picks = torch.randperm(total) % len(sentences)
    batch = tokenizer([sentences[i] for i in picks], padding=True, return_tensors="pt")
    cotangent = torch.randn(len(picks), model.config.hidden_size)

    def pooled(f, batch):
        return f(**batch).last_hidden_state.mean(1)

    def by_hand():
        rows = torch.cat(list(batch.values()), 1)
        rows, inverse = torch.unique(rows, return_inverse=True, dim=0)
        return pooled(model, dict(zip(batch, rows.chunk(len(batch), 1), strict=True)))[inverse]

    def step(y):
        gradients = torch.autograd.grad(y, list(model.parameters()), cotangent, allow_unused=True)
        return y.detach(), torch.cat([g.flatten() for g in gradients if g is not None])

    baselines = {PLAIN: lambda: step(pooled(model, batch))} if plain else {}
    baselines[BY_HAND] = lambda: step(by_hand())
    return Work(lambda: step(pooled(dedup(model, dim=0), batch)), baselines)


@case("`dedup`: MiniLM, 256 sentences, 20 distinct, forward and backward", target=8, against=PLAIN)
def dedup_minilm(scale: int) -> Work:
    return minilm(256 * scale, 20 * scale, plain=scale == 1)


@case("The same, 64 sentences, 48 distinct", scales=(1,))
def dedup_minilm_few_repeats(scale: int) -> Work:
    return minilm(64, 48)


def with_inverse(x: torch.Tensor, dim: int | None = None) -> Work:
    return Work(
        lambda: unique(x, return_inverse=True, dim=dim),
        {"`torch.unique`": lambda: torch.unique(x, return_inverse=True, dim=dim)},
        tolerance=0,
        profile_baselines=dim is None,
    )


@case("`unique` with inverse: 4M floats, 101 distinct", target=12)
def unique_few(scale: int) -> Work:
    return with_inverse(repeated(scale * 4 * 10**6, 101))


@case("The same, 10,000 distinct", target=4)
def unique_many(scale: int) -> Work:
    return with_inverse(repeated(scale * 4 * 10**6, 10_000))


@case("The same, all distinct", target=0.9)
def unique_all_distinct(scale: int) -> Work:
    return with_inverse(repeated(scale * 4 * 10**6, scale * 4 * 10**6))


@case("The same, 4M int64, all distinct", target=0.9)
def unique_all_distinct_integers(scale: int) -> Work:
    return with_inverse(torch.randperm(scale * 4 * 10**6))


@case("`unique` with inverse: 100k rows of 16 integers, 500 distinct", target=20)
def unique_rows(scale: int) -> Work:
    return with_inverse(torch.randint(1000, (500, 16))[torch.randint(500, (scale * 10**5,))], dim=0)


@case("`unique` with inverse: 64×8 floats, 50 distinct", target=1 / 4, scales=(1,))
def unique_small(scale: int) -> Work:
    return with_inverse(torch.randint(50, (64, 8)).float())


@case("The same, by rows, 20 distinct", target=1 / 4, scales=(1,))
def unique_small_rows(scale: int) -> Work:
    return with_inverse(torch.randn(20, 8)[torch.arange(64) % 20], dim=0)


@case("The same values, padded to `size=64`", target=1 / 4, scales=(1,))
def unique_small_padded(scale: int) -> Work:
    x = torch.randint(50, (64, 8)).float()

    def by_hand():
        values, inverse = torch.unique(x, return_inverse=True)
        return nn.functional.pad(values, (0, 64 - len(values))), inverse

    return Work(lambda: unique(x, return_inverse=True, size=64), {BY_HAND: by_hand}, tolerance=0)


@case("The same values, forward and backward", target=1 / 4, scales=(1,))
def unique_small_backward(scale: int) -> Work:
    x = torch.randint(50, (64, 8)).float().requires_grad_()

    def step(values):
        return values.detach(), torch.autograd.grad(values.square().sum(), x)

    def by_hand():
        _, inverse, counts = torch.unique(x.detach(), return_inverse=True, return_counts=True)
        return x.new_zeros(len(counts)).index_add(0, inverse.flatten(), x.flatten()) / counts

    return Work(lambda: step(unique(x)), {BY_HAND: lambda: step(by_hand())})


def compiled_against_eager(f, x: torch.Tensor, fullgraph: bool) -> Work:
    compiled = torch.compile(f, fullgraph=fullgraph)
    return Work(lambda: compiled(x), {"the same call, eager": lambda: f(x)})


@case("Compiled `unique`: 1M floats, 101 distinct, `size=128`", target=1 / 1.25, scales=(1,))
def unique_compiled(scale: int) -> Work:
    def f(x):
        return unique(x, return_inverse=True, size=128)

    return compiled_against_eager(f, repeated(10**6, 101), fullgraph=True)


@case("Compiled `dedup`: the same values, 30 steps of `sin`", target=1 / 1.25, scales=(1,))
def dedup_compiled(scale: int) -> Work:
    return compiled_against_eager(dedup(thirty_steps), repeated(10**6, 101), fullgraph=False)
