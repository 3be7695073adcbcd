"""The target, as transformers runs it."""

import copy

import torch
import transformers

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}


def _loader(model):
    sees = "vision_config" in model.config
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def blank_target(model):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(model.config))
    return _loader(model).from_config(config, **EAGER)


def load_target(model, folder):
    target, loading = _loader(model).from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not loading["missing_keys"], loading
    return target.eval().requires_grad_(False)


def continued(target, ids, count):
    """Greedily, with a whole pass for each token."""
    for _ in range(count):
        ids = torch.cat([ids, target(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids


def last_states(target, ids):
    """Before the final norm."""
    kept = []
    with target.get_decoder().norm.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])):
        target(ids, use_cache=False)
    return kept[0]
