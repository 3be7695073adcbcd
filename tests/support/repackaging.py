"""What fine-tuning, merging and quantizing do to the files of a model with an MTP head."""

import json
import re
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from tests.support import quantize

BODY = "model-00001-of-00001.safetensors"
_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules")
# Whatever else is quantized needs kernels that a CPU lacks.
_QUANTIZED = re.compile(r"(self_attn|mixer)\.(q|k|v|o|q_b)_proj\.weight$")


@dataclass
class Files:
    config: dict
    body: dict
    head: dict
    head_file: str = BODY
    is_indexed: bool = True
    maps_head: bool = True  # in the index

    @classmethod
    def of(cls, folder):
        config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        depth = config.get("text_config", config)["num_hidden_layers"]
        own = re.compile(rf"mtp|^model\.layers\.[{depth}-9]\.")
        head = {name: tensors.pop(name) for name in list(tensors) if own.search(name)}
        return cls(config, tensors, head)

    def save(self, folder, base):
        shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        body_file = BODY if self.is_indexed else "model.safetensors"
        head_file = body_file if self.head_file == BODY else self.head_file
        shards = {body_file: dict(self.body)}
        shards.setdefault(head_file, {}).update(self.head)
        for file, tensors in shards.items():
            (folder / file).parent.mkdir(exist_ok=True)
            save_file(
                {name: each.contiguous().clone() for name, each in tensors.items()}, folder / file, {"format": "pt"}
            )
        if self.is_indexed:
            where = dict.fromkeys(self.body, BODY) | dict.fromkeys(self.head if self.maps_head else (), head_file)
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def without(self, pattern):
        self.head = {name: tensor for name, tensor in self.head.items() if not re.search(pattern, name)}


def _dropped(files):
    files.head = {}


def _unindexed(files):
    files.head_file, files.maps_head = "mtp.safetensors", False


def _in_a_folder(files):
    files.head_file, files.maps_head = "mtp/model.safetensors", False


def _unmapped(files):
    files.maps_head = False


def _beside(files):
    files.head_file, files.is_indexed = "mtp.safetensors", False


def _misprefixed(files):
    """As PEFT names a model that it wraps."""
    files.head = {f"base_model.model.{name}": tensor for name, tensor in files.head.items()}


def _uncounted(files):
    for config in (files.config, files.config.get("text_config", {})):
        config |= {key: 0 for key in _COUNTS if key in config}


def _no_count(files):
    for config in (files.config, files.config.get("text_config", {})):
        for key in _COUNTS:
            config.pop(key, None)


def _stacked(files):
    """As transformers holds experts in memory."""
    pattern = re.compile(r"(.*\.experts)\.(\d+)\.down_proj\.weight")
    for home in {found[1] for name in files.head if (found := pattern.fullmatch(name))}:
        count = sum(name.startswith(home) and "down_proj" in name for name in files.head)
        gate, up, down = (
            torch.stack([files.head.pop(f"{home}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        files.head |= {f"{home}.gate_up_proj": torch.cat([gate, up], 1), f"{home}.down_proj": down}


def _another_head(files):
    files.head = {name: tensor.roll(1, -1) if tensor.dim() == 2 else tensor for name, tensor in files.head.items()}


DAMAGES = {
    "sound": lambda files: None,
    "dropped": _dropped,
    "no-norm": lambda files: files.without(r"hnorm|norm_hidden|hidden_(layer)?norm"),
    "no-matrix": lambda files: files.without(r"\.(o_proj|wo_b)\."),
    "unindexed": _unindexed,
    "in-a-folder": _in_a_folder,
    "unmapped": _unmapped,
    "beside": _beside,
    "misprefixed": _misprefixed,
    "uncounted": _uncounted,
    "stacked": _stacked,
    "another-head": _another_head,
    "no-count": _no_count,
}


def _rounded(tensors, method):
    stored = {}
    for name, weight in tensors.items():
        parts = quantize.rounded_parts(weight, method, 32)[0] if _QUANTIZED.search(name) else {}
        stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()} or {name: weight}
    return stored


def quantize_model(files, method, head, *, rounds_body=True):
    """Attention is quantized, and the list exempts all else. The `head` is `quantized` too, or plain and `listed` by
    its stored names, or plain and `unlisted`, or `overlisted`: quantized, and listed all the same."""
    config = quantize.quantization_config(method, 32)
    config["ignore"] += [r"re:(?!.*(self_attn|mixer)\.(q|k|v|o|q_b|qkv)_proj$)"]
    listed = [*(files.head if head in ("listed", "overlisted") else ()), *(() if rounds_body else files.body)]
    config["ignore"] += [name.removesuffix(".weight") for name in listed if _QUANTIZED.search(name)]
    files.config["quantization_config"] = config
    files.body = _rounded(files.body, method) if rounds_body else files.body
    files.head = _rounded(files.head, method) if head in ("quantized", "overlisted") else files.head
