"""Sampled decoding follows the target's distribution, and is accepted as often as its probabilities predict."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

import eaglekit
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.load import ModelLoader
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.measure.live.speculator import Speculator
from eaglekit.nn import sampling
from eaglekit.nn.sampling import distribution, draw
from eaglekit.options import Options
from eaglekit.prompts.conversation import Conversation, Message
from eaglekit.sampling import Sampling
from eaglekit.target.session import open_session
from eaglekit.trace.identity import Settings
from tests.support import oracle
from tests.support.zoo import CPU, assert_mixed, counters, prompt_tokens, runtime, write_prompts

SAMPLING = {"temperature": 0.9, "top_p": 0.9, "top_k": 12}
SAMPLES = 3000


def warped(logits):
    """By transformers' own processors."""
    for warper in (
        transformers.TemperatureLogitsWarper(0.9),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.9),
    ):
        logits = warper(None, logits)
    return logits.softmax(-1)


def test_the_distribution_is_transformers():
    logits = 3 * torch.randn(50, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(distribution(logits, Sampling(**SAMPLING)), warped(logits))
    assert draw(torch.tensor([[0, 0.5, 0, 0.5, 0]] * 3), torch.tensor([1e-9, 0.6, 1.0])).tolist() == [1, 3, 3]


def test_each_row_of_a_batch_keeps_its_own_sampling(pair):
    target = open_target(pair.target)
    session = open_session(target, Settings(max_new_tokens=16), placement=CPU, options=Options())
    model = ModelLoader(target, CPU).load(open_drafter(pair.draft, eaglekit.Overrides(), target)[0].drafter)
    request = session.encoder.request(Conversation(0, "", (Message("user", "why"),), (0,)), 0, [])
    settings = [Sampling(), Sampling(**SAMPLING), Sampling(temperature=2.0, seed=1), Sampling(2.0, top_k=3)]
    requests = [
        replace(
            request,
            turn=turn,
            sampler=sampling.Sampler(replace(each, max_new_tokens=16), (0, turn), session.encoder.stops),
        )
        for turn, each in enumerate(settings)
    ]

    def plain(batch):
        return [each.output_ids() for each in session.generator((2,), 1, 16).generate(batch, lambda _: None)]

    alone = [plain([each])[0] for each in requests]
    assert len(set(map(tuple, alone))) == len(settings)
    assert plain(requests) == alone
    deployment = resolve_deployment(Options(), target)
    speculator = Speculator(
        target=session.model, proposer=model, encoder=session.encoder, deployment=deployment, new_tokens=16
    )
    assert [each.tokens for each in speculator.run(requests, lambda _: None)] == alone


def second_tokens(pair):
    """For the first output position that is drafted: the target's exact distribution, the drafter's, and the chance of
    each first token."""
    prompt = prompt_tokens("why")
    first = warped(oracle.target_pass(pair.model, torch.tensor([prompt]))[0][:, -1])[0]
    tokens = torch.tensor([[*prompt, token] for token in range(64)])
    logits, hidden = oracle.target_pass(pair.model, tokens)
    embeds, states = (
        pair.model.get_input_embeddings()(tokens[:, 1:]),
        oracle.first_states(pair.config, pair.weights, hidden)[:, :-1],
    )
    drafted = oracle.draft(pair.config, pair.weights, None, embeds, states)[0][:, -1].detach()
    q = torch.zeros(64, 64).index_copy(1, oracle.token_ids(pair.weights, 56), (drafted / 0.9).softmax(-1))
    first[1] = 0  # an answer that stops at once has no second token
    return first / first.sum(), warped(logits[:, -1]), q


def misfit(pair, **decoding):
    """How many standard deviations the chi-squared statistic of live's first two tokens lies above its mean."""
    target, settings = open_target(pair.target), Settings(max_new_tokens=2, **SAMPLING)
    session = open_session(target, settings, placement=CPU, options=Options())
    model = ModelLoader(target, CPU).load(open_drafter(pair.draft, eaglekit.Overrides(), target)[0].drafter)
    requests = [
        session.encoder.request(Conversation(i, "", (Message("user", "why"),), (0,)), 0, []) for i in range(SAMPLES)
    ]
    deployment = resolve_deployment(Options(decoding=eaglekit.Decoding(k=2, **decoding, **SAMPLING)), target)
    speculator = Speculator(
        target=session.model, proposer=model, encoder=session.encoder, deployment=deployment, new_tokens=2
    )
    outputs = speculator.run(requests, lambda _: None)
    seen = Counter(tuple(output.tokens) for output in outputs if len(output.tokens) == 2)
    first, p, _ = second_tokens(pair)
    expected = first[:, None] * p * seen.total()
    cells = [(seen[tuple(cell)], float(expected[tuple(cell)])) for cell in (expected >= 5).nonzero().tolist()]
    cells.append(
        (seen.total() - sum(count for count, _ in cells), max(1.0, seen.total() - sum(mean for _, mean in cells)))
    )
    return (sum((count - mean) ** 2 / mean for count, mean in cells) - len(cells)) / math.sqrt(2 * len(cells))


@pytest.mark.quick(1)
@pytest.mark.parametrize("decoding", [{}, {"sample_drafts": True}, {"tree": eaglekit.Tree(2, 3, 6)}], ids=str)
def test_live_output_follows_the_target(pair, decoding):
    assert misfit(pair, **decoding) < 3.5


@pytest.mark.parametrize(("name", "wrong"), [("is_kept", lambda p, _q, _uniform: p > 0), ("leftover", lambda p, _q: p)])
def test_a_wrong_acceptance_rule_is_caught(pair, monkeypatch, name, wrong):
    monkeypatch.setattr(sampling, name, wrong)
    assert misfit(pair, sample_drafts=True) > 3.5


@pytest.mark.quick(2)
@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("sample_drafts", [False, True])
def test_acceptance_is_what_the_probabilities_predict(zoo, pair, tmp_path, sample_drafts, is_live):
    prompts = eaglekit.Prompts(file=write_prompts(tmp_path / "same.jsonl", ["why"] * 1500))
    options = {"k": 1, "max_k": 1, "max_new_tokens": 2, "sample_drafts": sample_drafts, **SAMPLING}
    acceptance = zoo.validate(pair, prompts=prompts, live=is_live, **options).acceptance
    first, p, q = second_tokens(pair)
    predicted = float(
        first @ (torch.minimum(p, q).sum(1) if sample_drafts else p.gather(1, q.argmax(1, keepdim=True))[:, 0])
    )
    assert 0.1 < predicted < 0.9
    assert acceptance.position_rates[0] == pytest.approx(
        predicted, abs=3.5 * math.sqrt(predicted * (1 - predicted) / acceptance.drafts)
    )


def test_live_and_replay_agree_when_sampled(zoo, pair):
    prompts = eaglekit.Prompts(file=zoo.many)
    replayed = zoo.validate(pair, prompts=prompts, seed=1, **SAMPLING)
    assert_mixed(replayed.acceptance)
    # With argmax drafts, a request draws the same numbers with and without a drafter, in any batch.
    assert counters(
        zoo.validate(pair, prompts=prompts, seed=1, live=True, options={"runtime": runtime(batch_size=33)}, **SAMPLING)
    ) == counters(replayed)
    assert counters(zoo.validate(pair, prompts=prompts, seed=2, **SAMPLING)) != counters(replayed)
    first, second = (
        zoo.validate(pair, prompts=prompts, sample_drafts=True, live=mode, **SAMPLING).acceptance
        for mode in (False, True)
    )
    assert max(first.interval[0], second.interval[0]) < min(first.interval[1], second.interval[1])
