"""Is a drafter worth serving, and at which k?"""

import shutil

import pytest
import torch
import transformers

import eaglekit
from eaglekit import Decoding, Tree
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.spec.cost import target_pass_bytes
from eaglekit.drafters.spec.target import open_target
from eaglekit.measure.live.speculator import Speculator
from eaglekit.target.model import TargetModel
from tests.support import targets
from tests.support.layouts import edit_config
from tests.support.zoo import runtime


def validated(zoo, pair, **decoding):
    return eaglekit.validate(None, pair.draft, trace=zoo.trace(), decoding=Decoding(**decoding))


def matrix_bytes(weights):
    """In half precision. Only single rows of an embedding are read, and a router is next to nothing."""
    read = (weight for name, weight in weights if weight.dim() > 1 and "embed_tokens" not in name)
    return 2 * sum(weight.numel() for weight in read)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "qwen3-moe", "gpt-oss", "llama4", "deepseek"])
def test_a_pass_over_many_tokens_reads_every_matrix_of_the_real_model(tmp_path, family):
    model_type, options = (targets.FAMILIES | targets.LARGE_FAMILIES)[family]
    config = transformers.AutoConfig.for_model(model_type, **targets.BASE | options)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    target = open_target(tmp_path)
    assert target_pass_bytes(target, tokens=100) == pytest.approx(matrix_bytes(model.named_parameters()), rel=0.03)
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    assert (target_pass_bytes(target) < target_pass_bytes(target, tokens=2)) == has_experts


def test_a_quantized_target_is_cheaper_to_read(target, tmp_path):
    shutil.copy(target / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    head = 2 * targets.VOCABULARY * targets.WIDTH
    assert target_pass_bytes(open_target(tmp_path)) - head == (target_pass_bytes(open_target(target)) - head) / 4


def test_the_estimate_is_from_the_sizes_and_says_so(zoo, pair):
    report = validated(zoo, pair)
    acceptance = report.acceptance
    cost = matrix_bytes(pair.weights.items()) / matrix_bytes(pair.model.named_parameters())
    assert (acceptance.speedup_source, acceptance.draft_cost) == ("estimated", pytest.approx(cost))
    assert "an estimate" in eaglekit.render(report, "text")


def test_when_nothing_pays_no_k_is_named(zoo, pair):
    report = validated(zoo, pair, draft_cost=0.95)
    assert (report.passed, report.acceptance.best_k) == (True, None)
    assert max(chain.speedup for chain in report.acceptance.by_k) < 1
    assert "Not worth serving" in eaglekit.render(report, "text")
    assert report.next_steps[0].command.startswith("eaglekit diagnose")


@pytest.mark.parametrize(
    ("variant", "decoding"),
    [("eagle3", {"k": 1}), ("eagle3", {"k": 4}), ("eagle3", {"tree": Tree(3, 2, 6)}), ("dflash", {"k": 4})],
    ids=str,
)
def test_the_speed_up_is_what_a_clock_on_the_live_loop_shows(zoo, monkeypatch, variant, decoding):
    """On this clock, a pass of the target takes 1 and a pass of the drafter 0.2. Plain decoding takes 1 for a token."""
    pair, clock, in_round = zoo.pair("llama", variant), [], []

    def ticking(function, seconds):
        return lambda *given, **named: (clock.append(seconds * len(in_round)), function(*given, **named))[1]

    def one_round(*given, run=Speculator._round, **named):
        in_round.append(True)
        lines = run(*given, **named)
        in_round.clear()
        return lines

    monkeypatch.setattr(TargetModel, "forward", ticking(TargetModel.forward, 1))
    monkeypatch.setattr(DraftModel, "run_layers", ticking(DraftModel.run_layers, 0.2))
    monkeypatch.setattr(Speculator, "_round", one_round)
    prompts = eaglekit.Prompts(file=zoo.prompts, limit=2)
    live = zoo.validate(pair, prompts=prompts, live=True, options={"runtime": runtime(batch_size=1)}, **decoding)
    tokens = live.acceptance.drafts + live.acceptance.accepted
    modelled = zoo.validate(pair, prompts=prompts, draft_cost=0.2, **decoding).acceptance
    assert modelled.speedup == pytest.approx(tokens / sum(clock))


def test_dearer_drafts_call_for_a_shorter_chain_and_the_launch_has_it(zoo, pair):
    reports = [validated(zoo, pair, draft_cost=cost) for cost in (0.0, 0.1, 0.4)]
    best = [report.acceptance.best_k for report in reports]
    assert best[0] > best[1] > best[2] == 1
    for k, report in zip(best, reports, strict=True):
        assert f'"num_speculative_tokens": {k}' in report.next_steps[0].command


def test_a_measured_speed_up_outranks_a_modelled_one(zoo, pair):
    report = zoo.validate(pair, live=True, draft_cost=0.0)
    acceptance, live = report.acceptance, report.live
    assert acceptance.speedup_source == "measured"
    assert acceptance.speedup == pytest.approx(live.tokens_per_second / live.plain_tokens_per_second)
    assert zoo.validate(pair, live=True).acceptance.draft_cost > 0
    assert acceptance.best_k == (3 if acceptance.speedup > 1 else None)
