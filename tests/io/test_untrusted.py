"""Checkpoints are untrusted: each kind of damage gets its own message, and none runs code."""

import json
import os
import re
import resource
import shutil
import signal

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Code, EaglekitError, Prompts
from eaglekit.findings import redacted
from eaglekit.prompts.read import read_prompts
from eaglekit.recipe import read_recipe
from tests.support import layouts
from tests.support.drafters import random_drafter, save
from tests.support.processes import forked, wait
from tests.support.quantize import quantization_config, quantize
from tests.support.zoo import codes, counters, runtime

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
SECOND = "model-00002-of-00002.safetensors"


def index(folder, shard):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"fc.weight": shard}}))


def truncate(path):
    os.truncate(path, path.stat().st_size - 9)


DAMAGE = {
    "truncated": [
        (save, lambda f: truncate(f / "model.safetensors")),
        (layouts.original, lambda f: truncate(f / "pytorch_model.bin")),
        (layouts.gguf_file, lambda f: os.truncate(f / "drafter.gguf", 70000)),
    ],
    "Git LFS pointer": [
        (save, lambda f: (f / "model.safetensors").write_text(POINTER)),
        (save, lambda f: (f / "config.json").write_text(POINTER)),
        (layouts.original, lambda f: (f / "pytorch_model.bin").write_text(POINTER)),
    ],
    "missing shard": [
        (layouts.sharded, lambda f: (f / SECOND).unlink()),
        (layouts.sharded, lambda f: [(f / name).unlink() for name in (SECOND, "model.safetensors.index.json")]),
    ],
    "duplicate tensor": [
        (layouts.sharded, lambda f: save_file(load_file(f / SECOND) | {"fc.weight": torch.ones(1)}, f / SECOND)),
        (
            save,
            lambda f: save_file(
                {"fc.weight": torch.ones(1), "model.fc.weight": torch.ones(1)}, f / "model.safetensors"
            ),
        ),
    ],
    "outside its folder": [
        (save, lambda f: index(f, "../elsewhere.safetensors")),
        (save, lambda f: index(f, str(f / "model.safetensors"))),
    ],
    "not a safetensors file": [(save, lambda f: (f / "model.safetensors").write_text("<html>Please log in</html>"))],
    "not valid JSON": [(save, lambda f: (f / "config.json").write_text("{"))],
    "hidden_size is '32'": [(save, lambda f: layouts.edit_config(f, hidden_size="32"))],
    "holds no weights": [(save, lambda f: (f / "model.safetensors").unlink())],
}


@pytest.mark.parametrize(
    ("said", "write", "damage"), [(said, *case) for said, cases in DAMAGE.items() for case in cases]
)
def test_each_kind_of_damage_has_its_message(cli, target, tmp_path, said, write, damage):
    write(tmp_path / "draft", *random_drafter())
    damage(tmp_path / "draft")
    result = cli("convert", tmp_path / "draft", tmp_path / "out", "--target", target)
    assert (result.code, said in result.err, os.listdir(tmp_path)) == (2, True, ["draft"]), result.err


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_one_bad_value_is_found_even_where_check_only_samples(zoo, target, tmp_path, monkeypatch, dtype, value):
    config, weights = random_drafter()
    weights["fc.weight"][5, 7] = float(value)
    draft = save(tmp_path / "a", config, weights | {"fc.weight": weights["fc.weight"].to(dtype)})
    assert codes(eaglekit.inspect(draft)) == {Code.NOT_FINITE}
    monkeypatch.setattr("eaglekit.drafters.checks.drafter.check_values", lambda _: ())
    assert codes(eaglekit.convert(draft, tmp_path / "b", target)) == {Code.NOT_FINITE}
    assert codes(eaglekit.validate(None, draft, trace=zoo.trace())) == {Code.NOT_FINITE}
    assert os.listdir(tmp_path) == ["a"]


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    layouts.original(tmp_path / "draft", *random_drafter())
    torch.save({"fc.weight": Payload()}, tmp_path / "draft" / "pytorch_model.bin")
    with pytest.raises(EaglekitError, match="weights-only"):
        eaglekit.inspect(tmp_path / "draft")
    assert not (tmp_path / "ran").exists()


