"""Block drafters: each trainer's layout is read as trained, and each engine's misreading is caught and repaired."""

import json

import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, EaglekitError, Overrides
from tests.support import blocks
from tests.support.drafters import save
from tests.support.zoo import FINE, LOSS, STOP, assert_close, codes, finding

BOTH = ("vllm", "sglang")
SAVED = [
    ("z-lab", save, "dflash"),
    ("z-lab", save, "dflash2"),
    ("speculators", blocks.speculators, "dflash-mixed"),
    ("speculators", blocks.speculators, "dflash-open-window"),
    ("speculators", blocks.speculators, "dspark"),
    ("speculators", blocks.speculators, "dspark-late"),
    ("speculators", blocks.speculators, "dflash2"),
    ("deepspec", blocks.deepspec, "dspark"),
    ("deepspec", blocks.deepspec, "dspark-no-head"),
    ("specforge", blocks.specforge_dspark, "dspark"),
    ("modelopt", blocks.modelopt, "dflash-open-window"),
    ("modelopt", blocks.modelopt, "dspark"),
    ("torchspec", blocks.torchspec, "dflash"),
]


def logits(zoo, draft, engine=None, **options):
    return zoo.logits(draft, engine, k=4, **options)


def verdicts(draft, target):
    return [each.verdict for each in eaglekit.check(draft, target, engines=BOTH).engines]


def changed(folder, variant="dflash", **fields):
    config, weights = blocks.random_drafter(variant)
    nested = {
        key: value for key, value in (config["dflash_config"] | fields.pop("nested", {})).items() if value is not None
    }
    return save(folder, config | fields | {"dflash_config": nested}, weights)


@pytest.mark.parametrize(("name", "write", "variant"), SAVED, ids=lambda value: getattr(value, "__name__", value))
def test_each_layout_is_read_and_converted(zoo, target, tmp_path, name, write, variant):
    config, weights = blocks.random_drafter(variant)
    expected = logits(zoo, save(tmp_path / "plain", config, weights))
    write(tmp_path / "a", config, weights)
    report = eaglekit.inspect(tmp_path / "a")
    assert (report.passed, report.drafter.method) == (True, variant.partition("-")[0])
    assert name in report.drafter.layout
    assert_close(logits(zoo, tmp_path / "a"), expected)

    assert eaglekit.convert(tmp_path / "a", tmp_path / "b", target, options=Conversion(engines=BOTH)).passed
    for engine in BOTH:
        assert_close(logits(zoo, tmp_path / "b", engine), expected)
    again = eaglekit.convert(tmp_path / "b", tmp_path / "c", target, options=Conversion(layout="speculators"))
    assert again.passed == (name != "torchspec")  # which states no block_size
    if again.passed:
        assert_close(logits(zoo, tmp_path / "c"), expected)


@pytest.mark.parametrize(
    ("variant", "fields", "expected"),
    [
        ("dflash", {"nested": {"causal": True}}, [FINE, LOSS]),
        ("dflash", {"is_neox_style": True, "rope_is_neox_style": False}, [LOSS, FINE]),
        ("dflash-anchor", {}, [FINE, LOSS]),
        ("dflash-own-tables", {}, [FINE, LOSS]),
        ("dflash-sliding", {"use_sliding_window": False}, [STOP, STOP]),
        ("dspark-rnn", {}, [STOP, FINE]),
    ],
)
def test_what_the_engines_disagree_on(target, tmp_path, variant, fields, expected):
    assert verdicts(changed(tmp_path, variant, **fields), target) == expected


def test_the_causality_that_speculators_converter_leaves(zoo, target, tmp_path):
    config, weights = blocks.random_drafter()
    source, theirs = (
        save(tmp_path / "source", config, weights),
        blocks.speculators(tmp_path / "theirs", config, weights),
    )
    report = eaglekit.check(theirs, target, engines=["vllm"], source=source)
    assert "causal" in finding(report, Code.SOURCE_DIFFERS).message
    assert not torch.allclose(logits(zoo, theirs, "vllm"), logits(zoo, source), atol=1e-2)
    assert eaglekit.convert(theirs, tmp_path / "out", target).passed
    assert eaglekit.check(tmp_path / "out", target, engines=["vllm"], source=source).passed


def test_a_mask_file_reaches_each_engine(zoo, target, tmp_path):
    source = changed(tmp_path / "source")
    without = logits(zoo, source)
    torch.save(torch.linspace(-1, 1, blocks.BASE["hidden_size"]), source / "mask_embedding.pt")
    assert not torch.allclose(logits(zoo, source), without, atol=1e-2)
    assert verdicts(source, target) == [FINE, STOP]
    for engine in BOTH:
        assert eaglekit.convert(source, tmp_path / engine, target, options=Conversion(engines=(engine,))).passed
        assert (tmp_path / engine / "mask_embedding.pt").exists() == (engine == "sglang")
        assert_close(logits(zoo, tmp_path / engine, engine), logits(zoo, source))


def test_an_anchor_row_reaches_sglang_as_dspark(zoo, target, tmp_path):
    source = changed(tmp_path / "source", "dflash-anchor")
    report = eaglekit.convert(source, tmp_path / "out", target, options=Conversion(engines=("sglang",)))
    assert "DSPARK" in report.engines[0].launch
    assert_close(logits(zoo, tmp_path / "out", "sglang"), logits(zoo, source))


def test_tables_that_a_reader_would_drop(target, tmp_path):
    source = changed(tmp_path / "source", "dflash-own-tables")
    assert not eaglekit.convert(source, tmp_path / "a", target, options=Conversion(engines=("sglang",))).passed
    report = eaglekit.convert(source, tmp_path / "b", target, options=Conversion(layout="speculators"))
    assert "own embedding" in finding(report, Code.LOSSY).message


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"nested": {"mask_token_id": None}}, Code.MASK_TOKEN),
        ({"nested": {"mask_token_id": 10**6}}, Code.MASK_TOKEN),
        ({"num_target_layers": 36}, Code.WRONG_TARGET),
        ({"nested": {"target_layer_ids": [0, 2, 50]}}, Code.TAPS_INVALID),
    ],
)
def test_rules(target, tmp_path, fields, code):
    assert code in codes(eaglekit.check(changed(tmp_path, **fields), target))


def test_a_mask_token_can_be_given(target, tmp_path):
    source = changed(tmp_path / "source", nested={"mask_token_id": None})
    assert eaglekit.convert(source, tmp_path / "out", target, overrides=Overrides(mask_token_id=3)).passed
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dflash_config"]["mask_token_id"] == 3


def test_the_edge_of_speculators_window_is_noted(tmp_path):
    blocks.speculators(tmp_path, *blocks.random_drafter("dflash-sliding"))
    assert Code.WINDOW_EDGE in codes(eaglekit.inspect(tmp_path), "info")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"architectures": ["DFlashLagunaForCausalLM"]}, "Laguna"),
        ({"nested": {"projector_type": "domino"}}, "Domino"),
        ({"nested": {"attention_mode": "mla"}}, "latent attention"),
        ({"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
    ],
)
def test_relatives_are_refused_by_name(tmp_path, fields, name):
    with pytest.raises(EaglekitError, match=name) as refusal:
        eaglekit.inspect(changed(tmp_path, **fields))
    assert refusal.value.finding.code is Code.UNSUPPORTED
