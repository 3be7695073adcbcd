"""Shrink a family's default config by the names of its fields. It keeps one layer of each kind."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.support.families.particular import NEEDED, PARTICULAR
from tests.support.targets import save_tokenizer

VOCABULARY, WIDTH, REACH = 72, 32, 8  # no window, chunk or sparse budget reaches further
_TEXT = ("text_config", "llm_config")
# The first pattern that fits a field's name gives its value.
_SIZES = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size|ngram_vocab_size_base": VOCABULARY,
    r"hidden_size|n_embd|d_model|word_embed_proj_dim|(out|text|backbone)_hidden_size|projection_dim": WIDTH,
    r"index(er)?_n_heads": 32,  # with fewer, scores tie at 0
    r"(swa_)?num_(sliding_)?attention_heads|n_head|linear_num_(value_)?heads|n_mamba_heads": 4,
    r"(swa_)?num_(global_)?key_value_heads|linear_num_key_heads|o_groups": 2,
    r"mamba_(n|num)_heads": 8,
    r"qk_head_dim|global_head_dim|index(er)?_head_dim": 16,
    r".*head_dim|mamba_d_head|.*state_size|mamba_d_state|query_pre_attn_scalar|hidden_size_per_layer_input|d_rel": 8,
    r"(sliding_window|.*chunk)(_size)?|local_attention|index_topk|indexer_budget|rel_extent|block_size": REACH,
    r"floor_scale|log_scaling_n_floor": REACH,
    r"index_block_size|index_kpool|rotary_dim|split_ngram_parts": 4,
    r"num_experts_per_tok|moe_(top)?k|top_k_experts|index_topk_blocks|zero_expert_num|hc_sinkhorn_iters": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
    r".*(intermediate|hidden)_size(_mlp)?|.*_(low)?rank|.*_lowrank|ffn_dim|share_expert_dim|.*embed_dim": 16,
    r"(original_)?max_position_embeddings|n_positions": 128,
}
_TOWER_SIZES = {
    r"num_hidden_layers|depth|(num_|encoder_)?layers|num_res_blocks": 1,
    r"(out|text)_hidden_size|output_proj_dims": WIDTH,
    r".*heads": 2,
    r"(global_)?head_dim": 8,
    r".*(hidden|intermediate)_size|.*_dim|width|d_model": 16,
    r"patch_size": 2,
    r"image_size|position_embedding_size|pos_emb_(height|width)": 8,
    r"num_position_embeddings|num_patches|codebook_size|vocab_size": 16,
}
_UNSET = (
    r"head_dim|num_key_value_heads|.*experts(_per_tok)?|moe_intermediate_size|sliding_window|indexer_.*|log_scaling.*"
)
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")
_SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


def _sized(values, table):
    """A field that is None by default stays so, unless a model needs it or it switches on a window or an indexer."""
    sizes = {name: next((size for each, size in table.items() if re.fullmatch(each, name)), None) for name in values}
    is_set = {name for name, value in values.items() if type(value) is int and value > 0}
    is_set |= {name for name, value in values.items() if value is None and re.fullmatch(_UNSET, name)}
    return {name: size for name, size in sizes.items() if size and name in is_set}


def _layers(values, depth):
    """The lists that have an entry for each layer, cut to the first of each kind."""
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    kinds = {name: value for name, value in lists.items() if len(set(map(str, value))) < depth or "type" in name}
    rows = [str([value[layer] for value in kinds.values()]) for layer in range(depth)]
    kept = sorted({rows.index(row) for row in rows})
    kept = kept if len(kept) > 1 else [0, 0]
    depths = {name: len(kept) for name in _DEPTHS if name in values}
    return depths | {name: [value[layer] for layer in kept] for name, value in kinds.items()}


def _shrunk(default, *, is_tower=False):
    names = (each.name for each in dataclasses.fields(default))
    values = {name: vars(default).get(default.attribute_map.get(name, name)) for name in names}
    fields = _sized(values, _TOWER_SIZES if is_tower else _SIZES)
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = _shrunk(value, is_tower=name not in _TEXT) | {"model_type": value.model_type}
        elif name in _SPECIAL_TOKENS:
            fields[name] = _SPECIAL_TOKENS[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int):
            fields[name] = VOCABULARY  # so that no answer holds one
    depth = next((values[name] for name in _DEPTHS if values.get(name)), getattr(default, "num_hidden_layers", 0))
    if depth and not is_tower:
        fields |= _layers(values, depth)
        if "kv_lora_rank" in fields:
            fields["num_key_value_heads"] = fields["num_attention_heads"]
    return fields | copy.deepcopy(PARTICULAR.get(default.model_type, {}))


def tiny_config(family):
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**_shrunk(kind(**copy.deepcopy(NEEDED.get(family, {})))))


def tiny_model(family, folder):
    """Saved there, and given with eager attention, which leaves out neither sinks nor a cap."""
    torch.manual_seed(0)
    sees = family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    config = tiny_config(family)
    with torch.device("meta"):
        empty = loader.from_config(copy.deepcopy(config))
    assert empty.num_parameters() < 20_000_000, "add what shrinks it to particular.py"
    model = loader.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.25) if weight.dim() > 1 else weight.add_(0.1 * torch.randn_like(weight))
        for name, table in model.named_buffers():
            if "tid2eid" in name:  # DeepSeek-V4's experts for each token
                table.copy_(torch.rand(len(table), 4).argsort()[:, : table.shape[1]])
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.eval()
