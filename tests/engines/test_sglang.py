"""Where reading SGLang's source misled us. Real SGLang has run the named cases, and their outcomes are stored."""

import json
import shlex

import pytest

import eaglekit
from eaglekit import Code, Conversion, Serving
from tests.references.generated.cases import Case
from tests.references.generated.comparison import OUTCOMES
from tests.references.generated.outcomes import read_outcomes
from tests.support import blocks
from tests.support.drafters import random_drafter, save
from tests.support.layouts import edit_config, read_config, target_config, without
from tests.support.zoo import FINE, LOSS, STOP, codes

RUNS = read_outcomes("sglang@1.0")
# The verdict on the files as they are, its code, and whether `convert` mends it.
ROWS = {
    "eagle3/flat/float16+bfloat16-target/0": (FINE, None, True),
    "eagle3/flat/pipeline/0": (STOP, Code.NO_PIPELINE, False),
    "eagle/sglang/pipeline/0": (STOP, Code.NO_PIPELINE, False),
    "eagle/sglang/mixtral-target/0": (STOP, Code.NO_SHARED_TABLES, False),
    "eagle/sglang/gemma2-target/0": (STOP, Code.NO_SHARED_TABLES, False),
    "eagle/sglang/granite-target/0": (STOP, Code.NO_SHARED_TABLES, False),
    "eagle3/flat/yarn-override/0": (LOSS, Code.ENGINE_ROPE, False),
    "eagle/sglang/mistral-name/0": (LOSS, Code.UNINITIALISED, True),
    "eagle3/flat/linear-target/0": (STOP, Code.CONTEXT, True),
    "eagle3/flat/scaled-short-context/0": (FINE, None, True),
    "eagle/sglang/tied/0": (STOP, Code.TIED_HEAD, True),
    "eagle3/flat/tied/0": (LOSS, Code.TIED_HEAD, True),
    "eagle3/flat/tied+shared-head/0": (STOP, Code.TIED_HEAD, True),
    "eagle3/flat/window-2/0": (FINE, None, True),
    "eagle3/flat/yarn-attention-factor/0": (LOSS, Code.ENGINE_ROPE, True),
    "eagle/sglang/token-list/0": (FINE, None, True),
}


def checked(name, root):
    case = Case.named(name)
    draft, target = case.save_drafter(root / "draft"), case.save_target(root)
    return eaglekit.check(draft, target, engines=["sglang"], serving=case.serving, overrides=case.overrides(draft))


@pytest.mark.parametrize("name", ROWS)
def test_the_verdict_is_sglangs_outcome(tmp_path_factory, name):
    verdict, code, converts = ROWS[name]
    report = checked(name, tmp_path_factory.mktemp("case"))
    assert (report.engines[0].verdict, RUNS[f"{name} as-is"]["outcome"]) == (verdict, OUTCOMES[verdict])
    assert code in codes(report) if code else report.passed
    assert RUNS.get(f"{name} converted", {}).get("outcome") == ("ran" if converts else None)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("eagle3/flat/float16+bfloat16-target/0", "--dtype", "bfloat16"),
        ("eagle3/flat/window-2/0", "--speculative-draft-window-size", "1"),
    ],
)
def test_the_command(tmp_path, name, option, value):
    words = shlex.split(checked(name, tmp_path).engines[0].launch)
    assert words[words.index(option) + 1] == value


def test_an_overlay_keeps_the_targets_overrides_from_the_drafter(target, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}
    draft, serving = save(tmp_path / "a", *random_drafter()), Serving(hf_overrides={"rope_scaling": yarn})
    options = Conversion(engines=("sglang",), target_out=tmp_path / "overlay")
    report = eaglekit.convert(draft, tmp_path / "b", target, options=options, serving=serving)
    assert report.passed
    assert "--json-model-override-args" not in report.engines[0].launch
    assert '"yarn"' in (tmp_path / "overlay" / "config.json").read_text()


def family(folder, target, architecture, model_type):
    return target_config(folder, target, architectures=[architecture], model_type=model_type, num_hidden_layers=30)


