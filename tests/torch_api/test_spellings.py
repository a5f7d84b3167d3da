"""How a function mode meets an operator."""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from functx._torch.spellings import body_of, is_mode_on, spellings


class Calls(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_every_spelling_is_listed():
    x, aten = torch.eye(2), torch.ops.aten
    with Calls() as calls:
        torch.det(x), x.det(), torch.linalg.det(x), aten.det(x), aten.linalg_det.default(x)
    assert set(calls.seen) <= {*spellings("det"), *spellings("linalg_det")}
    assert aten.linalg_det.out not in spellings("linalg_det")
    assert spellings("no_such_operator") == []


def test_a_mode_sees_the_operators_in_a_body():
    x = torch.ones(2)
    with Calls() as calls:
        F.glu(x), body_of(F.glu)(x)
    assert calls.seen[0] is F.glu
    assert calls.seen[-1] is torch.ops.aten.glu  # which the compiler too shows to a mode


def test_attention_s_body_takes_the_quicker_projection():
    layer, x = torch.nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    weights = (layer.in_proj_weight, layer.in_proj_bias)
    rest = (4, 2, *weights, None, None, False, 0.0, layer.out_proj.weight, layer.out_proj.bias)
    for keys in (x.cos(), x):
        with Calls() as calls:
            got = body_of(F.multi_head_attention_forward)(x, keys, keys, *rest)
        torch.testing.assert_close(got, layer(x, keys, keys))
    assert torch.Tensor.unbind in calls.seen


def test_a_mode_is_found_under_another():
    assert not is_mode_on(Calls)
    with Calls(), torch.device("cpu"):
        assert is_mode_on(Calls)
