"""Each family of MTP head as a row: what its tensors are called, and which of the family's layers it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from eaglekit.drafters.spec.target import Target

MIMO_CLASS = "MiMoForCausalLM"


@dataclass(frozen=True, slots=True, kw_only=True)
class Parts:
    """How the names of one module's tensors begin. `{i}` counts the modules, and `{n}` counts on from the model's
    layers."""

    embedding_norm: str
    state_norm: str
    projections: tuple[str, ...]  # one over the joined pair; or one for the embedding and one for each stream
    layers: tuple[str, ...]
    last_norm: str | None
    mixer: str | None = None  # of several residual streams
    output: str | None = None  # its own output layer
    embedding: str | None = None  # its own

    def under(self, home: str, **numbers: int) -> "Parts":
        def named(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(named, part))
            return None if part is None else (home + part).format(**numbers)

        return Parts(**{name: named(getattr(self, name)) for name in self.__slots__})

    @property
    def required(self) -> tuple[str, ...]:
        own = (self.embedding_norm, self.state_norm, *self.projections, self.last_norm, self.mixer)
        return tuple(filter(None, own))


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    name: str  # as in the releases' data
    title: str
    model_types: tuple[str, ...]
    homes: tuple[str, ...]  # what a module's names start with; the first is the usual one
    parts: Parts
    blocks: tuple[str, ...] = ("self_attn.", "mlp.")  # that each module's layers must hold between them
    layer: Mapping[str, Any] = field(default_factory=dict)  # config fields that make a layer of the head's kind
    renames: Mapping[str, str] = field(default_factory=dict)  # in its layer, to the names of the model's own layers
    model_class: str | None = None  # by which engines know it, where transformers runs and saves it as another
    needs_count: bool = True  # engines build it only if the config counts its modules
    counts_by_tensors: bool = False  # where the config does not; otherwise it then has one
    takes_images: bool = False  # engines give it the target's embeddings of an image, and its positions
    unmeasured: str = ""  # why it cannot be run here


_QWEN = Parts(
    embedding_norm="pre_fc_norm_embedding.",
    state_norm="pre_fc_norm_hidden.",
    projections=("fc.",),
    layers=("layers.{i}.",),
    last_norm="norm.",
)
_DEEPSEEK = Parts(
    embedding_norm="enorm.",
    state_norm="hnorm.",
    projections=("eh_proj.",),
    layers=("",),
    last_norm="shared_head.norm.",
    output="shared_head.head.",
    embedding="embed_tokens.",
)
_HY3 = replace(_DEEPSEEK, last_norm="final_layernorm.")
_AFTER_THE_LAYERS = ("model.layers.{n}.", "model.language_model.layers.{n}.", "language_model.model.layers.{n}.")
_FULL = {"layer_types": ["full_attention"]}
_INDEXED = {"layer_types": ["indexed_attention"]}

FAMILIES = (
    Family(
        name="qwen3_5",
        title="Qwen3.5",
        model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        homes=("mtp.",),
        parts=_QWEN,
        layer=_FULL,
        needs_count=False,
        takes_images=True,
    ),
    Family(
        name="qwen3_next",
        title="Qwen3-Next",
        model_types=("qwen3_next",),
        homes=("mtp.",),
        parts=_QWEN,
        layer=_FULL,
        needs_count=False,
    ),
    Family(name="exaone", title="EXAONE MoE", model_types=("exaone_moe",), homes=("mtp.",), parts=_QWEN),
    Family(name="exaone4_5", title="EXAONE 4.5", model_types=("exaone4_5",), homes=("mtp.",), parts=_QWEN),
    Family(
        name="deepseek", title="DeepSeek-V3", model_types=("deepseek_v3",), homes=_AFTER_THE_LAYERS, parts=_DEEPSEEK
    ),
    Family(
        name="deepseek_v32",
        title="DeepSeek-V3.2 or GLM-5",
        model_types=("deepseek_v32", "glm_moe_dsa"),
        homes=_AFTER_THE_LAYERS,
        parts=_DEEPSEEK,
        layer=_INDEXED | {"indexer_types": ["full"]},
    ),
    Family(name="glm", title="GLM-4.5", model_types=("glm4_moe",), homes=_AFTER_THE_LAYERS, parts=_DEEPSEEK),
    Family(
        name="glm_lite", title="GLM-4.7-Flash", model_types=("glm4_moe_lite",), homes=_AFTER_THE_LAYERS, parts=_DEEPSEEK
    ),
    Family(
        name="glm5_next",
        title="GLM-5.3",
        model_types=("glm5_next", "glm5_next_text"),
        homes=("model.language_model.layers.{n}.", "model.layers.{n}."),
        parts=_DEEPSEEK,
        unmeasured="transformers has its layer only with the model's residual streams, which the head lacks",
    ),
    Family(
        name="mimo",
        title="MiMo",
        model_types=("mimo",),
        model_class=MIMO_CLASS,
        homes=("model.mtp_layers.{i}.",),
        parts=Parts(
            embedding_norm="token_layernorm.",
            state_norm="hidden_layernorm.",
            projections=("input_proj.",),
            layers=("",),
            last_norm="final_layernorm.",
        ),
        layer=_FULL,
    ),
    Family(
        name="mimo_v2",
        title="MiMo-V2",
        model_types=("mimo_v2_flash", "mimo_v2"),
        homes=("model.mtp.layers.{i}.",),
        parts=_HY3,
        layer={"layer_types": ["sliding_attention"]},
        renames={"pre_mlp_layernorm.": "post_attention_layernorm."},
        counts_by_tensors=True,
        needs_count=False,
    ),
    Family(
        name="step",
        title="Step-3.5",
        model_types=("step3p5", "step3p7"),
        homes=_AFTER_THE_LAYERS,
        parts=replace(_DEEPSEEK, last_norm="transformer.shared_head.norm.", output="transformer.shared_head.output."),
        blocks=("self_attn.",),
    ),
    Family(name="hy3", title="Hy3", model_types=("hy_v3",), homes=_AFTER_THE_LAYERS, parts=_HY3),
    Family(
        name="minimax_m3",
        title="MiniMax-M3",
        model_types=("minimax_m3_vl", "minimax_m3_vl_text"),
        homes=("language_model.model.mtp.layers.{i}.", "model.mtp.layers.{i}."),
        parts=replace(_HY3, layers=("transformer_layer.",)),
        blocks=("self_attn.", "block_sparse_moe."),
        layer=_INDEXED,
    ),
    Family(
        name="nemotron_h",
        title="Nemotron-H",
        model_types=("nemotron_h",),
        homes=("mtp.layers.",),
        parts=Parts(
            embedding_norm="0.enorm.",
            state_norm="0.hnorm.",
            projections=("0.eh_proj.",),
            layers=("0.", "1."),
            last_norm="1.final_layernorm.",
        ),
        blocks=("mixer.q_proj.", "mixer.experts."),
        layer={"layers_block_type": ["full_attention", "moe"], "layer_types": ["full_attention", "moe"]},
    ),
    Family(
        name="ernie",
        title="ERNIE 4.5",
        model_types=("ernie4_5_moe",),
        homes=("model.",),
        parts=Parts(
            embedding_norm="mtp_emb_norm.{i}.",
            state_norm="mtp_hidden_norm.{i}.",
            projections=("mtp_linear_proj.{i}.",),
            layers=("mtp_block.{i}.",),
            last_norm=None,
        ),
        layer={"moe_layer_start_index": 1},
    ),
    Family(
        name="deepseek_v4",
        title="DeepSeek-V4",
        model_types=("deepseek_v4",),
        homes=("mtp.{i}.",),
        parts=Parts(
            embedding_norm="enorm.",
            state_norm="hnorm.",
            projections=("e_proj.", "h_proj."),
            layers=("",),
            last_norm="norm.",
            mixer="hc_head_",
            output="head.",
            embedding="emb.",
        ),
        blocks=("attn.", "ffn."),
        layer={"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
    ),
)


def family_of(model: Target) -> Family | None:
    """None if eaglekit knows no head for this kind of model."""
    types = {model.family, model.model_type}
    if model.model_type == "qwen2" and (
        MIMO_CLASS in model.config.texts("architectures") or model.text.integer("num_nextn_predict_layers")
    ):
        types = {"mimo"}
    return next((each for each in FAMILIES if types & set(each.model_types)), None)
