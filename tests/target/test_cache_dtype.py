"""An FP8 KV cache, against transformers decoding on a cache that really holds FP8."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Prompts, Serving
from eaglekit.engines.deployment import Deployment
from eaglekit.nn.cache_dtype import rounded, rounded_by_tile
from tests.support import targets
from tests.support.layouts import edit_config
from tests.support.zoo import assert_live_equals_replay, counters, recorded, write_log

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # its new name is too recent

SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


def final_states(model, tokens, dtype=torch.float8_e4m3fn, scales=(1, 1)):
    class RoundingCache(transformers.DynamicCache):
        def update(self, keys, values, *others, **named):
            stored = (
                (part / scale).to(dtype).float() * scale for part, scale in zip((keys, values), scales, strict=True)
            )
            return super().update(*stored, *others, **named)

    cache = RoundingCache(config=model.config) if dtype else None
    with torch.no_grad():
        return model.model(torch.tensor([tokens]), past_key_values=cache).last_hidden_state[0]


def error(trace, model, **cache):
    """The median over slots, since rounding can turn a last bit into a whole step."""
    recording = trace.recordings[0]
    expected = final_states(model, recording.prompt_ids() + recording.output_ids(), **cache)[: recording.slot_count]
    return float((torch.from_numpy(recording.hidden_states.array()[0]) - expected).norm(dim=-1).median())


@pytest.fixture
def one(zoo):
    return Prompts(file=zoo.prompts, limit=1)


@pytest.mark.parametrize(
    ("family", "name", "dtype"), [("llama", "fp8_e5m2", torch.float8_e5m2), ("hybrid", "fp8", torch.float8_e4m3fn)]
)
def test_the_target_reads_what_the_cache_would_hold(zoo, one, tmp_path, family, name, dtype):
    model, folder = zoo.target(family)
    serving = Serving(kv_cache_dtype=name)
    generated = recorded(folder, tmp_path / "t", one, serving=serving)
    log = Prompts(file=write_log(tmp_path / "log.jsonl", tmp_path / "t"), answers="logged")
    for trace in (generated, recorded(folder, tmp_path / "logged", log, serving=serving)):
        assert error(trace, model, dtype=dtype) < error(trace, model, dtype=None) / 50


def test_a_declared_cache_is_used_unasked_with_its_scales(pair, one, tmp_path):
    folder = shutil.copytree(pair.target, tmp_path / "target")
    scales = {
        f"model.layers.{layer}.self_attn.{of}_scale": torch.tensor([scale])
        for layer in range(targets.LAYERS)
        for of, scale in (("k", 0.3), ("v", 0.07))
    }
    save_file(load_file(folder / "model.safetensors") | scales, folder / "model.safetensors", {"format": "pt"})
    edit_config(
        folder,
        quantization_config={
            "quant_method": "compressed-tensors",
            "format": "dense",
            "config_groups": {},
            "kv_cache_scheme": SCHEME,
        },
    )
    trace = recorded(folder, tmp_path / "t", one)
    assert error(trace, pair.model, scales=(0.3, 0.07)) < error(trace, pair.model) / 50
    assert "KV cache in fp8" in eaglekit.render(eaglekit.validate(None, pair.draft, trace=tmp_path / "t"))
    assert (
        error(recorded(folder, tmp_path / "t", one, serving=Serving(kv_cache_dtype="bfloat16")), pair.model, dtype=None)
        < 1e-4
    )


@pytest.mark.parametrize("name", ["fp8", "fp8_ds_mla"])
def test_latent_attention_rounds_its_latent_alike_on_both_paths(one, tmp_path, name):
    model, serving = targets.make_target("deepseek", tmp_path / "target"), Serving(kv_cache_dtype=name)
    generated = recorded(tmp_path / "target", tmp_path / "t", one, serving=serving)
    log = Prompts(file=write_log(tmp_path / "log.jsonl", tmp_path / "t"), answers="logged")
    logged = recorded(tmp_path / "target", tmp_path / "logged", log, serving=serving)
    assert error(generated, model, dtype=None) == pytest.approx(error(logged, model, dtype=None), rel=0.05)
    assert error(generated, model, dtype=None) > 1e-3


def test_the_drafters_cache_is_rounded_too(zoo, pair, monkeypatch):
    given = {"prompts": Prompts(file=zoo.many, limit=12), "options": {"serving": Serving(kv_cache_dtype="fp8_e5m2")}}
    both = assert_live_equals_replay(zoo, pair, **given)
    assert "--kv-cache-dtype fp8_e5m2" in both.next_steps[0].command
    monkeypatch.setattr(Deployment, "draft_cache_dtype", None)
    assert counters(zoo.validate(pair, **given)) != counters(both)


def test_large_values_saturate_and_a_tile_has_its_own_scale():
    assert rounded(torch.tensor([1e6, -1e6, 0.3]), "fp8").tolist() == [448, -448, 0.3125]
    latents = torch.cat([torch.full((128,), 1e6), torch.full((128,), 1e-6)])
    torch.testing.assert_close(rounded_by_tile(latents), latents, atol=0, rtol=1e-6)


def test_a_cache_that_is_not_modelled_stops_the_run(zoo, pair):
    with pytest.raises(eaglekit.EaglekitError, match="cannot model a KV cache in nvfp4"):
        zoo.validate(pair, options={"serving": Serving(kv_cache_dtype="nvfp4")})
