"""A target is described in transformers' own words and defaults, and its tables are found under any name."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from eaglekit import EaglekitError
from eaglekit.drafters.spec.target import describe_target, open_target
from eaglekit.io.fields import Fields
from eaglekit.io.formats.torch import to_torch

GPT2 = {"model_type": "gpt_bigcode", "n_layer": 9, "n_embd": 48, "n_head": 6, "n_positions": 77, "vocab_size": 64}
SIZES = {"num_hidden_layers": 9, "hidden_size": 48, "num_attention_heads": 6, "vocab_size": 64}


@pytest.mark.parametrize(
    "config",
    [
        GPT2,
        GPT2 | {"model_type": "gptj"},
        {"model_type": "qwen3", "num_key_value_heads": 2} | SIZES,
        {"model_type": "gemma3", "text_config": {"hidden_size": 48, "num_hidden_layers": 9}},
        {"model_type": "llava", "text_config": {"vocab_size": 64}},
        {"model_type": "step3p7", "text_config": SIZES | {"num_attention_groups": 3}},
    ],
    ids=lambda config: config["model_type"],
)
def test_sizes_are_those_that_transformers_reads(config):
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    target = describe_target("it", Fields(config))
    theirs = transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).get_text_config()
    ours = {
        "num_hidden_layers": target.num_layers,
        "hidden_size": target.hidden_size,
        "num_attention_heads": target.num_heads,
        "vocab_size": target.vocab_size,
    }
    if "n_layer" not in config:
        ours |= {"num_key_value_heads": target.num_kv_heads, "head_dim": target.head_dim}
    assert ours == {name: getattr(theirs, name) for name in ours}


def test_check_reads_them_without_torch_or_transformers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    code = (
        "import sys; from eaglekit.drafters.spec.target import open_target; target = open_target(sys.argv[1]); "
        "print(target.num_layers, target.context_length, target.ties_embeddings); "
        "print({'torch', 'transformers'} & {*sys.modules})"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["9", "77", "True", "set()"]


@pytest.mark.parametrize("model_type", ["llama", "../llama", "*", "unheard_of"])
def test_a_depth_that_is_stated_in_no_word_is_not_invented(model_type):
    with pytest.raises(EaglekitError, match="does not state num_hidden_layers"):
        describe_target("it", Fields(SIZES | {"model_type": model_type, "num_hidden_layers": None}))


def renamed(target, folder, embedding, head):
    weights = load_file(target / "model.safetensors")
    tables = weights.pop("model.embed_tokens.weight"), weights.pop("lm_head.weight")
    weights["mtp.0.head.weight"] = torch.zeros_like(tables[1])
    shutil.copy(target / "config.json", folder)
    save_file(weights | {embedding: tables[0]} | ({head: tables[1]} if head else {}), folder / "model.safetensors")
    return open_target(folder), tables


@pytest.mark.parametrize(
    ("embedding", "head"),
    [
        ("embed.weight", "head.weight"),
        ("model.embed.weight", "model.head.weight"),
        ("tok_embeddings.weight", "output.weight"),
        ("model.embed_tokens.weight", "unheard_of.weight"),
        ("unheard_of.weight", "lm_head.weight"),
    ],
)
def test_an_untied_target_has_two_tables(target, tmp_path, embedding, head):
    opened, tables = renamed(target, tmp_path, embedding, head)
    assert all(map(torch.equal, (to_torch(opened.require(which)) for which in ("embedding", "head")), tables))


def test_the_embedding_never_stands_in_for_an_untied_head(target, tmp_path):
    opened, _ = renamed(target, tmp_path, "embed.weight", None)
    with pytest.raises(EaglekitError, match="head is needed"):
        opened.require("head")
