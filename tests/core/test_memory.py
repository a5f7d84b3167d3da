import re
from pathlib import Path

import pytest
import torch

from functx import masked_jacrev, params_of, per_sample_jacrev, segment_reduce, unfold, unique
from functx._core import memory


def test_the_check_counts_each_example_of_a_vmap():
    def ask(x, **options):
        memory.check_fits(memory.memory_bytes(x.device) // 2, x.device, "it", "shrink", **options)
        return x

    xs = torch.ones(3, 2)
    torch.vmap(ask)(xs)
    with pytest.raises(ValueError, match=r"it would take .* GiB, over the limit .*; shrink"):
        torch.vmap(lambda x: ask(x, per_example=[x]))(xs)


def inverse():
    return unique(torch.zeros(2**23), return_inverse=True)[1]


def segment_gradient():
    x = torch.ones(2**10, 2**14, requires_grad=True)
    return torch.autograd.grad(segment_reduce(x, torch.arange(2**10) % 3).sum(), x)[0]


def flat_jacobian():
    layer = torch.nn.Linear(2**14, 1)
    return per_sample_jacrev(layer, flat=True)(params_of(layer), torch.ones(2**10, 2**14))


def rows_of_a_jacobian():
    w = torch.randn(2**7, 2**9, requires_grad=True)
    xs = torch.randn(2**8, 2**9) / 30
    got = torch.vmap(masked_jacrev(lambda x: (x @ w.T).sin().cumsum(0)))(xs)
    torch.testing.assert_close(got[-1, 0], (w[0] @ xs[-1]).cos() * w[0])
    assert got.requires_grad
    return got


def small_patches():
    return unfold(torch.ones(2**23, requires_grad=True), 0, 2)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    "result", [inverse, segment_gradient, flat_jacobian, rows_of_a_jacobian, small_patches]
)
def test_large_result_is_marked_for_huge_pages(result):
    x = result()
    regions = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.S | re.M
    )
    middle = x.data_ptr() + x.nbytes // 2
    (flags,) = [flags for start, end, flags in regions if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()
