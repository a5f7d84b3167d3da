"""A training step of a sentence encoder that reads each repeated sentence once.

Needs the `models` extra, and downloads the model on first use.
"""

import torch
from transformers import AutoModel, AutoTokenizer

from functx import dedup

NAME = "sentence-transformers/all-MiniLM-L6-v2"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModel.from_pretrained(NAME).eval()  # Dropout would give each copy its own result.

queries = ["Where is my order?", "I forgot my password.", "Can I return this?", "Close my account."]
batch = tokenizer([queries[i] for i in torch.randint(4, (48,))], padding=True, return_tensors="pt")
targets = torch.randn(48, model.config.hidden_size)  # Every row has a target of its own.


def loss_and_gradients(encoder):
    model.zero_grad()
    tokens, mask = encoder(**batch).last_hidden_state, batch["attention_mask"][..., None]
    loss = ((tokens * mask).sum(1) / mask.sum(1) - targets).square().mean()
    loss.backward()
    return loss.item(), [p.grad for p in model.parameters()]


model.embeddings.register_forward_hook(lambda _, __, y: print(f"the model reads {len(y)} rows"))
plain = loss_and_gradients(model)
deduplicated = loss_and_gradients(dedup(model, dim=0))  # a probe, and then the distinct rows
torch.testing.assert_close(deduplicated, plain, rtol=1e-4, atol=1e-6)

torch.optim.SGD(model.parameters(), lr=0.05).step()
after, _ = loss_and_gradients(dedup(model, dim=0))
print(f"the gradients agree, and one step takes the loss from {plain[0]:.4f} to {after:.4f}")
assert after < plain[0]
