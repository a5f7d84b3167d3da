"""What the dispatcher knows of autocast."""

import torch

from functx._torch.autocast import is_any_autocast, is_cast_on_cpu, resume_autocast
from functx._torch.intercepting import intercepting

LIBRARY = torch.library.Library("functx_autocast", "FRAGMENT")
for _name in ("gram", "wide_gram"):
    LIBRARY.define(f"{_name}(Tensor x) -> Tensor")
    LIBRARY.impl(_name, lambda x: x @ x.T, "CPU")
torch.library.register_autocast("functx_autocast::wide_gram", "cpu", torch.float32, lib=LIBRARY)


def test_the_operators_that_it_covers():
    assert all(map(is_cast_on_cpu, ["linear", "fft_fft", "ctc_loss"]))
    assert not is_cast_on_cpu("sin")


def test_it_resumes_inside_an_operator():
    def handler(op, args, kwargs):
        resume_autocast(op)
        return op(*args, **kwargs)

    x, ops = torch.ones(2, 2), torch.ops.functx_autocast
    with intercepting(handler):
        with torch.autocast("cpu"):
            assert is_any_autocast()
            assert (ops.gram(x).dtype, ops.wide_gram(x).dtype) == (torch.bfloat16, torch.float32)
        assert not is_any_autocast()
        assert ops.gram(x).dtype == torch.float32
