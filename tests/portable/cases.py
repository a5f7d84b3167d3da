"""Calls on which torch is wrong or raises under some stack of transforms, a few for each rule."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import linalg

from tests.default_device import drawn

aten = torch.ops.aten
_generator = torch.Generator().manual_seed(0)


def fixed(*shape, dtype=torch.float64):
    return drawn(torch.randn, shape, dtype=dtype, generator=_generator)


def free(*shape, dtype=torch.float64):
    return fixed(*shape, dtype=dtype).requires_grad_()


def given(values):
    return torch.as_tensor(values, dtype=torch.float64).clone().requires_grad_()


def of_rank(rank, size):
    return given(fixed(size, rank) @ fixed(rank, size) / 2)


def regular(*shape, dtype=torch.float64):
    return (fixed(*shape, dtype=dtype) + 3 * torch.eye(shape[-1])).requires_grad_()


ids = torch.tensor
COMPLEX = torch.complex128
SEES = ids([[True, False, True], [False, False, False]])
PIVOTS = ids([2, 3, 3], dtype=torch.int32)


def _grid_sample(mode, padding, align, dims=2):
    options = {"mode": mode, "padding_mode": padding, "align_corners": align}
    image = free(1, 2, *(3, 4, 2)[:dims])
    points = torch.tensor([[0.3, -0.6, 0.2], [-0.9, 0.1, 1.2], [1.4, 0.55, -0.3]])
    grid = given(points[:, :dims].reshape(1, 3, *[1] * (dims - 1), dims))
    return partial(F.grid_sample, **options), image, grid


def _bags(mode, **options):
    def call(weight, *scales):
        named = {"per_sample_weights": scales[0]} if scales else {}
        bags = (ids([0, 2, 3, 1, 3]), weight, ids([0, 3, 3]))
        return F.embedding_bag(*bags, mode=mode, **named, **options)

    return call


def _assigned(x, values):
    y = x * x
    y[[1, 0], :, [0, 0]] = values * values
    return y


def _recurrent(kernel, *weights):
    return lambda x, h, *w: kernel(x, h, w, False, 1, 0.0, False, False, False), *weights


# Each is a function and its arguments. Those that require gradients are differentiated.
CASES = {
    "layer_norm": (F.layer_norm, free(2, 2, 3), (2, 3), free(2, 3), free(2, 3)),
    "native_layer_norm": (
        aten.native_layer_norm.default,
        free(2, 3),
        [3],
        free(3),
        None,
        0.1,
    ),
    "batch_norm": (F.batch_norm, free(3, 2, 2), None, None, free(2), free(2), True),
    "batch_norm, evaluation": (
        F.batch_norm,
        free(3, 2),
        fixed(2),
        fixed(2).exp(),
        free(2),
        free(2),
    ),
    "native_batch_norm": (
        aten.native_batch_norm,
        free(4, 2),
        free(2),
        *[None] * 3,
        True,
        0.1,
        0.1,
    ),
    "instance_norm": (F.instance_norm, free(2, 2, 3), None, None, free(2), free(2)),
    "attention": (F.scaled_dot_product_attention, free(2, 2), free(3, 2), free(3, 2), SEES),
    "safe_softmax": (lambda x: aten._safe_softmax(x + SEES.log(), 1), free(2, 3)),
    "det": (torch.det, free(2, 3, 3)),
    "det, singular": (torch.Tensor.det, of_rank(1, 2)),
    "det, larger": (lambda A: linalg.det(A=A), given(regular(2, 4, 4).detach() / 3)),
    "det, larger and singular": (aten.linalg_det, of_rank(3, 5)),
    "det, complex": (lambda A: aten._linalg_det(A / 3)[0], regular(4, 4, dtype=COMPLEX)),
    "slogdet": (linalg.slogdet, regular(3, 3)),
    "slogdet, complex": (torch.slogdet, regular(3, 3, dtype=COMPLEX)),
    "logdet": (torch.logdet, regular(3, 3)),
    "solve": (linalg.solve, regular(3, 3), free(3)),
    "solve, broadcast": (linalg.solve, regular(2, 2), free(2, 2, 1)),
    "solve_ex": (
        partial(linalg.solve_ex, left=False),
        regular(3, 3, dtype=COMPLEX),
        free(2, 3, dtype=COMPLEX),
    ),
    "tensorsolve": (lambda A, b: linalg.tensorsolve(A.view(4, 2, 2), b), regular(4, 4), free(4)),
    "lu_solve": (partial(linalg.lu_solve, adjoint=True), regular(3, 3), PIVOTS, free(3, 2)),
    "lu_solve, from the right": (
        partial(linalg.lu_solve, left=False),
        regular(3, 3),
        PIVOTS,
        free(2, 3),
    ),
    "lu_solve, plain": (linalg.lu_solve, regular(3, 3), PIVOTS, free(3, 2)),
    "old lu_solve": (torch.lu_solve, free(3, 2), regular(3, 3), PIVOTS),
    "triangular_solve": (torch.triangular_solve, free(2, 3, 2), regular(3, 3), True, True),
    "cholesky_inverse": (lambda L: torch.cholesky_inverse(L / 3), regular(3, 3)),
    "householder_product": (linalg.householder_product, free(3, 2), free(2)),
    "orgqr": (torch.orgqr, free(3, 2), free(2)),
    "ormqr": (torch.ormqr, free(3, 2), free(2), free(2, 3), False),
    "eigh": (lambda A: linalg.eigh(A + A.T)[1].square(), free(3, 3)),
    "eigvalsh": (lambda A: linalg.eigvalsh(A + A.T), free(3, 3)),
    "eig": (lambda A: linalg.eig(A)[1].abs(), given([[1, 2, 0.5], [0.3, -2, 1], [0.2, 1, 4]])),
    "eigvals": (linalg.eigvals, given([[1, 2, 0.5], [-3, 1, 1], [0.2, 1, 4]])),
    "prod": (lambda x: x.prod(axis=1), given([[0, 2, 0], [1, 0, 3]])),
    "cumprod": (lambda x: x.cumprod(0), given([2, 0, 1.5, 0, 3])),
    "logaddexp": (torch.logaddexp, given([-800, 1, 0]), given([1, -math.inf, 0])),
    "logaddexp2": (torch.logaddexp2, given([-2000, 1]), given([1, 0])),
    "logcumsumexp": (lambda x: x.logcumsumexp(0)[:3], free(5)),
    "scatter_reduce": (
        lambda x, *args: (x * x).scatter_reduce_(*args),
        free(3),
        0,
        ids([2, 0, 2, 2]),
        given([0, 2, 0, 3]),
        "prod",
    ),
    "index_reduce": (torch.index_reduce, free(3, 2), 0, ids([2, 0, 2]), free(3, 2), "mean"),
    "norm": (lambda x: x.norm(dim=1) + aten.norm(x, 3) + aten.frobenius_norm(x, [1]), free(2, 3)),
    "linalg.norm": (lambda x: linalg.norm(x, -1.5, 0) + linalg.matrix_norm(x), free(2, 3)),
    "norm of a scalar": (partial(linalg.vector_norm, ord=3, dim=-1), free()),
    "normalize": (F.normalize, free(2, 3, dtype=COMPLEX)),
    "renorm": (torch.renorm, free(3, 2), 2, 0, 1.0),
    "weight_norm": (torch._weight_norm, free(2, 3), free(2, 1), 0),
    "std": (lambda x: x.std(False) + torch.std_mean(x, 1, correction=0.5)[0], free(2, 3)),
    "cdist": (torch.cdist, free(3, 2), free(5, 2)),
    "cdist, to itself": (lambda x: torch.cdist(x, x, 3), free(3, 2)),
    "cdist, by a product": (
        lambda x, y: torch.cdist(x, y) + aten._euclidean_dist(x, y),
        free(26, 3),
        given([[4, 0, 0]]),
    ),
    "pdist": (F.pdist, free(4, 2)),
    "dist": (lambda x, y: x.dist(y) + F.pairwise_distance(x, y), free(2, 3), free(3)),
    "cosine_similarity": (F.cosine_similarity, free(2, 3), free(1, 3)),
    "grid_sample": _grid_sample("bilinear", "zeros", False),
    "grid_sample, bicubic": _grid_sample("bicubic", "reflection", True),
    "grid_sample, volume": _grid_sample("bilinear", "border", False, dims=3),
    "embedding_bag": (_bags("sum"), free(4, 2), free(5)),
    "embedding_bag, max": (_bags("max", padding_idx=-1), free(4, 2)),
    "embedding_bag, mean": (_bags("mean", padding_idx=0), free(4, 2)),
    "sparse embedding": (partial(F.embedding, sparse=True), ids([0, 2, 0]), free(3, 2)),
    "max_unpool": (F.max_unpool2d, free(1, 1, 1, 2), ids([[[[4, 3]]]]), 2),
    "max_unpool, twice to a pixel": (F.max_unpool1d, free(1, 3), ids([[1, 1, 3]]), 2, 1),
    "interpolate": (partial(F.interpolate, size=46), free(1, 1, 14)),
    "conv_transpose": (F.conv_transpose1d, free(1, 2, 3), free(2, 1, 2), free(1), 2, 1, 1),
    "bilinear": (F.bilinear, free(2, 2), free(2, 3), free(2, 2, 3)),
    "hardsigmoid": (lambda x: F.hardsigmoid(x * 1, inplace=True), given([-4, -1, 2, 5])),
    "glu": (F.glu, free(2, 4)),
    "prelu": (F.prelu, free(2, 2, 2), free(2)),
    "rrelu": (F.rrelu, free(4)),
    "copysign": (torch.copysign, free(3), free(3)),
    "gaussian_nll_loss": (F.gaussian_nll_loss, free(2, 3), free(2, 3), given([1, 2]), True),
    "soft_margin_loss": (F.soft_margin_loss, free(3), fixed(3).sign()),
    "multi_margin_loss": (F.multi_margin_loss, free(2, 3), ids([2, 0]), 2, 1.0, fixed(3)),
    "multilabel_margin_loss": (F.multilabel_margin_loss, free(2, 3), ids([[2, -1, 1], [0, 1, -1]])),
    "cosine_embedding_loss": (F.cosine_embedding_loss, free(2, 3), free(2, 3), ids([1, -1]), -0.9),
    "triplet_margin_loss": (
        partial(F.triplet_margin_loss, margin=3.0, swap=True),
        *[free(2, 3) for _ in range(3)],
    ),
    "select_scatter": (torch.select_scatter, free(2, 3), free(2), 1, -1),
    "roll": (torch.roll, free(), 1),
    "masked_select": (torch.masked_select, free(3), SEES),
    "narrow": (torch.narrow, free(4), 0, ids(1), 2),
    "tensor_split": (torch.tensor_split, free(4), ids([1, 3]).cpu()),
    "native_dropout_backward": (aten.native_dropout_backward, free(2, 3), SEES, 2.0),
    "column_stack": (lambda x, y: torch.column_stack([x, y]), free(2), free(2, 2)),
    "gru": _recurrent(torch.gru, free(2, 1, 2), free(1, 1, 1), free(3, 2), free(3, 1)),
    "gru_cell": (torch.gru_cell, free(1, 2), free(1, 1), free(3, 2), free(3, 1)),
    "scatter_reduce, ties with what it replaces": (
        partial(torch.scatter_reduce, reduce="amax", include_self=False),
        given([0, 1]),
        0,
        ids([0, 0]),
        given([0, -1]),
    ),
    "segment_reduce": (
        partial(torch.segment_reduce, reduce="mean", lengths=ids([1, 2])),
        free(3, 2),
    ),
    "segment_reduce, by offsets": (
        partial(torch.segment_reduce, reduce="max", offsets=ids([[0, 0, 2]]), axis=1, initial=-9),
        free(1, 3),
    ),
    "imag": (lambda z: torch.imag(z.conj()), free(2, dtype=COMPLEX)),
    "view as a dtype": (
        lambda x: (x.view(COMPLEX) * 1j).view(x.dtype).view(dtype=x.dtype),
        free(4),
    ),
    "assignment at dims apart": (_assigned, free(2, 2, 2), free(2, 2)),
    "poisson_nll_loss": (partial(F.poisson_nll_loss, full=True), free(2), given([0, 3])),
    "reflected power": (torch.Tensor.__rpow__, given([1, 2]), given([1, 1])),
    "cosine_similarity of zeros": (
        partial(F.cosine_similarity, eps=0.5),
        given([[0, 0]]),
        given([[1, 2]]),
    ),
    "vander": (linalg.vander, given([0, 1, 2])),
    "cholesky of a triangle": (lambda A: linalg.cholesky(A.tril()), given([[2, 1], [1, 3]])),
    "cholesky_ex": (partial(linalg.cholesky_ex, upper=True), given([[2, 0.5], [7, 3]])),
    "cholesky_solve": (torch.cholesky_solve, free(2, 1), regular(2, 2)),
    "Hermitian pinv": (partial(linalg.pinv, hermitian=True), regular(2, 2)),
    "pinv, cut off": (partial(linalg.pinv, rtol=0.4), given([[2, 0, 0], [0, 2, 0], [0, 0, 0.5]])),
    "lstsq, cut off": (
        partial(linalg.lstsq, rcond=0.5, driver="gelsd"),
        given([[2, 1, 0], [1, 1, 0.2]]),
        free(2),
    ),
    "ormqr, singular": (torch.ormqr, given([[1, 1], [1, 1]]), given([0.5, 1]), free(2, 2)),
    "qr, singular": (lambda A: linalg.qr(A)[0], given([[1, 2], [2, 4]])),
    "hardshrink": (F.hardshrink, given([0, 1]), 0.0),
    "nextafter": (torch.nextafter, given([1, 0]), given([1, 2])),
    "logit": (torch.logit, given([0, 0.3, 1]), 0.1),
    "polar form": (torch.polar, given([0, -1]), free(2)),
    "mvlgamma": (torch.mvlgamma, given([2, 3]), 3),
    "index_fill": (torch.index_fill, free(2, 3), 1, ids([-1, 0]), free()),
    "linspace": (partial(torch.linspace, dtype=torch.float64), free(), free(), 3),
    "logspace": (partial(torch.logspace, end=1, steps=3, base=2, dtype=torch.float64), free()),
    "logical_not_": (lambda x: x + (x * 2).logical_not_(), free(2)),
}

if hasattr(F, "linear_cross_entropy"):
    _chunked = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    CASES["linear_cross_entropy"] = (_chunked, free(2, 3), free(4, 3), ids([3, 0]))

if hasattr(aten, "cholesky"):
    CASES["cholesky"] = (lambda A: torch.cholesky(A @ A.T, True), regular(3, 3))
if hasattr(aten, "linalg_polar"):
    CASES["polar"] = (aten.linalg_polar, regular(2, 2, 2))
    CASES["polar, tall"] = (aten.linalg_polar, free(3, 2))
if hasattr(aten, "linalg_matrix_sqrth"):
    CASES["square root"] = (lambda A: linalg.matrix_sqrth(A @ A.T), regular(3, 3))
