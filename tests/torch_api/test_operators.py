"""What sparsity detection assumes of torch's private API."""

import torch

from functx._torch.graph import running_node
from functx._torch.intercepting import intercepting, unwatched
from functx._torch.operators import (
    decomposition_of,
    name_of,
    named_arguments,
    pure_form_of,
    written_arguments,
)
from functx._torch.running import below_autograd, is_traced

aten = torch.ops.aten


def watching(seen):
    def handler(op, args, kwargs):
        node = running_node()
        seen.append((name_of(op), node and node.name()))
        return op(*args, **kwargs)

    return intercepting(handler, as_trace=True)


def test_a_watcher_sees_both_passes_below_the_transforms():
    seen, x = [], torch.ones(2, 3)
    with watching(seen):
        torch.vmap(torch.func.grad(lambda x: x.sin().sum()))(x)
    assert {("aten::sin", None), ("aten::cos", "SinBackward0")} <= set(seen)


def test_a_watcher_counts_as_a_trace_and_can_be_hidden_from():
    seen = []
    with watching(seen):
        assert is_traced()
        with unwatched():
            assert not is_traced()
            torch.ones(2)
    assert not seen
    assert not is_traced()


def test_schemas():
    x = torch.ones(2)
    assert name_of(aten.add_.Tensor) == "aten::add_"
    assert named_arguments(aten.add.Tensor, (x, 2), {}) == {"self": x, "other": 2, "alpha": 1}
    assert written_arguments(aten.add.Tensor) == written_arguments(aten.view.default) == []
    assert written_arguments(aten.add_.Tensor) == ["self"]
    assert written_arguments(aten.add.out) == ["out"]


def test_decompositions():
    x = torch.arange(4.0)
    for op, args in (
        (aten._softmax.default, (x, 0, False)),  # from the table
        (aten.diff.default, (x,)),  # composite
        (torch.ops.prims.sin.default, (x,)),
    ):
        torch.testing.assert_close(decomposition_of(op)(*args), op(*args))
    assert decomposition_of(aten._cdist_backward.default) is None


def test_kernels_run_below_autograd():
    seen = []
    with intercepting(
        lambda op, args, kwargs: seen.append(below_autograd()) or op(*args, **kwargs)
    ):
        seen.append(below_autograd())
        torch.ones(2)
    assert seen == [False, True]


def test_an_operator_that_writes_has_a_pure_form_with_its_arguments():
    aten = torch.ops.aten
    assert pure_form_of(aten.add_.Tensor) == pure_form_of(aten.add.out) == aten.add.Tensor
    assert pure_form_of(aten.zeros.out) == aten.zeros.default
    assert pure_form_of(aten.polygamma_.default) is None  # `polygamma` takes the order first.
