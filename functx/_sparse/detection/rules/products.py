"""Matrix products and convolutions. Fixed zeros of one operand hide elements of the other."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from functx._sparse.detection.graph import FIXED, Graph, highest, is_live
from functx._sparse.detection.rules.windows import flat_windows, sliding
from functx._sparse.detection.step import Step, rule


class Operand(NamedTuple):
    """The labels of a factor, and where it may be nonzero."""

    labels: Tensor
    support: Tensor

    def map(self, f: Callable[[Tensor], Tensor]) -> "Operand":
        """Both, rearranged by `f`."""
        return Operand(f(self.labels), f(self.support))


def _operand(step: Step, x: Tensor) -> Operand:
    return Operand(step.labels(x), step.may_be_nonzero(x))


def _matmul(graph: Graph, a: Operand, b: Operand) -> Tensor:
    """The labels of `[G, M, K] @ [G, K, N]`."""
    from_a = _contract(graph, a.labels, b.support)
    return graph.union(from_a, _contract(graph, b.labels.mT, a.support.mT).mT)


def _contract(graph: Graph, labels: Tensor, support: Tensor) -> Tensor:
    """`[G, M, N]`, the union of the labels `[G, M, K]` at which `support` `[G, K, N]` is true."""
    (groups, rows, inner), width = labels.shape, support.shape[-1]
    if highest(labels) == FIXED or support.all():
        return graph.union_over(labels, [-1]).expand(groups, rows, width)
    if not is_live(labels):
        return (labels.float() @ support.float() > 0).long()
    # Columns with the same support share their unions, as the channels of a padded image do.
    distinct, inverse = _distinct_columns(support)
    group, source, target = distinct.nonzero().T
    count = distinct.shape[-1]
    stacked = labels.transpose(0, 1).reshape(rows, groups * inner)
    sent = graph.spread(stacked, 1, group * inner + source, group * count + target, groups * count)
    return sent.unflatten(1, (groups, count)).transpose(0, 1)[..., inverse]


def _distinct_columns(support: Tensor) -> tuple[Tensor, Tensor]:
    packed = np.ascontiguousarray(np.packbits(support.flatten(0, 1).numpy(), axis=0).T)
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return support[..., torch.from_numpy(first)], torch.from_numpy(inverse)


@rule("mm bmm mv dot vdot")
def matmul(step: Step, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    shape = (*a.shape[:-1], *b.shape[-1:][: b.ndim - 1])
    if a.layout != torch.strided and a.ndim == 2:
        return _sparse_matmul(step, a, step.labels(b), transpose=False)
    if b.layout != torch.strided and b.ndim == 2:
        return _sparse_matmul(step, b, step.labels(a).T, transpose=True).T
    left = _operand(step, a).map(lambda x: x[(None,) * (3 - x.ndim)])
    right = _operand(step, b).map(
        lambda x: x[None, :, None] if x.ndim == 1 else x[(None,) * (3 - x.ndim)]
    )
    return _matmul(step.graph, left, right).reshape(shape)


def _sparse_matmul(step: Step, matrix: Tensor, labels: Tensor, transpose: bool) -> Tensor:
    """The labels of `matrix @ x` or `matrix.T @ x`. Every stored entry counts as nonzero."""
    indices = matrix.to_sparse_coo().coalesce().indices().cpu()
    sources, targets = indices if transpose else indices.flip(0)
    sent = step.graph.spread(labels, 0, sources, targets, matrix.shape[int(transpose)])
    shadow = step.shadows.find(matrix)
    return sent if shadow is None else step.graph.union(sent, shadow.labels)


@rule("addmm addmv baddbmm _sparse_addmm")
def add_matmul(step: Step, x: Tensor, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return step.graph.union(step.labels(x), matmul(step, a, b))


@rule("addbmm")
def add_summed_matmul(step: Step, x: Tensor, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return step.graph.union(step.labels(x), step.graph.union_over(matmul(step, a, b), [0])[0])


@rule("linear_backward")
def linear_backward(step: Step, x: Tensor, grad: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    """MPS has a kernel for the three products of a linear layer's backward pass."""
    rows, cotangents, matrix = (
        _operand(step, factor).map(lambda x: x.reshape(1, x.shape[:-1].numel(), x.shape[-1]))
        for factor in (x, grad, weight)
    )
    return [
        _matmul(step.graph, cotangents, matrix).reshape(x.shape),
        _matmul(step.graph, cotangents.map(lambda x: x.mT), rows)[0],
        step.graph.union_over(cotangents.labels, [1]).flatten(),
    ]


