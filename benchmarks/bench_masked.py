"""Masked Jacobians."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jacfwd, jacrev, vmap

from benchmarks.harness import Work, case, pretrained
from functx import masked_jacfwd, masked_jacrev

PLAIN = "`vmap(jacrev(...[..., mask]))`"
BY_HAND = "the head pruned by hand"


def decoder() -> nn.Module:
    return nn.Sequential(
        nn.Linear(200, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 3004)
    )


@case("Job 5: 170 of a decoder's 3,004 rows, 300 samples", target=20, against=PLAIN)
def masked_rows(scale: int) -> Work:
    f, z = decoder(), torch.randn(300 * scale, 200)
    mask = torch.randperm(3004) < 170
    plain = vmap(jacrev(lambda z: f(z)[..., mask]))
    body, head = f[:-1], f[-1]
    by_hand = vmap(jacrev(lambda z: F.linear(body(z), head.weight[mask], head.bias[mask])))
    baselines = {PLAIN: lambda: plain(z)} if scale == 1 else {}
    baselines[BY_HAND] = lambda: by_hand(z)
    return Work(lambda: vmap(masked_jacrev(f, mask))(z), baselines)


@case("The same decoder, 170 rows of its own for each of 100 samples")
def masked_own_rows(scale: int) -> Work:
    f, z = decoder(), torch.randn(100 * scale, 200)
    rows = torch.randint(3004, (len(z), 170))
    ours = vmap(lambda z, rows: masked_jacrev(f, rows)(z))
    plain = vmap(jacrev(lambda z, rows: f(z)[..., rows]))
    body, head = f[:-1], f[-1]
    by_hand = vmap(jacrev(lambda z, rows: F.linear(body(z), head.weight[rows], head.bias[rows])))
    baselines = {PLAIN: lambda: plain(z, rows)} if scale == 1 else {}
    return Work(lambda: ours(z, rows), {**baselines, BY_HAND: lambda: by_hand(z, rows)})


@case("The same decoder, 10 of its 200 columns, 100 samples")
def masked_columns(scale: int) -> Work:
    f, z = decoder(), torch.randn(100 * scale, 200)
    columns = torch.randperm(200)[:10]
    baselines = {"`vmap(jacfwd(f))`, then indexed": lambda: vmap(jacfwd(f))(z)[..., columns]}
    baselines = baselines if scale == 1 else {}
    by_hand = vmap(jacfwd(lambda part, z: f(z.scatter(0, columns, part))))
    baselines["`jacfwd` of those inputs alone"] = lambda: by_hand(z[:, columns], z)
    return Work(lambda: vmap(masked_jacfwd(f, input_mask=columns))(z), baselines)


@case(
    "distilgpt2: 4 prompts of 8 tokens, 8 logits of its own for each",
    target=0.75,
    against=BY_HAND,
)
def masked_logits(scale: int) -> Work:
    from transformers import AutoModelForCausalLM

    model = pretrained(AutoModelForCausalLM, "distilbert/distilgpt2", attn_implementation="eager")
    model.eval().requires_grad_(False)
    vocabulary = model.config.vocab_size
    embedded = model.get_input_embeddings()(torch.randint(vocabulary, (4 * scale, 8)))
    tokens = torch.randint(vocabulary, (4 * scale, 8))

    def logits(x):
        return model(inputs_embeds=x[None], use_cache=False).logits[0, -1]

    def by_hand(x, tokens):
        hidden = model.transformer(inputs_embeds=x[None], use_cache=False).last_hidden_state
        return F.linear(hidden[0, -1], model.lm_head.weight[tokens])

    ours = vmap(lambda x, tokens: masked_jacrev(logits, tokens)(x))
    baselines = {BY_HAND: lambda: vmap(jacrev(by_hand))(embedded, tokens)}
    if scale == 1:
        plain = vmap(jacrev(lambda x, tokens: logits(x)[..., tokens]))
        baselines[PLAIN] = lambda: plain(embedded, tokens)
    return Work(lambda: ours(embedded, tokens), baselines)


@case("A small call: 2 of the 4 rows of an MLP 8-16-4, 64 samples", target=1 / 1.5, scales=(1,))
def masked_small(scale: int) -> Work:
    f, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(64 * scale, 8)
    rows = torch.tensor([0, 2])
    ours, plain = vmap(masked_jacrev(f, rows)), vmap(jacrev(lambda x: f(x)[..., rows]))
    return Work(lambda: ours(x), {PLAIN: lambda: plain(x)})
