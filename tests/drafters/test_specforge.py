"""Checkpoints and exports that SpecForge 0.2.0 really wrote. The paths in them are relative to `WRITTEN`."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Code, EaglekitError, Overrides
from eaglekit.io.formats.specforge import PROVENANCE
from eaglekit.io.formats.training_run import checkpoints_under
from tests.references.specforge import RUNS, TOLERANCE, WRITTEN, Scores, last_checkpoint
from tests.support.zoo import codes, finding, runtime

TARGET = WRITTEN / "target"
COMMIT = "0123456789" * 4


@pytest.fixture(autouse=True)
def where_it_trained(monkeypatch):
    monkeypatch.chdir(WRITTEN)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """As on another machine, where the recorded paths lead nowhere."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    return Scores(WRITTEN, tmp_path_factory.mktemp("specforge"))


def checkpoint(name):
    return last_checkpoint(WRITTEN, name)


def edited(name, folder, provenance=None, **fields):
    state = torch.load(checkpoint(name) / "training_state.pt", weights_only=True)
    state[PROVENANCE] = tuple((dict(state[PROVENANCE]) | (provenance or {})).items())
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state | fields, folder / "training_state.pt")
    return folder


def with_config(name, folder, **fields):
    """A field of None is left out."""
    config = {key: value for key, value in (RUNS[name].config | fields).items() if value is not None}
    (folder / "given.json").write_text(json.dumps(config))
    return Overrides(config=folder / "given.json")


def checked(draft, target=TARGET, **options):
    """The findings that do not concern an engine, none of which loads a training state."""
    report = eaglekit.check(draft, target, engines=["sglang"], **options)
    return {(each.code, each.severity) for each in report.findings if not each.code.startswith("EK4")}


@pytest.mark.parametrize("name", RUNS)
def test_its_scores_are_specforges_and_so_are_those_of_its_conversion(scores, tmp_path, name):
    assert scores.error(name, checkpoint(name)) < TOLERANCE
    assert eaglekit.convert(checkpoint(name), tmp_path / "out", None).passed
    assert scores.error(name, tmp_path / "out") < TOLERANCE


@pytest.mark.parametrize(("name", "layout"), [("eagle3", "sglang"), ("eagle3", "hf"), ("dspark", "hf")])
def test_an_export_has_the_same_scores(scores, name, layout):
    assert scores.error(name, WRITTEN / "exports" / f"{name}-{layout}") < TOLERANCE


def test_its_export_loses_a_mask_token_that_the_config_did_not_state(scores):
    export = WRITTEN / "exports" / "dflash-hf"
    assert (Code.MASK_TOKEN, "error") in checked(export)
    assert scores.error("dflash", export, overrides=Overrides(mask_token_id=48)) < TOLERANCE


@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark"])
def test_a_plain_run_has_no_finding(name):
    assert not checked(checkpoint(name), None)


@pytest.mark.parametrize(
    ("name", "value", "expected", "source"),
    [
        ("dflash", "mask_token_id", 48, "training_state.pt field dflash_mask_token_id"),
        ("dflash", "heads", 4, "dflash.json field num_attention_heads"),
        ("dflash-generated", "block_size", 16, "training_state.pt field dflash_block_size"),
        ("dflash-generated", "eps", 0.01, "the target's config field rms_norm_eps"),
        ("dspark", "taps", [1, 7], "training_state.pt field dspark_target_layer_ids"),
        ("eagle3-overridden", "taps", [1, 5, 6], f"training_state.pt field {PROVENANCE}.capture_layers"),
    ],
)
def test_each_value_shows_its_source(name, value, expected, source):
    summary = eaglekit.inspect(checkpoint(name)).drafter
    assert (summary.values[value].value, summary.values[value].source) == (expected, source)
    assert summary.target == "target"


