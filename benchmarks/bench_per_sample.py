"""Per-sample Jacobians, norms, kernels and clipping.

A scale multiplies the number of parameters, unless a case says otherwise.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Work, case, pretrained
from functx import (
    clipped_grad,
    ntk,
    params_of,
    per_sample_jacrev,
    per_sample_linearize,
    per_sample_norms,
)

MLP = "MLP 64-256-256-256-1, 256 samples"
CNN = "CNN of four 3×3 layers on 16×16 images, 128 samples"
TRANSFORMER = "Transformer of 2 layers, width 64, 16 tokens, 128 samples"
SMALL = "MLP 8-16-4, 64 samples"
WIDE = "MLP 784-1024-1024-10, 256 samples"
MINILM = "MiniLM, 16×64 padded tokens"
GPT2 = "distilgpt2, 8×48 padded tokens"
STEP = "an ordinary forward and backward pass"
KERNEL, NORMS = "that `J`, then `J @ J.T`", "the norm of that `J`"
FACTORS = "factors derived by hand for this MLP"

Batch = dict[str, torch.Tensor]


def mlp(scale: int) -> tuple[nn.Module, torch.Tensor]:
    width = 256 if scale == 1 else round(266 * scale**0.5)  # The first layer grows more slowly.
    layers = [nn.Linear(64, width), nn.Tanh()]
    layers += [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 1)), torch.randn(256, 64)


def cnn(scale: int) -> tuple[nn.Module, torch.Tensor]:
    width = round(16 * scale**0.5)
    layers: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU()]
    for a, b in [(1, 2), (2, 4), (4, 4)]:
        layers += [nn.Conv2d(a * width, b * width, 3, stride=2, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * width, 1))
    return model, torch.randn(128, 3, 16, 16)


def transformer(scale: int) -> tuple[nn.Module, torch.Tensor]:
    width, words = 4 * round(16 * scale**0.5), round(1000 * scale**0.5)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    model = nn.Sequential(
        nn.Embedding(words, width), encoder, nn.Flatten(), nn.Linear(16 * width, 1)
    )
    return model, torch.randint(words, (128, 16))


def by_hand(model: nn.Module, params: dict, x: torch.Tensor) -> torch.Tensor:
    """`J` as `[B, 1, P]`."""

    def f(params, sample):
        return functional_call(model, params, sample[None])[0]

    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel would take vmap's slow fallback.
        tree = vmap(jacrev(f), (None, 0))(params, x)
    return torch.cat([leaf.flatten(2) for leaf in tree.values()], -1)


def work(model, x, transform, label, finish) -> Work:
    params = params_of(model)
    count = sum(p.numel() for p in params.values())
    return Work(
        lambda: transform(params, x),
        {label: lambda: finish(by_hand(model, params, x))},
        note=f"{count:,} parameters, `J` is {4e-6 * count * len(x):,.0f} MB",
    )


def kernel_work(model: nn.Module, x: torch.Tensor) -> Work:
    def gram(J):
        return (J[:, 0] @ J[:, 0].T)[:, None, :, None]

    return work(model, x, ntk(model), KERNEL, gram)


def norms_work(model: nn.Module, x: torch.Tensor) -> Work:
    return work(model, x, per_sample_norms(model), NORMS, lambda J: J.norm(dim=-1))


@case(f"`per_sample_jacrev(flat=True)`: {MLP}", target=1.5)
def per_sample_flat(scale: int) -> Work:
    model, x = mlp(scale)
    flat = per_sample_jacrev(model, flat=True)
    return work(model, x, flat, "`vmap(jacrev)` then `cat`", lambda J: J)


def factors_by_hand(model: nn.Sequential, x: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Each linear layer's input and the cotangent of its output, for an MLP with one output."""
    inputs, outputs = [], []
    for layer in model:
        before, x = x, layer(x)
        if isinstance(layer, nn.Linear):
            inputs.append(before.detach())
            outputs.append(x)
    return list(zip(inputs, torch.autograd.grad(x.sum(), outputs), strict=True))


@case(f"`ntk`: {MLP}", target=30, against=KERNEL)
def per_sample_ntk_mlp(scale: int) -> Work:
    def by_factors():
        terms = [(a @ a.T + 1) * (g @ g.T) for a, g in factors_by_hand(model, x)]
        return sum(terms)[:, None, :, None]

    model, x = mlp(scale)
    job = kernel_work(model, x)
    job.baselines[FACTORS] = by_factors
    return job


