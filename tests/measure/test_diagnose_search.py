"""The search's rules, on scores that are made up: each hypothesis has a true gain, and noise of its own."""

import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from eaglekit.measure.diagnosis import search
from eaglekit.measure.diagnosis.hypotheses import without
from eaglekit.measure.diagnosis.scores import _OCTAVES, Scores, gain
from eaglekit.measure.diagnosis.search import Search, Verdict

SLOTS = 64  # of a prompt


class Flags:
    """A hypothesis is some of these, switched on."""

    def coordinates(self):
        return [
            lambda held, name=name: [without(held, name) if name in held else held | {name: True}] for name in "abc"
        ]

    def simpler(self, hypothesis):
        return [without(hypothesis, name) for name in hypothesis]

    def usual(self, hypothesis):
        return []

    def subjects(self, hypothesis):
        return set(hypothesis)


@pytest.fixture
def verdict(monkeypatch):
    def find(gains, prompts, *, noise=0.5, drafts=0.4, held_out_share=1):
        """`gains` is by the flags that are on; any other set loses a nat. A gain comes with so many accepted drafts."""

        def score(hypothesis, slots, _steps, *, held_out):
            name = "".join(sorted(hypothesis))
            size = (len(slots), SLOTS)
            spread = np.random.default_rng([zlib.crc32(name.encode()), held_out]).normal(0, noise * bool(name), size)
            own = ({"": 0} | gains).get(name, -1) * (held_out_share if held_out else 1)
            values = (own + spread - spread.mean()).ravel()
            by_scale = np.tile(values[:, None], len(_OCTAVES))
            accepted = drafts * own + 0.4 * (values - own)
            return Scores(by_scale, accepted, np.repeat(slots, SLOTS), np.full(len(values), held_out))

        monkeypatch.setattr(search, "score", score)
        picking, held_out = (tuple(range(start, prompts, 2)) for start in (0, 1))
        halves = SimpleNamespace(heats=[picking], picking=[picking], held_out=[held_out], part_count=1)
        return Search(space=Flags(), load=dict, halves=halves, required={}, steps=2, progress=lambda *_: None).verdict()

    return find


def test_the_best_change_is_not_hidden_by_two_that_make_up_for_it(verdict):
    assert verdict({"a": 0.1, "ab": 0.2, "c": 0.3}, 32) == Verdict({"c": True})


@pytest.mark.parametrize(("both", "repair"), [(0.52, "a"), (0.7, "ab")])
def test_each_change_must_earn_its_place(verdict, both, repair):
    assert verdict({"a": 0.5, "ab": both}, 256) == Verdict(dict.fromkeys(repair, True))


def test_a_fault_that_few_prompts_cannot_show_is_neither_guessed_nor_passed(verdict):
    assert verdict({"a": 0.07}, 4) == Verdict({}, undecided={"a": True})
    assert verdict({"a": 0.07}, 64) == Verdict({"a": True})


def test_a_drafter_is_sound_only_once_every_fault_is_ruled_out(verdict):
    assert verdict({"a": 0.0}, 2, noise=1) == Verdict({}, undecided={"a": True})
    assert verdict({"a": 0.0}, 64, noise=1) == Verdict({})


def test_of_two_repairs_that_cannot_be_told_apart_neither_is_advised(verdict):
    assert verdict({"a": 0.5, "b": 0.49}, 32) == Verdict({}, undecided={"a": True})


def test_what_such_repairs_share_is_advised(verdict):
    assert verdict({"c": 1, "ac": 1.5, "bc": 1.49}, 32) == Verdict({"c": True}, undecided={"a": True, "c": True})


def test_a_change_must_hold_on_the_other_half_and_add_accepted_drafts(verdict):
    assert verdict({"a": 0.5}, 64, held_out_share=0).repair == {}
    assert verdict({"a": 0.5}, 64, drafts=0) == Verdict({})


@pytest.mark.parametrize("factor", [0.6, 0.9, 1.7])
def test_being_more_or_less_sure_gains_nothing(factor):
    logits = 3 * torch.randn(400, 50, generator=torch.Generator().manual_seed(0))
    truth = torch.multinomial((1.3 * logits).softmax(-1), 1, generator=torch.Generator().manual_seed(1))

    def likelihood(scaled):
        by_scale = torch.cat([(scaled * 2**octave).log_softmax(-1).gather(1, truth) for octave in _OCTAVES], dim=1)
        return Scores(by_scale.numpy(), *[np.zeros(400)] * 3).likelihood.mean()

    assert likelihood(factor * logits) == pytest.approx(likelihood(logits), abs=0.001)


def test_slots_that_move_together_count_as_one():
    by_prompt = np.random.default_rng(0).normal(size=16)
    found = gain(np.repeat(by_prompt, SLOTS), np.repeat(np.arange(16), SLOTS))
    assert found.error == pytest.approx(by_prompt.std(ddof=1) / 4)
