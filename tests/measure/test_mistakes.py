"""The comparisons with the oracle can fail: each mistake that a decoder might make is put in, and must be caught."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from eaglekit import Code
from eaglekit.drafters.layers import DecoderLayer
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.measure.live import speculator
from eaglekit.measure.live.cache import LiveCache
from eaglekit.measure.live.speculator import Speculator
from eaglekit.measure.replay.batch import ReplayBatch
from tests.support import targets
from tests.support.zoo import (
    codes,
    counters,
    oracle_counters,
)


def without_last_residual(forward, layer, *arguments, **options):
    outputs = []
    with layer.mlp.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        forward(layer, *arguments, **options)
    return outputs[0]


def with_a_final_norm(run_layers, *arguments):
    hidden = run_layers(*arguments)
    return torch.rms_norm(hidden, hidden.shape[-1:])


def into_a_copy(rewind, cache, count):
    return rewind(replace(cache, caches=copy.deepcopy(cache.caches)), count)


def as_absolute_ids(token_ids, drafter):
    return token_ids(drafter) - np.arange(drafter.draft_vocab_size)


# A drafter, a function of the package, and what replaces it. The replacement is given the right function first.
MISTAKES = {
    "lost last residual": ("eagle1", DecoderLayer, "forward", without_last_residual),
    "added final norm": ("eagle1", DraftModel, "run_layers", with_a_final_norm),
    "unshifted inputs in replay": (
        "eagle3",
        ReplayBatch,
        "following_tokens",
        lambda right, batch: right(batch).roll(1),
    ),
    "unshifted inputs in live": ("eagle3", speculator, "following_tokens", lambda _right, prompt, _first: prompt),
    "rejected drafts left in the cache": ("eagle3", LiveCache, "rewind", into_a_copy),
    "absolute d2t": ("eagle3", Drafter, "token_ids", as_absolute_ids),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_decoder_mistakes_are_caught(zoo, monkeypatch, mistake):
    variant, owner, name, wrong = MISTAKES[mistake]
    pair = zoo.pair("llama", variant)

    def agrees():
        live, replayed = zoo.validate(pair, live=True), zoo.validate(pair)
        logits = torch.allclose(zoo.logits(pair.draft), zoo.oracle_logits(pair.config, pair.weights), atol=1e-3)
        return logits and counters(live) == counters(replayed) == oracle_counters(pair)

    assert agrees()
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: wrong(right, *arguments, **options))
    assert not agrees()


def test_live_tells_a_real_difference_from_a_near_tie(zoo, pair, monkeypatch, tmp_path):
    verify = Speculator.verify

    def with_other_tokens(*arguments):
        verified = verify(*arguments)
        return replace(verified, tokens=verified.tokens ^ 1)

    monkeypatch.setattr(Speculator, "verify", with_other_tokens)
    report = zoo.validate(pair, live=True)
    assert Code.OUTPUT_DIFFERS in codes(report)
    assert report.live.differences == 6

    # Give each token a twin with the same logit, so that swapping the two is a tie.
    model = targets.make_target("llama", tmp_path / "twins")
    model.lm_head.weight.data[1::2] = model.lm_head.weight.data[::2]
    model.save_pretrained(tmp_path / "twins")
    report = zoo.validate(replace(pair, target=tmp_path / "twins"), live=True)
    assert Code.OUTPUT_DIFFERS in codes(report, "warning") - codes(report)
    assert (report.live.near_ties, report.live.identical_share) == (6, 0)
