"""Detection stays tight through the operators that `transformable` spells in simpler ones."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from functx import hessian_sparsity, jacobian_sparsity, sparse_hessian, sparse_jacobian
from tests.sparse.oracles import point
from tests.sparse.test_rules import assert_tight, weights

T = torch.tensor
IDS, STARTS = T([0, 3, 3, 1, 2]), T([0, 2, 2])
POINTS, SQUARES = (4, 2), (2, 2, 2)


def dominant(x):
    return x.sin() + 3 * torch.eye(x.shape[-1], dtype=x.dtype)


CASES = {
    "cdist": (POINTS, lambda x: torch.cdist(x[:2], x[2:])),
    "cdist to centres": ((2, 2, 2), lambda x: torch.cdist(x, weights(3, 2), p=3)),
    "cdist by a product": (POINTS, lambda x: torch.cdist(x, weights(26, 2))),
    "pdist": (POINTS, F.pdist),
    "cosine_similarity": (POINTS, lambda x: F.cosine_similarity(x[1:], x[:-1])),
    "norms": ((3, 3), lambda x: torch.cat([x.norm(dim=1), x.std(0), F.normalize(x)[0]])),
    **{
        f"embedding_bag {mode}": (
            POINTS,
            lambda x, mode=mode: F.embedding_bag(IDS, x, STARTS, mode=mode),
        )
        for mode in ("sum", "mean", "max")
    },
    "weighted bags": (
        (5, 3),
        lambda x: F.embedding_bag(IDS, x[:, :2], STARTS, mode="sum", per_sample_weights=x[:, 2]),
    ),
    "bilinear": ((2, 5), lambda x: F.bilinear(x[:, :2], x[:, 2:], weights(2, 2, 3, holes=True))),
    "bilinear weights": (SQUARES, lambda x: F.bilinear(weights(3, 2), weights(3, 2), x, x[0, 0])),
    "grid_sample": (
        (1, 2, 3, 3),
        lambda x: F.grid_sample(x, weights(1, 2, 1, 2), align_corners=True),
    ),
    "layer_norm": ((2, 3), lambda x: F.layer_norm(x, (3,))),
    "instance_norm": ((2, 1, 3), F.instance_norm),
    "det": (SQUARES, torch.linalg.det),
    "larger det": ((2, 4, 4), lambda x: dominant(x).det()),
    "slogdet": (SQUARES, lambda x: dominant(x).slogdet()[1]),
    "solve": ((2, 2, 3), lambda x: torch.linalg.solve(dominant(x[..., :2]), x[..., 2:])),
    "prod": ((2, 3), lambda x: x.prod(1)),
    "logcumsumexp": ((2, 3), lambda x: x.logcumsumexp(1)),
    "activations": ((2, 4), lambda x: F.hardsigmoid(x[:, :2]) + F.glu(x)),
}


def by_differences(f, x, step=1e-5):
    """The Hessian, as torch's own second derivatives of these are missing or wrong."""
    units = step * torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape)
    ends = [[torch.autograd.functional.jacobian(f, x + s * u) for u in units] for s in (1, -1)]
    return (torch.stack(ends[0]) - torch.stack(ends[1])).flatten(1) / (2 * step)


@pytest.mark.parametrize("name", CASES)
def test_jacobian_is_tight(name):
    assert_tight(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_hessian_joins_only_inputs_that_share_an_output(name):
    f, x = CASES[name][1], point(*CASES[name][0])

    def loss(x):
        return f(x).sin().sum()

    rows, found = jacobian_sparsity(f)(x).to_dense().double(), hessian_sparsity(loss)(x)
    assert_close(found.to_dense(), rows.T @ rows > 0)
    got = sparse_hessian(loss, found)(x).to_dense()
    assert_close(got, by_differences(loss, x), rtol=1e-5, atol=1e-6)


def test_distances_between_many_points():
    x = point(300, 3)
    matrix = sparse_jacobian(lambda x: torch.cdist(x, weights(5, 3)))(x)
    assert (matrix.pattern.nnz, matrix.pattern.num_colors) == (300 * 5 * 3, 3)