def test_what_a_config_omits_comes_from_the_checkpoint(scores, tmp_path, elsewhere):
    given = with_config("dflash", tmp_path, dflash_config=None, block_size=None)
    assert scores.error("dflash", checkpoint("dflash"), overrides=given) < TOLERANCE
    assert checked(checkpoint("dflash"), overrides=given) == {(Code.VALUE_ASSUMED, "warning")}  # it is another file


@pytest.mark.parametrize(
    ("name", "fields", "value"),
    [
        ("dflash", {"dflash_config": {"mask_token_id": 49}}, "mask_token_id"),
        ("dflash", {"dflash_config": {"target_layer_ids": [2, 5]}}, "taps"),
        ("dflash", {"target_layer_ids": [2, 5]}, "taps as lists that disagree"),
        ("dflash", {"block_size": 8}, "block_size"),
        ("dflash", {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 3}, "num_hidden_layers"),
        ("dflash", {"is_causal": False}, "attention"),
        ("dflash", {"rope_theta": 1e4}, "rope"),
        ("dspark", {"sample_from_anchor": False}, "sample_from_anchor"),
        ("dspark", {"rope_is_neox_style": False}, "adjacent_pairs"),
        ("eagle3", {"rms_norm_eps": 0.1}, "eps"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 6]}}, "taps"),
        ("eagle3-overridden", {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}, "taps"),
    ],
)
def test_a_config_that_contradicts_the_run_does_not_pass(scores, tmp_path, name, fields, value):
    given = with_config(name, tmp_path, **fields)
    report = eaglekit.inspect(checkpoint(name), overrides=given)
    assert (report.passed, codes(report)) == (False, {Code.CONFIG_EDITED})
    assert any(f"gives {value}" in each.message for each in report.findings)
    assert scores.error(name, checkpoint(name), overrides=given) < TOLERANCE


def test_convert_writes_what_was_trained(scores, tmp_path, elsewhere):
    """The run's options overrode its config, which is all that SpecForge's export would write."""
    name, out = "dflash-overridden", tmp_path / "out"
    given = Overrides(config=WRITTEN / "configs" / f"{name}.json")
    assert (Code.CONFIG_EDITED, "error") in checked(checkpoint(name), overrides=given)
    assert eaglekit.convert(checkpoint(name), out, TARGET, overrides=given).passed
    config = json.loads((out / "config.json").read_text())
    assert (config["mask_token_id"], config["block_size"], config["target_layer_ids"]) == (51, 5, [1, 5])
    assert scores.error(name, out, engine="sglang") < TOLERANCE


def test_a_config_that_the_run_overrode_is_only_a_warning_unless_it_is_given():
    assert checked(checkpoint("eagle3-overridden")) == {(Code.CONFIG_EDITED, "warning")}


def test_an_export_is_held_against_its_checkpoint(tmp_path):
    export = shutil.copytree(WRITTEN / "exports" / "dspark-hf", tmp_path / "export")
    assert (Code.SOURCE_DIFFERS, "error") not in checked(export, source=checkpoint("dspark"))
    config = json.loads((export / "config.json").read_text())
    config["dflash_config"]["mask_token_id"] = 51
    (export / "config.json").write_text(json.dumps(config))
    assert (Code.SOURCE_DIFFERS, "error") in checked(export, source=checkpoint("dspark"))


def test_a_run_is_measured_from_its_folder_alone(tmp_path):
    prompts = eaglekit.Prompts(file=WRITTEN / "sample.jsonl")
    report = eaglekit.validate(None, WRITTEN / "runs" / "eagle3", prompts=prompts, runtime=runtime(dtype="float32"))
    assert [child.step for child in report.reports] == [80, 160]
    assert all(child.acceptance.accepted_per_position[0] for child in report.reports)
    with pytest.raises(EaglekitError, match="holds no weights") as refusal:
        eaglekit.inspect(WRITTEN / "runs" / "eagle3")
    assert "eagle3-step160" in refusal.value.finding.fix
    edited("eagle3", tmp_path / "kept")
    assert [each.step for each in checkpoints_under(tmp_path)] == [160]


