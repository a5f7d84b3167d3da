"""A typical use of each public name, on any device.

A job takes a device and a size, and returns a call to make. Its batch, patch or row grows with the
size. Ids, masks and batches are often NumPy arrays or lists, which must follow the tensors.
"""

import numpy as np
import torch
from torch import nn
from torch.func import grad, vmap

import functx as fx

JOBS = {}


def job(build):
    """Register `build` under its name: a public one, and after `__` what sets it apart."""
    JOBS[build.__name__] = build
    return build


def randn(device, *shape):
    return torch.randn(shape).to(device)


def with_gradient(f, x):
    """A call that gives `f(x)` and runs a backward pass through it."""

    def call():
        tracked = x.detach().requires_grad_()
        y = f(tracked)
        return y.detach(), torch.autograd.grad(y.sin().sum(), tracked)

    return call


def mlp(device, width=8):
    layers = nn.Linear(5, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 3)
    return nn.Sequential(*layers).to(device)


def chain(x):
    return x[1:] * x[:-1].sin()


def repeated_rows(device, n):
    return randn(device, 7, 5)[torch.arange(40 * n) % 7]


@job
def ravel_pytree(device, n):
    state = {**nn.BatchNorm1d(3 * n).to(device).state_dict(), "lr": np.ones(2), "decay": 0.5}
    return lambda: fx.ravel_pytree(state, dtype=torch.float32)[0]


@job
def unravel(device, n):
    like, flat = {"w": randn(device, n, 2), "b": randn(device, 2)}, np.ones(2 * n + 2, "f4")
    return lambda: fx.unravel(flat, like)


@job
def Unravel(device, n):
    flat, restore = fx.ravel_pytree([randn(device, n, 2), randn(device, 2)])
    return with_gradient(lambda flat: restore(flat)[0], flat)


@job
def params_of(device, n):
    model = mlp(device, n)
    return lambda: fx.params_of(model)


@job
def bincount(device, n):
    ids = np.arange(100 * n) % 6
    return with_gradient(lambda w: fx.bincount(ids, w, length=6), randn(device, 100 * n) / n)


def _segments(reduce):
    def build(device, n):
        ids, x = np.arange(100 * n) % 6, 1 + randn(device, 100 * n, 4) / (10 * n)
        x = x / n if reduce == "sum" else x
        return with_gradient(lambda x: fx.segment_reduce(x, ids, reduce, 7, fill_value=0), x)

    return build


for _reduce in ("sum", "mean", "max", "prod", "var", "logsumexp"):
    JOBS[f"segment_reduce__{_reduce}"] = _segments(_reduce)


@job
def segment_reduce__exact_types(device, n):
    ids, x = np.arange(10 * n) % 6, torch.randint(-1, 3, (10 * n,)).to(device)
    pairs = [(x.sign(), "prod"), (x, "max"), (x, "argmin"), (x > 0, "max"), (x > 0, "min")]
    return lambda: [fx.segment_reduce(data, ids, reduce, 6) for data, reduce in pairs]


@job
def segment_softmax(device, n):
    ids = [0, 2, 2, 1] * 25 * n
    return with_gradient(lambda x: fx.segment_softmax(x, ids, 3), randn(device, 100 * n, 4))


def _unfolding(unfold):
    def build(device, n):
        size = (n + 2, n + 2)
        return with_gradient(lambda x: unfold(x, (0, 1), size, 2), randn(device, n + 9, n + 9))

    return build


JOBS["unfold"], JOBS["normalized_unfold"] = _unfolding(fx.unfold), _unfolding(fx.normalized_unfold)


@job
def patch_counts(device, n):
    return lambda: fx.patch_counts((n + 9, n + 9), (0, 1), n + 2, 2, device=device)


@job
def fold(device, n):
    # Enough channels that no size takes the road for small calls, which has fewer kernels still.
    x, window = randn(device, 9, n + 10, n + 10), np.outer(*[np.hamming(n + 2)] * 2)
    options = {"reduce": "mean", "window": window}
    patches = fx.unfold(x, (1, 2), n + 2).contiguous()
    return with_gradient(lambda p: fx.fold(p, x.shape, (1, 2), **options), patches)


