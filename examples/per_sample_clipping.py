"""Private fine-tuning of a sentence encoder with LoRA, in two processes: DP-SGD.

Each rank clips the gradients of its own samples, the ranks add up their sums and one draw of noise,
and an ordinary optimiser takes the step. The noise here is far too weak to hide one of so few
samples: for a real budget, choose it with an accountant such as that of Opacus.

Needs the `models` extra and peft, and downloads the model on first use.
"""

import subprocess
import sys
import tempfile
from datetime import timedelta
from itertools import product

import torch
import torch.distributed as dist

from functx import clipped_grad, params_of, ravel_pytree

NAME = "sentence-transformers/all-MiniLM-L6-v2"
RANKS, STEPS, SAMPLING_RATE, MAX_NORM, NOISE = 2, 12, 0.25, 1.0, 0.3

THINGS = ["film", "hotel room", "meal", "service", "new album", "ending"]
VERDICTS = [
    ["awful", "dull", "a waste of time", "bad"],
    ["great", "lovely", "a real joy", "superb"],
]


def train(rank: int, meeting_place: str) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    options = {"rank": rank, "world_size": RANKS, "timeout": timedelta(minutes=10)}
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", **options)
    torch.manual_seed(0)  # All ranks start from the same weights.
    model = AutoModelForSequenceClassification.from_pretrained(NAME)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8))
    torch.manual_seed(1 + rank)  # In earnest, nobody must know the seed of the noise.

    pairs = [(f"The {a} was {b}.", y) for y in (0, 1) for a, b in product(THINGS, VERDICTS[y])]
    texts, labels = zip(*pairs, strict=True)
    tokens = AutoTokenizer.from_pretrained(NAME)(list(texts), padding=True, return_tensors="pt")
    data = {**tokens, "labels": torch.tensor(labels)}
    mine = {name: x[rank::RANKS] for name, x in data.items()}

    params = params_of(model)  # They share their memory with the model's.
    optimizer = torch.optim.Adam(params.values(), lr=0.02)
    clipped = clipped_grad(model, MAX_NORM, randomness="different")  # Dropout stays on.

    with torch.no_grad():
        before = model.eval()(**data).loss
    model.train()
    for _ in range(STEPS):
        drawn = torch.rand(len(mine["labels"])) < SAMPLING_RATE  # as the accountants assume
        grads, _, _ = clipped(params, **{name: x[drawn] for name, x in mine.items()})
        total, restore = ravel_pytree(grads)
        assert total.norm() <= MAX_NORM * drawn.sum() * (1 + 1e-5)
        if rank == 0:
            total += NOISE * MAX_NORM * torch.randn_like(total)
        dist.all_reduce(total)
        for name, gradient in restore(total / (SAMPLING_RATE * len(labels))).items():
            params[name].grad = gradient
        optimizer.step()
    with torch.no_grad():
        after = model.eval()(**data).loss
    print(f"rank {rank}: {STEPS} private steps take the loss from {before:.3f} to {after:.3f}")
    assert after < before
    dist.destroy_process_group()


if sys.argv[1:2] == ["--rank"]:
    train(int(sys.argv[2]), sys.argv[3])
else:  # what torchrun would do
    with tempfile.TemporaryDirectory() as folder:
        command = lambda rank: [sys.executable, __file__, "--rank", str(rank), f"{folder}/store"]  # noqa: E731
        ranks = [
            subprocess.Popen(command(r), stdout=subprocess.PIPE, text=True) for r in range(RANKS)
        ]
        for process in ranks:
            print(process.communicate()[0], end="")
    assert not any(process.returncode for process in ranks)
