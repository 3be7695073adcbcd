"""Every family that an engine can draft for is recorded as transformers generates, or is refused by name."""

import re
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import save_file

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Prompts
from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.io.formats.torch import to_torch
from eaglekit.recording.recorder import Recorder
from eaglekit.trace.format import read_trace
from tests.support.families.listed import draftable_families
from tests.support.families.shrinking import REACH, tiny_config, tiny_model
from tests.support.paths import ROOT
from tests.support.targets import save_tokenizer
from tests.support.zoo import STREAMED, codes, runtime, write_prompts

FAMILIES = draftable_families()
NEW_TOKENS = REACH + 3
DECODING = Decoding(max_new_tokens=NEW_TOKENS - 1, k=2, max_k=2)  # one more is recorded, for the last round
# They begin alike, as chats do. Padding the second to the first moves it by no whole block.
PROMPTS = [[0, 7, *(6 + (5 * index * length) % 41 for index in range(length))] for length in (3 * REACH, 2 * REACH + 3)]

REFUSED = {
    "blip-2": "own forward pass fails",  # without an image
    "diffusion_gemma": "see later ones",
    "gemma4_assistant": "it is a drafter",
    "gemma4_unified_assistant": "it is a drafter",
    "hrm_text": "No decoder layers",  # it has two stacks, and runs each many times
    "paligemma": "see later ones",
    "shieldgemma2": "lacks",  # a classifier, which transformers cannot load again as a language model
    "unlimited_ocr": "spares the prompt",
}
NEEDS = {"gemma3n": "timm", "inkling_mm_model": "scipy"}  # for transformers to build their towers
REFUSED |= {family: package for family, package in NEEDS.items() if not find_spec(package)}
IS_RECENT = Version(transformers.__version__) >= Version("5.27")  # 5.10's DeepSeek-V4 returns no cache
IN_EVERY_RUN = {"deepseek_v4", "kimi_k25", "minimax_m3_vl_text"} if IS_RECENT else {"llama"}


class Answer(NamedTuple):
    tokens: list
    log_probabilities: torch.Tensor  # [tokens, vocabulary]
    states: torch.Tensor  # [layers + 1, T, size]: what enters each layer, and then the final one


def tapped(model, by_layer):
    """Of several residual streams, engines take the mean. Of Qwen4's, SGLang takes what attention reads."""
    *entering, final = by_layer
    if entering[0].shape[-1] > final.shape[-1]:
        layers = model.get_decoder().layers
        is_plain = [getattr(layer, "ple", None) is None for layer in layers]  # or that state holds the n-grams' too
        mixed = (layer.attn_hyper_connection(state)[0] for layer, state in zip(layers, entering, strict=True))
        entering = [state if plain else state * torch.nan for state, plain in zip(mixed, is_plain, strict=True)]
    if model.config.model_type == "inkling2_loop":  # ids count visits, and each pass over its loop starts afresh
        entering[2:4] = entering[1], entering[1]
    return torch.stack([state[0].mean(1) if state.dim() == 4 else state[0] for state in (*entering, final)])


@torch.no_grad()
def generated(model, prompt):
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=1,
        output_hidden_states=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    states = torch.cat([tapped(model, step) for step in output.hidden_states], dim=1)
    logits = torch.cat(output.logits)
    if model.config.model_type == "cohere2_vision":  # as in vLLM; transformers leaves it out
        logits *= model.config.text_config.logit_scale
    return Answer(output.sequences[0, len(prompt) :].tolist(), logits.log_softmax(-1), states)


@torch.no_grad()
def assert_depends_on_its_context(model, prompt, states):
    other = torch.tensor([[*(token + 1 for token in prompt[:-4]), *prompt[-4:]]])  # beyond a short convolution
    final = model(input_ids=other, output_hidden_states=True).hidden_states[-1]
    expected = states[-1, len(prompt) - 1]
    assert (final[0, -1] - expected).norm() > 0.01 * expected.norm()


def assert_is_equal(trace, answers):
    for recording, (tokens, log_probabilities, states) in zip(trace.recordings, answers, strict=False):
        start = recording.answer.prompt_tokens
        assert recording.tokens.array()[start : start + NEW_TOKENS].tolist() == tokens
        rows = {layer_id: row for row, layer_id in enumerate(trace.layer_ids) if FINAL <= layer_id < len(states) - 1}
        expected = states[list(rows), : recording.slot_count]  # FINAL is -1
        found = to_torch(recording.hidden_states)[list(rows.values())]
        is_known = ~expected.isnan().all(-1)
        assert ((found - expected).norm(dim=-1) <= 1e-3 * expected.norm(dim=-1))[is_known].all()
        if fit := recording.answer.fit:
            assert fit.surprise == pytest.approx(-log_probabilities[:-1].amax(-1).sum().item(), rel=1e-3)