@case(f"`per_sample_norms`: {MLP}", target=10, against=NORMS)
def per_sample_norms_mlp(scale: int) -> Work:
    def by_factors():
        pairs = factors_by_hand(model, x)
        return sum((a.square().sum(1) + 1) * g.square().sum(1) for a, g in pairs).sqrt()[:, None]

    model, x = mlp(scale)
    job = norms_work(model, x)
    job.baselines[FACTORS] = by_factors
    return job


@case(f"`ntk`: {CNN}", target=1)
def per_sample_ntk_cnn(scale: int) -> Work:
    return kernel_work(*cnn(scale))


@case(f"`per_sample_norms`: {CNN}", target=1)
def per_sample_norms_cnn(scale: int) -> Work:
    return norms_work(*cnn(scale))


@case(f"`ntk`: {TRANSFORMER}", target=1)
def per_sample_ntk_transformer(scale: int) -> Work:
    return kernel_work(*transformer(scale))


@case(f"`per_sample_norms`: {TRANSFORMER}", target=1)
def per_sample_norms_transformer(scale: int) -> Work:
    return norms_work(*transformer(scale))


def small_work(transform: Callable, finish: Callable, **options: Any) -> Work:
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    params, x, ours = params_of(model), torch.randn(64, 8), transform(model, **options)

    def plain():
        tree = vmap(jacrev(lambda p, x: functional_call(model, p, x)), (None, 0))(params, x)
        return finish(tree)

    return Work(lambda: ours(params, x), {"`vmap(jacrev)`, and the rest by hand": plain})


def joined(tree: dict[str, torch.Tensor], lead: int = 2) -> torch.Tensor:
    return torch.cat([leaf.flatten(lead) for leaf in tree.values()], -1)


@case(f"`per_sample_jacrev`: {SMALL}", target=1 / 1.5, scales=(1,))
def per_sample_small_jacobian(_: int) -> Work:
    return small_work(per_sample_jacrev, lambda tree: tree)


@case(f"`per_sample_norms`: {SMALL}", target=1 / 1.5, scales=(1,))
def per_sample_small_norms(_: int) -> Work:
    return small_work(per_sample_norms, lambda tree: joined(tree).norm(dim=-1))


@case(f"`ntk`: {SMALL}", target=1 / 1.5, scales=(1,))
def per_sample_small_ntk(_: int) -> Work:
    return small_work(ntk, lambda tree: torch.tensordot(J := joined(tree), J, ([2], [2])))


@case(f"`per_sample_linearize`, then `.to_dense()`: {SMALL}", target=1 / 1.5, scales=(1,))
def per_sample_small_linearize(_: int) -> Work:
    def dense(model):
        linearize = per_sample_linearize(model)
        return lambda params, x: linearize(params, x)[1].to_dense()

    return small_work(dense, joined)


@case(f"`clipped_grad`: {SMALL}", target=1 / 1.5, scales=(1,))
def per_sample_small_clipped(_: int) -> Work:
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    params, x = params_of(model), torch.randn(64, 8)

    def loss(params, x):
        return functional_call(model, params, x).square().sum()

    def plain():
        tree, losses = vmap(grad_and_value(loss), (None, 0))(params, x)
        norms = joined(tree, 1).norm(dim=-1)
        weights = 1 / norms.clamp(min=1)
        return {k: torch.tensordot(weights, g, 1) for k, g in tree.items()}, losses, norms

    ours = clipped_grad(loss, 1.0)
    return Work(lambda: ours(params, x), {"`vmap(grad)`, and the rest by hand": plain})


class Classifier(nn.Module):
    """An MLP that returns its loss, as a Hugging Face model does."""

    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(1024, 10))

    def forward(self, x: torch.Tensor, labels: torch.Tensor, reduction: str = "mean") -> Batch:
        return {"loss": F.cross_entropy(self.layers(x), labels, reduction=reduction)}


def wide_mlp(samples: int = 256) -> tuple[nn.Module, Batch]:
    return Classifier(), {"x": torch.randn(samples, 784), "labels": torch.randint(10, (samples,))}


