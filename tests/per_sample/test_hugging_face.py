"""Tiny random models of many Hugging Face families, against a loop of `.backward()`."""

import warnings
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from functx import clipped_grad, params_of, per_sample_linearize, ravel_pytree
from tests.paths import slow_paths
from tests.per_sample.zoo import factored_in

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("as_if_large")

B, T, WORDS = 3, 4, 40
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
TWO_STACKS = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1}
TWO_STACKS |= {"decoder_attention_heads": 2, "decoder_start_token_id": 1}
EXPERTS = GROUPED | {"num_local_experts": 4}
SOUND = {"conv_dim": [8, 8], "conv_kernel": [4, 3], "conv_stride": [2, 2], "mask_time_prob": 0.0}
SOUND |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
IMAGES = {"image_size": 8, "patch_size": 4}


class Family(NamedTuple):
    kind: str
    head: str
    options: dict = {}  # noqa: RUF012
    route: str = "vmap"  # or "loop", which is chosen for its cost, or "refused", which warns


LM, CLASSIFIER, TRANSLATOR = "CausalLM", "SequenceClassification", "Seq2SeqLM"
FAMILIES = {
    "albert": Family("albert", CLASSIFIER, {"embedding_size": 16, "num_hidden_layers": 2}),
    "bart": Family("bart", TRANSLATOR, TWO_STACKS),
    "bert": Family("bert", CLASSIFIER),
    "bloom": Family("bloom", LM),
    "convnext": Family(
        "convnext", "ImageClassification", {"hidden_sizes": [16], "depths": [1], "num_stages": 1}
    ),
    "deberta-v2": Family("deberta-v2", CLASSIFIER, {"pooler_hidden_size": 32}),
    "distilbert": Family("distilbert", CLASSIFIER, {"hidden_dim": 32}),
    "electra": Family("electra", "MaskedLM", {"embedding_size": 16}),
    "gemma2": Family("gemma2", LM, GROUPED),
    "gpt2": Family("gpt2", LM),
    "gpt_neox": Family("gpt_neox", LM),
    "llama": Family("llama", LM, GROUPED),
    "mamba": Family("mamba", LM, {"intermediate_size": 64, "state_size": 4}),
    "mistral": Family("mistral", LM, GROUPED | {"sliding_window": 2}),
    "mixtral": Family("mixtral", LM, EXPERTS),
    "mixtral, eager": Family("mixtral", LM, EXPERTS | {"experts_implementation": "eager"}, "loop"),
    "opt": Family("opt", LM, {"ffn_dim": 32}),
    "phi": Family("phi", LM),
    "qwen3": Family("qwen3", LM, GROUPED),
    "roberta": Family("roberta", "TokenClassification"),
    "t5": Family(
        "t5",
        TRANSLATOR,
        {"d_ff": 32, "d_kv": 16, "num_decoder_layers": 1, "decoder_start_token_id": 1},
    ),
    "vit": Family("vit", "ImageClassification", IMAGES),
    "wav2vec2": Family("wav2vec2", "AudioClassification", SOUND),
}


def build(name, dropout=0.0):
    kind, head, options, _ = FAMILIES[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    for key, value in vars(config).items():
        if ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            setattr(config, key, dropout)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # transformers' own, of what torch has deprecated
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    mask = (torch.arange(T) < torch.tensor([2, T, 3])[:, None]).long()
    ids, labels = torch.randint(3, WORDS, (B, T)) * mask, torch.tensor([0, 1, 1])
    if head == "ImageClassification":
        return model, {"pixel_values": torch.randn(B, 3, 8, 8), "labels": labels}
    if head == "AudioClassification":
        sound = {"input_values": torch.randn(B, 8 * T), "labels": labels}
        return model, sound | {"attention_mask": mask.repeat_interleave(8, 1)}
    if head != CLASSIFIER:
        labels = torch.where(mask == 1, ids % 2 if head == "TokenClassification" else ids, -100)
    return model, {"input_ids": ids, "attention_mask": mask, "labels": labels}


def looped(model, batch, context=nullcontext, seed=None):
    """The gradient and the loss of each sample, by `.backward()`."""
    rows, losses = [], []
    for row in range(B):
        if seed is not None:
            torch.manual_seed(seed)
        with context():
            loss = model(**{name: x[row : row + 1] for name, x in batch.items()}).loss
        loss.backward()
        own = [p for p in model.parameters() if p.requires_grad]
        rows.append(torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in own]))
        losses.append(loss)
        model.zero_grad()
    return torch.stack(rows).detach(), torch.stack(losses).detach()


