"""Multimodal targets: hidden states from the language model inside, with and without images."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import eaglekit
from eaglekit import Code, Conversion, EaglekitError
from eaglekit.target.encode.encoder import Encoder
from eaglekit.trace.format import read_trace
from tests.support import oracle
from tests.support.hub import download_or_skip
from tests.support.images import TinyProcessor, picture
from tests.support.paths import EXAMPLE
from tests.support.simulated_gpu import simulated_gpus
from tests.support.targets import IMAGE
from tests.support.zoo import NEW_TOKENS, STREAMED, assert_mixed, codes, counters, runtime, write_prompts


def assert_logged_answer_has_the_same_hidden_states(target, record, generated, folder):
    log = write_prompts(folder / "log.jsonl", [record | {"token_ids": generated.output_ids()}])
    eaglekit.record(target, folder / "logged", prompts=eaglekit.Prompts(file=log, answers="logged"), runtime=STREAMED)
    (logged,) = read_trace(folder / "logged").recordings
    np.testing.assert_allclose(logged.hidden_states.array(), generated.hidden_states.array(), atol=2e-4, rtol=2e-4)
    assert (logged.positions and logged.positions.array().tolist()) == (
        generated.positions and generated.positions.array().tolist()
    )


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("family", "variant"),
    [("llama4-vision", "llama4"), ("llama4-vision", "eagle3"), ("qwen2.5-vl", "mrope"), ("qwen2.5-vl", "eagle3")],
)
def test_images_live_in_replay_and_by_the_oracle(zoo, tmp_path, monkeypatch, family, variant):
    pair = zoo.pair(family, variant)
    processor = TinyProcessor(family, transformers.AutoTokenizer.from_pretrained(pair.target))
    monkeypatch.setattr(Encoder, "_processor", processor)
    records = [
        {"prompt": f"see {i}"} | ({"image": picture(tmp_path / f"{i}.png", i)} if i % 3 < 2 else {}) for i in range(9)
    ]
    prompts = eaglekit.Prompts(file=write_prompts(tmp_path / "prompts.jsonl", records))
    replayed, live = zoo.validate(pair, prompts=prompts), zoo.validate(pair, prompts=prompts, live=True)
    assert counters(live) == counters(replayed)
    with simulated_gpus():
        on_gpu = {"runtime": runtime(device="cuda", dtype="float32")}
        few = zoo.validate(pair, prompts=replace(prompts, limit=3), live=variant != "eagle3", options=on_gpu)
    assert set(counters(few)) <= set(counters(replayed))
    assert Code.SELF_CHECK not in codes(replayed, "warning")
    assert_mixed(replayed.acceptance)
    assert set(replayed.acceptance.by_images) == {"with images", "without images"}

    eaglekit.record(
        pair.target,
        tmp_path / "trace",
        prompts=prompts,
        decoding=eaglekit.Decoding(max_new_tokens=NEW_TOKENS),
        runtime=runtime(),
    )
    recording = read_trace(tmp_path / "trace").recordings[0]
    assert_logged_answer_has_the_same_hidden_states(pair.target, records[0], recording, tmp_path)
    inputs = processor(["<s>u:<image>see 0\na:"], [[Image.open(tmp_path / "0.png")]])
    prompt, tokens = inputs.pop("input_ids")[0].tolist(), recording.tokens.array().tolist()
    assert tokens[: len(prompt)] == prompt
    positions = None
    if family == "qwen2.5-vl":
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(
            inputs["mm_token_type_ids"], (0, len(tokens) - len(prompt))
        )
        positions = pair.model.model.get_rope_index(
            torch.tensor([tokens]), **{k: v for k, v in inputs.items() if k != "pixel_values"}
        )[0][:, 0]
        assert positions.max() < len(tokens) - 1
    logits, _ = oracle.target_pass(pair.model, torch.tensor([tokens]), **inputs)
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens[len(prompt) :]
    sizes = (len(prompt), recording.answer.output_tokens, 3)
    accepted = oracle.rounds(
        pair.model, pair.config, pair.weights, tokens, *sizes, positions if variant == "mrope" else None, **inputs
    )
    assert counters(replayed)[0] == (len(accepted), tuple(sum(count > i for count in accepted) for i in range(3)))


def test_the_image_token_and_the_language_models_table(zoo, tmp_path):
    pair = zoo.pair("qwen2.5-vl", "eagle3")
    eagle1 = zoo.pair("llama", "eagle1").draft
    checked = eaglekit.check(eagle1, pair.target, engines=["vllm@0.11"])
    assert Code.IMAGE_TOKEN in codes(checked, "warning")
    assert '{"image_token_index": 2}' in checked.engines[0].launch
    options = Conversion(engines=("vllm@0.11",), target_out=tmp_path / "target", embeddings="copy")
    report = eaglekit.convert(eagle1, tmp_path / "out", pair.target, options=options)
    assert Code.IMAGE_TOKEN not in codes(report, "warning")
    for name in ("out", "target"):
        assert json.loads((tmp_path / name / "config.json").read_text())["image_token_index"] == IMAGE
    assert torch.equal(
        load_file(tmp_path / "out" / "model.safetensors")["embed_tokens.weight"],
        pair.model.get_input_embeddings().weight,
    )
    assert counters(zoo.validate(replace(pair, target=tmp_path / "target"))) == counters(zoo.validate(pair))


def test_a_text_target_refuses_images(zoo, pair, tmp_path):
    file = write_prompts(tmp_path / "prompts.jsonl", [{"prompt": "see", "image": picture(tmp_path / "a.png")}])
    with pytest.raises(EaglekitError, match="takes text only"):
        zoo.validate(pair, prompts=eaglekit.Prompts(file=file))


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm(tmp_path):
    source = download_or_skip("HuggingFaceTB/SmolVLM-256M-Instruct")
    (target := tmp_path / "target").mkdir()
    for file in source.iterdir():
        (target / file.name).symlink_to(file)
    settings = json.loads((target / "preprocessor_config.json").read_text())
    (target / "preprocessor_config.json").unlink()
    (target / "preprocessor_config.json").write_text(
        json.dumps(settings | {"do_image_splitting": False})
    )  # one tile, not 17
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    file = write_prompts(
        tmp_path / "p.jsonl",
        [{"prompt": "What colour is this? Answer in a sentence.", "image": "red.png"}, "What is a cat?"],
    )
    decoding = eaglekit.Decoding(max_new_tokens=16)
    report = eaglekit.validate(
        target,
        EXAMPLE,
        live=True,
        samples=True,
        prompts=eaglekit.Prompts(file=file),
        decoding=decoding,
        runtime=runtime(),
    )
    assert "red" in "".join(report.samples[0].pieces).lower()
    assert report.live.identical_share == 1
    assert report.live.replayed_acceptance_length == report.acceptance.acceptance_length > 1
