"""What a generated case can vary. Each trait is a few changes, made at one stage of building the case."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from tests.references.generated.models import CONTEXT, HIDDEN_SIZE, VOCAB_SIZE, noise, table

ABSENT = object()  # as a field's value, removes the field
EAGLE1, EAGLE3 = ("eagle",), ("eagle3",)
BLOCKS, DSPARK, MLA, MISTRAL = ("dflash", "dspark", "dflash2"), ("dspark",), ("mla",), ("mistral",)
WITH_LATENTS = ("vllm@0.32*", "sglang*")  # on a CPU, vLLM 0.27 runs no target with latent attention


@dataclass(frozen=True)
class Trait:
    kinds: tuple[str, ...] = EAGLE1 + EAGLE3
    trained: dict = field(default_factory=dict)  # fields that the drafter is built with
    has: tuple[str, ...] = ()  # weights that no field shows
    stated: dict = field(default_factory=dict)  # fields that are changed once it is built
    tensors: Callable[[dict], object] | None = None  # changes its tensors in place
    is_damage: bool = False  # as trained, the drafter is without those two changes
    target: dict = field(default_factory=dict)
    serving: dict = field(default_factory=dict)
    last_token: int | None = None  # of every prompt
    folder: str = ""
    layout: str = ""  # the only one that can have it
    conversion: dict = field(default_factory=dict)  # options of `convert`
    only: tuple[str, ...] = ("*",)  # the engines that can run it on a CPU

    def suits(self, engine):
        return any(fnmatchcase(engine, pattern) for pattern in self.only)

    @property
    def touched(self):
        """Two traits that touch the same thing would undo each other."""
        fields = {*self.trained, *self.stated, *(f"target {key}" for key in self.target), *self.serving}
        fields |= {"draft_vocab_size"} if self.tensors else set()
        fields |= {"vocab_size"} & self.target.keys()
        return {"rope" if "rope_" in key and "target" not in key else key for key in fields} | set(self.has)


def _taps(*layer_ids):
    return Trait(EAGLE3, trained={"eagle_aux_hidden_state_layer_ids": list(layer_ids)})


def _window(size, *layer_types):
    fields = {"sliding_window": size, "layer_types": list(layer_types), "num_hidden_layers": len(layer_types)}
    return Trait(trained=fields)


def _scaling(kind, **fields):
    return Trait(trained={"rope_scaling": {"rope_type": kind, **fields}})


def _yarn(**fields):
    return _scaling("yarn", factor=4.0, original_max_position_embeddings=CONTEXT // 4, **fields)


def _named(name, kinds):
    return Trait(kinds, stated={"architectures": [name]})


def _without(*ends):
    def remove(tensors):
        for name in [name for name in tensors if name.endswith(ends)]:
            del tensors[name]

    return remove


def _with(name, *shape):
    return lambda tensors: tensors.setdefault(name, 1 + noise(name, shape) / 8)


def _cast(dtype):
    def cast(tensors):
        tensors.update(
            {name: each.to(getattr(torch, dtype)) for name, each in tensors.items() if each.is_floating_point()}
        )

    return Trait(stated={"dtype": dtype}, tensors=cast)


def _changed_map(change):
    return Trait(EAGLE3, tensors=lambda tensors: "d2t" in tensors and tensors.update(d2t=change(tensors["d2t"])))


def _map_padding(tensors):
    """Adds a row that drafts the first token past the target's, where that would be next."""
    rows, width = tensors["lm_head.weight"].shape
    row = table("lm_head", VOCAB_SIZE + 1)[-1:, :width]
    tensors["lm_head.weight"] = torch.cat([tensors["lm_head.weight"], row])
    tensors["d2t"] = torch.cat([tensors["d2t"], torch.tensor([VOCAB_SIZE - rows])])
    tensors["t2d"][VOCAB_SIZE] = True


def _copy_of(name):
    return lambda tensors: tensors.setdefault(f"{name}.weight", table(name, VOCAB_SIZE))


def _family(model_type, **fields):
    return Trait(target={"model_type": model_type, **fields})


def _block(kinds=BLOCKS, **stages):
    """vLLM's older runner has only DFlash."""
    return Trait(kinds, only=("*",) if "dflash" in kinds else ("*+gpu", "sglang*"), **stages)


def _sliding_block(*layer_types, **fields):
    return _block(
        trained={"sliding_window": 12, "use_sliding_window": True, "layer_types": list(layer_types), **fields}
    )


def _latent(only=WITH_LATENTS, **stages):
    return Trait(MLA, only=only, **stages)


def _in_speculators(kinds=EAGLE3, **stages):
    return Trait(kinds, layout="speculators", **stages)


def _nested(**fields):
    return {"dflash_config": fields}


