"""What a mode asks about the tensors that it remembers."""

import torch
from torch.func import functionalize, grad, vmap

from functx._torch.intercepting import intercepting
from functx._torch.watched import (
    extremes,
    operator_watcher,
    saving_hook,
    traced_graph_id,
    writes_to,
)


def test_extremes_span_the_examples_and_no_mode_sees_them():
    found, seen = [], []
    x = torch.tensor([[-3.0, 1], [2, 0.5]])
    vmap(grad(lambda x: (found.append(extremes(x)), x.sum())[1]))(x)
    with intercepting(lambda op, args, kwargs: (seen.append(op), op(*args, **kwargs))[1]):
        found.append(extremes(x, absolute=True))
        assert operator_watcher() is not None
    assert found == [(-3, 2), (0.5, 3)]
    assert not seen
    assert operator_watcher() is None
    assert extremes(x.to("meta")) is None


def test_a_write_through_a_view_is_counted_everywhere():
    def f(x):
        y = x + 1
        before = writes_to(y)
        z = y * 2
        unchanged = writes_to(y) == before
        y.mT[0] += 1
        return z if unchanged and writes_to(y) != before else 0 * z

    torch.compiler.reset()
    for g in (
        f,
        vmap(f),
        functionalize(f),
        torch.compile(vmap(f), fullgraph=True, backend="eager"),
    ):
        assert g(torch.ones(2, 2, 2)).all()


def test_a_branch_is_a_graph_of_its_own():
    def f(x):
        outer = traced_graph_id()

        def branch(x):
            return x + (traced_graph_id() != outer)

        return torch.cond(x > 0, branch, branch, (x,)) + (traced_graph_id() == outer)

    torch.compiler.reset()
    assert torch.compile(f, fullgraph=True, backend="eager")(torch.zeros(())) == 2


def test_the_hook_that_saves():
    assert saving_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert saving_hook() is torch.clone
