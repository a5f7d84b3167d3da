"""Tiny language models against what a user writes first, where fixed costs rule."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Work, case
from functx import clipped_grad, params_of, transformable

LOOP = "a loop of `autograd.grad`"
SIZE = "2 layers of width 64, 8×16 tokens"
HEADS = {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}


def tiny(family: str, **options: Any) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **options)).eval()


def against_the_loop(model: nn.Module, reads_a_float: bool = False) -> Work:
    ids, params = torch.randint(500, (8, 16)), params_of(model)
    weights = [model.get_parameter(name) for name in params]

    def loop() -> list[Tensor]:
        sums = [torch.zeros_like(w) for w in weights]
        for row in ids[:, None]:
            loss = model(input_ids=row, labels=row).loss
            slopes = torch.autograd.grad(loss / loss.item() if reads_a_float else loss, weights)
            scale = 1 / nn.utils.get_total_norm(slopes).clamp(min=1)
            for total, slope in zip(sums, slopes, strict=True):
                total.add_(slope, alpha=float(scale))
        return sums

    def normalized(params: dict, row: Tensor) -> Tensor:
        loss = functional_call(model, params, row[None], {"labels": row[None]}).loss
        return loss / loss.item()

    if reads_a_float:
        clipped = clipped_grad(normalized, 1.0)
        return Work(lambda: [*clipped(params, ids).grads.values()], {LOOP: loop})
    clipped = clipped_grad(model, 1.0)
    return Work(lambda: [*clipped(params, input_ids=ids, labels=ids).grads.values()], {LOOP: loop})


@case(f"`clipped_grad`: Mixtral of {SIZE}", target=0.9, scales=(1,))
def tiny_mixtral(_: int) -> Work:
    return against_the_loop(tiny("mixtral", **HEADS))


@case(f"`clipped_grad`: Qwen2-MoE of {SIZE}", target=0.9, scales=(1,))
def tiny_qwen2_moe(_: int) -> Work:
    experts = {"num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    return against_the_loop(tiny("qwen2_moe", **HEADS, **experts))


@case(f"`clipped_grad`: Mamba with its cache, of {SIZE}", target=1.5, scales=(1,))
def tiny_mamba(_: int) -> Work:
    return against_the_loop(tiny("mamba", use_cache=True))


@case(f"`clipped_grad`: LoRA after `enable_input_require_grads`, {SIZE}", target=1.5, scales=(1,))
def tiny_input_requires_grad(_: int) -> Work:
    from peft import LoraConfig, get_peft_model

    model = tiny("llama", **HEADS)
    model.enable_input_require_grads()
    return against_the_loop(get_peft_model(model, LoraConfig(r=8, init_lora_weights=False)).eval())


@case(f"`clipped_grad` of a loss that calls `.item()`: Llama of {SIZE}", target=0.9, scales=(1,))
def tiny_one_at_a_time(_: int) -> Work:
    return against_the_loop(tiny("llama", **HEADS), reads_a_float=True)


def second_order(model: nn.Module) -> Work:
    ids, params = torch.randint(500, (8, 16)), params_of(model)
    weights = [model.get_parameter(name) for name in params]

    def loss(params: dict) -> Tensor:
        return functional_call(model, params, ids, {"labels": ids}).loss

    def penalty(params: dict) -> Tensor:
        return sum(g.square().sum() for g in grad(transformable(loss))(params).values())

    def by_autograd() -> list[Tensor]:
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(input_ids=ids, labels=ids).loss
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        return list(torch.autograd.grad(sum(g.square().sum() for g in slopes), weights))

    rival = "`create_graph=True` with math attention"
    return Work(lambda: [*grad(penalty)(params).values()], {rival: by_autograd})


@case(f"`grad(grad(...))` through `transformable`: Llama of {SIZE}", target=0.8, scales=(1,))
def tiny_second_order_llama(_: int) -> Work:
    return second_order(tiny("llama", **HEADS))


@case("The same: GPT-2", target=0.8, scales=(1,))
def tiny_second_order_gpt2(_: int) -> Work:
    return second_order(tiny("gpt2", num_attention_heads=4, max_position_embeddings=16))
