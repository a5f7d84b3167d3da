"""Patches."""

import torch

from benchmarks.bench_segments import with_gradient
from benchmarks.harness import Work, case
from functx._patches import normalized_unfold, patch_counts, unfold


@case("Squared patch loss: 4×16×128×128, 5×5 at step 2, forward and backward", target=1.25)
def patch_loss(scale: int) -> Work:
    x = torch.randn(4 * scale, 16, 128, 128, requires_grad=True)
    counts = patch_counts(x.shape, (2, 3), 5, 2).clamp(min=1).float()

    def gradient(patches):
        return torch.autograd.grad(patches.square().sum(), x)[0]

    return Work(
        lambda: gradient(normalized_unfold(x, (2, 3), 5, 2)),
        {
            "`Tensor.unfold` twice, gradient ÷ counts": lambda: (
                gradient(x.unfold(2, 5, 2).unfold(3, 5, 2)) / counts
            )
        },
    )


@case("`unfold`: 2×4×40×40×40, 3×3×3, made contiguous, forward and backward", target=1.5)
def unfold_volume(scale: int) -> Work:
    x, cotangent = (
        torch.randn(2 * scale, 4, 40, 40, 40),
        torch.randn(2 * scale, 4, *[38] * 3, 3, 3, 3),
    )

    def side(f):
        return with_gradient(lambda x: f(x).contiguous(), x, cotangent)

    return Work(
        side(lambda x: unfold(x, (2, 3, 4), 3)),
        {
            "`Tensor.unfold` three times": side(
                lambda x: x.unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1)
            )
        },
    )