@job
def patchwise(device, n):
    tiled = fx.patchwise(torch.tanh, (1, 2), n + 3, n + 1)
    return with_gradient(tiled, randn(device, 2, 4 * n + 9, 3 * n + 10))


@job
def patchwise__halo(device, n):
    def f(tile):
        return torch.nn.functional.avg_pool2d(tile, 3, 2, 1)

    tiled = fx.patchwise(f, (1, 2), 4, 4, halo=2, scale=0.5)
    return with_gradient(tiled, randn(device, 2, 4 * n + 13, 4 * n + 17))


@job
def scale_grad(device, n):
    return with_gradient(lambda x: fx.scale_grad(x, np.array([0.5, 2.0])), randn(device, n, 2))


@job
def unique(device, n):
    x = randn(device, 50 * n).round()
    return lambda: fx.unique(x, return_inverse=True, return_counts=True, return_index=True)


@job
def unique__rows(device, n):
    x = randn(device, 25 * n, 10 * n)[torch.arange(50 * n) % (25 * n)].round()
    return lambda: fx.unique(x, dim=0, return_inverse=True)


@job
def dedup(device, n):
    return with_gradient(fx.dedup(torch.erf), randn(device, 50 * n).round())


@job
def Dedup(device, n):
    # Both sizes have the hundreds of repeats from which gradients are summed in a wider type.
    model, x = fx.Dedup(mlp(device), dim=0), repeated_rows(device, 3 * n)
    return lambda: torch.autograd.grad(model(x).mean(), list(model.parameters()))


@job
def transformable(device, n):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0).to(device)
    f, x = fx.transformable(lambda x: layer(x).sin().sum()), randn(device, n, 3, 4)
    return lambda: vmap(grad(f))(x)


@job
def checkpoint(device, n):
    f, x = fx.checkpoint(mlp(device)), randn(device, n, 5)
    return lambda: grad(lambda x: f(x).sin().sum())(x)


@job
def masked_jacrev(device, n):
    head, x = nn.Linear(5, 200).to(device), randn(device, n, 5)
    return lambda: vmap(fx.masked_jacrev(lambda x: head(x).tanh(), np.array([3, -1])))(x)


@job
def masked_jacfwd(device, n):
    model, x = mlp(device), randn(device, n, 5)
    return lambda: vmap(fx.masked_jacfwd(model, [True, False, True], input_mask=[4, 0]))(x)


def _per_sample(transform):
    def build(device, n):
        model, batch = mlp(device), torch.randn(4 * n, 5).numpy()
        return lambda: transform(model)(fx.params_of(model), batch)

    return build


JOBS["per_sample_jacrev"] = _per_sample(fx.per_sample_jacrev)
JOBS["per_sample_norms"] = _per_sample(fx.per_sample_norms)
JOBS["ntk"] = _per_sample(fx.ntk)


def _of_tokens(transform):
    """Each sample uses a weight several times, so its norm is checked for cancellation."""

    def build(device, n):
        model, batch = nn.Linear(400, 400).to(device), randn(device, 4 * n, 2, 400)

        def loss(params, x):
            return torch.func.functional_call(model, params, x).square().mean()

        return lambda: transform(loss)(fx.params_of(model), batch)

    return build


JOBS["per_sample_norms__tokens"] = _of_tokens(fx.per_sample_norms)
JOBS["ntk__tokens"] = _of_tokens(fx.ntk)
JOBS["clipped_grad__tokens"] = _of_tokens(lambda f: fx.clipped_grad(f, 0.5))


@job
def per_sample_jacrev__flat(device, n):
    model, batch = mlp(device, 60 * n), randn(device, 4 * n, 5)
    return lambda: fx.per_sample_jacrev(model, flat=True)(fx.params_of(model), batch)


