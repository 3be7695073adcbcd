"""What each family's checkpoints call the parts of a head. {i} counts modules, and {n} counts on from the layers."""


def _under(prefix, **names):
    return {part: prefix + name for part, name in names.items()}


_JOINING = {"enorm": "enorm.", "hnorm": "hnorm.", "fc": "eh_proj."}
QWEN = _under(
    "mtp.",
    layer="layers.{i}.",
    enorm="pre_fc_norm_embedding.",
    hnorm="pre_fc_norm_hidden.",
    fc="fc.",
    norm="norm.",
)
DEEPSEEK = _under(
    "model.layers.{n}.",
    layer="",
    **_JOINING,
    norm="shared_head.norm.",
    embedding="embed_tokens.",
    output="shared_head.head.",
)
DEEPSEEK_V4 = _under(
    "mtp.{i}.",
    layer="",
    enorm="enorm.",
    hnorm="hnorm.",
    e_proj="e_proj.",
    h_proj="h_proj.",
    mixer="hc_head.",
    norm="norm.",
)
STEP = _under(
    "model.layers.{n}.",
    layer="",
    **_JOINING,
    norm="transformer.shared_head.norm.",
    output="transformer.shared_head.output.",
)
MIMO = _under(
    "model.mtp_layers.{i}.",
    layer="",
    enorm="token_layernorm.",
    hnorm="hidden_layernorm.",
    fc="input_proj.",
    norm="final_layernorm.",
)
ERNIE = _under(
    "model.mtp_",
    layer="block.{i}.",
    enorm="emb_norm.{i}.",
    hnorm="hidden_norm.{i}.",
    fc="linear_proj.{i}.",
)
HY3 = _under("model.layers.{n}.", layer="", **_JOINING, norm="final_layernorm.")
MIMO_V2 = _under("model.mtp.layers.{i}.", layer="", **_JOINING, norm="final_layernorm.")
MINIMAX = _under(
    "language_model.model.mtp.layers.{i}.", layer="transformer_layer.", **_JOINING, norm="final_layernorm."
)
NEMOTRON = _under("mtp.layers.0.", layer="", **_JOINING) | _under("mtp.layers.1.", second="", norm="final_layernorm.")

# From transformers' names to the checkpoints', in order.
DEEPSEEK_V4_RENAMES = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)": r"indexer.\2",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    r"\.(q_a|q_b|kv|o_a|o_b)_proj": r".w\1",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
ERNIE_RENAMES = {r"gate\.moe_statics": "moe_statics"}
EXAONE_RENAMES = {r"gate\.e_score": "e_score"}
HY3_RENAMES = {
    r"mlp\.gate\.": "mlp.router.gate.",
    "e_score_correction_bias": "expert_bias",
    "shared_experts": "shared_mlp",
}
MIMO_V2_RENAMES = {"sinks": "attention_sink_bias", r"(\.mtp\..*)post_attention": r"\1pre_mlp"}
STEP_RENAMES = {
    r"language_model\.": "",
    r"^model\.vision_model": "vision_model",
    r"^model\.multi_modal_projector": "vit_large_projector",
    r"mlp\.gate\.e_score_correction_bias": "moe.router_bias",
    r"mlp\.gate\.": "moe.gate.",
    r"mlp\.experts": "moe",
    r"mlp\.shared_experts": "share_expert",
}
NEMOTRON_RENAMES = {r"^model\.": "backbone."}
MINIMAX_RENAMES = {
    r"^model\.language_model": "language_model.model",
    "^lm_head": "language_model.lm_head",
    r"mlp\.gate\.e_score": "block_sparse_moe.e_score",
    r"mlp\.(experts|gate|shared_experts)\.": r"block_sparse_moe.\1.",
    r"(\d)\.gate_proj": r"\1.w1",
    r"(\d)\.down_proj": r"\1.w2",
    r"(\d)\.up_proj": r"\1.w3",
    r"indexer\.": "index_",
}
