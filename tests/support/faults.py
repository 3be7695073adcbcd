"""Tiny drafters with one fault each."""

import torch

from eaglekit import Code
from tests.support.drafters import random_drafter, save
from tests.support.layouts import without
from tests.support.zoo import CRASH, LOSS, STOP

PORTABLE = {"architectures": ["LlamaForCausalLMEagle3"]}
V_PROJ = "layers.0.self_attn.v_proj.weight"


def broken(folder, variant="eagle3", fields=None, drop=(), change=lambda weights: {}):
    config, weights = random_drafter(variant)
    config |= {} if variant.startswith(("eagle1", "qk-norm")) else PORTABLE
    config = {key: value for key, value in (config | (fields or {})).items() if value is not ...}
    return save(folder, config, without(weights, *drop) | change(weights))


def absolute(weights):
    return {"d2t": weights["t2d"].nonzero()[:, 0]}


GENERAL = {
    Code.TENSOR_MISSING: {"drop": [V_PROJ]},
    Code.TENSOR_UNKNOWN: {"change": lambda w: {"mystery.weight": torch.ones(3)}},
    Code.TENSOR_SHAPE: {"change": lambda w: {V_PROJ: w[V_PROJ][:-1]}},
    Code.NOT_FINITE: {"change": lambda w: {V_PROJ: w[V_PROJ] / 0}},
    Code.UNTRAINED: {"change": lambda w: {V_PROJ: 0 * w[V_PROJ]}},
    Code.NORM_MISSING: {"fields": {"norm_before_fc": True}},
    Code.HEAD_MISSING: {"drop": ["lm_head.weight"]},
    Code.MAP_MISSING: {"drop": ["d2t"]},
    Code.MAP_ABSOLUTE: {"change": absolute},
    Code.MAP_INVALID: {"change": lambda w: {"d2t": w["d2t"] + 40}},
    Code.EMBEDDING_MISSING: {"variant": "narrow", "drop": ["embed_tokens.weight"]},
    Code.TAPS_INVALID: {"fields": {"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}},
}
WARNINGS = {
    Code.CONFIG_CONTRADICTED: {"variant": "norm-before-fc", "fields": {"norm_before_fc": False}},
    Code.LAYER_COUNT: {"fields": {"num_hidden_layers": 8}},
    Code.VALUE_ASSUMED: {"fields": {"rope_theta": ...}},
    Code.TIED_HEAD: {"fields": {"tie_word_embeddings": True}},
    Code.OWN_EMBEDDING: {"variant": "own-embedding"},
}


ALL_VLLM = ("vllm@0.11", "vllm@0.32+gpu", "vllm@0.32+cpu", "vllm@0.36")
NESTED = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}}
SGLANG_EAGLE = {"architectures": ["LlamaForCausalLMEagle"]}
PARAMETERS = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
# The fault, its code, and the verdict of each engine that is not fine with it.
BY_ENGINE = {
    "tied flag": ({"fields": {"tie_word_embeddings": True}}, Code.TIED_HEAD, {"sglang": LOSS, "trtllm": STOP}),
    "trained table": (
        {"variant": "own-embedding"},
        Code.TABLE_REPLACED,
        {"vllm@0.11": LOSS, "sglang": LOSS, "trtllm": LOSS},
    ),
    "trained full head": ({"variant": "full-vocabulary"}, Code.TABLE_REPLACED, {"vllm@0.11": LOSS}),
    "top-level taps": ({"variant": "other-taps"}, Code.ENGINE_TAPS, {"vllm@0.11": LOSS, "sglang": LOSS}),
    "nested taps": ({"fields": NESTED}, Code.ENGINE_TAPS, dict.fromkeys(ALL_VLLM, LOSS)),
    "nested default": (
        {"fields": {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}},
        Code.ENGINE_TAPS,
        {"vllm@0.32+cpu": LOSS},
    ),
    "four taps": (
        {"variant": "four-taps"},
        Code.ENGINE_TENSOR,
        dict.fromkeys((*ALL_VLLM, "sglang"), STOP) | {"trtllm": CRASH},
    ),
    "target's name": (
        {"fields": {"architectures": ["Qwen2ForCausalLM"]}},
        Code.ARCHITECTURE,
        dict.fromkeys((*ALL_VLLM, "sglang"), STOP),
    ),
    "layer count": (
        {"fields": {"num_hidden_layers": 8}},
        Code.UNINITIALISED,
        dict.fromkeys((*ALL_VLLM[1:], "sglang", "trtllm"), LOSS),
    ),
    "rope_parameters": ({"fields": PARAMETERS}, Code.ENGINE_ROPE, {"vllm@0.11": LOSS}),
    "norm_before_residual": ({"variant": "norm-before-residual"}, Code.ENGINE_OPTION, {"sglang": LOSS, "trtllm": LOSS}),
    "norm_before_fc": ({"variant": "norm-before-fc"}, Code.ENGINE_OPTION, {"vllm@0.11": STOP, "trtllm": LOSS}),
    "norm_output": ({"variant": "norm-output"}, Code.ENGINE_OPTION, {"vllm@0.11": LOSS}),
    "context": ({"fields": {"max_position_embeddings": 512}}, Code.CONTEXT, {"sglang": STOP}),
    "null width": (
        {"fields": {"target_hidden_size": None}},
        Code.ENGINE_CONFIG,
        dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), STOP),
    ),
    "no map": ({"drop": ["d2t"]}, Code.ENGINE_MAP, dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), LOSS)),
    "absolute map": (
        {"change": absolute},
        Code.ENGINE_MAP,
        dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), CRASH) | dict.fromkeys(("vllm@0.32+gpu", "vllm@0.36"), STOP),
    ),
    "needless map": (
        {"variant": "shared-head", "change": lambda w: {"d2t": torch.zeros(64, dtype=torch.long)}},
        Code.ENGINE_TENSOR,
        dict.fromkeys(ALL_VLLM[1:], STOP),
    ),
    "fc bias": (
        {"variant": "eagle1-fc-bias"},
        Code.ENGINE_BIAS,
        dict.fromkeys(ALL_VLLM, LOSS) | {"vllm@0.11": STOP, "sglang": STOP, "trtllm": STOP},
    ),
    "no fc bias": (
        {"variant": "eagle1", "fields": SGLANG_EAGLE},
        Code.UNINITIALISED,
        dict.fromkeys((*ALL_VLLM, "trtllm"), STOP) | {"sglang": LOSS},
    ),
    "layer_types": (
        {"variant": "eagle1", "fields": {"model_type": "qwen2"}},
        Code.ENGINE_CONFIG,
        dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), STOP),
    ),
}
