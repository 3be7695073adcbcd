"""Runs of SpecForge's real trainer on a tiny target. `written/` holds what it wrote, but for the optimizer's state."""

import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

import eaglekit
from eaglekit.io.formats.training_run import checkpoints_under
from tests.engines.real.engines import PROGRAMS
from tests.support import targets
from tests.support.zoo import Zoo, recorded, runtime, write_prompts

WRITTEN = Path(__file__).with_name("written")
PROMPT, ANSWER, ROUNDS = 16, 24, 3  # tokens of a sample, and the rounds whose scores are kept
SAMPLES, STEPS = 64, 160
TOLERANCE = 2e-5  # on scores of up to 7

TARGET = {
    "intermediate_size": 32,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0},
}
_LAYER = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}
_EAGLE3 = _LAYER | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "draft_vocab_size": 48,
}
_BLOCK = _LAYER | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "num_target_layers": 8,
    "layer_types": ["full_attention"],
    "block_size": 4,
}
_WINDOWS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 6,
}
_DSPARK = {
    "target_layer_ids": [0, 6],
    "mask_token_id": 50,
    "markov_rank": 8,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
# Fields that other trainers and the engines apply, and SpecForge does not.
_IGNORED = {"partial_rotary_factor": 0.5, "logit_scale": 2.0}


@dataclass(frozen=True)
class Run:
    strategy: str
    taps: tuple  # as eaglekit counts them
    config: dict | None = None  # without one, SpecForge makes its own
    model: dict = field(default_factory=dict)  # these two are sections of its run config
    training: dict = field(default_factory=dict)
    exports: tuple = ()


RUNS = {
    "eagle3": Run(
        "eagle3",
        (1, 3, 7),
        _EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}},
        training={"save_interval": STEPS // 2},
        exports=("sglang", "hf"),
    ),
    "eagle3-overridden": Run(
        "eagle3",
        (1, 5, 6),
        _EAGLE3 | _IGNORED | {"fc_norm": True, "norm_output": True, "norm_before_residual": True},
        model={"aux_hidden_state_layer_ids": [0, 4, 5]},
    ),
    "dflash": Run(
        "dflash", (3, 7), _BLOCK | _WINDOWS | {"dflash_config": {"target_layer_ids": [2, 6]}}, exports=("hf",)
    ),
    "dflash-overridden": Run(
        "dflash",
        (2, 6),
        _BLOCK
        | _IGNORED
        | {"is_causal": True, "dflash_config": {"target_layer_ids": [3], "mask_token_id": 50, "shift_label": True}},
        model={"draft_num_hidden_layers": 2, "draft_block_size": 5, "mask_token_id": 51},
    ),
    "dflash-generated": Run("dflash", (5,)),
    "dspark": Run(
        "dspark", (1, 7), _BLOCK | {"architectures": ["DSparkDraftModel"], "dflash_config": _DSPARK}, exports=("hf",)
    ),
}


def _make_target(folder, **changes):
    """In bfloat16, and in shards, since SpecForge needs an index."""
    model = targets.make_target("llama", folder, **TARGET | changes).bfloat16()
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="64KB")
    return type(model).from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def _samples(model):
    """Tokens, and the hidden states that transformers gives for them."""
    tokens = torch.randint(6, 48, (SAMPLES, PROMPT), generator=torch.Generator().manual_seed(0))
    for _ in range(ANSWER):
        logits = model(tokens, logits_to_keep=1).logits[:, -1]
        tokens = torch.cat([tokens, 6 + logits[:, 6:].argmax(-1, keepdim=True)], 1)  # no special token
    return tokens, model(tokens, output_hidden_states=True, logits_to_keep=1).hidden_states


def _write_features(folder, run, tokens, states):
    folder.mkdir(parents=True)
    aux = torch.cat([states[tap] for tap in run.taps], -1)
    names = ("aux_hidden_state", "hidden_state")
    if run.strategy != "eagle3":
        names = ("hidden_states", "target_last_hidden_states")
    for row, ids in enumerate(tokens):
        sample = {"input_ids": ids.clone(), "loss_mask": (torch.arange(len(ids)) >= PROMPT).long()}
        exact = {name: each[row : row + 1].clone() for name, each in zip(names, (aux, states[-1]), strict=True)}
        torch.save(sample | {name: each.bfloat16() for name, each in exact.items()}, folder / f"{row}.ckpt")
        if not row:
            torch.save(sample | exact, folder / "float32.pt")


def _run_config(name, run):
    draft = {"draft_model_config": f"configs/{name}.json"} if run.config else {}
    training = {
        "strategy": run.strategy,
        "num_epochs": 10,
        "max_steps": STEPS,
        "batch_size": 4,
        "learning_rate": 0.01,
        "attention_backend": "sdpa",
        "ttt_length": 3,
        "num_anchors": 16,
    }
    return {
        "run_id": name,
        "output_dir": f"runs/{name}",
        "model": {"target_model_path": "target", **draft, **run.model},
        "data": {"hidden_states_path": f"features/{name}", "cache_dir": "cache", "dataloader_num_workers": 0},
        "training": training | run.training,
    }


def train(python, folder, runs, *flags, **target_changes):
    tokens, states = _samples(_make_target(folder / "target", **target_changes))
    first = tokens[0].tolist()
    write_prompts(folder / "sample.jsonl", [{"prompt_token_ids": first[:PROMPT], "token_ids": first[PROMPT:]}])
    (folder / "configs").mkdir()
    for name, run in runs.items():
        _write_features(folder / "features" / name, run, tokens, states)
        (folder / f"{name}.run.json").write_text(json.dumps(_run_config(name, run)))
        if run.config:
            (folder / "configs" / f"{name}.json").write_text(json.dumps(run.config, indent=2) + "\n")
    jobs = {
        "exports": {name: run.exports for name, run in runs.items()},
        "positions": [PROMPT - 1, PROMPT - 1 + ROUNDS],
    }
    (folder / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run([python, PROGRAMS / "specforge_runs.py", *flags], cwd=folder, check=True)


def last_checkpoint(folder, name):
    return Path(checkpoints_under(folder / "runs" / name)[-1].name)


class Scores(Zoo):
    """eaglekit's draft scores and SpecForge's, on the sample of one `train`."""

    def __init__(self, folder, scratch):
        super().__init__(scratch)
        self.folder = folder
        self.theirs = load_file(folder / "scores.safetensors")

    def _trace(self):
        path, prompts = self.root / "trace.safetensors", eaglekit.Prompts(file=self.folder / "sample.jsonl")
        recorded(
            self.folder / "target", path, prompts, decoding=eaglekit.Decoding(k=15), runtime=runtime(dtype="float32")
        )
        return path

    def error(self, name, draft, **options):
        """The largest difference."""
        ours = self.logits(draft, k=len(self.theirs[name]), **options)
        return (ours[:, :ROUNDS] - self.theirs[name]).abs().max().item()
