"""The gated MLP of Llama's layers."""

from dataclasses import dataclass
from typing import Any

from eaglekit.files.text import Json
from eaglekit.spec.stored import Stored
from eaglekit.spec.weights import Weight, linear


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp:
    intermediate_size: int
    activation: str = "silu"
    mlp_bias: bool = False

    def weights(self, hidden_size: int) -> list[Weight]:
        bias = "mlp_bias" if self.mlp_bias else None
        return [
            *linear("mlp.gate_proj", inputs=hidden_size, outputs=self.intermediate_size, bias=bias),
            *linear("mlp.up_proj", inputs=hidden_size, outputs=self.intermediate_size, bias=bias),
            *linear("mlp.down_proj", inputs=self.intermediate_size, outputs=hidden_size, bias=bias),
        ]

    def values(self) -> dict[str, Any]:
        """Under the names that reports use."""
        return {"intermediate": self.intermediate_size, "activation": self.activation}

    def config_fields(self) -> Json:
        return {"intermediate_size": self.intermediate_size, "hidden_act": self.activation, "mlp_bias": self.mlp_bias}


def read_mlp(stored: Stored) -> Mlp:
    config = stored.config
    size_key = "intermediate_size_mlp" if "intermediate_size_mlp" in config else "intermediate_size"
    return Mlp(
        intermediate_size=stored.size("intermediate", size_key, seen=stored.axis("layers.0.mlp.up_proj.weight", 0)),
        activation=stored.choose("activation", key="hidden_act", stated=config.text("hidden_act"), default="silu"),
        mlp_bias=stored.has_bias("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    )
