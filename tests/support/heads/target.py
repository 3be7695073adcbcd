"""The target, as transformers runs it."""

import copy

import torch
import transformers

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}


def _loader(config):
    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def blank(config):
    return _loader(config).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)), **EAGER)


def load(config, folder):
    loaded, loading = _loader(config).from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not loading["missing_keys"], loading
    return loaded.eval()


def final_norm(target):
    decoder = target.get_decoder()
    return getattr(decoder, "norm_f", None) or decoder.norm


@torch.no_grad()
def continued(target, ids, count):
    """Greedily, with a whole pass for each token."""
    for _ in range(count):
        ids = torch.cat([ids, target(ids, use_cache=False, logits_to_keep=1).logits.argmax(-1)], 1)
    return ids


@torch.no_grad()
def input_of(module, target, ids):
    kept = []
    with module.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])):
        target(ids, use_cache=False, logits_to_keep=1)
    return kept[0]