@pytest.mark.parametrize(
    ("architecture", "model_type", "variant"),
    [
        ("MiniCPMForCausalLM", "minicpm", "eagle3"),
        ("GemmaForCausalLM", "gemma", "eagle1"),
        ("Qwen2VLForConditionalGeneration", "qwen2_vl", "eagle1"),
        ("PhiForCausalLM", "phi", "eagle1"),
    ],
)
def test_targets_that_lend_no_tables(target, tmp_path, architecture, model_type, variant):
    draft = save(tmp_path / "a", *random_drafter(variant))
    theirs = family(tmp_path / "target", target, architecture, model_type)
    report = eaglekit.convert(draft, tmp_path / "b", theirs, options=Conversion(engines=("sglang",)))
    assert Code.NO_SHARED_TABLES in codes(report)


DEEPSEEK = ("DeepseekV3ForCausalLM", "deepseek_v3")


@pytest.mark.parametrize(
    ("names", "taps", "nested"),
    [
        (DEEPSEEK, [3, 15, 27], [3, 15, 27]),  # its class adds 1 only when the first id is 1
        (DEEPSEEK, [2, 15, 27], [1, 14, 26]),
        (DEEPSEEK, [1, 15, 27], [27, 15, 1]),
        (DEEPSEEK, [2, 15, 30], [1, 14, 29]),
        (("Gemma3ForCausalLM", "gemma3_text"), [2, 15, 30], [1, 14, 29]),
        (("Gemma4ForCausalLM", "gemma4_text"), [2, 15, 30], [1, 14, 29]),
    ],
    ids=str,
)
def test_taps_that_can_be_served(target, tmp_path, names, taps, nested):
    draft = save(tmp_path / "a", *random_drafter(eagle_aux_hidden_state_layer_ids=taps))
    theirs = family(tmp_path / "target", target, *names)
    assert eaglekit.convert(draft, tmp_path / "b", theirs, options=Conversion(engines=("sglang",))).passed
    assert read_config(tmp_path / "b")["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == nested
    report = eaglekit.check(tmp_path / "b", theirs, engines=["sglang"])
    assert (report.passed, report.drafter.values["taps"].value) == (True, taps)
    assert Code.CONFIG_CONTRADICTED not in codes(report, "warning")


def test_an_ignored_logit_scale_is_a_loss_only_in_a_tree(target, tmp_path):
    draft = save(tmp_path / "draft", *random_drafter("logit-scale", architectures=["LlamaForCausalLMEagle3"]))
    prompts, tree = eaglekit.Prompts(limit=1), eaglekit.Decoding(tree=eaglekit.Tree(2, 2, 4), max_new_tokens=4)
    assert eaglekit.check(draft, target, engines=["sglang"]).engines[0].verdict == "fine"
    report = eaglekit.validate(target, draft, engine="sglang", prompts=prompts, decoding=tree)
    assert report.engines[0].verdict == "will run with silent loss"


def test_a_null_target_width_stops_only_the_classes_that_use_it(target, tmp_path):
    """speculators writes one. Its DSpark drafter then starts, and loses only by the anchor's row."""
    draft = blocks.speculators(tmp_path / "dspark", *blocks.random_drafter("dspark-late"))
    stated = without(read_config(draft), "sample_from_anchor") | {"target_hidden_size": None}
    (draft / "config.json").write_text(json.dumps(stated))
    report = eaglekit.check(draft, target, engines=["sglang"])
    assert (report.engines[0].verdict, codes(report)) == (LOSS, {Code.ENGINE_OPTION})

    draft = save(tmp_path / "dflash", *blocks.random_drafter())
    edit_config(draft, target_hidden_size=None)
    report = eaglekit.check(draft, target, engines=["vllm@0.26", "vllm@0.27", "sglang"])
    assert [each.verdict for each in report.engines] == [STOP, FINE, FINE]


@pytest.mark.parametrize(("variant", "newest"), [("dflash", FINE), ("dspark", LOSS)])
def test_a_block_drafter_may_get_gemmas_scaled_embedding(zoo, tmp_path, variant, newest):
    gemma = zoo.target("gemma4")[1]
    draft = save(tmp_path, *blocks.random_drafter(variant))
    report = eaglekit.check(draft, gemma, engines=["sglang@0.5.23", "sglang", "vllm"])
    assert ([each.verdict for each in report.engines], codes(report)) == ([LOSS, newest, FINE], {Code.TABLE_REPLACED})
