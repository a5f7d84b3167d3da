"""Which Python assignments are undone."""

import torch
from torch import nn

from functx._effects.bindings import Bindings
from functx._effects.reach import reachable

CALLS = 0


class Counter:
    def __init__(self):
        self.count, self.stop, self.totals = 0, False, {"seen": 0}


def test_numbers_and_tensors_are_put_back_and_flags_and_logs_are_not():
    counter, step, log = Counter(), torch.zeros(()), []
    first = step

    def f():
        global CALLS
        nonlocal step
        CALLS, step, counter.count, counter.stop = CALLS + 1, step + 1, 1, True
        counter.totals["seen"] += 5
        log.append("ran")

    bindings = Bindings(reachable(f))
    f()
    assert len(bindings.assigned()) == 4
    bindings.undo()
    assert (CALLS, counter.count, counter.totals) == (0, 0, {"seen": 0}) and step is first
    assert counter.stop and log == ["ran"] and not bindings.assigned()


def test_a_module_loses_the_names_that_it_has_gained():
    module = nn.Sequential(nn.BatchNorm1d(2))
    layer, mean = module[0], module[0].running_mean
    bindings = Bindings(reachable(module))
    layer.cache, layer.running_mean, layer.momentum = [], mean + 1, None
    layer.register_buffer("extra", torch.ones(1))
    bindings.undo()
    assert layer.running_mean is mean and layer.momentum == 0.1
    assert not hasattr(layer, "cache") and not hasattr(layer, "extra")
