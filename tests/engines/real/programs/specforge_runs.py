"""Run in SpecForge's own environment: train each run of `jobs.json`, export it, and keep its model's draft scores.

usage: python specforge_runs.py [--relative-paths]

For a CPU, its own reference loss stands in for its Triton loss, and FSDP is told the device. SpecForge records absolute
paths; with `--relative-paths` it records them as they were given.
"""

import functools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import safetensors.torch
import torch
import torch._dynamo  # before it can see the stand-in for Triton
import torch.distributed.fsdp
from specforge import cli
from specforge.algorithms import model_providers
from specforge.application import resolve_run
from specforge.config import load_config
from specforge.export.checkpoint_io import resolve_training_state
from specforge.training import provenance
from specforge.training.assembly import build_model_bundle


def adapt_to_a_cpu():
    sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock()
    from specforge.core import loss

    del sys.modules["triton"], sys.modules["triton.language"]
    loss.LogSoftmaxLoss.apply = loss._compute_loss
    fsdp = torch.distributed.fsdp.FullyShardedDataParallel
    fsdp.__init__ = functools.partialmethod(fsdp.__init__, device_id=torch.device("cpu"))


def record_layers_as_online():
    """Only an online EAGLE-3 run records its layers, and that needs GPUs. These offline runs do if they name them."""
    build = model_providers.build_eagle3_model

    def with_layers(run, draft_model, draft_config, target_config, tokenizer):
        parts = build(run, draft_model, draft_config, target_config, tokenizer)
        if run.model.aux_hidden_state_layer_ids:
            parts.capture_layers = model_providers.resolve_eagle_capture_layers(run, draft_config, target_config)
        return parts

    model_providers.build_eagle3_model = with_layers


def record_relative_paths():
    path = SimpleNamespace(**vars(os.path) | {"abspath": os.path.relpath})
    provenance.os = SimpleNamespace(**vars(os) | {"path": path})


def eagle3_scores(bundle, sample):
    """[step, position, token], where position t has read token t + 1. Tokens that it cannot draft score 0."""
    model, found = bundle.draft_model, []
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: found.append(logits[0]))
    tokens, final, is_scored = bundle.target_head.preprocess(
        sample["input_ids"][None], sample["hidden_state"], sample["loss_mask"][None]
    )
    teacher = bundle.target_head.float()(final)
    bundle.model(tokens, torch.ones_like(tokens), teacher, is_scored, sample["aux_hidden_state"])
    logits = torch.stack(found)
    ids = model.d2t + torch.arange(len(model.d2t))
    return torch.zeros(*logits.shape[:2], len(model.t2d)).index_copy(2, ids, logits)


def block_scores(bundle, sample, strategy):
    """The same, for the block whose anchor is token t + 1."""
    model, found = bundle.draft_model, []
    add_bias = model.apply_logits_head
    tokens = sample["input_ids"][None]
    inputs = {"input_ids": tokens, "hidden_states": sample["hidden_states"], "loss_mask": torch.ones_like(tokens)}
    if strategy == "dspark":
        model.apply_logits_head = lambda *given, **named: found.append(add_bias(*given, **named)) or found[-1]
        inputs["target_last_hidden_states"] = sample["target_last_hidden_states"]
    else:
        bundle.model.lm_head.register_forward_hook(lambda _module, _inputs, logits: found.append(logits))
    bundle.model(**inputs)
    by_anchor = found[0].view(tokens.shape[1] - 1, model.block_size, -1)
    return by_anchor[1:, strategy == "dflash" :].transpose(0, 1)  # DFlash's first row drafts nothing


@torch.no_grad()
def scores(name):
    """Of the last checkpoint in float32, from the trainer's own forward pass on the first sample."""
    changes = ["model.torch_dtype=float32", "training.num_anchors=512"]
    resolved = resolve_run(load_config(f"{name}.run.json", changes))
    bundle = build_model_bundle(resolved.config, algorithm=resolved.algorithm)
    bundle.draft_model.load_state_dict(resolve_training_state(f"runs/{name}")["draft_state_dict"], strict=False)
    bundle.model.eval()
    sample = torch.load(f"features/{name}/float32.pt")
    strategy = resolved.config.training.strategy
    return eagle3_scores(bundle, sample) if strategy == "eagle3" else block_scores(bundle, sample, strategy)


def main():
    adapt_to_a_cpu()
    record_layers_as_online()
    if "--relative-paths" in sys.argv:
        record_relative_paths()
    jobs, found = json.loads(Path("jobs.json").read_text()), {}
    for name, exports in jobs["exports"].items():
        cli.main(["train", "--config", f"{name}.run.json"])
        found[name] = scores(name)[:, slice(*jobs["positions"])].contiguous()
        for layout in exports:
            given = ["--checkpoint", f"runs/{name}", "--draft-config", f"configs/{name}.json"]
            embedding = ["--embedding-source", "target"] if layout == "hf" else []
            cli.main(["export", "--to", layout, "--output-dir", f"exports/{name}-{layout}", *given, *embedding])
    safetensors.torch.save_file(found, "scores.safetensors")


if __name__ == "__main__":
    main()
