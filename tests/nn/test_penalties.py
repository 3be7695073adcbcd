"""Bias, penalties and filters, against transformers' processors and plain arithmetic."""

import numpy as np
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from eaglekit.nn.penalties import adjusted
from eaglekit.nn.sampling import Sampler, distribution
from eaglekit.sampling import Sampling

LOGITS = 3 * torch.randn(1, 16, generator=torch.Generator().manual_seed(0))
TOKENS = st.lists(st.integers(0, 15), max_size=12)


def ours(sampling, prompt, output, stops=frozenset()):
    sampler = Sampler(sampling, (0, 0), stops, np.unique(np.array(prompt, np.int64)))
    plain, changed = adjusted(LOGITS.expand(2, -1), [Sampler(Sampling(), (1, 0)), sampler], [output, output])
    assert torch.equal(plain, LOGITS[0])
    return changed


@given(TOKENS, TOKENS, st.floats(0.5, 2), st.floats(-2, 2), st.floats(-2, 2), st.booleans())
def test_penalties_and_bias_come_in_each_engines_order(prompt, output, repetition, presence, frequency, as_sglang):
    def repeated(logits, tokens):
        return transformers.RepetitionPenaltyLogitsProcessor(repetition)(torch.tensor([tokens], dtype=int), logits)

    counts, bias = torch.bincount(torch.tensor(output, dtype=int), minlength=16), 4 * (torch.arange(16) == 3)
    penalty = frequency * counts + presence * (counts > 0)
    expected = (
        repeated(LOGITS - penalty, output) + bias if as_sglang else repeated(LOGITS + bias, prompt + output) - penalty
    )
    sampling = Sampling(
        repetition_penalty=repetition,
        presence_penalty=presence,
        frequency_penalty=frequency,
        logit_bias=((3, 4.0),),
        as_sglang=as_sglang,
    )
    torch.testing.assert_close(ours(sampling, prompt, output), expected[0])


def test_no_stop_token_comes_before_the_least_length():
    barred = [
        ours(Sampling(min_tokens=2), [], [5] * count, {1, 7}).isinf().nonzero().flatten().tolist() for count in (1, 2)
    ]
    assert barred == [[1, 7], []]


@given(st.floats(0.01, 0.5), st.integers(1, 15), st.floats(0.3, 0.99))
def test_vllms_filters_follow_each_other_and_sglangs_each_see_the_whole(min_p, top_k, top_p):
    filters = [
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ]
    logits, settings = LOGITS / 2, {"temperature": 2, "min_p": min_p, "top_k": top_k, "top_p": top_p}
    in_turn = transformers.LogitsProcessorList(filters)(None, logits)
    torch.testing.assert_close(distribution(LOGITS, Sampling(**settings)), in_turn.softmax(-1))
    jointly = torch.stack([each(None, logits) for each in filters]).amin(0)
    torch.testing.assert_close(distribution(LOGITS, Sampling(**settings, as_sglang=True)), jointly.softmax(-1))
