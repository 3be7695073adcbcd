"""A number belongs to its inputs: no stale or damaged trace is replayed, and no target is half loaded."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Decoding, EaglekitError, Gates, Prompts
from tests.support import layouts, targets
from tests.support.paths import RELEASE
from tests.support.quantize import quantize
from tests.support.zoo import NEW_TOKENS, codes, counters, runtime

OWN_CODE = """import transformers
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""
CLASSES = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}


@pytest.fixture
def own(pair, tmp_path, monkeypatch):
    """A pair whose target may be edited, with an empty cache."""
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    return replace(pair, target=shutil.copytree(pair.target, tmp_path / "target"))


def cached(zoo, pair, **options):
    return zoo.validate(pair, options={"runtime": runtime(cache=True, **options)})


def test_the_shards_are_run_beside_a_whole_file_as_in_the_engines(zoo, own, tmp_path):
    (own.target / "model.safetensors").unlink()
    own.model.save_pretrained(own.target, max_shard_size="100KB")
    before = cached(zoo, own)
    targets.make_target("llama", tmp_path / "other", seed=1)
    shutil.copy(tmp_path / "other" / "model.safetensors", own.target)
    after, whole = cached(zoo, own), zoo.validate(replace(own, target=tmp_path / "other"))
    assert counters(after) == counters(zoo.validate(own)) == counters(before) != counters(whole)
    assert after.fingerprints["target"] == before.fingerprints["target"]
    assert "EK111" in codes(after, "warning")
    assert "EK111" not in codes(before, "warning")

    (own.target / "model.safetensors.index.json").unlink()  # engines then load every file, in no certain order
    rivals = eaglekit.check(own.draft, own.target)
    assert (rivals.exit_code, codes(rivals)) == (2, {"EK111"})


def test_a_drafter_with_two_sets_of_weights(pair, tmp_path):
    layouts.sharded(tmp_path, pair.config, pair.weights)
    shutil.copy(pair.draft / "model.safetensors", tmp_path)
    assert "EK111" in codes(eaglekit.inspect(tmp_path), "warning")


def _template(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "default.jinja").write_text(targets.TEMPLATE)


def _code(folder):
    (folder / "own.py").write_text(OWN_CODE)
    (folder / "table.csv").write_text("1")
    layouts.edit_config(folder, model_type="own", auto_map=CLASSES)


