"""DFlash2: DFlash with short convolutions along the block, and a selector that ranks each row's best few tokens by the
token before it."""

from dataclasses import dataclass
from typing import Any

from eaglekit.drafters.dflash.config import DFlash, own_fields
from eaglekit.drafters.spec.drafter import Drafter, Sizes
from eaglekit.drafters.spec.stored import Stored
from eaglekit.drafters.spec.weights import Role, Weight, linear
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.text import Json

SIZE_FIELDS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")


def _seen_sizes(stored: Stored) -> dict[str, int | None]:
    lags = stored.axis("layers.0.attention_conv.base_kernel", 1)
    coefficients = stored.axis("layers.0.attention_conv.kernel_projection.weight", 0)
    group_size = 2 * lags * stored.hidden_size // coefficients if lags and coefficients else None
    return {
        "conv_kernel_size": lags,
        "conv_group_size": group_size or None,
        "selector_rank": stored.axis(_CODEBOOKS[0], 1),
    }


@dataclass(frozen=True, kw_only=True)
class DFlash2(DFlash):
    name = "dflash2"
    title = "DFlash2"
    class_name = "DFlash2DraftModel"

    conv_kernel_size: int = 2
    conv_group_size: int = 1  # channels that share a coefficient
    selector_rank: int = 1
    selector_top_k: int = 1

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        is_marked = any("candidate_selector." in name or "_conv." in name for name in stored.tensors)
        return super().fits(stored) and (is_marked or cls.class_name in stored.config.texts("architectures"))

    @classmethod
    def read_options(cls, stored: Stored) -> dict[str, Any]:
        own, seen = own_fields(stored.config), _seen_sizes(stored)
        sizes = {key: stored.choose(key, key=key, stated=own.size(key), seen=seen.get(key)) for key in SIZE_FIELDS}
        if stored.hidden_size % sizes["conv_group_size"]:
            message = f"conv_group_size, {sizes['conv_group_size']}, does not divide the width, {stored.hidden_size}."
            raise EaglekitError(Code.BAD_FILE, message, "Correct that field.")
        return super().read_options(stored) | sizes

    def weights(self, sizes: Sizes) -> list[Weight]:
        size, lags = sizes.hidden_size, self.conv_kernel_size
        convolution = [
            Weight("base_kernel", (2, lags, size), Role.MATRIX),
            *linear("kernel_projection", inputs=size, outputs=2 * lags * size // self.conv_group_size),
        ]
        homes = [f"layers.{layer}.{part}_conv" for layer in range(sizes.num_layers) for part in ("attention", "mlp")]
        return [
            *super().weights(sizes),
            *(weight.under(home) for home in homes for weight in convolution),
            *(
                Weight(name, (sizes.vocab_size, self.selector_rank), Role.PER_TOKEN, rows="tokens")
                for name in _CODEBOOKS
            ),
            *linear("candidate_selector.hidden_projection", inputs=size, outputs=self.selector_rank),
        ]

    @property
    def speculators_type(self) -> str:
        return self.name

    @property
    def settings(self) -> dict[str, object]:
        return super().settings | {key: getattr(self, key) for key in SIZE_FIELDS}

    def stated_fields(self) -> Json:
        return super().stated_fields() | {key: getattr(self, key) for key in SIZE_FIELDS}

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        is_reduced = drafter.draft_vocab_size != drafter.vocab_size
        return super().obstacles(drafter, layout) | {"DFlash2 with a reduced vocabulary": is_reduced}
