"""Draws from `random` and NumPy are noticed and undone, wherever a function keeps its generator."""

import random
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

from functx import transformable
from functx._effects.generators import Generators
from functx._effects.reach import reachable

GLOBAL = np.random.default_rng(0)
helpers = ModuleType("helpers")
helpers.rng = random.Random(0)


class Noise(nn.Module):
    def forward(self):
        return self.sample()

    def sample(self):
        return GLOBAL.normal()


def closing_over(rng):
    return lambda: rng.random()


def holding(rng):
    model = nn.Sequential(nn.Sequential(nn.Identity()))
    model[0][0].settings = SimpleNamespace(sources={"noise": [rng]})
    return lambda: model[0][0].settings.sources["noise"][0].random()


DRAWS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "global": lambda: [GLOBAL.random() for _ in range(2)],
    "global of a module": lambda: helpers.rng.random(),
    "global of a method": Noise(),
    "closure": closing_over(random.Random(0)),
    "wrapped": transformable(closing_over(np.random.RandomState(0))),
    "default": lambda rng=np.random.default_rng(0): rng.random(),  # noqa: B008
    "partial": partial(lambda rng: rng.random(), rng=np.random.Generator(np.random.Philox(0))),
    "method": np.random.default_rng(0).random,
    "bits": np.random.SFC64(0).random_raw,
    "attribute": holding(np.random.default_rng(0)),
    "scipy": partial(scipy.stats.norm().rvs, random_state=np.random.default_rng(0)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draw_is_noticed_and_undone(name):
    generators = Generators(reachable(f := DRAWS[name]))
    assert generators.drawn() is None
    first = f()
    assert generators.drawn() in ("random", "numpy.random")
    generators.rewind()
    assert generators.drawn() is None
    assert f() == first


@pytest.mark.parametrize("normal", [np.random.randn, random.gauss])
def test_second_normal_of_a_pair_is_a_draw_though_it_takes_no_new_bits(normal):
    for _ in range(3):
        generators = Generators([])
        normal()
        assert generators.drawn()


def test_generators_among_many_arguments():
    sources = [random.Random(seed) for seed in range(300)]
    generators = Generators(reachable(({"sources": sources},)))
    sources[-1].random()
    assert generators.drawn() == "random"


def test_data_and_libraries_are_not_walked():
    rows, source = [(torch.ones(1), [at]) for at in range(1000)], random.SystemRandom()
    objects = reachable(lambda: (np.sum(rows), scipy.stats.norm, source))
    assert len(objects) < 20
    assert Generators(objects).drawn() is None