# How the target is set up, the file that is then written, and its content.
EDITS = {
    "template": (_template, "additional_chat_templates/default.jinja", "{{ messages[0].content }}"),
    "generation": (lambda folder: (folder / "generation_config.json").unlink(), "generation_config.json", "{}"),
    "code": (_code, "own.py", OWN_CODE + "# changed\n"),
    "what code may read": (_code, "table.csv", "2"),
    "vocabulary": (lambda _: None, "sentencepiece.bpe.model", ""),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_in_place_means_a_new_recording(zoo, own, tmp_path, name):
    prepare, file, content = EDITS[name]
    prepare(own.target)
    trace, baseline = tmp_path / "trace", tmp_path / "baseline.json"
    options = {
        "prompts": Prompts(file=zoo.prompts),
        "decoding": Decoding(max_new_tokens=NEW_TOKENS),
        "runtime": runtime(trust_remote_code=True),
    }
    eaglekit.record(own.target, trace, **options)
    baseline.write_text(eaglekit.render(cached(zoo, own, trust_remote_code=True), "json"))
    (own.target / "README.md").write_text("Harmless.")
    assert cached(zoo, own, trust_remote_code=True).trace.reused
    assert eaglekit.validate(own.target, own.draft, trace=trace, gates=Gates(baseline=baseline)).baseline

    (own.target / file).write_text(content)
    assert not cached(zoo, own, trust_remote_code=True).trace.reused
    with pytest.raises(EaglekitError, match=file):
        eaglekit.validate(own.target, own.draft, trace=trace)
    assert not eaglekit.record(own.target, trace, overwrite=True, **options).trace.reused
    with pytest.raises(EaglekitError, match="other files"):
        eaglekit.validate(None, own.draft, trace=trace, gates=Gates(baseline=baseline))


def test_whether_the_targets_code_ran_is_an_input(zoo, own):
    layouts.edit_config(own.target, auto_map={"AutoModelForCausalLM": "own.Model"})
    (own.target / "own.py").write_text("import transformers\nclass Model(transformers.LlamaForCausalLM): pass\n")
    assert [cached(zoo, own, trust_remote_code=trust).trace.reused for trust in (False, True, True)] == [
        False,
        False,
        True,
    ]


def test_the_loader_sees_only_what_is_fingerprinted(zoo, own, tmp_path):
    """transformers would take this list for the tokenizer's files."""
    settings = json.loads((own.target / "tokenizer_config.json").read_text())
    (own.target / "tokenizer_config.json").write_text(
        json.dumps(settings | {"fast_tokenizer_files": ["x/tokenizer.4.0.0.json"]})
    )
    (own.target / "x").mkdir()
    (own.target / "tokenizer.json").rename(own.target / "x" / "tokenizer.4.0.0.json")
    with pytest.raises(EaglekitError, match="tokenizer"):
        zoo.validate(own)


def test_a_released_trace_says_what_it_cannot_vouch_for(tmp_path):
    stored = shutil.copytree(RELEASE, tmp_path / "stored")
    target, trace, drafts = stored / "target", stored / "greedy.trace", [stored / "eagle3", stored / "eagle1"]
    assert "EK007" not in codes(eaglekit.validate(target, drafts[0], trace=trace), "warning")
    _template(target)
    report = eaglekit.validate(target, drafts[0], trace=trace)
    assert (report.exit_code, codes(report)) == (2, {"EK007"})
    options = {"prompts": Prompts(file=stored / "prompts.jsonl"), "decoding": Decoding(max_new_tokens=16)}
    assert not eaglekit.record(target, trace, drafts=drafts, runtime=runtime(), overwrite=True, **options).trace.reused


def rewrite(source, path, change):
    with safe_open(source, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(source).items()}
    change(tensors)
    save_file(tensors, path, metadata)
    return path


def _hidden_states(tensors):
    """[slots, size] at each layer, in either version of the format."""
    if "index" in tensors:
        return [tensor for name, tensor in tensors.items() if name.startswith("features.")]
    return list(tensors["requests.2.0.features"])


GROSS = {
    "zeros": lambda tensors: [layer.fill_(0) for layer in _hidden_states(tensors)],
    "NaN": lambda tensors: [layer.fill_(float("nan")) for layer in _hidden_states(tensors)],
    "one infinity": lambda tensors: [layer[3, 5].fill_(float("inf")) for layer in _hidden_states(tensors)],
    "NaN in the embedding": lambda tensors: tensors["target.embed_tokens.weight"][9].fill_(float("nan")),
}
SUBTLE = {
    "one value": lambda tensors: [layer[3, 5].mul_(1.001) for layer in _hidden_states(tensors)],
    "one token": lambda tensors: tensors["tokens"][-3:].fill_(63),
    "the embedding": lambda tensors: tensors["target.embed_tokens.weight"][9].neg_(),
    "a lost head": lambda tensors: tensors.pop("target.lm_head.weight"),
}


@pytest.mark.parametrize("command", ["validate", "diagnose"])
@pytest.mark.parametrize("name", GROSS | SUBTLE)
def test_a_damaged_trace_is_refused(cli, zoo, pair, tmp_path, name, command):
    trace = rewrite(zoo.trace(), tmp_path / "trace", (GROSS | SUBTLE)[name])
    result = cli(command, "--trace", trace, "--draft", pair.draft)
    assert (result.code, f"{trace} is damaged" in result.err) == (2, True), result.text


@pytest.mark.parametrize("name", GROSS)
def test_a_damaged_trace_of_the_first_release_is_refused(cli, tmp_path, name):
    trace = rewrite(RELEASE / "greedy.trace", tmp_path / "trace", GROSS[name])
    result = cli("validate", "--trace", trace, "--draft", RELEASE / "eagle3")
    assert (result.code, f"{trace} is damaged" in result.err) == (2, True), result.text


def test_a_trace_that_was_only_saved_again_is_sound(zoo, pair, tmp_path):
    trace = rewrite(zoo.trace(), tmp_path / "trace", lambda _: None)
    assert counters(eaglekit.validate(None, pair.draft, trace=trace)) == counters(zoo.validate(pair))


def test_a_damaged_trace_is_recorded_again(zoo, own, tmp_path):
    first = cached(zoo, own)
    rewrite(shutil.copy(first.trace.path, tmp_path / "copy"), first.trace.path, SUBTLE["one value"])
    second = cached(zoo, own)
    assert (second.trace.reused, counters(second)) == (False, counters(first))

    options = {"prompts": Prompts(file=zoo.prompts), "decoding": Decoding(max_new_tokens=8), "runtime": runtime()}
    eaglekit.record(own.target, tmp_path / "sound", **options)
    for damage in (SUBTLE["one value"], SUBTLE["the embedding"]):
        trace = rewrite(tmp_path / "sound", tmp_path / "trace", damage)
        with pytest.raises(EaglekitError, match="has changed since"):
            eaglekit.record(own.target, trace, **options)
        assert not eaglekit.record(own.target, trace, overwrite=True, **options).trace.reused
        assert trace.read_bytes() == (tmp_path / "sound").read_bytes()


def with_tensors(folder, extra):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | extra, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "method", "name"),
    [
        ("gpt-oss", None, "model.layers.0.mlp.experts.gate_up_proj_weight_scale"),
        ("llama4", "modelopt", "model.layers.1.feed_forward.experts.gate_up_proj_weight_scale"),
        ("llama", "modelopt", "model.layers.0.mlp.up_proj.pre_quant_scale"),
        ("llama", "modelopt", "model.layers.0.mlp.up_proj.weight_zero_point"),
        ("llama", None, "model.layers.0.mlp.up_proj.weight_scale"),
        ("llama", None, "model.layers.0.self_attn.q_proj.bias"),
        ("llama", None, "model.layers.8.mlp.up_proj.weight"),
    ],
)
def test_a_tensor_that_the_target_does_not_take_is_refused(zoo, pair, tmp_path, family, method, name):
    source, target = zoo.target(family)[1], tmp_path / "target"
    quantize(source, target, method) if method else shutil.copytree(source, target)
    with_tensors(target, {name: torch.ones(32)})
    with pytest.raises(EaglekitError, match=name.rpartition(".")[2]):
        zoo.validate(replace(pair, target=target))


def test_harmless_tensors_change_nothing(zoo, pair, own):
    names = ["layers.0.self_attn.rotary_emb.inv_freq", "layers.0.self_attn.k_proj.k_scale", "layers.8.eh_proj.weight"]
    with_tensors(own.target, {f"model.{name}": torch.ones(4) for name in names} | {"mtp.fc.weight": torch.ones(4)})
    layouts.edit_config(own.target, num_nextn_predict_layers=1)
    assert counters(zoo.validate(own)) == counters(zoo.validate(pair))
