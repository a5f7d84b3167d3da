import re
from pathlib import Path

import pytest
import torch

from functx._core.memory import on_huge_pages


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux")
def test_large_tensor_is_marked_for_huge_pages():
    x = on_huge_pages(torch.empty(2**26, dtype=torch.uint8))
    regions = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.S | re.M
    )
    middle = x.data_ptr() + 2**25
    (flags,) = [flags for start, end, flags in regions if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()
