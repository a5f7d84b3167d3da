"""`grid_sample`: each point of the grid reads a few pixels, or any if the point can move."""

from typing import Any

import torch
from torch import Tensor

from functx._sparse.detection.graph import FIXED
from functx._sparse.detection.step import Step, rule

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER = 0, 1
_PERIOD = 7  # Along an axis, a point reads no pixel that is over three from its nearest.


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def sample(step: Step, image: Tensor, grid: Tensor, *_: Any) -> Tensor:
    moving, points, pixels = _reads(step, image, grid)
    labels = _sent(step, image, pixels, points, moving.numel())
    anywhere = step.graph.union_over(_by_channel(step.labels(image), 3), [-1])
    labels = labels.view(len(labels), *moving.shape)
    labels = step.graph.union(labels, anywhere * (moving != FIXED), moving)
    return labels.transpose(0, 1).reshape(step.shape)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward")
def sample_backward(step: Step, *_: Any) -> list[Tensor]:
    grad, grid = step.arguments["grad_output"], step.arguments["grid"]
    image = step.arguments["input" if "input" in step.arguments else "self"]
    moving, points, pixels = _reads(step, image, grid)
    graph, cotangent = step.graph, _by_channel(step.labels(grad), 3)

    of_image = _sent(step, grad, points, pixels, len(image) * image.shape[2:].numel())
    of_image = of_image.view(len(of_image), len(image), image.shape[2:].numel())
    anywhere = graph.union_over(graph.union(cotangent * (moving != FIXED), moving), [-1])
    of_image = graph.union(of_image, anywhere).transpose(0, 1).reshape(image.shape)

    if step.arguments.get("interpolation_mode") == _NEAREST:
        return [of_image, torch.tensor(FIXED)]
    pixels_of_example = graph.union_over(step.labels(image).flatten(1), [-1])
    of_grid = graph.union(graph.union_over(cotangent, [0])[0], moving, pixels_of_example)
    return [of_image, of_grid.view(*grid.shape[:-1], 1)]


def _by_channel(labels: Tensor, ndim: int) -> Tensor:
    """`[N, C, ...]` as `[C, N, P]`, or as `[C, N·P]`."""
    return labels.transpose(0, 1).flatten(ndim - 1)


def _sent(step: Step, x: Tensor, sources: Tensor, targets: Tensor, size: int) -> Tensor:
    """`[C, size]`."""
    return step.graph.spread(_by_channel(step.labels(x), 2), 1, sources, targets, size).contiguous()


def _reads(step: Step, image: Tensor, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The labels `[N, P]` of the points, and each pair of a fixed point and a pixel that it reads.

    Points and pixels are counted through the whole batch.
    """
    moving = step.graph.union_over(step.labels(grid), [-1]).flatten(1)
    points = (moving.flatten() == FIXED).nonzero()[:, 0]
    pixels = points // max(moving.shape[1], 1)
    for axis, size in enumerate(image.shape[2:]) if len(points) else ():
        near, is_read = _along_axis(step, grid, axis, size)
        pair, tap = is_read[points].nonzero().T
        points, pixels = points[pair], pixels[pair] * size + near[points[pair], tap]
    return moving, points, pixels


def _along_axis(step: Step, grid: Tensor, axis: int, size: int) -> tuple[Tensor, Tensor]:
    """For each point, `[N·P, K]` pixels around it along an axis, and whether it reads them.

    Sampling a ramp finds the point, and sampling combs finds the weights as torch rounds them.
    """
    axes, period = grid.shape[-1], min(_PERIOD, size)
    mode, padding = (step.arguments.get(key, 0) for key in ("interpolation_mode", "padding_mode"))
    corners = step.arguments.get("align_corners", True)  # cuDNN's kernel has no options.
    kernel = torch.grid_sampler_2d if axes == 2 else torch.grid_sampler_3d
    kept = (
        torch.arange(axes).to(grid.device) == axes - 1 - axis
    )  # The grid has the last axis first.
    on_axis = torch.where(kept, grid, 0).reshape(1, -1, *[1] * (axes - 1), axes)

    def sampled(profiles: Tensor, dtype: torch.dtype, mode: int, padding: int) -> Tensor:
        image = profiles.view(1, len(profiles), *[size if at == axis else 1 for at in range(axes)])
        image = image.to(grid.device, dtype)
        return (
            kernel(image, on_axis.to(dtype), mode, padding, corners).view(len(profiles), -1).T.cpu()
        )

    ramp, wide = torch.arange(size)[None], torch.promote_types(grid.dtype, torch.float32)
    centres = sampled(ramp, wide, _BILINEAR, _BORDER if padding == _ZEROS else padding)
    starts = (centres.nan_to_num(0).round().long() - _PERIOD // 2).clamp(0, size - period)
    near = starts + torch.arange(period)
    weights = sampled(ramp % period == torch.arange(period)[:, None], grid.dtype, mode, padding)
    return near, weights.gather(1, near % period) != 0
