"""A new method, engine release and proposer, added from this file alone. docs/architecture.md walks through them."""

import json
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import multimode

import pytest
import torch
from safetensors.torch import load_file

import eaglekit
from eaglekit import Code, Conversion
from eaglekit.drafters.layers import Linear
from eaglekit.drafters.load import MODELS
from eaglekit.drafters.methods import METHODS
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.proposer import Proposer, ProposerSpec, State
from eaglekit.drafters.spec.drafter import Method
from eaglekit.drafters.spec.weights import Role, Weight, linear
from eaglekit.engines.catalogue import RELEASES
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.engines.releases.files import read_release
from eaglekit.io.formats.training_run import FoundDrafter
from eaglekit.measure.candidates import Candidate
from eaglekit.measure.validation import Validation
from eaglekit.nn.patterns import AttentionPattern
from eaglekit.options import Options
from eaglekit.progress import silent
from eaglekit.recording.origin import open_origin
from eaglekit.report.sections.validation import result_report
from eaglekit.trace.format import read_trace
from tests.support import drafters, layouts
from tests.support.targets import VOCABULARY
from tests.support.zoo import (
    NEW_TOKENS,
    assert_live_equals_replay,
    assert_mixed,
    codes,
    counters,
    oracle_counters,
    runtime,
)

LONGEST = 8


@dataclass(frozen=True, kw_only=True)
class Toy(Method):
    """Like EAGLE-1, but it is told how many tokens to draft: `horizon` has a vector for each count."""

    name = kind = "toy"
    title = "Toy"
    one_replay_gives_every_k = False

    state_first: bool = False  # which of its two inputs `join` takes first

    @classmethod
    def fits(cls, stored):
        return "horizon" in stored.tensors

    @classmethod
    def read(cls, stored):
        return cls(state_first=stored.flag("state_first"))

    def weights(self, sizes):
        size = sizes.hidden_size
        join = linear("join", inputs=2 * size, outputs=size, aliases=("mixer",))
        return [*join, Weight("horizon", (LONGEST, size), Role.MATRIX)]

    def architecture(self, drafter):
        return "ToyDraftModel"

    def config_fields(self, drafter, spelling):
        return self.flags


class ToyModel(DraftModel):
    def __init__(self, drafter, target):
        super().__init__(drafter, target)
        self.join = Linear(2 * drafter.hidden_size, drafter.hidden_size)
        self.horizon = torch.nn.Parameter(torch.empty(LONGEST, drafter.hidden_size))

    def encode(self, hidden_states):
        return hidden_states.flatten(1)

    def forward(self, embeds, hidden, step):
        inputs = [hidden, embeds] if self.drafter.method.state_first else [embeds, hidden]
        hidden = self.run_layers(embeds, self.join(torch.cat(inputs, dim=-1)), step)
        return State(hidden, hidden)

    def propose(self, state, k, choose, cache):
        super().propose(replace(state, outputs=state.outputs + self.horizon[k - 1]), k, choose, cache)


RELEASE = """
engine = "vllm"
version = "{version}"
like = "0.35"

[classes.toy]
method = "toy"
architectures = ["ToyDraftModel"]
{reads}
"""


@pytest.fixture(autouse=True)
def _registered(monkeypatch, tmp_path):
    """vLLM 8.0 does not read the option yet; 9.0 does."""
    monkeypatch.setitem(METHODS, "toy", Toy)
    monkeypatch.setitem(MODELS, "toy", ToyModel)
    before = list(RELEASES)
    for version, reads in (("8.0", ""), ("9.0", 'reads.state_first = ["state_first"]')):
        path = tmp_path / f"{version}.toml"
        path.write_text(RELEASE.format(version=version, reads=reads))
        RELEASES.append(read_release(path))
    yield
    RELEASES[:] = before


@pytest.fixture
def eagle1(zoo):
    return zoo.pair("llama", "eagle1")


@pytest.fixture
def toy(eagle1, tmp_path):
    """A trained EAGLE-1 drafter under a trainer's names for the toy. It computes the same, except at k=2."""
    weights = layouts.without(eagle1.weights, "fc.weight")
    weights["mixer.weight"] = eagle1.weights["fc.weight"].roll(32, dims=1)
    weights["horizon"] = torch.zeros(LONGEST, 32)
    weights["horizon"][1] = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    config = eagle1.config | {"architectures": ["LlamaForCausalLM"], "state_first": True}
    return replace(eagle1, draft=drafters.save(tmp_path / "toy", config, weights))


def test_inspect(cli, toy):
    report = eaglekit.inspect(toy.draft)
    assert (report.passed, report.drafter.kind) == (True, "toy")
    assert report.to_dict()["drafter"]["values"]["state_first"] == {"value": True, "source": "config field state_first"}
    assert "(Toy, original layout)" in cli("inspect", toy.draft).words


def test_a_wrong_shape_is_a_finding(toy, tmp_path):
    weights = load_file(toy.draft / "model.safetensors") | {"horizon": torch.zeros(3, 32)}
    assert codes(eaglekit.inspect(drafters.save(tmp_path / "wrong", toy.config, weights))) == {Code.TENSOR_SHAPE}