def test_a_speed_up_is_estimated_without_a_config():
    by_state, by_export = (
        eaglekit.estimate(draft, None if draft.is_file() else TARGET, acceptance_length=2, k=3).estimate
        for draft in (checkpoint("dspark") / "training_state.pt", WRITTEN / "exports" / "dspark-hf")
    )
    assert by_state
    assert by_state == by_export


def test_a_generated_config_is_made_from_the_given_target_without_its_overrides(scores, elsewhere):
    name = "dflash-generated"
    with pytest.raises(EaglekitError, match="from that of its target, target, which is not at hand"):
        eaglekit.inspect(checkpoint(name))
    assert scores.error(name, checkpoint(name)) < TOLERANCE
    serving = eaglekit.Serving(hf_overrides={"rope_scaling": {"rope_type": "linear", "factor": 8.0}})
    report = eaglekit.check(checkpoint(name), TARGET, engines=["sglang"], serving=serving)
    assert '"factor": 2.0' in report.drafter.values["rope"].value
    assert "started from another drafter" in finding(report, Code.VALUE_ASSUMED).message


def test_a_generated_config_rotates_whole_heads(tmp_path, elsewhere):
    """And SpecForge's EAGLE-3 does not read all of YaRN's options."""
    yarn = {"factor": 4.0, "original_max_position_embeddings": 512, "rope_type": "yarn"}
    unread = {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0], "truncate": False}
    config = json.loads((TARGET / "config.json").read_text())
    config |= {"intermediate_size": 24, "rope_parameters": {"rope_theta": 700, **yarn, **unread}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    draft = edited("eagle3", tmp_path / "draft", {"draft_config": None})
    report = eaglekit.check(draft, tmp_path / "config.json", engines=["sglang"])
    assert report.drafter.values["rope"].value == f"base 700, scaling {json.dumps(yarn)}"
    assert Code.TENSOR_SHAPE not in codes(report)


def test_windows_that_qwens_config_derives_are_read(tmp_path, elsewhere):
    for first_sliding, windows in {0: "6", 2: "full"}.items():
        given = with_config("dflash", tmp_path, layer_types=None, max_window_layers=first_sliding)
        report = eaglekit.inspect(checkpoint("dflash"), overrides=given)
        assert report.passed
        assert windows in report.drafter.values["attention"].value.partition(";")[0]


def test_a_recorded_path_counts_only_with_its_checksum(tmp_path, elsewhere):
    draft = edited("dspark", tmp_path / "run" / "step-1")
    (tmp_path / "configs").mkdir()
    original, recorded = WRITTEN / "configs" / "dspark.json", tmp_path / "configs" / "dspark.json"
    recorded.write_text(original.read_text().replace("500", "900"))
    with pytest.raises(EaglekitError, match=r"configs/dspark\.json, which the run read, is not at hand"):
        eaglekit.inspect(draft)
    recorded.unlink()
    os.mkfifo(recorded)  # reading it would never end
    shutil.copytree(TARGET, tmp_path / "target")
    (tmp_path / "target" / "config.json").write_text((TARGET / "config.json").read_text().replace("300", "900"))
    shutil.copy(original, tmp_path / "run")
    report = eaglekit.inspect(draft)
    assert (report.findings, report.drafter.target) == ((), None)


@pytest.mark.parametrize(
    ("provenance", "named"),
    [
        ({"target_model": ("reference", "acme/model"), "target_revision": COMMIT}, f"acme/model@{COMMIT}"),
        ({"target_model": ("directory", f"/hub/models--acme--model/snapshots/{COMMIT}", ())}, f"acme/model@{COMMIT}"),
        ({"target_model": ("reference", "target")}, None),  # a path, with no checksum
    ],
)
def test_a_target_on_the_hub_is_named_with_its_commit(tmp_path, provenance, named):
    assert eaglekit.inspect(edited("dspark", tmp_path, provenance)).drafter.target == named


def test_the_older_format_of_a_configs_identity_is_read(tmp_path):
    recorded = dict(torch.load(checkpoint("dspark") / "training_state.pt", weights_only=True)[PROVENANCE])
    _, path, (_, *entry) = recorded["draft_config"]
    assert not checked(edited("dspark", tmp_path, {"draft_config": ("file", path, tuple(entry))}))


def other_target(folder, change):
    shutil.copytree(TARGET, folder)
    shard = folder / "model-00001-of-00002.safetensors"
    weights = load_file(shard)
    save_file(weights | change(weights["model.embed_tokens.weight"]), shard.with_suffix(".new"), {"format": "pt"})
    shard.with_suffix(".new").replace(shard)
    return folder


def test_another_target_is_noticed(tmp_path):
    tuned = other_target(tmp_path / "tuned", lambda table: {"model.embed_tokens.weight": table.flip(0)})
    assert checked(checkpoint("eagle3"), tuned) == {(Code.WRONG_TARGET, "warning")}
    assert not checked(checkpoint("dspark"), tuned)  # which records no checksum of the embedding
    (tuned / "config.json").write_text((TARGET / "config.json").read_text().replace("300", "900"))
    assert checked(checkpoint("dspark"), tuned) == {(Code.WRONG_TARGET, "warning")}


def test_an_embedding_that_was_neither_copied_nor_saved_is_an_error(tmp_path):
    not_copied = {"load_target_embedding": False}
    assert not checked(edited("eagle3", tmp_path, not_copied))  # its checksum is the target's all the same
    draft = edited("eagle3", tmp_path, not_copied, specforge_omitted_checkpoint_state_fingerprint="0" * 64)
    assert checked(draft) == {(Code.EMBEDDING_MISSING, "error")}
    assert checked(draft, overrides=Overrides(embedding="target")) == {(Code.EMBEDDING_MISSING, "warning")}


def test_another_tensor_that_the_run_took_for_the_head_becomes_its_own(tmp_path):
    draft = edited("dflash", tmp_path / "draft", {"lm_head_key": "model.embed_tokens.weight"})
    assert eaglekit.convert(draft, tmp_path / "out", TARGET).passed
    embedding = load_file(TARGET / "model-00001-of-00002.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["lm_head.weight"], embedding)


def test_a_lost_layer_is_an_error(tmp_path):
    assert (Code.TENSOR_MISSING, "error") in checked(edited("dspark", tmp_path, dspark_draft_num_hidden_layers=2))


def endless():
    values = []
    values += [values, values]
    return values


@pytest.mark.parametrize(
    ("provenance", "fields", "message"),
    [
        ({}, {"dflash_block_size": "16"}, "dflash_block_size is '16'"),
        ({}, {"dflash_mask_token_id": torch.tensor(48)}, "dflash_mask_token_id is <class 'torch.Tensor'>"),
        ({}, {"dflash_target_layer_ids": endless()}, "is not as SpecForge writes it"),
        ({}, {PROVENANCE: 7}, f"{PROVENANCE} is not as SpecForge writes it"),
        ({"draft_config": ("file", 7)}, {}, "draft_config is not as SpecForge writes it"),
        ({"capture_layers": (2, 5)}, {}, "two different lists"),
        ({"draft_config": ("reference", "acme/drafter")}, {}, "acme/drafter, which the run read, is not at hand"),
        ({"draft_config": None}, {"strategy": "dspark"}, "has no config.json"),
        ({}, {"strategy": "eagle3"}, "The run trained eagle3, but"),
        ({}, {"strategy": "domino"}, "This is a Domino checkpoint"),
        ({}, {"strategy": "hydra"}, "does not know SpecForge's 'hydra'"),
    ],
)
def test_a_record_that_cannot_be_followed_is_refused(tmp_path, provenance, fields, message):
    with pytest.raises(EaglekitError, match=message):
        eaglekit.inspect(edited("dflash", tmp_path, provenance, **fields))
