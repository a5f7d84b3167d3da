"""Patches."""

import torch
import torch.nn.functional as F

from benchmarks.bench_segments import small_cases, with_gradient
from benchmarks.harness import KEEP_MEMORY, Work, case, peak_bytes
from functx import fold, normalized_unfold, patch_counts, patchwise, scale_grad, unfold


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


@case("The same, with glibc keeping freed memory", target=1.25, environment=KEEP_MEMORY)
def patch_loss_without_page_faults(scale: int) -> Work:
    return patch_loss(scale)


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


@case("`fold`: 4×16×128×128 from 5×5 patches at step 2, forward and backward", target=1)
def fold_images(scale: int) -> Work:
    shape = (4 * scale, 16, 128, 128)
    patches, cotangent = torch.randn(*shape[:2], 62, 62, 5, 5), torch.randn(shape)
    # Each side gets the patches in its own layout, and returns their gradient in that layout.
    columns = patches.permute(0, 1, 4, 5, 2, 3).reshape(shape[0], 16 * 25, 62 * 62)
    native = with_gradient(lambda c: F.fold(c, shape[2:], 5, stride=2), columns, cotangent)

    def baseline():
        image, gradient = native()
        return image, gradient.view(*shape[:2], 5, 5, 62, 62).permute(0, 1, 4, 5, 2, 3)

    ours = with_gradient(lambda p: fold(p, shape, (2, 3), 2), patches, cotangent)
    return Work(ours, {"`F.fold`": baseline})


@case("`patchwise`: 4×1024×512, 64×64 tiles at step 32, chunks of 16, forward only")
def tiled_function(scale: int) -> Work:
    x = torch.randn(4, 1024 * scale, 512)
    window = torch.hann_window(128)[1::2].outer(torch.hann_window(128)[1::2])

    def f(tile):
        return (tile - tile.mean((1, 2), keepdim=True)).tanh()

    def looped():
        sums, weights = torch.zeros_like(x), torch.zeros_like(x[0])
        for i in range(0, x.shape[1] - 63, 32):
            for j in range(0, x.shape[2] - 63, 32):
                sums[:, i : i + 64, j : j + 64] += f(x[:, i : i + 64, j : j + 64]) * window
                weights[i : i + 64, j : j + 64] += window
        return sums.div_(weights)

    def ours():
        return patchwise(f, (1, 2), 64, 32, window="hann", chunk_size=16)(x)

    note = f"{(peak_bytes(ours) - x.nbytes) / 1e6:.1f} MB beyond its input and output"
    return Work(ours, {"a loop over tiles": looped}, tolerance=1e-3, note=note)


def _small_fold():
    # Positions lie innermost in memory, so that `F.fold` gets its own layout as a view.
    patches = torch.randn(1, 2, 3, 3, 5, 5).permute(0, 1, 4, 5, 2, 3)

    def bare(patches):
        return F.fold(patches.permute(0, 1, 4, 5, 2, 3).view(1, 18, 25), (11, 11), 3, stride=2)

    return lambda patches: fold(patches, (1, 2, 11, 11), (2, 3), 2), {"`F.fold`": bare}, patches


def _small_scale_grad():
    bare = {"`x.detach() + s * (x - x.detach())`": lambda x: x.detach() + 0.5 * (x - x.detach())}
    return lambda x: scale_grad(x, 0.5), bare, torch.randn(64, 8)


small_cases("fold", "`fold`: 2×11×11 from 3×3 patches at step 2", _small_fold)
small_cases("scale_grad", "`scale_grad`: 64×8", _small_scale_grad)
