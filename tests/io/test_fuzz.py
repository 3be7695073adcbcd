"""Two laws for every kind of file. A harmless change gives the same result. Any other gives a result, or a refusal
that names the file and the cause. Set EAGLEKIT_EXAMPLES for a long random run."""

import json

import pytest
import safetensors.torch
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit import Conversion, EaglekitError, Gates, Prompts
from eaglekit.prompts.read import read_prompts
from eaglekit.recipe import read_recipe
from tests.support import layouts
from tests.support.drafters import random_drafter, save
from tests.support.fuzzing import (
    corrupted,
    harmless_json,
    mutated,
    read_or_refused_by_name,
    reordered,
    replaced,
    saved_otherwise,
)
from tests.support.paths import RELEASE, ROOT
from tests.support.prompts import SHAPES
from tests.support.quantize import quantization_config, quantize
from tests.support.zoo import ENGINES

CONFIGS = "yarn yarn-in llama4 eagle1-qwen2 mixed-windows mrope speculators modelopt wrapper gptq W4A16 fp8".split()  # noqa: SIM905
JSON_FILES = st.sampled_from([*(f"{name}/config.json" for name in CONFIGS), "sharded/model.safetensors.index.json"])
METHODS = st.sampled_from(["gptq", "W8A8", "awq", "fp8", "modelopt"])
RECIPES = st.sampled_from(sorted((ROOT / "recipes").glob("*.yaml")))


