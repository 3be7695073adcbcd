"""The small trained drafters, each with one change from CHANGES."""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from tests.support.paths import EXAMPLE, SMOLLM2

DRAFTERS = {
    "eagle3": EXAMPLE,
    "eagle1": Path(__file__).with_name("drafters") / "smollm2-eagle1",
    "eagle1-qwen2": Path(__file__).with_name("drafters") / "smollm2-eagle1-qwen2",
    "dflash": Path(__file__).with_name("drafters") / "smollm2-dflash",
}


def read(folder):
    pickled = folder / "pytorch_model.bin"
    tensors = torch.load(pickled, weights_only=True) if pickled.exists() else load_file(folder / "model.safetensors")
    return json.loads((folder / "config.json").read_text()), tensors


def write(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def target_embedding():
    return load_file(hf_hub_download(SMOLLM2, "model.safetensors"))["model.embed_tokens.weight"]


def noise_embedding(config, tensors):
    noise = torch.randn(config["vocab_size"], config["hidden_size"], generator=torch.Generator().manual_seed(0))
    tensors["embed_tokens.weight"] = (0.02 * noise).bfloat16()


def model_prefix(config, tensors):
    for name in [name for name in tensors if name.startswith(("midlayer.", "fc.", "norm."))]:
        tensors[f"model.{name}"] = tensors.pop(name)


def as_llama(config, tensors):
    config.update(architectures=["LlamaForCausalLM"], model_type="llama")
    del config["bias"]  # vLLM reads it as a bias on the attention's projections


def fold_fc_bias(config, tensors):
    as_llama(config, tensors)
    from_embedding, from_feature = tensors["fc.weight"].float().chunk(2, dim=1)
    tensors["embed_tokens.weight"] = target_embedding().float() @ from_embedding.T + tensors.pop("fc.bias")
    tensors["fc.weight"] = torch.cat([torch.eye(len(from_embedding)), from_feature], dim=1)


def as_speculators_converts(config, tensors):
    """What its converter writes of a z-lab drafter: vLLM takes that last field to make every layer causal."""
    nested = config.pop("dflash_config")
    verifier = {"name_or_path": SMOLLM2, "architectures": ["LlamaForCausalLM"]}
    proposals = [{"proposal_type": "greedy", "speculative_tokens": 4}]
    outer = {
        "architectures": config.pop("architectures"),
        "speculators_model_type": "dflash",
        "speculators_config": {"algorithm": "dflash", "proposal_methods": proposals, "verifier": verifier},
        "block_size": config.pop("block_size"),
        "draft_vocab_size": config["vocab_size"],
        "mask_token_id": nested["mask_token_id"],
        "aux_hidden_state_layer_ids": [layer + 1 for layer in nested["target_layer_ids"]],
        "transformer_layer_config": dict(config),
        "sliding_window_non_causal": False,
    }
    config.clear()
    config.update(outer)


def unchanged(config, tensors):
    pass


CHANGES = {
    "eagle3": {
        "": unchanged,
        "tied": lambda config, _: config.update(tie_word_embeddings=True),
        "nested-taps": lambda config, _: config.update(eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 14, 26]}),
        "no-theta": lambda config, _: config.pop("rope_theta"),
        "norm-flipped": lambda config, _: config.update(norm_before_residual=True),
        "noise-embedding": noise_embedding,
        "no-map": lambda _, tensors: tensors.pop("d2t"),
        "absolute-map": lambda _, tensors: tensors.update(d2t=tensors["t2d"].nonzero()[:, 0].clone()),
        "no-head": lambda _, tensors: tensors.pop("lm_head.weight"),
        "lost-tensor": lambda _, tensors: tensors.pop("midlayer.self_attn.v_proj.weight"),
        "two-layers": lambda config, _: config.update(num_hidden_layers=2),
        "model-prefix": model_prefix,
    },
    "eagle1": {
        "": unchanged,
        "sglang-name": lambda config, _: config.update(architectures=["LlamaForCausalLMEagle"]),
    },
    "eagle1-qwen2": {"": unchanged, "renamed": as_llama, "folded": fold_fc_bias},
    "dflash": {"": unchanged, "forced-causal": as_speculators_converts},
}
NAMES = [f"{drafter}+{change}".rstrip("+") for drafter, changes in CHANGES.items() for change in changes]


def make(name, out):
    """Write the case `drafter` or `drafter+change` to the new folder `out`."""
    drafter, _, change = name.partition("+")
    config, tensors = read(DRAFTERS[drafter])
    CHANGES[drafter][change](config, tensors)
    write(out, config, tensors)