def test_remote_code_runs_only_when_trusted(zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    target = shutil.copytree(pair.target, tmp_path / "target")
    (target / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    custom, expected = type(pair)(None, target, None, None, pair.draft), counters(zoo.validate(pair))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    layouts.edit_config(target, auto_map=classes, _attn_implementation="no-such/kernel")
    assert counters(zoo.validate(custom)) == expected  # transformers' own Llama serves
    layouts.edit_config(target, model_type="own", _attn_implementation=None)
    with pytest.raises(EaglekitError, match="--trust-remote-code"):
        zoo.validate(custom)
    assert not (tmp_path / "ran").exists()
    assert counters(zoo.validate(custom, options={"runtime": runtime(trust_remote_code=True)})) == expected
    assert (tmp_path / "ran").exists()


def test_a_target_that_lacks_a_weight_is_not_measured(zoo, pair, tmp_path):
    target = shutil.copytree(pair.target, tmp_path / "target")
    save_file(
        layouts.without(load_file(target / "model.safetensors"), "model.norm.weight"),
        target / "model.safetensors",
        {"format": "pt"},
    )
    with pytest.raises(EaglekitError, match=r"lacks model\.norm\.weight"):
        zoo.validate(type(pair)(None, target, None, None, pair.draft))


def _header(folder, raw, length=None, size=0):
    (folder / "model.safetensors").write_bytes((length or len(raw)).to_bytes(8, "little") + raw)
    os.truncate(folder / "model.safetensors", max(size, 8 + len(raw)))
    return lambda: eaglekit.inspect(folder)


def _file(folder, name, content, read):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return lambda: read(folder / name)


_LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20))
BEYOND_LIMITS = {
    "header size": lambda f: _header(f, b"{}", 1 << 33, 1 << 34),
    "tensor count": lambda f: _header(f, b"{" + b'"data_offsets"' * 1_000_001),
    "header nesting": lambda f: _header(f, b'{"a":' * 100_000),
    "config size": lambda f: os.truncate(f / "config.json", 1 << 34) or (lambda: eaglekit.inspect(f)),
    "config nesting": lambda f: _file(f, "config.json", '{"a":' * 99 + "1" + "}" * 99, eaglekit.inspect),
    "layer count": lambda f: layouts.edit_config(f, num_hidden_layers=10**9) or (lambda: eaglekit.inspect(f)),
    "gguf count": lambda f: _file(f, "a.gguf", b"GGUF\3\0\0\0" + b"\xff" * 16, eaglekit.inspect),
    "recipe aliases": lambda f: _file(f, "r.yaml", _LAUGHS, read_recipe),
    "recipe nesting": lambda f: _file(f, "r.yaml", "a: " + "[" * 100_000, read_recipe),
    "prompt length": lambda f: _file(f, "p.txt", "a" * 5_000_000, lambda path: read_prompts(Prompts(file=path))),
}


@pytest.mark.parametrize("name", BEYOND_LIMITS)
def test_limits_refuse_within_a_memory_and_time_cap(tmp_path, name):
    read = BEYOND_LIMITS[name](save(tmp_path, *random_drafter()))

    def work():
        cap = psutil.Process().memory_info().vms + (300 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        signal.alarm(30)
        with pytest.raises(EaglekitError, match=r"limit|from 1 to"):
            read()

    assert wait(forked(work)) == 0


def test_an_unexpected_failure_shows_no_traceback_and_no_token(cli, pair, monkeypatch):
    def failing(*_, **__):
        raise RuntimeError("GET https://me:pw@host/?t=my-own-token failed")

    monkeypatch.delenv("EAGLEKIT_DEBUG")
    monkeypatch.setenv("HF_TOKEN", "my-own-token")
    monkeypatch.setattr("eaglekit.drafters.checks.drafter.open_checkpoint", failing)
    result = cli("inspect", pair.draft, "--format", "json")
    assert (result.code, result.json["findings"][0]["code"]) == (2, Code.RUN_FAILED)
    assert not any(secret in result.text for secret in ("my-own-token", "me:pw", "Traceback"))
    assert redacted("hf_" + "a" * 34) == "[redacted]"


SLOW = "(.*.*)*x$"
# Where a quantization config can hold a regular expression.
SLOW_CONFIGS = {
    "gptq": {"dynamic": {f"-:{SLOW}": {}}},
    "W8A8": {"ignore": ["lm_head", f"re:{SLOW}"]},
    "fp8": {"modules_to_not_convert": [SLOW]},
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("role", ["drafter", "target", "running target"])
@pytest.mark.parametrize("method", SLOW_CONFIGS)
def test_a_slow_regular_expression_is_refused(pair, tmp_path, monkeypatch, method, role):
    monkeypatch.setattr("eaglekit.io.limits.PATTERN_SECONDS", 0.3)
    quantized = tmp_path / "quantized"
    quantize(pair.draft if role == "drafter" else pair.target, quantized, method)
    layouts.edit_config(quantized, quantization_config=quantization_config(method) | SLOW_CONFIGS[method])
    jobs = {
        "drafter": lambda: eaglekit.check(quantized, pair.target),
        "target": lambda: eaglekit.check(pair.draft, quantized),
        "running target": lambda: eaglekit.record(quantized, tmp_path / "trace", runtime=runtime()),
    }

    def work():
        signal.alarm(20)
        with pytest.raises(EaglekitError, match=rf"{quantized}/config.json.*{re.escape(SLOW)}"):
            jobs[role]()

    assert wait(forked(work)) == 0
