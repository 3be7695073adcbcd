"""Block drafters with some modules quantized, and what each engine makes of them.

tests/engines/real/test_quantized_blocks.py holds these verdicts against the releases that run on a CPU.
"""

import re
from dataclasses import dataclass

from safetensors.torch import load_file, save_file

from tests.support.layouts import edit_config
from tests.support.quantize import quantization_config, rounded_parts
from tests.support.zoo import FINE, LOSS, STOP

LAYERS, MLP, FC = r"layers\..*_proj", r"layers\..*mlp\..*_proj", "fc"
PLAIN_FC, PLAIN_ATTENTION = "re:.*fc$", ("re:.*self_attn.*", "re:[qkvo]+_proj")
CONVOLUTIONS = ".*kernel_projection"


@dataclass(frozen=True)
class Quantized:
    kind: str
    packed: str  # a pattern for the modules that are stored quantized
    ignore: tuple
    verdicts: dict

    def save(self, folder, method):
        """Over the plain drafter in that folder."""
        stored = {}
        for name, weight in load_file(folder / "model.safetensors").items():
            module = name.removesuffix(".weight")
            if re.fullmatch(self.packed, module):
                parts, _ = rounded_parts(weight, method, group=32)
                stored |= {f"{module}.{part}": value.contiguous() for part, value in parts.items()}
            else:
                stored[name] = weight
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        edit_config(folder, quantization_config=quantization_config(method, group=32) | {"ignore": list(self.ignore)})
        return folder


def _verdicts(sliced, vllm, sglang):
    """vLLM before 0.31, vLLM from then on, and SGLang."""
    return {"vllm@0.27+gpu": sliced, "vllm@0.32+gpu": vllm, "vllm@0.36": vllm, "sglang@1.0": sglang}


CASES = {
    "layers": Quantized("dflash", LAYERS, (PLAIN_FC,), _verdicts(STOP, FINE, FINE)),
    "layers and fc": Quantized("dflash", f"{LAYERS}|{FC}", (), _verdicts(STOP, FINE, LOSS)),
    "only the MLP": Quantized("dflash", MLP, (PLAIN_FC, *PLAIN_ATTENTION), _verdicts(FINE, FINE, FINE)),
    "a list that SGLang's names miss": Quantized(
        "dflash", MLP, (PLAIN_FC, PLAIN_ATTENTION[0]), _verdicts(FINE, FINE, LOSS)
    ),
    "fc listed by its stored name": Quantized("dflash", LAYERS, (FC,), _verdicts(STOP, STOP, FINE)),
    "DSpark": Quantized("dspark", LAYERS, (PLAIN_FC,), _verdicts(STOP, FINE, FINE)),
    "DFlash2": Quantized("dflash2", LAYERS, (PLAIN_FC, f"re:{CONVOLUTIONS}"), _verdicts(STOP, FINE, FINE)),
    "DFlash2, convolutions unlisted": Quantized("dflash2", LAYERS, (PLAIN_FC,), _verdicts(STOP, STOP, FINE)),
    "DFlash2, convolutions packed": Quantized(
        "dflash2", f"{LAYERS}|{CONVOLUTIONS}", (PLAIN_FC,), _verdicts(STOP, FINE, LOSS)
    ),
}
