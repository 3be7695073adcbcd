"""Every layout is recognised by its content and read as the drafter that was trained."""

import numpy as np
import pytest
import torch

import eaglekit
from eaglekit import Code, EaglekitError, Overrides
from tests.support import layouts
from tests.support.drafters import random_drafter, save
from tests.support.layouts import without
from tests.support.zoo import assert_close, codes

SAVED = [
    ("original", layouts.original, "eagle3"),
    ("original", layouts.original, "eagle1-qwen2"),
    ("vllm", layouts.sharded, "other-taps"),
    ("specforge", layouts.specforge, "other-taps"),
    ("specforge", layouts.specforge, "fc-norm"),
    ("specforge-checkpoint", layouts.specforge_checkpoint, "other-taps"),
    ("angelslim", layouts.angelslim, "other-taps"),
    ("modelopt", layouts.modelopt, "two-layers"),
    ("modelopt", layouts.modelopt, "other-taps"),
    ("speculators", layouts.speculators, "norm-before-residual"),
    ("speculators", layouts.speculators, "mixed-windows"),
    ("speculators", layouts.speculators, "other-taps"),
    ("speculators", layouts.speculators, "eagle1-fc-bias"),
    ("speculators", layouts.speculators, "hass-norms"),
    ("torchspec", layouts.torchspec, "other-taps"),
    ("torchspec", layouts.torchspec, "norm-output"),
    ("deepspec", layouts.deepspec, "qk-norm"),
    ("deepspec", layouts.deepspec, "four-taps"),
    ("nemo", layouts.nemo, "eagle1"),
    ("hass", save, "hass-norms"),
    ("llama4", save, "llama4"),
    ("gguf", layouts.gguf_file, "other-taps"),
    ("gguf", layouts.gguf_file, "norm-before-residual"),
]


@pytest.mark.parametrize(("name", "write", "variant"), SAVED, ids=lambda value: getattr(value, "__name__", value))
def test_each_layout_is_read_and_converted(zoo, target, tmp_path, name, write, variant):
    config, weights = random_drafter(variant)
    write(tmp_path / "a", config, weights)
    report, expected = eaglekit.inspect(tmp_path / "a"), zoo.oracle_logits(config, weights)
    assert (report.drafter.layout, report.passed) == (name, True)
    assert_close(zoo.logits(tmp_path / "a"), expected)
    converted = eaglekit.convert(tmp_path / "a", tmp_path / "b", target)
    assert converted.passed == (variant != "hass-norms")
    if converted.passed:
        assert_close(zoo.logits(tmp_path / "b", "vllm"), expected)


def test_nemo_keeps_its_map_in_a_side_file(zoo, target, tmp_path):
    config, weights = random_drafter()
    layouts.nemo(tmp_path / "a", config, weights)
    assert eaglekit.convert(tmp_path / "a", tmp_path / "b", target).drafter.layout == "nemo"
    assert_close(zoo.logits(tmp_path / "b", "vllm"), zoo.oracle_logits(config, weights))


def test_nemo_feeds_back_the_state_after_eagle1s_final_norm(zoo, tmp_path):
    config, weights = random_drafter("eagle1", has=["norms"])
    layouts.nemo(tmp_path, config, weights)
    assert_close(zoo.logits(tmp_path), zoo.oracle_logits(config | {"norm_output": True}, weights))


def test_the_old_wrapper(zoo, pair, tmp_path):
    config, weights = random_drafter("eagle1-fc-bias")
    head, expected = pair.model.lm_head.weight.detach(), zoo.oracle_logits(config, weights)
    layouts.wrapper(tmp_path / "whole", config, weights, head)
    assert eaglekit.convert(tmp_path / "whole", tmp_path / "out", pair.target).drafter.layout == "vllm-wrapper"
    assert_close(zoo.logits(tmp_path / "out", "vllm"), expected)

    ids = torch.tensor([9, 3, 40, 17])
    layouts.wrapper(tmp_path / "cut", config, weights | {"token_map": ids}, head)
    layouts.edit_config(tmp_path / "cut", truncated_vocab_size=4)
    assert_close(zoo.logits(tmp_path / "cut"), expected * torch.isin(torch.arange(64), ids))
    assert codes(eaglekit.convert(tmp_path / "cut", tmp_path / "no", pair.target)) == {Code.TABLE_REPLACED}
    assert eaglekit.convert(tmp_path / "cut", tmp_path / "yes", pair.target, overrides=Overrides(head="target")).passed


