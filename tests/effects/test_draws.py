"""Watching and repeating random draws."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from functx._effects.draws import Draws, watching_draws

OWN = torch.Generator()
DRAWS = {
    "rand": lambda: torch.rand(5),
    "randn_like": lambda: torch.randn_like(torch.ones(40)),
    "randint": lambda: torch.randint(3, 1000, (5,)),
    "randperm": lambda: torch.randperm(20),
    "dropout": lambda: F.dropout(torch.ones(50)),
    "native_dropout": lambda: torch.native_dropout(torch.ones(50), 0.5, True)[0],
    "rrelu": lambda: F.rrelu(-torch.ones(5), training=True),
    "poisson": lambda: torch.poisson(torch.full((9,), 50.0)),
    "out": lambda: torch.rand(5, out=torch.empty(5)),
    "own generator": lambda: torch.rand(5, generator=OWN),
    "own generator by position": lambda: torch.poisson(torch.full((9,), 50.0), OWN),
    "attention": lambda: F.scaled_dot_product_attention(*torch.ones(3, 1, 2, 9, 4), dropout_p=0.5),
    "vmap": lambda: torch.vmap(F.dropout, randomness="different")(torch.ones(3, 20)),
}


def seed():
    torch.manual_seed(0)
    OWN.manual_seed(1)


def in_another_thread(f):
    other = threading.Thread(target=f)
    other.start()
    other.join()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_blocks_repeat_the_first_and_advance_the_generator_once(draw):
    seed()
    wanted = [draw() for _ in range(4)]
    seed()
    draws = Draws()
    with draws.repeating() as made:
        assert_close([draw(), draw()], wanted[:2])
    assert len(made) == 2
    assert_close(draw(), wanted[2])
    with draws.repeating():  # Beyond the record, a block draws afresh.
        assert_close([draw(), draw(), draw()], [*wanted[:2], wanted[3]])


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_refused_draw_leaves_the_generator_alone(draw):
    def refuse(draw):
        raise ValueError(f"{draw.name} on {draw.device}")

    before = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"aten::\w+ on cpu"), watching_draws(refuse):
        draw()
    assert torch.equal(torch.get_rng_state(), before)


def test_random_operators_that_are_switched_off_draw_nothing():
    x, lstm, seen = torch.ones(1, 2, 3, 4), torch.nn.LSTM(4, 2, 2, dropout=0.5).eval(), []
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), watching_draws(seen.append):
            F.scaled_dot_product_attention(x, x, x)
            F.rrelu(x)
            F.dropout(x, training=False)
            F.dropout(x, 0.0)
            lstm(x[0])
    assert not seen


def test_other_threads_are_neither_noticed_nor_rewound():
    seen, theirs, draws, ours = [], [], Draws(), []
    with watching_draws(seen.append):
        in_another_thread(lambda: torch.rand(1))
    assert not seen
    for _ in range(2):
        with draws.repeating():
            first = torch.rand(2)
            in_another_thread(lambda: theirs.append(torch.rand(2)))
            ours.append([first, torch.rand(2)])
    assert_close(*ours)
    assert not torch.equal(*theirs)


def test_a_record_made_inside_a_repeat_holds_what_was_drawn():
    outer, results, seen = Draws(), [], []
    with watching_draws(seen.append):
        for _ in range(2):
            inner = Draws()
            with outer.repeating() as made:
                for _ in range(2):
                    with inner.repeating():
                        results.append(torch.rand(3))
            assert len(made) == 1
    assert_close(results, results[:1] * 4)
    assert len(seen) == 1


def test_meta_tensors_have_no_generator():
    draws = Draws()
    for _ in range(2):
        with draws.repeating() as made:
            torch.rand(2, device="meta")
        assert [draw.device.type for draw in made] == ["meta"]
