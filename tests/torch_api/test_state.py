import weakref

import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.utils.checkpoint import checkpoint

from functx._torch.graph import leaf_of, matrix_product, saved
from functx._torch.modules import buffer_table, child_table, parameter_table
from functx._torch.operators import written_positions
from functx._torch.saved import is_packing
from functx._torch.wrappers import is_view, storage_id


def test_tables_are_what_functional_call_swaps():
    module, mine = (
        nn.BatchNorm1d(2).eval(),
        {"weight": torch.ones(2), "running_mean": torch.ones(2)},
    )
    seen = {}
    module.register_forward_hook(lambda m, *_: seen.update(parameter_table(m) | buffer_table(m)))
    functional_call(module, mine, torch.ones(1, 2))
    assert all(seen[name] is x for name, x in mine.items())


def test_aliases_share_a_storage_id_and_a_storage_lives_as_long_as_they_do():
    x, seen = torch.ones(2, 3), []
    vmap(lambda row: seen.append(storage_id(row)) or row)(x)
    assert seen[0] == storage_id(x) == storage_id(x[1].detach()) != storage_id(x.clone())
    assert storage_id(x.to_sparse()) is None
    assert (is_view(x[1]), is_view(x)) == (True, False)
    reference, view = weakref.ref(x.untyped_storage()), x[0].detach()
    del x
    assert reference() is not None
    del view
    assert reference() is None


def test_checkpointing_packs():
    seen = []
    checkpoint(lambda: seen.append(is_packing()), use_reentrant=False)
    assert (seen, is_packing()) == ([True], False)


def test_written_positions():
    assert written_positions(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert written_positions(torch.ops.aten.sin) == []
    assert written_positions(torch.Tensor.add_) is None


def test_a_matrix_product_is_read_off_its_node():
    a, b, c = (torch.randn(2, 2, requires_grad=True) for _ in range(3))
    for y, scale in [(a @ b, 1), (torch.addmm(c, a, b, alpha=3), 3)]:
        node, product = y.grad_fn, matrix_product(y.grad_fn)
        assert product.scale == scale
        assert leaf_of(node.next_functions[product.first][0]) is saved(node, product.left) is a
        assert leaf_of(node.next_functions[product.first + 1][0]) is saved(node, product.right) is b
    assert matrix_product((a * b).grad_fn) is leaf_of((a * b).grad_fn) is None


def test_the_table_of_children():
    module = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh()))
    assert child_table(module) == dict(module.named_children())