@job
def per_sample_linearize(device, n):
    model, batch = mlp(device), randn(device, 4 * n, 5)
    return lambda: fx.per_sample_linearize(model)(fx.params_of(model), batch)[1].to_dense()


@job
def SampleJacobian(device, n):
    model, weights = mlp(device), np.ones((4 * n, 3)) / n
    params = fx.params_of(model)
    _, J = fx.per_sample_linearize(model)(params, randn(device, 4 * n, 5))
    return lambda: (J.jvp(params), J.vjp(weights), J.norms(), J.gram(), J.square_sum(weights))


@job
def clipped_grad(device, n):
    model, batch = mlp(device), randn(device, 4 * n, 5)

    def loss(params, x):
        return torch.func.functional_call(model, params, x).square().sum()

    return lambda: tuple(fx.clipped_grad(loss, 0.5)(fx.params_of(model), batch))


JOBS["Clipped"] = clipped_grad


@job
def jacobian_sparsity(device, n):
    x = randn(device, 10 * n)
    return lambda: fx.jacobian_sparsity(chain)(x).to_dense().to(device)


@job
def hessian_sparsity(device, n):
    x = randn(device, 10 * n)
    return lambda: fx.hessian_sparsity(lambda x: chain(x).sum())(x).to_dense().to(device)


@job
def Sparsity(device, n):
    flags = torch.eye(5 * n, dtype=torch.bool).to(device)
    return lambda: fx.Sparsity(flags).to_dense().to(device)


@job
def sparse_jacobian(device, n):
    x = randn(device, 10 * n)
    jacobian = fx.sparse_jacobian(chain, fx.jacobian_sparsity(chain)(x.cpu()))
    return lambda: jacobian(x).values


@job
def sparse_hessian(device, n):
    x, f = randn(device, 10 * n), lambda x: chain(x).square().sum()
    hessian = fx.sparse_hessian(f, fx.hessian_sparsity(f)(x.cpu()))
    return lambda: hessian(x).values


def _dominant(x):
    return 4 * x + x.roll(1).sin()


@job
def SparseMatrix(device, n):
    x = randn(device, 10 * n)
    A = fx.sparse_jacobian(_dominant)(x)
    return lambda: (A @ x, A.T @ x, (A @ A + A).diagonal(), A.add_diagonal(1.0).to_dense())


@job
def SparseMatrix__solve(device, n):
    x = randn(device, 10 * n)
    return with_gradient(fx.sparse_jacobian(_dominant)(x).solve, x)


@job
def custom_root(device, n):
    root = fx.custom_root(lambda x, a: x**3 - a, lambda x, a: np.cbrt(a.cpu().numpy()))
    return with_gradient(lambda a: root(torch.ones_like(a), a), 1 + randn(device, 3 * n).abs())


def _either_sign(device, n):
    """Rows that start with a positive number and with a negative one, in turn."""
    return (randn(device, 4 * n, 3).abs() + 0.1) * torch.tensor([[1], [-1]] * 2 * n).to(device)


def _vmap(device, n):
    branching = fx.vmap(lambda x: x.sqrt() if x[0] > 0 else x.sin())
    return with_gradient(branching, _either_sign(device, n))


JOBS["vmap"] = _vmap


@job
def cond(device, n):
    branching = vmap(lambda x: fx.cond(x[0] > 0, torch.sqrt, torch.sin, (x,)))
    return with_gradient(branching, _either_sign(device, n))


@job
def while_loop(device, n):
    def roots(x):
        _, y, count = fx.while_loop(
            lambda left, *_: left > 0,
            lambda left, y, n: (left - 1, y.sqrt(), n + 1),
            (x[0].sign(), x, 0),
        )
        return y * count

    return with_gradient(vmap(roots), _either_sign(device, n))


@job
def scan(device, n):
    def smoothed(h):
        return fx.scan(lambda h, x: ((h + x).tanh(), h), h, np.arange(4, dtype="f4"))[1]

    return with_gradient(smoothed, randn(device, 3 * n))
