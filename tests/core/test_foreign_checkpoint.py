"""Meeting `torch.utils.checkpoint` under a transform."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from functx._core.foreign_checkpoint import explaining_torch_checkpoint


def own_fault(x):
    raise RuntimeError("saved tensor hooks and setup_context")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_refusal_points_to_functx_s_checkpoint(reentrant):
    f = partial(checkpoint, torch.sin, use_reentrant=reentrant)
    with pytest.raises(ValueError, match=r"functx\.checkpoint"), explaining_torch_checkpoint():
        torch.func.jacrev(f)(torch.ones(2))


def test_so_does_one_in_the_backward_pass():
    y = checkpoint(torch.sin, x := torch.ones((), requires_grad=True), use_reentrant=True)
    with pytest.raises(ValueError, match=r"functx\.checkpoint"), explaining_torch_checkpoint():
        torch.autograd.grad(y, x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("block", [own_fault, torch.inverse])
def test_the_user_s_errors_come_through(block, reentrant):
    with pytest.raises(RuntimeError), explaining_torch_checkpoint():
        checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=reentrant)


def test_other_saved_tensor_hooks_are_not_blamed_on_it():
    def f(x):
        with torch.autograd.graph.save_on_cpu():
            return x.sin()

    with pytest.raises(RuntimeError), explaining_torch_checkpoint():
        torch.func.jacrev(f)(torch.ones(2))


def test_it_compiles():
    @torch.compile(fullgraph=True, backend="eager")
    def f(x):
        with explaining_torch_checkpoint():
            return x + 1

    assert f(torch.ones(())) == 2
