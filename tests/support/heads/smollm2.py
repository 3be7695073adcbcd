"""SmolLM2-135M-Instruct as a MiMo model, with the small fitted head and the prompts that ../shared has."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.support.heads import names
from tests.support.heads.models import Model
from tests.support.hub import download_or_skip
from tests.support.paths import SHARED, SMOLLM2

HEAD, PROMPTS = SHARED / "mtp" / "smollm2-head.safetensors", SHARED / "prompts" / "mt_bench.jsonl"
LIMIT, NEW_TOKENS = 8, 48
_AS_MIMO = {
    "model_type": "qwen2",
    "architectures": ["MiMoForCausalLM"],
    "num_nextn_predict_layers": 1,
    "attention_bias": True,
}
MODEL = Model(_AS_MIMO, names.MIMO)


def save_smollm2(folder):
    if not HEAD.exists():
        pytest.skip("needs ../shared")
    source = download_or_skip(SMOLLM2)
    tensors = load_file(source / "model.safetensors")
    biases = {
        name.replace("weight", "bias"): weight.new_zeros(len(weight))
        for name, weight in tensors.items()
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | biases | load_file(HEAD), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | _AS_MIMO))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / file, folder / file)
    return folder


def prompts():
    """Each is the first turn alone, under the chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(download_or_skip(SMOLLM2))
    turns = [json.loads(line)["turns"][0] for line in PROMPTS.read_text().splitlines()[:LIMIT]]
    chats = [[{"role": "user", "content": turn}] for turn in turns]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
