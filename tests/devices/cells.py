"""The fused recurrent cells that torch calls on any device but the CPU, in plain operators."""

import torch


def gru_cell(inputs, hiddens, h, input_bias=None, hidden_bias=None):
    a, b, c = _biased(inputs, input_bias).chunk(3, 1)
    d, e, f = _biased(hiddens, hidden_bias).chunk(3, 1)
    reset, update = (a + d).sigmoid(), (b + e).sigmoid()
    new = (c + reset * f).tanh()
    return new + update * (h - new), torch.cat([reset, update, new, h, f], 1)


def gru_cell_backward(grad, saved, has_bias):
    reset, update, new, h, f = saved.chunk(5, 1)
    of_new = grad * (1 - update) * (1 - new**2)
    shared = [of_new * f * reset * (1 - reset), grad * (h - new) * update * (1 - update)]
    inputs, hiddens = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    biases = (inputs.sum(0), hiddens.sum(0)) if has_bias else (None, None)
    return inputs, hiddens, grad * update, *biases


def lstm_cell(inputs, hiddens, c, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(inputs, input_bias) + _biased(hiddens, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(of_h, of_c, before, c, saved, has_bias):
    i, f, g, o = saved.chunk(4, 1)
    of_h, of_c = (0 if x is None else x for x in (of_h, of_c))
    of_c = of_c + of_h * o * (1 - c.tanh() ** 2)
    gates = [of_c * g * i * (1 - i), of_c * before * f * (1 - f), of_c * i * (1 - g**2)]
    gates = torch.cat([*gates, of_h * c.tanh() * o * (1 - o)], 1)
    return gates, of_c * f, gates.sum(0) if has_bias else None


def _biased(gates, bias):
    return gates if bias is None else gates + bias


CELLS = {
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
}