def test_a_quantized_gguf(zoo, tmp_path):
    config, weights = random_drafter()
    layouts.gguf_file(tmp_path / "a", config, weights, quantized=True)
    torch.testing.assert_close(
        zoo.logits(tmp_path / "a" / "drafter.gguf"), zoo.oracle_logits(config, weights), atol=0.1, rtol=0
    )


def test_specforges_norm_output_is_asked_about(zoo, tmp_path):
    config, weights = random_drafter("norm-output")
    layouts.specforge(tmp_path, config, weights)
    with pytest.raises(EaglekitError, match=r"SpecForge applies.*The engines always.*--from specforge"):
        eaglekit.inspect(tmp_path)
    assert_close(zoo.logits(tmp_path, overrides=Overrides(layout="vllm")), zoo.oracle_logits(config, weights))
    before = config | {"norm_output": False}
    assert_close(zoo.logits(tmp_path, overrides=Overrides(layout="specforge")), zoo.oracle_logits(before, weights))
    layouts.edit_config(tmp_path, norm_output=False)
    unnormed = zoo.oracle_logits(before, without(weights, "norm.weight"))
    assert_close(zoo.logits(tmp_path, overrides=Overrides(layout="specforge")), unnormed)


def test_a_training_checkpoint_takes_its_config_separately(cli, target, tmp_path):
    layouts.specforge_checkpoint(tmp_path / "step", *random_drafter())
    config = (tmp_path / "step" / "config.json").rename(tmp_path / "given.json")
    assert "--draft-config" in cli("inspect", tmp_path / "step").err
    assert cli("convert", tmp_path / "step", tmp_path / "out", "--target", target, "--draft-config", config).code == 0


def test_inspect_says_where_each_value_came_from(cli, tmp_path):
    config, weights = random_drafter()
    save(tmp_path, without(config, "rope_theta", "num_key_value_heads"), weights)
    result = cli("inspect", tmp_path, "--taps", "6,1,3", "--format", "json").json
    values = result["drafter"]["values"]
    assert values["taps"] == {"value": [1, 3, 6], "source": "the user"}
    assert values["rope"] == {"value": "base 10000", "source": "the format's default"}
    assert values["kv_heads"] == {"value": 2, "source": "tensor shapes"}
    assert values["heads"] == {"value": 4, "source": "config field num_attention_heads"}
    assert [(f["code"], f["severity"]) for f in result["findings"]] == [("EK107", "warning")]


@pytest.mark.parametrize(
    ("name", "fields", "tensor"),
    [
        ("MTP", {}, "layers.0.eh_proj.weight"),
        ("Medusa", {"medusa_num_heads": 4}, None),
        ("parallel drafting", {}, "mask_hidden"),
        ("parallel drafting", {"eagle_config": {"parallel_draft_step": 3}}, None),
        ("DFlash", {"dflash_config": {}}, None),
        ("DSpark", {"speculators_model_type": "dspark"}, None),
        ("speculators xpress", {"speculators_model_type": "xpress"}, None),
        ("NovelDraftModel is a method or trainer", {"architectures": ["NovelDraftModel"]}, "gate.weight"),
        ("drafters of the novel family", {"model_type": "novel"}, "layers.0.mixer.weight"),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, name, fields, tensor):
    config, weights = random_drafter()
    with pytest.raises(EaglekitError, match=name) as raised:
        eaglekit.inspect(save(tmp_path, config | fields, weights | ({tensor: torch.ones(2)} if tensor else {})))
    assert raised.value.finding.code is Code.UNSUPPORTED


def test_a_target_is_not_taken_for_a_drafter(target):
    with pytest.raises(EaglekitError, match="not an EAGLE drafter"):
        eaglekit.inspect(target)


@pytest.mark.parametrize("kept", ["t2d", "cache.pt", "d2t.npy"])
def test_a_missing_map_is_rebuilt(zoo, target, tmp_path, kept):
    config, weights = random_drafter()
    draft = save(tmp_path / "a", config, without(weights, "d2t", *(["t2d"] if kept != "t2d" else [])))
    if kept == "cache.pt":
        torch.save({"d2t": weights["d2t"], "t2d": weights["t2d"]}, draft / kept)
    elif kept == "d2t.npy":
        np.save(draft / kept, weights["d2t"].numpy())
    assert Code.MAP_MISSING in codes(eaglekit.check(draft, target))
    assert eaglekit.convert(draft, tmp_path / "b", target).passed
    assert_close(zoo.logits(tmp_path / "b", "vllm"), zoo.oracle_logits(config, weights))
