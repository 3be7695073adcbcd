"""Which models the real engines run here, and how.

Only the oracle runs deepseek_v32, deepseek_v4, glm_moe_dsa and minimax_m3, whose heads need GPU kernels. SGLang has no
class for the head of exaone4_5, and refuses glm_three.
"""

from dataclasses import dataclass, replace

from tests.support.heads import configs
from tests.support.heads.configs import WINDOW
from tests.support.heads.maths import Maths

CPU, GPU, SGLANG = "vllm@0.32+cpu", "vllm@0.32+gpu", "sglang@1.0"


@dataclass(frozen=True)
class Case:
    model: str
    engine: str
    maths: Maths
    k: int = 3
    flags: str = ""  # for the engine
    config: dict | None = None  # for the engine, where it refuses the model's or reads it unlike transformers
    stale: bool = False  # its caches keep what a fresh pass would not, as stale.py describes
    shift: int = 0  # of the position at which Gemma 4's assistant drafts

    @property
    def name(self):
        return f"{self.model} {self.engine} k={self.k}"


def _on_vllm(model, maths, **options):
    return [Case(model, runner, maths, **options) for runner in (CPU, GPU)]


_USUAL = Maths()
_ZEROED = Maths(zero_first=True)
_GLM = replace(_ZEROED, normed_feedback=False)
_GLM_PER_STEP = replace(_GLM, per_step=True)
_MIMO = replace(_ZEROED, state_first=True)
_MIMO_ON_VLLM = replace(_MIMO, normed_input=False)
_MIMO_V2 = Maths(per_step=True, rereads_target=True)
_ERNIE = replace(_ZEROED, last_norm=False)
_STEP = Maths(normed_input=False, normed_feedback=False, per_step=True, own_output=True)

_TEXT_ONLY, _NO_PROCESSOR = "--language-model-only", "--skip-tokenizer-init"
# With a prefix cache, both engines expect a hybrid family to have recurrent layers.
_NO_PREFIXES, _NO_RADIX = "--no-enable-prefix-caching", "--disable-radix-cache"


# With a vision tower, SGLang asks for an image processor.
_QWEN3_5_TEXT = configs.QWEN3_5["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
# vLLM's window is one key narrower than transformers' for MiMo-V2. SGLang's is one wider for EXAONE and Step.
_MIMO_V2_FOR_VLLM = configs.MIMO_V2 | {"sliding_window_size": WINDOW + 1}
_MIMO_V2_FOR_SGLANG = configs.MIMO_V2 | {"rope_parameters": {"rope_type": "default"}}
_NARROWER_EXAONE = {"sliding_window": WINDOW - 1, "sliding_window_pattern": None}
_STEP_FOR_SGLANG = configs.STEP3_5 | {"sliding_window": WINDOW - 1}

_LISTED = [
    *_on_vllm("qwen3_5", _USUAL, flags=f"{_TEXT_ONLY} {_NO_PREFIXES}"),
    Case("qwen3_5", SGLANG, _USUAL, flags=_NO_RADIX, config=_QWEN3_5_TEXT),
    *_on_vllm("qwen3_5_moe", _USUAL, flags=f"{_TEXT_ONLY} {_NO_PREFIXES}"),
    *_on_vllm("qwen3_next", _USUAL, flags=_NO_PREFIXES),
    Case("qwen3_next", CPU, _USUAL, k=5, flags=_NO_PREFIXES),
    Case("qwen3_next", SGLANG, _USUAL, flags=_NO_RADIX),
    *_on_vllm("deepseek", _ZEROED),
    Case("deepseek", CPU, _ZEROED, k=1),
    Case("deepseek", SGLANG, _USUAL),
    *_on_vllm("glm", _GLM),
    Case("glm", CPU, _GLM, k=5),
    Case("glm", SGLANG, _USUAL),
    Case("glm", SGLANG, _USUAL, k=5),
    Case("glm_three", CPU, _GLM),
    Case("glm_three", GPU, _GLM_PER_STEP, k=2),
    Case("glm_three", GPU, _GLM_PER_STEP),
    Case("glm_three", GPU, _GLM_PER_STEP, k=6, stale=True),
    *_on_vllm("glm_lite", _GLM),
    Case("glm_lite", SGLANG, _USUAL),
    *_on_vllm("mimo", _MIMO_ON_VLLM),
    Case("mimo", CPU, _MIMO_ON_VLLM, k=2),
    Case("mimo", SGLANG, _MIMO),
    *_on_vllm("mimo_v2", _USUAL, config=_MIMO_V2_FOR_VLLM),
    Case("mimo_v2", SGLANG, _MIMO_V2, k=1, config=_MIMO_V2_FOR_SGLANG),
    Case("mimo_v2", SGLANG, _MIMO_V2, config=_MIMO_V2_FOR_SGLANG, stale=True),
    *_on_vllm("ernie", replace(_ERNIE, rotates_halves=True)),
    Case("ernie", SGLANG, _ERNIE),
    *_on_vllm("exaone", _USUAL),
    Case("exaone", SGLANG, _USUAL, config=configs.EXAONE | _NARROWER_EXAONE),
    *_on_vllm("exaone_full", _USUAL),
    Case("exaone_full", SGLANG, Maths(attends_as_first_layer=True), config=configs.EXAONE_FULL | _NARROWER_EXAONE),
    *_on_vllm("exaone4_5", _USUAL, flags=_TEXT_ONLY),
    *_on_vllm("hy3", _ZEROED),
    Case("hy3", SGLANG, _USUAL),
    Case("step", GPU, _STEP, config=configs.STEP3_5),
    # Past k=1 the older runner chains its modules, so the later ones attend to slots that they never wrote.
    Case("step", CPU, _STEP, k=1, config=configs.STEP3_5),
    Case("step", SGLANG, _STEP, k=1, config=_STEP_FOR_SGLANG),
    Case("step", SGLANG, _STEP, config=_STEP_FOR_SGLANG, stale=True),
    *_on_vllm("nemotron_h", _USUAL, flags=_NO_PREFIXES),
    Case("nemotron_h", SGLANG, _USUAL, flags=_NO_RADIX),
    *_on_vllm("gemma4", _USUAL, flags=_TEXT_ONLY),
    Case("gemma4", CPU, _USUAL, k=5, flags=_TEXT_ONLY),
    # SGLang adds 1 to the target's positions, and not to the assistant's.
    Case("gemma4", SGLANG, _USUAL, flags=f"{_TEXT_ONLY} {_NO_PROCESSOR}", shift=-1),
    *_on_vllm("gemma4_ordered", _USUAL, flags=_TEXT_ONLY),
    Case("gemma4_ordered", SGLANG, _USUAL, flags=f"{_TEXT_ONLY} {_NO_PROCESSOR}", shift=-1),
    *_on_vllm("smollm2", _MIMO_ON_VLLM),
    Case("smollm2", SGLANG, _MIMO),
]
CASES = {case.name: case for case in _LISTED}