def test_convert_and_check(toy, tmp_path):
    assert codes(eaglekit.check(toy.draft, toy.target, engines=["vllm"])) == {Code.ARCHITECTURE}
    converted = eaglekit.convert(toy.draft, tmp_path / "out", toy.target)
    assert [(verdict.engine, verdict.verdict) for verdict in converted.engines] == [("vllm@9.0", "fine")]
    assert '"method": "toy"' in converted.engines[0].launch
    assert converted.conversion.tensors["mixer.weight"] == "kept as join.weight"
    assert json.loads((tmp_path / "out" / "config.json").read_text())["architectures"] == ["ToyDraftModel"]

    verdicts = {verdict.engine: verdict.verdict for verdict in eaglekit.check(tmp_path / "out", toy.target).engines}
    assert verdicts.pop("vllm@9.0") == "fine"
    assert verdicts.pop("vllm@8.0") == "will run with silent loss"
    assert [verdicts.pop(name) for name in ("trtllm@1.4.0rc1", "llamacpp")] == ["unknown"] * 2
    assert set(verdicts.values()) == {"will not start"}

    refused = eaglekit.convert(toy.draft, tmp_path / "no", toy.target, options=Conversion(engines=("vllm@8.0",)))
    assert [finding.message for finding in refused.findings] == ["vllm@8.0 reads state_first as false, not true."]


def test_validate_as_each_release_reads_it(zoo, toy, eagle1, tmp_path):
    eaglekit.convert(toy.draft, tmp_path / "out", toy.target)
    converted = replace(toy, draft=tmp_path / "out")
    sound = assert_live_equals_replay(zoo, converted, options={"engine": "vllm@9.0"})
    assert sound.passed
    assert_mixed(sound.acceptance)
    assert counters(sound) == oracle_counters(eagle1)

    misread = zoo.validate(converted, options={"engine": "vllm@8.0"})
    assert misread.acceptance.acceptance_length < sound.acceptance.interval[0]


def test_each_k_gets_a_replay_of_its_own(zoo, toy, eagle1):
    ours, plain = zoo.validate(toy).acceptance.by_k, zoo.validate(eagle1).acceptance.by_k
    pairs = zip(ours, plain, strict=True)
    assert [chain.k for chain, other in pairs if chain.accepted_per_position != other.accepted_per_position] == [2]
    at_two = assert_live_equals_replay(zoo, toy, k=2).acceptance
    assert at_two.accepted_per_position == ours[1].accepted_per_position


def test_diagnose_leaves_it_alone(zoo, toy):
    report = eaglekit.diagnose(None, toy.draft, trace=zoo.trace(many=True))
    assert (report.passed, report.diagnosis.overrides) == (True, {})
    assert report.diagnosis.readings_tried > 10


class PromptLookup(Proposer):
    """No checkpoint and no hidden states: it drafts the token that has most often followed the last one.

    The KV cache does the looking up. A slot's key is its token, and its value the token that followed."""

    spec = ProposerSpec(load=lambda _placement: PromptLookup())
    patterns = (AttentionPattern(),)
    token_ids = head_rows = torch.arange(VOCABULARY)

    def _look_up(self, step, last, keys, values):
        wanted = last if step.wanted is None else last[step.wanted]
        shares = step.attend(0, 1000 * one_hot(wanted), keys, values)[:, 0]
        return State(shares, shares)

    def observe(self, observed, step):
        return self._look_up(step, observed.following, one_hot(observed.tokens), one_hot(observed.following))

    def propose(self, state, k, choose, cache):
        for level in range(k):
            nodes = choose(level, state.outputs)
            if nodes is None or level + 1 == k:
                return
            last = nodes.tokens.flatten()
            nothing = 0 * one_hot(last)  # drafts are not counted
            state = self._look_up(cache.extend(level + 1, nodes), last, nothing, nothing)

    def logits(self, outputs):
        return outputs - 1e-4 * self.token_ids  # a tie goes to the lowest id


def one_hot(tokens):
    return torch.nn.functional.one_hot(tokens, VOCABULARY).float()[:, None]


def looked_up(recording, k):
    """The drafts that each round accepts, in plain Python."""
    tokens, accepted = recording.tokens.array().tolist(), []
    known = recording.answer.prompt_tokens + 1
    while known < recording.answer.prompt_tokens + recording.answer.output_tokens:
        pairs, count = list(pairwise(tokens[:known])), 0
        while count < k:
            followers = [b for a, b in pairs if a == tokens[known + count - 1]] or tokens[1:known]
            if min(multimode(followers)) != tokens[known + count]:
                break
            count += 1
        accepted.append(count)
        known += count + 1
    return len(accepted), tuple(sum(count > position for count in accepted) for position in range(k))


@pytest.mark.parametrize("live", [False, True])
def test_a_proposer_without_a_checkpoint_is_measured_gated_and_reported(zoo, target, live):
    options = Options(
        prompts=eaglekit.Prompts(file=zoo.prompts),
        decoding=eaglekit.Decoding(max_new_tokens=NEW_TOKENS),
        runtime=runtime(),
        gates=eaglekit.Gates(min_acceptance_length=3.9),
    )
    origin = open_origin(target, None, options)
    deployment = resolve_deployment(options, origin.target)
    validation = Validation(source=origin.source(deployment, options, silent), progress=silent, live=live)
    (result,) = validation.run([Candidate(FoundDrafter("lookup"), deployment, [], spec=PromptLookup.spec)])
    report = result_report("lookup", result, notes=())

    assert counters(report) == [looked_up(recording, 3) for recording in read_trace(zoo.trace()).recordings]
    assert_mixed(report.acceptance)
    assert codes(report) == {Code.BELOW_FLOOR}
    assert f"Acceptance length {report.acceptance.acceptance_length:.3f}" in eaglekit.render(report)
    assert live or report.acceptance.draft_cost == 0
