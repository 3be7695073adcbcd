"""Break a sound drafter in every repairable way, and in every pair of ways; then diagnose, convert and measure it.

usage: python -m benchmarks.diagnose [DRAFT...] [--prompts FILE] [--limit N] [--max-new-tokens N]
"""

import argparse
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import eaglekit
from benchmarks import timing
from eaglekit.recipe import read_recipe

TAPS = "eagle_aux_hidden_state_layer_ids"


def faults(config: dict, weights: dict) -> dict[str, tuple[str, dict, dict]]:
    """By name: what it touches, and its changes to the config and the weights. Two that touch one thing never pair."""
    noise = 0.02 * torch.randn(config["vocab_size"], config["hidden_size"], generator=torch.Generator().manual_seed(0))
    blocks = weights["fc.weight"].unflatten(1, (-1, config["hidden_size"]))
    found = {
        "random embedding": ("embedding", {}, {"embed_tokens.weight": noise}),
        "RoPE base 100": ("rope", {"rope_theta": 100.0, "rope_parameters": None}, {}),
        "RoPE base 10000": ("rope", {"rope_theta": 1e4, "rope_parameters": None}, {}),
        "fc order": ("fc", {}, {"fc.weight": blocks.roll(1, 1).flatten(1)}),
    }
    if taps := config.get(TAPS):
        wrong = {"far taps": [6, 10, 20], "taps off by one": [tap - 1 for tap in taps], "default taps": [2, 15, 27]}
        found |= {name: ("taps", {TAPS: ids, "eagle_config": None}, {}) for name, ids in wrong.items() if ids != taps}
        for flag in ("norm_before_residual", "norm_before_fc", "norm_output"):
            found[flag] = (flag, {flag: not config[flag], "eagle_config": None}, {})
    return found


def sweep(draft: str, trace: Path, folder: Path) -> tuple[list[float], Path]:
    """The share of the sound acceptance length that each repair restores, and the last broken drafter."""

    def length(model: Path | str) -> float:
        return eaglekit.validate(None, model, trace=trace).acceptance.acceptance_length

    eaglekit.convert(draft, folder / "sound", timing.TARGET, overwrite=True)
    config, weights = (
        json.loads((folder / "sound/config.json").read_text()),
        load_file(folder / "sound/model.safetensors"),
    )
    del config["eaglekit"]
    sound, known, broken, restored = length(draft), faults(config, weights), folder / "broken", []
    print(f"{draft}: {sound:.3f}; left alone: {eaglekit.diagnose(None, draft, trace=trace).passed}")
    for names in (*itertools.combinations(known, 1), *itertools.combinations(known, 2)):
        if len({known[name][0] for name in names}) < len(names):
            continue
        shutil.rmtree(broken, ignore_errors=True)
        broken.mkdir()
        (broken / "config.json").write_text(json.dumps(config | {k: v for n in names for k, v in known[n][1].items()}))
        save_file(weights | {k: v for n in names for k, v in known[n][2].items()}, broken / "model.safetensors")
        if (before := length(broken)) > 0.97 * sound:
            continue
        repair = eaglekit.diagnose(None, broken, trace=trace, write_recipe=folder / "repair.yaml").diagnosis.overrides
        overrides = read_recipe(folder / "repair.yaml")[0].overrides
        converted = eaglekit.convert(broken, folder / "repaired", timing.TARGET, overrides=overrides, overwrite=True)
        restored.append(length(folder / "repaired") / sound if converted.passed else 0)
        print(f"  {' + '.join(names):<46} {before:.3f} -> {restored[-1]:.1%} {repair}", flush=True)
    return restored, broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafts", nargs="*", default=[str(timing.EXAMPLE)])
    parser.add_argument("--prompts")
    parser.add_argument("--limit", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, trace = Path(scratch), Path(scratch, "trace")
        flags = ["--limit", arguments.limit, "--max-new-tokens", arguments.max_new_tokens]
        flags += ["--prompts", arguments.prompts] if arguments.prompts else []
        recording = timing.eaglekit("record", "--target", timing.TARGET, "--taps", "all", "--out", trace, *flags)
        for draft in arguments.drafts:
            restored, broken = sweep(draft, trace, folder)
            timing.show(f"Least restored of {len(restored)} cases", min(restored), at_least=0.99)
            taps = ("--taps", "6,10,20") if TAPS in (broken / "config.json").read_text() else ()
            search = timing.eaglekit("diagnose", "--trace", trace, "--draft", broken, *taps, allowed=(0, 1))
            detail = f"{search.seconds:.1f} s against {recording.seconds:.1f} s"
            timing.show("Diagnosing / recording", search.seconds / recording.seconds, at_most=1, detail=detail)


if __name__ == "__main__":
    main()
