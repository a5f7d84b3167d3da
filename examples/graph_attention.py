"""The gradient of a graph-attention layer for each graph of a batch, in one call."""

import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from functx import segment_reduce, segment_softmax

GRAPHS, NODES, EDGES, FEATURES, HIDDEN = 16, 10, 30, 5, 8
torch.manual_seed(0)
params = {
    "project": torch.randn(FEATURES, HIDDEN) / FEATURES**0.5,
    "attend": torch.randn(2, HIDDEN) / HIDDEN**0.5,
    "read": torch.randn(HIDDEN),
}
features, labels = torch.randn(GRAPHS, NODES, FEATURES), torch.randn(GRAPHS)
senders, receivers = torch.randint(NODES, (2, GRAPHS, EDGES))
# The graphs have different numbers of edges. The spare ones point to node -1.
receivers[torch.arange(EDGES) >= torch.randint(15, EDGES + 1, (GRAPHS, 1))] = -1


def attend(scores, messages, receivers):
    attention = segment_softmax(scores, receivers, NODES, ignore_index=-1)
    return segment_reduce(attention[:, None] * messages, receivers, "sum", NODES, ignore_index=-1)


def attend_in_a_loop(scores, messages, receivers):
    incoming = [receivers == node for node in range(NODES)]
    return torch.stack([scores[edges].softmax(0) @ messages[edges] for edges in incoming])


def loss(params, features, senders, receivers, label, attend=attend):
    hidden = features @ params["project"]
    sent, received = hidden[senders], hidden[receivers]
    scores = F.leaky_relu(sent @ params["attend"][0] + received @ params["attend"][1], 0.2)
    nodes = attend(scores, sent, receivers).tanh()
    return (nodes.mean(0) @ params["read"] - label) ** 2


batch = features, senders, receivers, labels
gradients = vmap(grad(loss), (None, 0, 0, 0, 0))(params, *batch)

for at, graph in enumerate(zip(*batch, strict=True)):
    wanted = grad(loss)(params, *graph, attend=attend_in_a_loop)
    torch.testing.assert_close({name: g[at] for name, g in gradients.items()}, wanted)
for name, g in gradients.items():
    norms = g.flatten(1).norm(dim=1)
    print(f"{name:8}{tuple(g.shape)!s:11} norms from {norms.min():.3f} to {norms.max():.3f}")
