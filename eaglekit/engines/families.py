"""Which target families each engine can take EAGLE-3 features from, by `model_type`."""

from eaglekit.engines.reading import Log
from eaglekit.findings import Code
from eaglekit.target import Target

_OLDEST = {"llama", "llama4_text", "qwen2", "qwen3", "minicpm", "gpt_oss"}
_COMMON = _OLDEST | {"mistral", "phi3", "qwen3_moe", "qwen3_next", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "llama4"}
_COMMON |= {"gemma4", "gemma4_text", "deepseek_v2", "deepseek_v3", "apertus", "minimax_m2"}
_VLLM = _COMMON | {"granite", "llava", "mistral3", "phi"}
TAPPABLE = {
    "vllm@0.11": _OLDEST,
    "vllm@0.32": _VLLM,
    "vllm@0.35": _VLLM | {"gemma", "qwen2_moe"},
    "sglang@1.0": _COMMON | {"gemma3", "gemma3_text", "qwen2_moe", "glm4_moe"},
}
# Families whose classes were read in every engine above; of any other, nothing is claimed.
_READ = _COMMON | {
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "mixtral",
    "qwen2_moe",
    "qwen2_vl",
    "idefics3",
    "smolvlm",
}


def check_tappable(log: Log, target: Target) -> None:
    release = log.profile.name.partition("+")[0]
    family = target.config.text("model_type") or target.model_type
    if family in TAPPABLE[release]:
        return
    if family not in _READ and release != "vllm@0.11":
        log.warn(Code.UNTAPPABLE, f"is not known to take EAGLE-3 features from a {family} target.")
        return
    able = [name for name, families in TAPPABLE.items() if family in families]
    fix = f"Serve it with {' or '.join(able)}." if able else "No profiled engine can; EAGLE-1 needs no taps."
    log.refuse(Code.UNTAPPABLE, f"takes no EAGLE-3 features from a {family} target.", found=family, fix=fix)