def padded_text(samples: int, tokens: int, words: int) -> Batch:
    """As a tokenizer pads: the longest sample fills its row. The labels are a language model's."""
    lengths = torch.randint(tokens // 2, tokens, (samples, 1))
    lengths[0] = tokens
    mask = torch.arange(tokens) < lengths
    ids = torch.randint(1, words, (samples, tokens)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def minilm(lora: bool = False, samples: int = 16) -> tuple[nn.Module, Batch]:
    from transformers import AutoModelForSequenceClassification

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = pretrained(AutoModelForSequenceClassification, name)
    batch = padded_text(samples, 64, 30000) | {"labels": torch.randint(2, (samples,))}
    return with_lora(model, task_type="SEQ_CLS") if lora else model, batch


def distilgpt2(lora: bool = False) -> tuple[nn.Module, Batch]:
    from transformers import AutoModelForCausalLM

    model = pretrained(AutoModelForCausalLM, "distilbert/distilgpt2", use_cache=False)
    return with_lora(model, fan_in_fan_out=True) if lora else model, padded_text(8, 48, 50000)


def with_lora(model: nn.Module, **options: Any) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, init_lora_weights=False, **options)).eval()


def clipping_work(model: nn.Module, batch: Batch) -> Work:
    params, clipped = params_of(model), clipped_grad(model, 1.0)

    def step():
        model(**batch)["loss"].backward()
        model.zero_grad()

    note = f"{sum(p.numel() for p in params.values()):,} trainable parameters"
    return Work(lambda: clipped(params, **batch), {STEP: step}, tolerance=None, note=note)


@case(f"`clipped_grad`: {WIDE}", target=1 / 1.4, memory_target=2, scales=(1,))
def per_sample_clip_mlp(_: int) -> Work:
    return clipping_work(*wide_mlp())


@case(f"`clipped_grad`: {MINILM}", target=1 / 1.4, memory_target=2, scales=(1,))
def per_sample_clip_minilm(_: int) -> Work:
    return clipping_work(*minilm())


@case(f"`clipped_grad`: {GPT2}", target=1 / 1.4, memory_target=2, scales=(1,))
def per_sample_clip_gpt2(_: int) -> Work:
    return clipping_work(*distilgpt2())


@case(f"`clipped_grad` with LoRA of rank 8: {MINILM}", target=1 / 1.2, scales=(1,))
def per_sample_clip_lora_minilm(_: int) -> Work:
    return clipping_work(*minilm(lora=True))


@case(f"`clipped_grad` with LoRA of rank 8: {GPT2}", target=1 / 1.2, scales=(1,))
def per_sample_clip_lora_gpt2(_: int) -> Work:
    return clipping_work(*distilgpt2(lora=True))


@case(
    "`clipped_grad` with `chunk_size=256`: that MLP on 5,120 samples",
    memory_target=1.1,
    scales=(1,),
)
def per_sample_clip_chunks(_: int) -> Work:
    model, batch = wide_mlp(5120)
    params, clipped = params_of(model), clipped_grad(model, 1.0, chunk_size=256)
    first = {name: x[:512] for name, x in batch.items()}
    baselines = {"the same on 512 samples": lambda: clipped(params, **first)}
    return Work(lambda: clipped(params, **batch), baselines, tolerance=None)


def language_model(family: str, **options: Any) -> tuple[nn.Module, Batch]:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = AutoConfig.for_model(
        family, vocab_size=2000, use_cache=False, **sizes, **heads, **options
    )
    return AutoModelForCausalLM.from_config(config).eval(), padded_text(16, 32, 2000)


@case(
    "`per_sample_norms` under bfloat16 autocast: Llama of 2 layers, width 256, 16×32 padded tokens",
    memory_target=1.5,
    scales=(1,),
)
def per_sample_autocast(_: int) -> Work:
    model, batch = language_model("llama")
    params, norms = params_of(model), per_sample_norms(model, {"loss": None})

    def narrow():
        with torch.autocast(batch["labels"].device.type, torch.bfloat16):
            return norms(params, **batch)

    return Work(narrow, {"the same in float32": lambda: norms(params, **batch)}, tolerance=0.02)


@case(
    "`per_sample_norms`: Mixtral of 2 layers, width 256, 8 experts, 16×32 padded tokens",
    target=1 / 1.2,
    memory_target=2,
    scales=(1,),
)
def per_sample_mixtral(_: int) -> Work:
    model, batch = language_model("mixtral", num_local_experts=8)
    params, norms = params_of(model), per_sample_norms(model, {"loss": None})

    def norm(row: int) -> torch.Tensor:
        model(**{name: x[row : row + 1] for name, x in batch.items()}).loss.backward()
        result = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        model.zero_grad()
        return result

    loop = {"a loop of `.backward()`": lambda: torch.stack([norm(row) for row in range(16)])}
    return Work(lambda: norms(params, **batch), loop, tolerance=1e-3)
