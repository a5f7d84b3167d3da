"""Which training samples pull a model towards its test predictions, and which away from them.

The influence of a training sample on a test sample is the inner product of their gradients, as in
TracIn. The test side is differentiated once, the training set streams past it, and no gradient is
ever built. Samples with a wrong label are the ones that work against the test set.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, TensorDataset

from functx import params_of, per_sample_linearize, ravel_pytree

CLASSES, WRONG = 5, 40

torch.manual_seed(0)
centres = torch.randn(CLASSES, 32)
labels, test_labels = torch.randint(CLASSES, (2000,)), torch.randint(CLASSES, (100,))
x, test_x = (centres[y] + torch.randn(len(y), 32) for y in (labels, test_labels))
labels[:WRONG] = (labels[:WRONG] + 1) % CLASSES
loader = DataLoader(TensorDataset(x, labels), batch_size=250)

net = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
net.append(nn.Linear(256, CLASSES))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(net(inputs), targets).backward()
        optimizer.step()


def loss(params, x, label):
    return F.cross_entropy(functional_call(net, params, x), label)


params, linearize = params_of(net), per_sample_linearize(loss)
_, test_side = linearize(params, test_x, test_labels)
influence = torch.cat([linearize(params, *batch)[1].gram(test_side) for batch in loader])

suspects = influence.sum(1).argsort()[:WRONG]
found = int((suspects < WRONG).sum())
print(f"scores of shape {tuple(influence.shape)}, over {test_side.shape[-1]:,} parameters")
print(f"{found} of the {WRONG} most harmful samples are among the {WRONG} with a wrong label")
assert found > 0.8 * WRONG


def gradients(x, labels):
    return ravel_pytree(vmap(grad(loss), (None, 0, 0))(params, x, labels), like=params)[0]


plain = gradients(x[:8], labels[:8]) @ gradients(test_x, test_labels).T
torch.testing.assert_close(influence[:8], plain, rtol=1e-4, atol=1e-4)
