"""How each release of vLLM turns a drafter's config into a flat one. The values are those that its own code gave."""

import json

import pytest

import eaglekit
from eaglekit import Code
from tests.support import blocks, drafters
from tests.support.layouts import read_config, without
from tests.support.zoo import FINE, LOSS, STOP, assert_close, codes

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_PLAIN = {"rope_type": "default"}


def verdicts(draft, target, *engines):
    return [each.verdict for each in eaglekit.check(draft, target, engines=list(engines)).engines]


def rewrite(draft, config):
    (draft / "config.json").write_text(json.dumps(config))


@pytest.fixture
def speculators(pair, tmp_path):
    """Gives that layout with these RoPE fields, in this order, in place of its own."""
    draft = tmp_path / "draft"
    eaglekit.convert(pair.draft, draft, pair.target, options=eaglekit.Conversion(layout="speculators"))
    outer = without(read_config(draft), "eaglekit")

    def with_inner(**fields):
        inner = without(outer["transformer_layer_config"], "rope_theta", "rope_scaling", "rope_parameters")
        rewrite(draft, outer | {"transformer_layer_config": inner | fields})
        return draft

    return with_inner


@pytest.mark.parametrize("scaling", [_PLAIN, _YARN], ids=["plain", "yarn"])
def test_rope_parameters_are_read_from_0_12(speculators, target, scaling):
    draft = speculators(rope_parameters=scaling | {"rope_theta": 500.0})
    assert verdicts(draft, target, "vllm@0.11", "vllm@0.12", "vllm@0.18", "vllm@0.20") == [LOSS, FINE, FINE, FINE]


@pytest.mark.parametrize(("theta", "verdict"), [(10000.0, FINE), (500.0, LOSS)])
def test_under_transformers_4_a_flat_config_keeps_their_scaling_but_not_their_base(target, tmp_path, theta, verdict):
    config, weights = drafters.random_drafter()
    stated = without(config, "rope_theta") | {"rope_parameters": _YARN | {"rope_theta": theta}}
    draft = drafters.save(tmp_path, stated, weights)
    assert verdicts(draft, target, "vllm@0.11", "vllm@0.18", "vllm@0.20") == [LOSS, verdict, FINE]


def test_under_transformers_4_they_need_a_type(speculators, target):
    draft = speculators(rope_parameters={"rope_theta": 500.0})
    assert verdicts(draft, target, "vllm@0.18", "vllm@0.32+gpu") == [STOP, FINE]


def test_in_the_speculators_layout_the_later_rope_key_wins(speculators, target):
    plain, yarn = _PLAIN | {"rope_theta": 500.0}, _YARN | {"rope_theta": 500.0}
    for fields, verdict in (
        ({"rope_parameters": plain, "rope_scaling": yarn}, FINE),  # as it was trained
        ({"rope_scaling": yarn, "rope_parameters": plain}, LOSS),
        ({"rope_parameters": plain, "rope_scaling": None}, LOSS),
        ({"rope_scaling": None, "rope_parameters": plain}, FINE),
    ):
        assert verdicts(speculators(**fields), target, "vllm@0.32+gpu") == [verdict], fields


def test_that_layout_needs_speculators_config(speculators, target):
    draft = speculators(rope_theta=500.0)
    assert verdicts(draft, target, "vllm") == [FINE]
    rewrite(draft, without(read_config(draft), "speculators_config"))
    assert verdicts(draft, target, "vllm@0.11", "vllm") == [STOP, STOP]


def test_a_norm_that_only_its_inner_config_states_is_not_built(target, tmp_path):
    source, draft = drafters.save(tmp_path / "source", *drafters.random_drafter("fc-norm")), tmp_path / "draft"
    eaglekit.convert(source, draft, target, options=eaglekit.Conversion(layout="speculators"))
    assert verdicts(draft, target, "vllm@0.32+gpu") == [FINE]
    outer = without(read_config(draft), "fc_norm", "eaglekit")
    rewrite(draft, outer | {"transformer_layer_config": outer["transformer_layer_config"] | {"fc_norm": True}})
    report = eaglekit.check(draft, target, engines=["vllm@0.32+gpu"])
    assert (report.engines[0].verdict, Code.ENGINE_TENSOR in codes(report)) == (STOP, True)


def test_dflash_can_be_converted_for_the_first_releases_that_have_it(zoo, target, tmp_path):
    config, weights = blocks.random_drafter()
    draft = drafters.save(tmp_path / "draft", config, weights)
    report = eaglekit.check(draft, target, engines=["vllm@0.20"])
    assert (report.engines[0].verdict, report.findings[0].fix.startswith("Convert it")) == (LOSS, True)
    assert verdicts(blocks.speculators(tmp_path / "speculators", config, weights), target, "vllm@0.20") == [FINE]
    options = eaglekit.Conversion(engines=("vllm@0.20", "vllm", "sglang"))
    assert eaglekit.convert(draft, tmp_path / "out", target, options=options).passed
    assert_close(zoo.logits(tmp_path / "out", "vllm@0.20"), zoo.logits(draft))


def test_that_layout_gets_none_of_its_familys_defaults(speculators, target):
    draft = speculators(rope_theta=500.0)
    outer = read_config(draft)
    rewrite(draft, outer | {"transformer_layer_config": without(outer["transformer_layer_config"], "hidden_act")})
    assert verdicts(draft, target, "vllm") == [STOP]
