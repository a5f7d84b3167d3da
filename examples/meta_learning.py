"""MAML on a stock BERT, over tasks that each have their own attention mask.

Each task asks whether one word is in a sentence. `torch.func.vmap` cannot run this model on a batch
of masks, as it branches on their values.
"""

import torch
from torch.func import functional_call, grad, grad_and_value
from transformers import BertConfig, BertForSequenceClassification

from functx import params_of, vmap

WORDS, LENGTH, TASKS, SHOTS = 8, 5, 6, 8

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = BertConfig(vocab_size=WORDS, num_hidden_layers=1, initializer_range=0.3, **sizes)
model = BertForSequenceClassification(config).eval()


def sentences(words):
    """For each of `words`, padded sentences, and whether they hold it."""
    mask = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (len(words), SHOTS, 1))
    ids = torch.randint(1, WORDS, mask.shape) * mask
    labels = (ids == words[:, None, None]).any(2)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels.long()}


def loss(params, batch):
    return functional_call(model, params, (), batch).loss


def loss_after_a_step(params, support, query):
    slopes = grad(loss)(params, support)
    return loss({name: w - 0.1 * slopes[name] for name, w in params.items()}, query)


def meta_loss(params, support, query):
    return vmap(loss_after_a_step, (None, 0, 0))(params, support, query).mean()


words = torch.randint(1, WORDS, (TASKS,))
support, query, params = sentences(words), sentences(words), params_of(model)

# The gradient goes through the inner step. Check it along itself, by central differences.
slopes, first = grad_and_value(meta_loss)(params, support, query)
norm = torch.cat([x.flatten() for x in slopes.values()]).norm()
up, down = (
    {name: w + h * slopes[name] / norm for name, w in params.items()} for h in (3e-3, -3e-3)
)
difference = (meta_loss(up, support, query) - meta_loss(down, support, query)) / 6e-3
torch.testing.assert_close(difference, norm, rtol=0.02, atol=0)

optimizer = torch.optim.Adam(params.values(), lr=3e-3)
for _ in range(20):
    slopes, last = grad_and_value(meta_loss)(params, support, query)
    for name, w in params.items():
        w.grad = slopes[name]
    optimizer.step()

print(f"loss after one step on each task: {first:.3f} at first, {last:.3f} after meta-training")
assert last < 0.8 * first
