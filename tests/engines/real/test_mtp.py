"""Real engines on a tiny DeepSeek whose MTP head a quantizer dropped, left unlisted, or left to eaglekit."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import eaglekit
from tests.engines.real.engines import VLLM_CPU
from tests.engines.real.running import interpreter
from tests.references.generated import models
from tests.references.generated.cases import Case
from tests.references.generated.comparison import OUTCOMES
from tests.support import quantize

pytestmark = pytest.mark.engine

CASE = Case.named("mla/flat//0")
HEAD = "model.layers.8."


def with_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def whole_model(folder):
    """Its head passes the newest token's embedding through a copy of the last layer, and is often right."""
    models.save_target(folder, CASE.target_config | {"num_nextn_predict_layers": 1, "first_k_dense_replace": 9})
    tensors, size = load_file(folder / "model.safetensors"), models.HIDDEN_SIZE
    head = {name.replace("layers.7.", "layers.8."): w.clone() for name, w in tensors.items() if "layers.7." in name}
    head |= {f"{HEAD}{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    head[f"{HEAD}eh_proj.weight"] = torch.eye(size, 2 * size)
    head[f"{HEAD}mlp.down_proj.weight"] *= 40  # so that the layer shows in the drafts
    return with_tensors(folder, tensors | head)


def quantized(source, folder, *, keeps_head):
    """vLLM's CPU build cannot take kv_b_proj quantized."""
    quantize.quantize(source, folder, "W8A8")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["ignore"].append("re:.*kv_b_proj")
    (folder / "config.json").write_text(json.dumps(config))
    plain, rounded = (load_file(each / "model.safetensors") for each in (source, folder))
    body = {name: w for name, w in rounded.items() if HEAD not in name and "kv_b_proj" not in name}
    body |= {name: w for name, w in plain.items() if HEAD not in name and "kv_b_proj" in name}
    head = {name: w for name, w in plain.items() if HEAD in name and keeps_head}
    return with_tensors(folder, body | head)


def test_verdicts_and_repairs_in_vllm(tmp_path):
    source = whole_model(tmp_path / "whole")
    options = {"engines": (VLLM_CPU.name,)}
    with VLLM_CPU.imported(interpreter(VLLM_CPU.variable), tmp_path) as run:

        def served(model):
            """eaglekit's verdict, and the share of first drafts that vLLM accepts."""
            verdict = eaglekit.check(model, model, **options).engines[0].verdict
            command = eaglekit.check(source, source, **options).engines[0].launch.replace(str(source), str(model))
            answer = run(command, CASE.prompts, 32, dtype="float32", label=model.name)
            print(model.name, verdict, json.dumps(answer)[:120])
            assert answer["outcome"] == OUTCOMES[verdict]
            return verdict, answer.get("drafts") and answer["accepted"][0] / answer["drafts"]

        _, sound = served(source)
        assert sound > 0.3
        for name, keeps_head in (("dropped", False), ("unlisted", True)):
            broken, out = quantized(source, tmp_path / name, keeps_head=keeps_head), tmp_path / f"{name}-repaired"
            verdict, accepted = served(broken)
            assert verdict != "fine"
            assert eaglekit.convert(source, None, broken, options=eaglekit.Conversion(target_out=out, **options)).passed
            verdict, repaired = served(out)
            assert (verdict, repaired) == ("fine", pytest.approx(sound, abs=0.05))
            assert accepted != pytest.approx(sound, abs=0.05)
