"""dedup and unique."""

import torch

from benchmarks.harness import Work, case
from functx import dedup, unique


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

    return Work(lambda: step(dedup(thirty_steps)), {"plain `f`": lambda: step(thirty_steps)})


@case("`dedup`: 1M values, 101 distinct, 30 steps of `sin`, forward and backward", target=10)
def dedup_few(scale: int) -> Work:
    return elementwise(scale * 10**6, 101)


for percent in (0.01, 0.1, 1, 10, 25, 50, 75, 89):

    def share(scale: int, percent: float = percent) -> Work:
        return elementwise(scale * 10**6, round(scale * percent * 10**4))

    share.__name__ = f"dedup_share_{percent}"
    case(f"The same, {percent}% distinct", scales=(1,))(share)


@case("The same, all distinct", target=0.85)
def dedup_all_distinct(scale: int) -> Work:
    return elementwise(scale * 10**6, scale * 10**6)


@case("`dedup`: MiniLM, 256 sentences, 20 distinct, forward and backward", target=8)
def dedup_minilm(scale: int) -> Work:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    sentences = [
        f"Order {number} left the warehouse on Monday, but the customer says that it never arrived."
        for number in range(20 * scale)
    ]
    picks = torch.randperm(256 * scale) % len(sentences)
    batch = tokenizer([sentences[i] for i in picks], padding=True, return_tensors="pt")
    cotangent = torch.randn(len(picks), model.config.hidden_size)

    def step(f):
        y = f(**batch).last_hidden_state.mean(1)
        gradients = torch.autograd.grad(y, list(model.parameters()), cotangent, allow_unused=True)
        return y.detach(), torch.cat([g.flatten() for g in gradients if g is not None])

    baselines = {"the plain model": lambda: step(model)} if scale == 1 else {}
    return Work(lambda: step(dedup(model, dim=0)), baselines)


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
