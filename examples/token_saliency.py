"""Which tokens of a prompt move distilgpt2's likeliest next words: gradient times input.

Needs the `models` extra, and downloads the model on first use.
"""

import torch
from torch.func import jacrev, vmap
from transformers import AutoModelForCausalLM, AutoTokenizer

from functx import masked_jacrev

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
# Only the comparison with `jacrev` needs this, as fused attention has no batching rule.
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")
model.eval().requires_grad_(False)

prompts = ["The capital of France is the city of", "She poured herself a hot cup of black"]
ids = torch.tensor(tokenizer(prompts)["input_ids"])  # [prompt, token]
embedded = model.get_input_embeddings()(ids)  # [prompt, token, 768]


def next_logits(x):
    return model(inputs_embeds=x[None], use_cache=False).logits[0, -1]  # [50257]


# Each prompt has three logits of its own. The backward pass skips the other 50,254.
likeliest = model(ids).logits[:, -1].topk(3).indices
J = vmap(lambda x, words: masked_jacrev(next_logits, words)(x))(embedded, likeliest)
saliency = (J * embedded[:, None]).norm(dim=-1)  # [prompt, word, token]
shares = saliency / saliency.sum(-1, keepdim=True)

for tokens, words, rows in zip(ids, likeliest, shares, strict=True):
    print(" " * 12 + "".join(f"{tokenizer.decode(token):>9}" for token in tokens))
    for word, row in zip(words, rows, strict=True):
        print(f"{tokenizer.decode(word):>12}" + "".join(f"{share:9.0%}" for share in row.tolist()))

plain = vmap(jacrev(lambda x, words: next_logits(x)[..., words]))(embedded, likeliest)
torch.testing.assert_close(J, plain, rtol=0, atol=1e-4 * plain.abs().max().item())
print(f"The Jacobian, {tuple(J.shape)}, equals that of next_logits(x)[..., words].")