class _Convolution:
    """A convolution as a matrix product of patches, from an *image* to its *features*.

    A transposed convolution goes from features to an image. With `G` groups, a batch of `B`, `P`
    patches of `K` taps, and `I` and `O` channels in a group, the three factors are laid out as
    image `[G, B·P, I·K]`, kernel `[G, O, I·K]` and features `[G, B·P, O]`.
    """

    def __init__(self, step: Step, image: Tensor, kernel: Tensor, features: Tensor) -> None:
        self._step, self._tensors = step, (image, kernel, features)
        self._groups = step.arguments["groups"]
        geometry = [step.arguments[key] for key in ("stride", "padding", "dilation")]
        tables = sliding(image.shape[2:], features.shape[2:], kernel.shape[2:], *geometry)
        self._taps = flat_windows(tables, image.shape[2:])  # [P, K], with -1 for padding

    def image(self) -> Tensor:
        image, _, _ = self._tensors
        sent = _matmul(self._step.graph, self._features(), self._kernel())
        sent = sent.unflatten(1, (len(image), len(self._taps))).unflatten(
            3, (-1, self._taps.shape[1])
        )
        sent = sent.permute(1, 0, 3, 2, 4).flatten(3)  # [B, G, I, P·K]
        taps = self._taps.flatten()
        sources = (taps >= 0).nonzero()[:, 0]
        size = math.prod(image.shape[2:])
        return self._step.graph.spread(sent, 3, sources, taps[sources], size).reshape(image.shape)

    def kernel(self) -> Tensor:
        sent = _matmul(self._step.graph, self._features().map(lambda x: x.mT), self._image())
        return sent.reshape(self._tensors[1].shape)

    def features(self) -> Tensor:
        _, _, features = self._tensors
        sent = _matmul(self._step.graph, self._image(), self._kernel().map(lambda x: x.mT))
        sent = sent.unflatten(1, (len(features), len(self._taps)))
        return sent.permute(1, 0, 3, 2).reshape(features.shape)

    def _image(self) -> Operand:
        def patches(x: Tensor) -> Tensor:
            taps = torch.nn.functional.pad(x.flatten(2), (0, 1))[..., self._taps]  # [B, G·I, P, K]
            taps = taps.unflatten(1, (self._groups, -1)).permute(1, 0, 3, 2, 4)
            return taps.flatten(3).flatten(1, 2)

        return _operand(self._step, self._tensors[0]).map(patches)

    def _kernel(self) -> Operand:
        kernel = _operand(self._step, self._tensors[1])
        return kernel.map(lambda x: x.flatten(1).unflatten(0, (self._groups, -1)))

    def _features(self) -> Operand:
        def rows(x: Tensor) -> Tensor:
            return x.flatten(2).unflatten(1, (self._groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)

        return _operand(self._step, self._tensors[2]).map(rows)


@rule("convolution")
def convolution(step: Step, x: Tensor, kernel: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    if step.arguments["transposed"]:
        labels = _Convolution(step, step.results[0], kernel, x).image()
    else:
        labels = _Convolution(step, x, kernel, step.results[0]).features()
    return step.graph.union(labels, step.labels(bias).reshape(-1, *[1] * (x.ndim - 2)))


@rule("convolution_backward")
def convolution_backward(
    step: Step, grad: Tensor, x: Tensor, kernel: Tensor, *_: Any
) -> list[Tensor | None]:
    transposed = step.arguments["transposed"]
    product = _Convolution(step, *((grad, kernel, x) if transposed else (x, kernel, grad)))
    parts: list[Callable[[], Tensor]] = [
        product.features if transposed else product.image,
        product.kernel,
        lambda: step.graph.union_over(step.labels(grad), [0, *range(2, grad.ndim)]).flatten(),
    ]
    wanted = step.arguments["output_mask"]
    return [part() if flag else None for part, flag in zip(parts, wanted, strict=True)]
