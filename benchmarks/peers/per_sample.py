"""Per-sample gradients, norms, kernels and clipping, against Opacus, BackPACK and torchjd.

Each peer hooks the model that it is given, so each gets a copy.
"""

import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.bench_per_sample import (
    CNN,
    GPT2,
    MINILM,
    MLP,
    TRANSFORMER,
    WIDE,
    Batch,
    cnn,
    distilgpt2,
    minilm,
    mlp,
    wide_mlp,
)
from benchmarks.peers.contest import COMPILED, FUNCTX, Entries, Entry, compiled, contest
from functx import clipped_grad, ntk, params_of, per_sample_jacrev, per_sample_norms

# Opacus and BackPACK set this off on any model whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")
# BackPACK only warns of a layer that it leaves out.
warnings.filterwarnings("error", "Extension saving to .* does not have an extension")

GHOST = {"ghost": "ghost clipping"}
OPACUS_MODES = GHOST | {"hooks": "hooks", "ew": "expanded weights"}


class Block(nn.Module):
    """A Transformer layer made of `nn.Linear`, since not every peer takes torch's own.

    Opacus 1.6 swaps that attention for one that computes something else with `batch_first` and
    several heads, and torchjd runs it through vmap's slow fallback.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.out(attended))
        return self.second_norm(x + self.down(self.up(x).relu()))


def transformer() -> tuple[nn.Module, Tensor]:
    layers = [nn.Embedding(1000, 64), Block(64, 4), Block(64, 4), nn.Flatten(), nn.Linear(1024, 1)]
    return nn.Sequential(*layers), torch.randint(1000, (128, 16))


def ours(transform: Callable, model: nn.Module, x: Tensor, answer: Callable) -> Entries:
    params = params_of(model)

    def enter(f):
        return Entry(lambda: f(params, x), answer)

    entries = {FUNCTX: lambda: enter(transform(model))}
    if isinstance(model[0], nn.Linear):  # Compiling the other models too would take minutes.
        entries[COMPILED] = lambda: compiled(transform(model), enter)
    return entries


def after_opacus(model: nn.Module, x: Tensor, mode: str, read: Callable) -> Entry:
    from opacus.grad_sample.utils import prepare_module

    wrapped = prepare_module(deepcopy(model), mode, loss_reduction="sum")

    def run():
        wrapped.zero_grad(set_to_none=True)
        wrapped(x).sum().backward()
        return read(wrapped)

    return Entry(run)


def after_backpack(model: nn.Module, x: Tensor, extension: str, read: Callable) -> Entry:
    from backpack import backpack, extend, extensions

    extended = extend(deepcopy(model))

    def run():
        extended.zero_grad(set_to_none=True)
        total = extended(x).sum()
        with backpack(getattr(extensions, extension)()):
            total.backward()
        return read(extended)

    return Entry(run)


def gradients(model: nn.Module, x: Tensor) -> Entries:
    def with_opacus(mode):
        return lambda: after_opacus(
            model, x, mode, lambda m: [p.grad_sample for p in m.parameters()]
        )

    return ours(per_sample_jacrev, model, x, lambda tree: [J[:, 0] for J in tree.values()]) | {
        "Opacus, hooks": with_opacus("hooks"),
        "Opacus, expanded weights": with_opacus("ew"),
        "BackPACK": lambda: after_backpack(
            model, x, "BatchGrad", lambda m: [p.grad_batch for p in m.parameters()]
        ),
    }


def norms(model: nn.Module, x: Tensor) -> Entries:
    return ours(per_sample_norms, model, x, lambda norms: norms[:, 0]) | {
        "Opacus, ghost clipping": lambda: after_opacus(
            model, x, "ghost", lambda m: m.get_norm_sample()
        ),
        "BackPACK": lambda: after_backpack(
            model, x, "BatchL2Grad", lambda m: sum(p.batch_l2 for p in m.parameters()).sqrt()
        ),
    }


def kernel(model: nn.Module, x: Tensor) -> Entries:
    def with_torchjd():
        from torchjd.autogram import Engine

        hooked = deepcopy(model)
        engine = Engine(hooked, batch_dim=0)
        return Entry(lambda: engine.compute_gramian(hooked(x)[:, 0]))

    return ours(ntk, model, x, lambda K: K[:, 0, :, 0]) | {"torchjd, autogram": with_torchjd}


def clipping(model: nn.Module, batch: Batch, losses: Callable, modes: dict[str, str]) -> Entries:
    """The sum of the clipped gradients. `losses(model, batch)` gives Opacus each sample's loss."""
    params, clipped = params_of(model), clipped_grad(model, 1.0)

    def with_opacus(mode: str) -> Entry:
        from opacus.grad_sample.utils import prepare_module
        from opacus.optimizers import get_optimizer_class
        from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

        own = deepcopy(model).train()  # Opacus does nothing in eval mode.
        for layer in own.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        options = {"max_grad_norm": 1.0} if mode == "ghost" else {}
        wrapped = prepare_module(own, mode, loss_reduction="sum", **options)
        trainable = [p for p in own.parameters() if p.requires_grad]
        optimizer = get_optimizer_class("flat", False, mode)(
            torch.optim.SGD(trainable),
            noise_multiplier=0.0,
            max_grad_norm=1.0,
            expected_batch_size=None,
            loss_reduction="sum",
        )

        def run() -> list[Tensor]:
            optimizer.zero_grad(set_to_none=True)
            if mode == "ghost":
                DPTensorFastGradientClipping(
                    wrapped, optimizer, losses(wrapped, batch), "sum"
                ).backward()
                return [p.grad for p in trainable]
            losses(wrapped, batch).sum().backward()
            optimizer.clip_and_accumulate()
            return [p.summed_grad for p in trainable]

        return Entry(run, flat)

    def flat(grads: Iterable[Tensor]) -> Tensor:  # Some are zero but for rounding.
        return torch.cat([x.flatten() for x in grads])

    entry = Entry(lambda: clipped(params, **batch), lambda result: flat(result.grads.values()))
    return {FUNCTX: lambda: entry} | {
        f"Opacus, {label}": partial(with_opacus, mode) for mode, label in modes.items()
    }


