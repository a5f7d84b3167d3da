import torch

from functx._torch.tracing import reads_earlier_tensors, steps_traced


def test_the_front_end_shows_which_steps_read_earlier_ones():
    def f(x):
        first = steps_traced()
        a = x.sin()
        last = steps_traced()
        b = x.cos()
        before = reads_earlier_tensors(first, last, last)
        return a + b, last - first, before, reads_earlier_tensors(first, last, last)

    assert torch.compile(f, backend="eager", fullgraph=True)(torch.ones(2))[1:] == (1, False, True)