def assert_is_sampled_by(recording, log_probabilities):
    """A wrong scale of the logits would change no greedy answer."""
    (first, *_), probability = recording.output_ids(), recording.probabilities.array()[0]
    assert probability == pytest.approx(log_probabilities[0, first].exp().item(), rel=1e-3)


def assert_is_described(target, model):
    text = model.config.get_text_config()
    assert (target.hidden_size, target.vocab_size) == (text.hidden_size, text.vocab_size)
    assert torch.equal(to_torch(target.require("embedding")), model.get_input_embeddings().weight[: text.vocab_size])
    assert torch.equal(
        to_torch(target.require("head")), (model.get_output_embeddings() or model.language_model.lm_head).weight
    )


def assert_prompts_outreach(config):
    """A new family may have a new word for its window."""
    names = [name for name in vars(config) if re.search("window|chunk|topk|budget|local_att|extent", name)]
    too_far = {name for name in names if isinstance(vars(config)[name], int) and vars(config)[name] > REACH}
    assert too_far <= {"max_window_layers"}, "add it to shrinking.py"


@pytest.fixture(autouse=True)
def _quicker(monkeypatch):
    """transformers spells out each config for its log, and a tokenizer's fingerprint loads it once more."""
    monkeypatch.setattr(transformers.PreTrainedConfig, "__repr__", object.__repr__)
    monkeypatch.setattr(Recorder, "loaded_tokenizer", None)


def cases():
    families = [family for family in FAMILIES if family not in REFUSED]
    return [pytest.param(family, marks=() if family in IN_EVERY_RUN else pytest.mark.slow) for family in families]


@pytest.mark.parametrize("family", cases())
def test_generated_logged_and_streamed_recordings_are_what_transformers_generates(family, tmp_path):
    model = tiny_model(family, tmp_path / "target")
    assert_prompts_outreach(model.config.get_text_config())
    answers = [generated(model, prompt) for prompt in PROMPTS]
    assert_depends_on_its_context(model, PROMPTS[0], answers[0].states)

    asked = [{"prompt_token_ids": prompt, "ignore_eos": True} for prompt in PROMPTS]
    answered = [each | {"token_ids": answer.tokens[:-1]} for each, answer in zip(asked, answers, strict=True)]
    prompts = Prompts(file=write_prompts(tmp_path / "prompts.jsonl", [*asked, asked[1] | {"temperature": 1}]))
    log = Prompts(file=write_prompts(tmp_path / "log.jsonl", answered), answers="logged")
    for name, given, where in (
        ("generated", prompts, runtime()),
        ("logged", log, runtime()),
        ("streamed", log, STREAMED),
    ):
        report = eaglekit.record(
            tmp_path / "target", tmp_path / name, taps="all", prompts=given, decoding=DECODING, runtime=where
        )
        assert Code.SELF_CHECK not in codes(report, "warning"), report.findings
        assert_is_equal(read_trace(tmp_path / name), answers)
    trace = read_trace(tmp_path / "generated")
    assert_is_sampled_by(trace.recordings[2], answers[1].log_probabilities)
    assert_is_described(trace.target, model)


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(REFUSED.keys() & set(FAMILIES)))
def test_the_others_are_refused_by_name(family, tmp_path):
    target = tmp_path / "target"
    if family in ("blip-2", "hrm_text", "shieldgemma2"):
        tiny_model(family, target)
    else:  # it never gets as far as its weights
        tiny_config(family).save_pretrained(target)
        save_file({"unread": torch.zeros(1)}, target / "model.safetensors")
        save_tokenizer(target)
    prompts = Prompts(file=write_prompts(tmp_path / "prompts.jsonl", [{"prompt_token_ids": PROMPTS[0]}]))
    with pytest.raises(EaglekitError, match=REFUSED[family]) as raised:
        eaglekit.record(target, tmp_path / "trace", prompts=prompts, decoding=DECODING, runtime=runtime())
    assert f" {family} " in str(raised.value)
    assert not (tmp_path / "trace").exists()


def test_the_docs_give_the_count():
    page = " ".join((ROOT / "docs/targets.md").read_text().split())
    if f"transformers {transformers.__version__}" not in page:
        pytest.skip("the count is that of another transformers")
    assert f"there are {len(FAMILIES)} families" in page
    assert all(f"`{family}`" in page for family in REFUSED)
