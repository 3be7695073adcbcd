"""Measure the tiny models that have an MTP head, and rewrite their files."""

import json
import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit.drafters.mtp.head import open_head
from tests.support.heads import MODELS, save_model
from tests.support.targets import SPECIAL, TOKENS
from tests.support.zoo import runtime, write_prompts

BODY, HEAD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
NEW_TOKENS = 24


def seeded_prompts(count=6):
    draw = random.Random(1)
    return [[draw.randrange(len(SPECIAL), len(TOKENS)) for _ in range(draw.randint(2, 14))] for _ in range(count)]


@dataclass(frozen=True)
class Tiny:
    model: Path
    prompts: eaglekit.Prompts
    new_tokens: int = NEW_TOKENS

    @property
    def draft(self):
        return self.model / "assistant" if (self.model / "assistant").exists() else self.model

    def options(self, decoding=None, **more):
        decoding = eaglekit.Decoding(**{"max_new_tokens": self.new_tokens} | (decoding or {}))
        return {"prompts": self.prompts, "decoding": decoding, "runtime": runtime(dtype="float32")} | more

    def validate(self, target=None, draft=None, decoding=None, **more):
        return eaglekit.validate(target or self.model, draft or self.draft, **self.options(decoding, **more))

    def diagnose(self, **more):
        return eaglekit.diagnose(self.model, self.draft, **self.options(**more))

    def record(self, path, **more):
        assert eaglekit.record(self.model, path, **self.options(**more)).passed
        return path

    def rewritten(self, name, change=dict, **config):
        """A copy beside it, whose tensors went through `change`."""
        folder = shutil.copytree(self.model, self.model.with_name(name))
        tensors = change(load_file(folder / "model.safetensors"))
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
        return replace(self, model=folder)

    def sharded(self):
        """A copy whose head has a shard to itself."""
        folder, own = self.rewritten("sharded").model, open_head(self.model).tensors
        tensors = load_file(folder / "model.safetensors")
        files = {name: HEAD if name in own else BODY for name in tensors}
        for file in (BODY, HEAD):
            save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return replace(self, model=folder)


def tiny(name, folder, prompts=None, new_tokens=NEW_TOKENS):
    model = save_model(name, folder / "model")
    if name == "mimo_v2":  # the oracle's window is transformers', which is one key wider than the config says
        config = MODELS[name].config
        (model / "config.json").write_text(
            json.dumps(config | {"sliding_window_size": config["sliding_window_size"] + 1})
        )
    file = write_prompts(folder / "prompts.jsonl", [{"prompt_token_ids": ids} for ids in prompts or seeded_prompts()])
    return Tiny(model, eaglekit.Prompts(file=file), new_tokens)


def totals(report):
    return {"drafts": report.acceptance.drafts, "accepted": list(report.acceptance.accepted_per_position)}
