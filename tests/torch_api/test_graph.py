import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from functx._torch import kinds
from functx._torch.graph import is_reshape, operation_of, result_shape, saved
from functx._torch.kernels import is_left_aligned, pack_padded, pad_packed


def test_nodes_show_their_arguments_and_the_shape_of_their_result():
    x, w = torch.randn(2, 3), torch.randn(3, 4, requires_grad=True)
    node = torch.addmm(w[0], x, w, alpha=2).grad_fn
    assert saved(node, "mat1").equal(x)
    assert saved(node, "alpha") == 2
    assert result_shape(node) == (2, 4)


def test_negative_dims_are_recovered():
    node = torch.ones(2, 3, 4, requires_grad=True).permute(-1, 0, -2).grad_fn
    assert [dim % 3 for dim in saved(node, "dims")] == [2, 0, 1]


def test_reshapes_are_known_by_name():
    x = torch.ones(2, 1, 3, requires_grad=True)
    kept = [x[...], x.clone(), x.squeeze(), x.squeeze(1), x[None], x.view(6), x.expand(1, 2, 1, 3)]
    assert all(is_reshape(y.grad_fn) for y in [*kept, x.mT.reshape(6)])
    assert not any(is_reshape(y.grad_fn) for y in [x.mT, x.expand(2, 2, 3), x[0]])
    assert operation_of((x * x).grad_fn) == "Mul"


def test_stock_code_calls_these_kernels():
    seen = set()

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x = torch.ones(1, 2, 4)
    with Recording():
        encoder(x, src_key_padding_mask=torch.tensor([[False, True]]))
        pad_packed_sequence(pack_padded_sequence(x, [2], batch_first=True))
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))(x)
    assert torch._weight_norm in seen
    assert seen >= {is_left_aligned, pack_padded, pad_packed}


def test_every_kind_names_nodes_of_torch():
    nodes = {name.rstrip("0123456789") for name in dir(torch._C._functions)}
    tables = [table for name, table in vars(kinds).items() if name.isupper()]
    unknown = {name for table in tables for name in table if f"{name}Backward" not in nodes}
    assert unknown == {torch.ones(1).copy_(torch.ones(1, requires_grad=True)).grad_fn.name()}
