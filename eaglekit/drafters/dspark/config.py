"""DSpark: DFlash's block, and a Markov head that biases each row's logits by the token before it."""

from dataclasses import dataclass
from typing import Any

from eaglekit.drafters.dflash.config import NESTED, DFlash, own_fields
from eaglekit.drafters.spec.drafter import Drafter, Sizes, Spelling
from eaglekit.drafters.spec.stored import Stored
from eaglekit.drafters.spec.weights import Role, Weight, linear
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.text import Json

MARKOV_TABLE = "markov_head.markov_w1.weight"
MARKOV_OUTPUT = "markov_head.markov_w2.weight"
_CONFIDENCE = "confidence_head.proj"
_HEAD_TYPES = {"vanilla": None, "gated": "gate_proj", "rnn": "joint_proj"}  # with the module that only it has
_ALIASES = {  # ModelOpt's
    "markov_w1.weight": MARKOV_TABLE,
    "markov_w2.weight": MARKOV_OUTPUT,
    **{f"confidence_proj.{part}": f"{_CONFIDENCE}.{part}" for part in ("weight", "bias")},
    **{
        f"{module}.{part}": f"markov_head.{module}.{part}"
        for module in ("gate_proj", "joint_proj")
        for part in ("weight", "bias")
    },
}


def _read_head_type(stored: Stored) -> str:
    seen = next((kind for kind, own in _HEAD_TYPES.items() if f"markov_head.{own}.weight" in stored.tensors), None)
    stated = own_fields(stored.config).text("markov_head_type")
    kind = stored.choose("markov_head_type", key="markov_head_type", stated=stated, seen=seen, default="vanilla")
    if kind.lower() not in _HEAD_TYPES:
        message = f"DSpark's {kind!r:.40} Markov head is not supported."
        raise EaglekitError(Code.UNSUPPORTED, message, f"Known: {', '.join(_HEAD_TYPES)}.")
    return kind.lower()


@dataclass(frozen=True, kw_only=True)
class DSpark(DFlash):
    name = "dspark"
    kind = "dspark"
    title = "DSpark"
    class_name = "Qwen3DSparkModel"

    sample_from_anchor: bool = True
    markov_rank: int = 0  # with none there is no Markov head
    markov_head_type: str = "vanilla"
    draft_top_k: int | None = None  # only so many of a row's best tokens are biased, and can be chosen
    confidence_inputs: int = 0  # of the head that estimates acceptance, if it has one

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        config = stored.config
        labels = [*config.texts("architectures"), own_fields(config).text("projector_type") or ""]
        is_marked = MARKOV_TABLE in stored.tensors or any("dspark" in label.lower() for label in labels)
        return is_marked and super().fits(stored)

    @classmethod
    def aliases(cls) -> dict[str, str]:
        return super().aliases() | _ALIASES

    @classmethod
    def read_options(cls, stored: Stored) -> dict[str, Any]:
        own = own_fields(stored.config)
        stated_rank = own.size("markov_rank") if own.integer("markov_rank") else None
        seen_rank = stored.axis(MARKOV_TABLE, 1)
        return super().read_options(stored) | {
            "markov_rank": stored.choose(
                "markov_rank", key="markov_rank", stated=stated_rank, seen=seen_rank, default=0
            ),
            "markov_head_type": _read_head_type(stored),
            "draft_top_k": own.size("dspark_draft_topk"),
            "confidence_inputs": stored.axis(f"{_CONFIDENCE}.weight", 1) or 0,
        }

    def _markov_weights(self, sizes: Sizes) -> list[Weight]:
        rank = self.markov_rank
        weights = [
            Weight(MARKOV_TABLE, (sizes.vocab_size, rank), Role.PER_TOKEN, rows="tokens"),
            Weight(MARKOV_OUTPUT, (sizes.draft_vocab_size, rank), Role.PER_TOKEN, rows="head"),
        ]
        bias = "markov_head_type"
        if self.markov_head_type == "gated":
            weights += linear("markov_head.gate_proj", inputs=sizes.hidden_size + rank, outputs=rank, bias=bias)
        if self.markov_head_type == "rnn":
            weights += linear(
                "markov_head.joint_proj", inputs=sizes.hidden_size + 2 * rank, outputs=3 * rank, bias=bias
            )
        return weights

    def weights(self, sizes: Sizes) -> list[Weight]:
        weights = super().weights(sizes)
        if self.markov_rank:
            weights += self._markov_weights(sizes)
        if self.confidence_inputs:
            weights.append(Weight(f"{_CONFIDENCE}.weight", (1, self.confidence_inputs), Role.IDLE, optional=True))
            weights.append(Weight(f"{_CONFIDENCE}.bias", (1,), Role.IDLE, optional=True))
        return weights

    @property
    def settings(self) -> dict[str, object]:
        own = {"markov_rank": self.markov_rank, "markov_head_type": self.markov_head_type if self.markov_rank else None}
        return super().settings | own | {"dspark_draft_topk": self.draft_top_k}

    def config_fields(self, drafter: Drafter, spelling: Spelling) -> Json:
        fields: Json = super().config_fields(drafter, spelling)
        fields |= {
            "markov_rank": self.markov_rank,
            "markov_head_type": self.markov_head_type,
            "enable_confidence_head": bool(self.confidence_inputs),
            "confidence_head_with_markov": self.confidence_inputs > drafter.hidden_size,
        }
        if self.draft_top_k:
            fields["dspark_draft_topk"] = self.draft_top_k
        if spelling.layout == "speculators":
            fields["architectures"] = ["DSparkDraftModel"]
        else:
            del fields[NESTED]["sample_from_anchor"]  # there, vLLM takes it for DFlash's, and stops
            fields["dspark_bonus_anchor"] = not self.sample_from_anchor  # earlier releases of vLLM read this
            fields["shift_label"] = self.sample_from_anchor  # and TensorRT-LLM only this
        return fields

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        return super().obstacles(drafter, layout) | {"dspark_draft_topk": bool(layout and self.draft_top_k)}
