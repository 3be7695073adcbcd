"""Whatever a file holds, a parser gives a result or our own error. Set EAGLEKIT_EXAMPLES for a long random run."""

import contextlib
import copy
import functools
import json
import operator

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import eaglekit
from eaglekit import Conversion, EaglekitError, Prompts
from eaglekit.decode.trace import read_trace
from eaglekit.files import dtypes
from eaglekit.files.safetensors import read_safetensors, write_safetensors
from eaglekit.files.source import open_folder
from eaglekit.files.torch import from_torch, to_torch
from eaglekit.gate.baseline import read_baseline
from eaglekit.prompts.read import read_prompts
from eaglekit.recipe.file import read_recipe
from tests.conftest import ROOT
from tests.support import layouts
from tests.support.drafters import random_drafter, save
from tests.support.quantize import quantization_config, quantize
from tests.test_prompts import SHAPES

_SCALARS = st.sampled_from(
    [None, True, False, 0, 1, -1, 2, 3, 64, 2**31, 2**70, 0.5, 1e308, float("nan"), "", "yarn", "re:(", "../x"]
)
VALUES = st.recursive(
    _SCALARS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
refused_or_read = functools.partial(contextlib.suppress, EaglekitError)


def _paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    return [found for key, child in children for found in ((*path, key), *_paths(child, (*path, key)))]


def mutated(data, value):
    """With up to three values replaced or removed, at any depth."""
    value = copy.deepcopy(value)
    for _ in range(data.draw(st.integers(1, 3))):
        if paths := _paths(value):
            *parents, key = data.draw(st.sampled_from(paths))
            home = functools.reduce(operator.getitem, parents, value)
            home[key] = copy.deepcopy(data.draw(VALUES))
            if data.draw(st.integers(0, 4)) == 0:
                del home[key]
    return value


def corrupted(data, content, within):
    content = bytearray(content)
    for _ in range(data.draw(st.integers(1, 4))):
        content[data.draw(st.integers(0, min(within, len(content)) - 1))] = data.draw(st.integers(0, 255))
    return bytes(content[: data.draw(st.sampled_from([None, None, None, within // 2]))])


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


@contextlib.contextmanager
def replaced(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        with refused_or_read():
            yield
    finally:
        path.write_bytes(original)


def exercise(draft, target):
    for format in ("text", "json"):
        eaglekit.render(eaglekit.check(draft, target), format)
    for engine in ("vllm@0.11", "sglang", "llamacpp"):
        options = Conversion(engines=(engine,), target_out=draft.with_name("overlay"))
        eaglekit.convert(draft, draft.with_name("out"), target, options=options, dry_run=True)


CONFIGS = [
    "yarn",
    "yarn-in",
    "llama4",
    "eagle1-qwen2",
    "mixed-windows",
    "mrope",
    "speculators",
    "modelopt",
    "wrapper",
    "gptq",
    "W4A16",
    "fp8",
]


@given(
    st.data(), st.sampled_from([*(f"{name}/config.json" for name in CONFIGS), "sharded/model.safetensors.index.json"])
)
def test_drafter_configs(seeds, target, data, name):
    path = seeds / name
    with replaced(path, json.dumps(mutated(data, json.loads(path.read_text()))).encode()):
        exercise(path.parent, target)


@given(st.data(), st.sampled_from(["gptq", "W8A8", "awq", "fp8", "modelopt"]))
def test_target_configs(seeds, target, data, method):
    config = json.loads((target / "config.json").read_text()) | {"quantization_config": quantization_config(method)}
    (seeds / "target.json").write_text(json.dumps(mutated(data, config)))
    with refused_or_read():
        exercise(seeds / "yarn", seeds / "target.json")


@given(
    st.data(),
    st.sampled_from(
        ["yarn/model.safetensors", "gguf/model.gguf", "pickle/pytorch_model.bin", "gptq/model.safetensors"]
    ),
)
def test_containers(seeds, target, data, name):
    path = seeds / name
    with replaced(path, corrupted(data, path.read_bytes(), 3000)):
        exercise(path.parent, target)


@given(st.data(), st.sampled_from(["yarn", "eagle1-qwen2", "llama4", "gptq"]))
def test_tensors_of_any_shape_and_dtype(seeds, target, data, name):
    path = seeds / name / "model.safetensors"
    tensors, dtype = (
        load_file(path),
        data.draw(st.sampled_from([torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn])),
    )
    key = data.draw(st.sampled_from(sorted(tensors)))
    tensors[key] = torch.ones(
        data.draw(st.just(tensors[key].shape) | st.lists(st.sampled_from([0, 1, 32, 56]), max_size=3))
    ).to(dtype)
    (seeds / "changed").unlink(missing_ok=True)
    write_safetensors(seeds / "changed", {key: from_torch(value) for key, value in tensors.items()})
    with replaced(path, (seeds / "changed").read_bytes()):
        exercise(path.parent, target)


@given(st.data())
def test_traces(zoo, seeds, data):
    content = zoo.trace().read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    header["__metadata__"]["eaglekit.trace"] = json.dumps(
        mutated(data, json.loads(header["__metadata__"]["eaglekit.trace"]))
    )
    raw = json.dumps(header).encode()
    (seeds / "trace").write_bytes(len(raw).to_bytes(8, "little") + raw + content[8 + length :])
    with refused_or_read():
        read_trace(seeds / "trace")
        eaglekit.render(eaglekit.validate(None, seeds / "yarn", trace=seeds / "trace"), "html")


@given(st.data(), st.sampled_from(sorted(SHAPES)), st.booleans())
def test_prompts(seeds, data, name, by_bytes):
    record = {
        "messages": [{"role": "user", "content": [{"type": "image", "image": "data:,"}, "a"]}],
        "images": [{"bytes": None, "url": "data:,"}],
        "category": "c",
    }
    content = (
        corrupted(data, SHAPES[name].encode(), 200)
        if by_bytes
        else json.dumps(mutated(data, [record, {"instruction": "a", "input": "b"}])).encode()
    )
    (seeds / name).write_bytes(content)
    with refused_or_read():
        [conversation.fingerprint() for conversation in read_prompts(Prompts(file=seeds / name))]


@given(st.data(), st.sampled_from(sorted((ROOT / "recipes").glob("*.yaml"))), st.booleans())
def test_recipes(seeds, data, path, by_bytes):
    content = (
        corrupted(data, path.read_bytes(), 2000)
        if by_bytes
        else yaml.safe_dump(mutated(data, yaml.safe_load(path.read_text()))).encode()
    )
    (seeds / "r.yaml").write_bytes(content)
    with refused_or_read():
        read_recipe(seeds / "r.yaml")


@pytest.fixture(scope="module")
def stored(zoo, pair):
    values = eaglekit.validate(None, pair.draft, trace=zoo.trace()).to_dict()
    acceptance = {key: values["acceptance"][key] for key in ("requests", "position_rates", "by_context")}
    return {key: values[key] for key in ("schema_version", "settings", "fingerprints")} | {"acceptance": acceptance}


@given(st.data())
def test_baselines(zoo, pair, seeds, stored, data):
    (seeds / "base.json").write_text(json.dumps(mutated(data, stored)))
    with refused_or_read():
        read_baseline(seeds / "base.json")
        eaglekit.render(
            eaglekit.validate(None, pair.draft, trace=zoo.trace(), gates=eaglekit.Gates(baseline=seeds / "base.json")),
            "html",
        )


@given(
    st.lists(
        st.tuples(st.sampled_from(["F32", "BF16", "I64", "BOOL", "F8_E4M3"]), st.lists(st.integers(0, 4), max_size=3)),
        max_size=4,
    )
)
def test_safetensors_round_trip_through_the_library(seeds, entries):
    tensors = {
        f"é{i}": (3 * torch.rand(shape)).to(getattr(torch, dtypes.NAMES[code]))
        for i, (code, shape) in enumerate(entries)
    }
    (path := seeds / "round.safetensors").unlink(missing_ok=True)
    write_safetensors(path, {name: from_torch(tensor) for name, tensor in tensors.items()})
    theirs, ours = load_file(path), read_safetensors(open_folder(seeds), path.name)[0]
    for name, tensor in tensors.items():
        assert torch.equal(theirs[name].float(), tensor.float())
        assert torch.equal(to_torch(ours[name]).float(), tensor.float())


def test_narrow_floats_agree_with_torch_on_every_bit_pattern():
    bits = np.arange(1 << 16, dtype=np.uint16)
    for code in ("BF16", "F16"):
        values = torch.from_numpy(bits.view(np.int16)).view(getattr(torch, dtypes.NAMES[code])).float().numpy()
        np.testing.assert_array_equal(dtypes.floats(bits.view(dtypes.DTYPES[code])), values)
        finite = np.isfinite(values)
        assert dtypes.is_finite(bits[finite].view(dtypes.DTYPES[code]))
        assert not any(dtypes.is_finite(bits[i : i + 1].view(dtypes.DTYPES[code])) for i in np.flatnonzero(~finite))
    wide = np.random.default_rng(0).integers(0, 1 << 32, 200_000, np.uint32)
    wide[::2] &= 0xFFFF8000  # exact ties
    wide = wide.view(np.float32)
    np.testing.assert_array_equal(
        dtypes.floats(dtypes.cast(wide, "BF16")), torch.from_numpy(wide).bfloat16().float().numpy()
    )