@pytest.fixture(scope="module")
def seeds(target, tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzz")
    for name in ("yarn", "llama4", "eagle1-qwen2", "mixed-windows", "mrope"):
        eaglekit.convert(save(root / f"{name}-in", *random_drafter(name)), root / name, target)
    layouts.speculators(root / "speculators", *random_drafter("other-taps"))
    layouts.modelopt(root / "modelopt", *random_drafter())
    layouts.wrapper(root / "wrapper", *random_drafter("eagle1"), torch.ones(64, 32))
    for method in ("gptq", "W4A16", "fp8"):
        quantize(root / "yarn-in", root / method, method)
    eaglekit.convert(root / "yarn", root / "gguf", target, options=Conversion(engines=("llamacpp",)))
    layouts.original(root / "pickle", *random_drafter())
    layouts.sharded(root / "sharded", *random_drafter())
    return root


def outcome(draft, target):
    """Of every static command."""
    reports = [eaglekit.check(draft, target, engines=ENGINES)]
    for engine in ("vllm@0.11", "sglang", "llamacpp"):
        options = Conversion(engines=(engine,), target_out=draft.with_name("overlay"))
        reports.append(eaglekit.convert(draft, draft.with_name("out"), target, options=options, dry_run=True))
    assert eaglekit.render(reports[0]).endswith(("passed\n", "failed\n"))
    return [report.to_dict() for report in reports]


@given(st.data(), JSON_FILES)
def test_a_harmless_change_to_a_drafters_config(seeds, target, data, name):
    path = seeds / name
    expected = outcome(path.parent, target)
    with replaced(path, harmless_json(data, json.loads(path.read_text()))):
        assert outcome(path.parent, target) == expected


@given(st.data(), JSON_FILES)
def test_any_change_to_a_drafters_config(seeds, target, data, name):
    path = seeds / name
    content = json.dumps(mutated(data, json.loads(path.read_text()))).encode()
    with replaced(path, content), read_or_refused_by_name(path.parent):
        outcome(path.parent, target)


@given(
    st.sampled_from(["hidden_size", "num_attention_heads", "vocab_size", "rms_norm_eps", "rope_theta", "head_dim"]),
    st.sampled_from(["32", [32], {"a": 1}, -1, True, float("nan")]),
)
def test_a_field_of_the_wrong_kind_is_named(seeds, target, field, value):
    path = seeds / "yarn-in" / "config.json"
    content = json.dumps(json.loads(path.read_text()) | {field: value}).encode()
    with replaced(path, content), pytest.raises(EaglekitError, match=f"{path}, {field} is .*, but must be"):
        outcome(path.parent, target)


def quantized_config(target, method):
    return json.loads((target / "config.json").read_text()) | {"quantization_config": quantization_config(method)}


@given(st.data(), METHODS)
def test_a_harmless_change_to_a_targets_config(seeds, target, data, method):
    path, config = seeds / "target.json", quantized_config(target, method)
    path.write_text(json.dumps(config))
    expected = outcome(seeds / "yarn", path)
    path.write_bytes(harmless_json(data, config))
    assert outcome(seeds / "yarn", path) == expected


@given(st.data(), METHODS)
def test_any_change_to_a_targets_config(seeds, target, data, method):
    path = seeds / "target.json"
    path.write_text(json.dumps(mutated(data, quantized_config(target, method))))
    with read_or_refused_by_name(path):
        outcome(seeds / "yarn", path)


def with_header(content, change):
    """A safetensors file whose header `change` has rewritten."""
    length = int.from_bytes(content[:8], "little")
    raw = json.dumps(change(json.loads(content[8 : 8 + length]))).encode()
    return len(raw).to_bytes(8, "little") + raw + content[8 + length :]


@given(st.data(), st.sampled_from(["yarn", "llama4", "gptq"]))
def test_a_harmless_change_to_a_container(seeds, target, data, name):
    path = seeds / name / "model.safetensors"
    expected = outcome(path.parent, target)
    metadata = {"__metadata__": {"note": data.draw(st.text(max_size=5))}}
    with replaced(path, with_header(path.read_bytes(), lambda header: reordered(data, header | metadata))):
        assert outcome(path.parent, target) == expected


@given(
    st.data(),
    st.sampled_from(
        ["yarn/model.safetensors", "gguf/model.gguf", "pickle/pytorch_model.bin", "gptq/model.safetensors"]
    ),
)
def test_any_change_to_a_container(seeds, target, data, name):
    path = seeds / name
    with replaced(path, corrupted(data, path.read_bytes(), 3000)), read_or_refused_by_name(path.parent):
        outcome(path.parent, target)


@given(st.data(), st.sampled_from(["yarn", "eagle1-qwen2", "llama4", "gptq"]))
def test_a_tensor_of_another_shape_or_dtype(seeds, target, data, name):
    """A weight of another shape never passes."""
    path = seeds / name / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    key = data.draw(st.sampled_from(sorted(tensors)))
    trained = list(tensors[key].shape)
    shape = data.draw(st.just(trained) | st.lists(st.sampled_from([0, 1, 32, 56]), max_size=3))
    dtype = data.draw(st.sampled_from([torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn]))
    tensors[key] = torch.ones(shape).to(dtype)
    with replaced(path, safetensors.torch.save(tensors)), read_or_refused_by_name(path.parent):
        checked = outcome(path.parent, target)[0]
        if shape != trained and key.endswith((".weight", ".bias")):
            assert not checked["passed"]


@pytest.fixture(scope="module")
def traces(zoo, pair):
    """Today's and the first release's, each with a drafter and what that measures."""
    pairs = {"today": (zoo.trace(), pair.draft), "released": (RELEASE / "greedy.trace", RELEASE / "eagle3")}
    return {
        name: (trace.read_bytes(), draft, eaglekit.validate(None, draft, trace=trace).acceptance)
        for name, (trace, draft) in pairs.items()
    }


def with_description(content, change):
    def changed(header):
        metadata = header["__metadata__"]
        metadata["eaglekit.trace"] = json.dumps(change(json.loads(metadata["eaglekit.trace"])))
        return header

    return with_header(content, changed)


@given(st.data(), st.sampled_from(["today", "released"]))
def test_a_harmless_change_to_a_trace(seeds, traces, data, name):
    content, draft, expected = traces[name]
    (seeds / "trace").write_bytes(with_description(content, lambda description: reordered(data, description)))
    assert eaglekit.validate(None, draft, trace=seeds / "trace").acceptance == expected


@given(st.data(), st.booleans())
def test_no_change_to_a_trace_gives_another_number(seeds, traces, data, by_bytes):
    content, draft, expected = traces["today"]
    if by_bytes:
        content = corrupted(data, content, len(content))
    else:
        content = with_description(content, lambda description: mutated(data, description))
    (seeds / "trace").write_bytes(content)
    with read_or_refused_by_name(seeds / "trace"):
        assert eaglekit.validate(None, draft, trace=seeds / "trace").acceptance == expected


@given(st.data())
def test_any_change_to_a_trace_without_checksums(seeds, traces, data):
    content, draft, _ = traces["released"]
    (seeds / "trace").write_bytes(with_description(content, lambda description: mutated(data, description)))
    with read_or_refused_by_name(seeds / "trace"):
        assert eaglekit.render(eaglekit.validate(None, draft, trace=seeds / "trace"), "html").endswith("</html>\n")


@given(st.data(), st.sampled_from(sorted(SHAPES)))
def test_a_harmless_change_to_prompts(seeds, data, name):
    path = seeds / name
    path.write_text(SHAPES[name])
    expected = read_prompts(Prompts(file=path))
    path.write_bytes(saved_otherwise(data, SHAPES[name]))
    assert read_prompts(Prompts(file=path)) == expected


@given(st.data(), st.sampled_from(sorted(SHAPES)), st.booleans())
def test_any_change_to_prompts(seeds, data, name, by_bytes):
    record = {
        "messages": [{"role": "user", "content": [{"type": "image", "image": "data:,"}, "a"]}],
        "images": [{"bytes": None, "url": "data:,"}],
        "category": "c",
    }
    if by_bytes:
        content = corrupted(data, SHAPES[name].encode(), 200)
    else:
        content = json.dumps(mutated(data, [record, {"instruction": "a", "input": "b"}])).encode()
    (seeds / name).write_bytes(content)
    with read_or_refused_by_name(seeds / name):
        assert all(conversation.fingerprint() for conversation in read_prompts(Prompts(file=seeds / name)))


@given(st.data(), RECIPES)
def test_a_harmless_change_to_a_recipe(seeds, data, shipped):
    path = seeds / "r.yaml"
    path.write_bytes(shipped.read_bytes())
    expected = read_recipe(path)
    values = reordered(data, yaml.safe_load(shipped.read_text()))
    text = yaml.safe_dump(values, sort_keys=False, default_flow_style=data.draw(st.booleans()))
    path.write_bytes(saved_otherwise(data, f"# A comment\n---\n{text}"))
    assert read_recipe(path) == expected


@given(st.data(), RECIPES, st.booleans())
def test_any_change_to_a_recipe(seeds, data, shipped, by_bytes):
    if by_bytes:
        content = corrupted(data, shipped.read_bytes(), 2000)
    else:
        content = yaml.safe_dump(mutated(data, yaml.safe_load(shipped.read_text()))).encode()
    (seeds / "r.yaml").write_bytes(content)
    with read_or_refused_by_name(seeds / "r.yaml"):
        assert read_recipe(seeds / "r.yaml")


@pytest.fixture(scope="module")
def stored(zoo, pair):
    values = eaglekit.validate(None, pair.draft, trace=zoo.trace()).to_dict()
    acceptance = {key: values["acceptance"][key] for key in ("requests", "position_rates", "by_context")}
    return {key: values[key] for key in ("schema_version", "settings", "fingerprints")} | {"acceptance": acceptance}


@given(st.data())
def test_a_harmless_change_to_a_baseline(zoo, pair, seeds, stored, data):
    (seeds / "base.json").write_bytes(harmless_json(data, stored))
    report = eaglekit.validate(None, pair.draft, trace=zoo.trace(), gates=Gates(baseline=seeds / "base.json"))
    assert (report.passed, report.baseline.change) == (True, 0)


@given(st.data())
def test_any_change_to_a_baseline(zoo, pair, seeds, stored, data):
    (seeds / "base.json").write_text(json.dumps(mutated(data, stored)))
    with read_or_refused_by_name(seeds / "base.json"):
        report = eaglekit.validate(None, pair.draft, trace=zoo.trace(), gates=Gates(baseline=seeds / "base.json"))
        assert report.passed == (report.baseline.outcome == "passed")
        assert eaglekit.render(report, "html").endswith("</html>\n")