def logits_of(model: nn.Module, batch: Batch, **more: Tensor) -> Tensor:
    """Opacus needs the ids of every embedding to be contiguous, and to have the batch dim."""
    ids = batch["input_ids"]
    positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
    return model(ids, attention_mask=batch["attention_mask"], position_ids=positions, **more).logits


def class_losses(model: nn.Module, batch: Batch) -> Tensor:
    logits = logits_of(model, batch, token_type_ids=torch.zeros_like(batch["input_ids"]))
    return F.cross_entropy(logits, batch["labels"], reduction="none")


def token_losses(model: nn.Module, batch: Batch) -> Tensor:
    labels = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    each = F.cross_entropy(
        logits_of(model, batch).flatten(0, 1), labels.flatten(), reduction="none"
    )
    return each.view_as(labels).sum(1) / (labels >= 0).sum(1)


@contest(f"Gradients: {MLP}")
def gradients_mlp() -> Entries:
    return gradients(*mlp(1))


@contest(f"Gradients: {CNN}")
def gradients_cnn() -> Entries:
    return gradients(*cnn(1))


@contest("Norms: the MLP")
def norms_mlp() -> Entries:
    return norms(*mlp(1))


@contest("Norms: the CNN")
def norms_cnn() -> Entries:
    return norms(*cnn(1))


@contest(f"Norms: {TRANSFORMER}")
def norms_transformer() -> Entries:
    return norms(*transformer())


@contest("Kernel: the MLP")
def kernel_mlp() -> Entries:
    return kernel(*mlp(1))


@contest("Kernel: the CNN")
def kernel_cnn() -> Entries:
    return kernel(*cnn(1))


@contest("Kernel: the Transformer")
def kernel_transformer() -> Entries:
    return kernel(*transformer())


@contest(f"Clipped sum: {WIDE}")
def clipping_mlp() -> Entries:
    def losses(model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch, reduction="none")["loss"]

    return clipping(*wide_mlp(), losses, GHOST)  # The other modes would build 2 GB of gradients.


@contest(f"Clipped sum: {MINILM}")
def clipping_minilm() -> Entries:
    return clipping(*minilm(), class_losses, OPACUS_MODES)


@contest(f"Clipped sum: {GPT2}")
def clipping_gpt2() -> Entries:
    return clipping(*distilgpt2(), token_losses, GHOST | {"hooks": "hooks"})


@contest("Clipped sum: MiniLM with LoRA")
def clipping_lora_minilm() -> Entries:
    return clipping(*minilm(lora=True), class_losses, OPACUS_MODES)


@contest("Clipped sum: distilgpt2 with LoRA")
def clipping_lora_gpt2() -> Entries:
    return clipping(*distilgpt2(lora=True), token_losses, OPACUS_MODES)