def check(model, batch, route, context=nullcontext, tolerance=1e-4, seed=None, **options):
    J, losses = looped(model, batch, context, seed)
    limit = float(J.norm(dim=1).median())
    expected = (
        pytest.warns(UserWarning, match="one at a time") if route == "refused" else nullcontext()
    )
    if seed is not None:
        torch.manual_seed(seed)
    with slow_paths() as messages, expected, context():
        got = clipped_grad(model, limit, **options)(params_of(model), **batch)
    assert any("one at a time" in message for message in messages) == (route != "vmap")
    assert_close((got.losses, got.norms), (losses, J.norm(dim=1)), rtol=tolerance, atol=0)
    wanted = J.renorm(2, 0, limit).sum(0)
    assert (ravel_pytree(got.grads)[0] - wanted).norm() <= tolerance * limit
    return [message for message in messages if "does not factor" in message]


@pytest.mark.filterwarnings("ignore:There is a performance drop.*scatter_")  # one_hot, off the CPU
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, training):
    model, batch = build(name)
    options = {"randomness": "different"} if training else {}  # Some draw for a rate of zero.
    unfactored = check(model.train(training), batch, FAMILIES[name].route, **options)
    if FAMILIES[name].route == "vmap":
        # These add a table of positions, exponentiate a matrix, and normalise a weight.
        assert len(unfactored) == (name in ("vit", "mamba", "wav2vec2")), unfactored


@pytest.mark.parametrize("name", ["bert", "gpt2", "bloom"])
def test_one_draw_of_dropout_for_all(name):
    model, batch = build(name, dropout=0.3)
    model.set_attn_implementation("eager")
    check(model.train(), batch, FAMILIES[name].route, seed=1, randomness="same")


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "bloom"])
def test_lora(name):
    peft = pytest.importorskip("peft")
    model, batch = build(name)
    config = peft.LoraConfig(r=8, init_lora_weights=False, fan_in_fan_out=name == "gpt2")
    model = peft.get_peft_model(model, config).eval()
    assert not check(model, batch, FAMILIES[name].route)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "convnext", "bloom"])
def test_autocast(name):
    model, batch = build(name)
    autocast = lambda: torch.autocast("cpu")  # noqa: E731
    assert not check(model.eval(), batch, FAMILIES[name].route, autocast, tolerance=0.03)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_checkpointing(name, reentrant):
    model, batch = build(name, dropout=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model.train(), batch, "refused", seed=1, randomness="same")


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_padding_does_not_split_the_batch(name):
    (model, batch), runs = build(name), []
    clipped_grad(model.eval(), 1.0)(params_of(model), **batch)  # The first call probes the model.
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    clipped_grad(model.eval(), 1.0)(params_of(model), **batch)
    assert len(runs) == 1


def test_fused_attention_gives_way_when_the_result_is_differentiated():
    model, batch = build("llama")
    batch = {name: x.repeat(1, 24) for name, x in batch.items()}  # long enough for the kernel
    check(model.eval(), batch, "vmap")
    params, embedding = params_of(model), model.get_input_embeddings().weight
    del params["model.embed_tokens.weight"]
    clipped_grad(model, 1.0)(params, **batch).norms.sum().backward()
    assert embedding.grad.any()


def test_factors_survive_autocast():
    model, batch = build("bert")
    with torch.autocast("cpu"):
        J = per_sample_linearize(model.eval(), {"loss": None})(params_of(model), **batch)[1]
    matrices = {name for name, p in params_of(model).items() if p.ndim == 2 and len(p) > 2}
    assert factored_in(J) >= matrices