_SLIDING, _UNLIMITED = "sliding_attention", "full_attention"
_QWEN2_HEADS = {"num_attention_heads": 2}  # vLLM, and on a CPU SGLang, give Qwen2 heads of width / heads
_FULL = {"draft_vocab_size": VOCAB_SIZE}
_LONG = {"short_factor": [1.0] * 16, "long_factor": [1.0 + pair / 4 for pair in range(16)]}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": CONTEXT}
_ONLY_PARAMETERS = {"rope_theta": ABSENT, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_PLAIN_PARAMETERS = {"rope_parameters": _ONLY_PARAMETERS["rope_parameters"]}
_LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}

TRAITS = {
    # Tables and vocabulary sizes
    "full-vocabulary": Trait(EAGLE3, trained=_FULL),
    "shared-head": Trait(EAGLE3, trained={"draft_vocab_size": None}),
    "unstated-draft-vocabulary": Trait(EAGLE3, trained=_FULL, stated={"draft_vocab_size": ABSENT}),
    "own-embedding": Trait(has=("embedding",)),
    "copied-embedding": Trait(tensors=_copy_of("embed_tokens")),
    "copied-head": Trait(EAGLE1, tensors=_copy_of("lm_head")),
    "tied": Trait(stated={"tie_word_embeddings": True}),
    "padded-vocabulary": Trait(trained={"vocab_size": VOCAB_SIZE + 4}),
    "added-tokens": Trait(target={"vocab_size": VOCAB_SIZE + 4}),
    "added-tokens-own-embedding": Trait(has=("embedding",), target={"vocab_size": VOCAB_SIZE + 4}),
    "narrow": Trait(EAGLE3, trained={"hidden_size": 48, "target_hidden_size": HIDDEN_SIZE}, has=("embedding",)),
    # Maps
    "identity-map": Trait(EAGLE3, trained=_FULL, tensors=lambda t: t.setdefault("d2t", torch.zeros(VOCAB_SIZE).long())),
    "absolute-map": _changed_map(lambda d2t: d2t + torch.arange(len(d2t))),
    "mapped-padding": Trait(
        EAGLE3,
        trained={"vocab_size": VOCAB_SIZE + 4},
        stated={"draft_vocab_size": 113},
        tensors=_map_padding,
        last_token=VOCAB_SIZE - 2,
        is_damage=True,
    ),
    "int32-map": _changed_map(torch.Tensor.int),
    "no-d2t": Trait(EAGLE3, tensors=_without("d2t")),
    "no-t2d": Trait(EAGLE3, tensors=_without("t2d")),
    "token-list": Trait(trained={"draft_vocab_size": None}),  # `Case.overrides` gives the list
    # Norms
    "norm-before-residual": Trait(EAGLE3, trained={"norm_before_residual": True}),
    "norm-before-fc": Trait(EAGLE3, trained={"norm_before_fc": True}),
    "fc-norm": Trait(EAGLE3, trained={"fc_norm": True}),
    "aux-norm": Trait(EAGLE3, trained={"fc_norm": True}, stated={"fc_norm": ABSENT, "use_aux_norm": True}),
    "norm-output": Trait(EAGLE3, trained={"norm_output": True}),
    "qk-norm": Trait(
        EAGLE3, trained={"model_type": "qwen3", "architectures": ["Eagle3Qwen3ForCausalLM"]}, has=("qk_norm",)
    ),
    "large-eps": Trait(trained={"rms_norm_eps": 0.25}),
    # Taps
    "other-taps": _taps(1, 3, 7),
    "first-tap": _taps(0, 4, 6),
    "last-tap": _taps(2, 5, 8),
    "one-tap": _taps(4),
    "two-taps": _taps(2, 6),
    "four-taps": _taps(1, 3, 5, 7),
    "nested-taps": Trait(EAGLE3, stated={"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}),
    "target-layer-ids": Trait(EAGLE3, stated={"target_layer_ids": [0, 2, 5]}),
    "final-state": Trait(EAGLE3, trained={"eagle_config": {"use_aux_hidden_state": False}}),
    # Layers and biases
    "two-layers": Trait(trained={"num_hidden_layers": 2}),
    "miscounted-layers": Trait(stated={"num_hidden_layers": 3}),
    "wide-heads": Trait(trained={"head_dim": 64}),
    "all-kv-heads": Trait(trained={"num_key_value_heads": 4}),
    "odd-heads": Trait(trained={"num_attention_heads": 6}),
    "gelu": Trait(trained={"hidden_act": "gelu"}),
    "logit-scale": Trait(trained={"logit_scale": 0.5}),
    "attention-bias": Trait(trained={"attention_bias": True}, has=("qkv", "o")),
    "qkv-bias": Trait(trained={"qkv_bias": True, **_QWEN2_HEADS}, has=("qkv",)),
    "mlp-bias": Trait(trained={"mlp_bias": True}, has=("mlp",)),
    "fc-bias": Trait(has=("fc",)),
    "stated-fc-bias": Trait(trained={"bias": True}, has=("fc",)),
    # Windows
    "window-2": _window(2, "sliding_attention"),
    "window-7": _window(7, "sliding_attention"),
    "mixed-windows": _window(4, "full_attention", "sliding_attention"),
    "full-layer-types": _window(4, "full_attention"),
    "bare-window": Trait(stated={"sliding_window": 4}),
    # RoPE and context
    "no-theta": Trait(stated={"rope_theta": ABSENT}),
    "rope-parameters": Trait(stated=_ONLY_PARAMETERS),
    "two-thetas": Trait(stated=_ONLY_PARAMETERS | {"rope_theta": 20.0}),
    "two-rope-fields": Trait(stated=_PLAIN_PARAMETERS | _LINEAR),
    "partial-rope": Trait(trained={"partial_rotary_factor": 0.5}),
    "linear-rope": _scaling("linear", factor=4.0),
    "typed-linear-rope": Trait(trained={"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "dynamic-rope": _scaling("dynamic", factor=4.0),
    "llama3-rope": _scaling("llama3", **_LLAMA3),
    "longrope": _scaling("longrope", original_max_position_embeddings=CONTEXT // 4, **_LONG),
    "yarn": _yarn(),
    "yarn-attention-factor": _yarn(attention_factor=0.8),
    "yarn-mscale": _yarn(mscale=1.0, mscale_all_dim=1.0),
    "yarn-betas": _yarn(beta_fast=4.0, beta_slow=0.5, truncate=False),
    "short-context": Trait(stated={"max_position_embeddings": 32}),
    "scaled-short-context": Trait(
        trained={"max_position_embeddings": CONTEXT // 4, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    ),
    # Names
    "plain-name": _named("LlamaForCausalLM", EAGLE1 + EAGLE3),
    "sglang-name": _named("LlamaForCausalLMEagle", EAGLE1),
    "vllm-name": _named("EagleLlamaForCausalLM", EAGLE1),
    "qwen2-name": Trait(EAGLE1, trained=_QWEN2_HEADS, stated={"architectures": ["Qwen2ForCausalLMEagle"]}),
    "mistral-name": _named("MistralForCausalLMEagle", EAGLE1),
    "vllm-mistral-name": _named("EagleMistralForCausalLM", EAGLE1),
    "vllm-eagle3-name": _named("Eagle3LlamaForCausalLM", EAGLE3),
    "unknown-model-type": Trait(stated={"model_type": "llama_eagle3"}),
    "qwen2-model-type": Trait(stated={"model_type": "qwen2"}),
    "qwen3-model-type": Trait(stated={"model_type": "qwen3"}),
    "mistral-model-type": Trait(stated={"model_type": "mistral"}),
    "mistral-path": Trait(folder="Mistral-7B-EAGLE"),
    "null-target-size": Trait(EAGLE3, stated={"target_hidden_size": None}),
    # Missing and extra tensors
    "no-head": Trait(EAGLE3, tensors=_without("lm_head.weight"), is_damage=True),
    "no-v-proj": Trait(tensors=_without("v_proj.weight"), is_damage=True),
    "no-mlp-norm": Trait(tensors=_without("post_attention_layernorm.weight"), is_damage=True),
    "stray-tensor": Trait(tensors=_with("layers.0.stray.weight", 4), is_damage=True),
    "stray-top-tensor": Trait(tensors=_with("stray.weight", 4), is_damage=True),
    "rotary-cache": Trait(tensors=_with("layers.0.self_attn.rotary_emb.inv_freq", 16)),
    "second-hidden-norm": Trait(
        EAGLE3, trained={"num_hidden_layers": 2}, tensors=_with("layers.1.hidden_norm.weight", HIDDEN_SIZE)
    ),
    # dtypes
    "float16": _cast("float16"),
    "bfloat16": _cast("bfloat16"),
    "unstated-dtype": Trait(stated={"dtype": ABSENT}),
    "float16-target": Trait(target={"dtype": "float16"}),
    "bfloat16-target": Trait(target={"dtype": "bfloat16"}),
    # Targets
    "tied-target": _family("llama", tie_word_embeddings=True),
    "qwen2-target": _family("qwen2", **_QWEN2_HEADS),
    "qwen3-target": _family("qwen3"),
    "mistral-target": _family("mistral", sliding_window=None),
    "granite-target": _family("granite", attention_multiplier=0.125),
    "mixtral-target": _family("mixtral", sliding_window=None, num_local_experts=2, num_experts_per_tok=1),
    "gemma2-target": _family(
        "gemma2",
        hidden_act="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    ),
    "phi3-target": _family("phi3", head_dim=ABSENT, num_attention_heads=2),
    "linear-target": Trait(target={"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "llama3-target": Trait(target={"rope_scaling": {"rope_type": "llama3", **_LLAMA3}}),
    # Block drafters
    "causal-block": _block(trained={"is_causal": True}),
    "nested-causal": _block(trained=_nested(causal=True)),
    "sliding-block": _sliding_block(_SLIDING, _SLIDING),
    "open-sliding-block": _sliding_block(_SLIDING, _SLIDING, is_causal=False),
    "mixed-block": _sliding_block(_SLIDING, _UNLIMITED),
    "unused-window": _sliding_block(_SLIDING, _SLIDING, use_sliding_window=ABSENT),
    "anchor-row": _block(trained=_nested(sample_from_anchor=True)),
    "top-anchor-row": _block(("dflash",), trained={"sample_from_anchor": True}),
    "bonus-anchor": _block(DSPARK, trained={"sample_from_anchor": False}),
    "nested-bonus-anchor": _block(DSPARK, trained={"sample_from_anchor": ABSENT, **_nested(sample_from_anchor=False)}),
    "adjacent-pairs": _block(trained={"is_neox_style": False}),
    "sglang-pairs": _block(trained={"rope_is_neox_style": False}),
    "top-layer-ids": _block(stated={"target_layer_ids": [0, 2, 5], **_nested(target_layer_ids=ABSENT)}),
    "no-layer-ids": _block(trained=_nested(target_layer_ids=[1, 5]), stated=_nested(target_layer_ids=ABSENT)),
    "outer-layers": _block(trained=_nested(target_layer_ids=[-1, 3, 7])),
    "mask-file": _block(),  # `Case.save_drafter` writes it
    "block-embedding": _block(has=("embedding",)),
    "block-head": _block(trained=_FULL),
    "block-map": _block(("dflash", "dspark"), trained={"draft_vocab_size": 112}),
    "block-bias": _block(trained={"attention_bias": True}, has=("qkv", "o")),
    "gated-markov": _block(DSPARK, trained={"markov_head_type": "gated"}),
    "no-markov": _block(DSPARK, trained={"markov_rank": 0}),
    "markov-top-k": _block(DSPARK, trained={"dspark_draft_topk": 48}),
    "confidence": _block(DSPARK, trained={"enable_confidence_head": True, "confidence_head_with_markov": True}),
    # Latent attention
    "latent-yarn": _latent(trained=_yarn(mscale=0.5, mscale_all_dim=1.0).trained),
    # With the newer runner the fault `shares-latent-scale` strikes, and on a CPU in every round.
    "latent-plain-rope": _latent(trained={"rope_scaling": ABSENT}, only=("vllm@0.32+cpu",)),
    "latent-halves": _latent(trained={"rope_interleave": False}),
    "latent-norms": _latent(trained={"fc_norm": True, "norm_output": True}),
    "latent-residual": _latent(trained={"norm_before_residual": True}),
    "plain-queries": _latent(trained={"q_lora_rank": None}),
    "deepseek-model-type": _latent(stated={"model_type": "deepseek_v3"}),
    # Mistral's format
    "mistral-yarn": Trait(MISTRAL, trained=_yarn().trained),
    "mistral-plain-yarn": Trait(MISTRAL, trained=_yarn(attention_factor=1.0).trained),
    "mistral-scaling": Trait(
        MISTRAL, trained={"llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.5}}
    ),
    "mistral-window": Trait(MISTRAL, trained={"sliding_window": 4}),
    "mistral-elsewhere": Trait(MISTRAL, folder="source"),
    # The speculators layout
    "no-speculators-config": _in_speculators(EAGLE3 + BLOCKS, stated={"speculators_config": ABSENT}),
    "inner-fc-norm": _in_speculators(
        trained={"fc_norm": True}, stated={"fc_norm": ABSENT, "transformer_layer_config": {"fc_norm": True}}
    ),
    "parameters-then-scaling": _in_speculators(stated=_PLAIN_PARAMETERS | _LINEAR),
    "scaling-then-parameters": _in_speculators(stated=_LINEAR | _PLAIN_PARAMETERS),
    "unstated-residual": _in_speculators(
        trained={"norm_before_residual": True}, stated={"norm_before_residual": ABSENT}
    ),
    "inner-no-eps": _in_speculators(stated={"rms_norm_eps": ABSENT}),
    "to-speculators": Trait(EAGLE3 + BLOCKS, conversion={"layout": "speculators"}, only=("vllm*",)),
    # Serving
    "yarn-override": Trait(serving={"hf_overrides": {"rope_scaling": _YARN}}),
    "context-override": Trait(serving={"hf_overrides": {"max_position_embeddings": 2 * CONTEXT}}),
    "pipeline": Trait(serving={"pipeline_parallel": True}, only=("sglang*",)),
}
