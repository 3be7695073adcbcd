"""Forecasts against real traces and real peaks, and each kind of run at the least --max-memory that it takes.

usage: python -m benchmarks.memory [CASE ...] [--folder DIR]
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.generated import llama_config, target_tensors, write_eagle3, write_quantized_target, write_target
from benchmarks.timing import EXAMPLE, TARGET, eaglekit, show
from eaglekit.options import parse_size

WIDE = llama_config(2048, 8192, 2, 32000)
ANY_VERDICT = (0, 1, 2)  # generated weights draft nothing, and random tokens are not the target's answers


def write_models(folder: Path) -> None:
    write_target(folder / "plain", WIDE, target_tensors(WIDE))
    write_quantized_target(folder / "gptq", WIDE, "gptq")
    write_eagle3(folder / "draft", WIDE, embedding=False)
    config = folder / "draft/config.json"
    layers = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | layers))
    random = np.random.default_rng(0)
    beginning = random.integers(0, 32000, 100).tolist()
    records = (
        {"prompt_token_ids": beginning + ids[:50], "token_ids": ids[50:]}
        for ids in random.integers(0, 32000, (8, 150)).tolist()
    )
    (folder / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def forecasts(folder: Path) -> dict[str, tuple[object, ...]]:
    logged = ("--prompts", folder / "log.jsonl", "--answers", "logged", folder / "draft")
    return {
        "forecast-generated": ("--target", TARGET, "--limit", 32, "--max-new-tokens", 64),
        "forecast-logged": ("--target", folder / "plain", *logged),
        "forecast-int8": ("--target", folder / "plain", *logged, "--features", "int8"),
    }


def limited(folder: Path) -> dict[str, tuple[object, ...]]:
    few = ("--limit", 4, "--max-new-tokens", 8)
    smollm2 = ("--target", TARGET, *few)
    log = (folder / "draft", "--prompts", folder / "log.jsonl", "--as-trained")
    return {
        "generated": ("validate", EXAMPLE, *smollm2),
        "logged": ("validate", *log, "--target", folder / "plain", "--answers", "logged"),
        "logged-gptq": ("validate", *log, "--target", folder / "gptq", "--answers", "logged"),
        "live": ("validate", *log, "--target", folder / "plain", "--live", "--answers", "generated", *few),
        "draft-model": ("validate", TARGET, *smollm2),
        "replay": ("validate", folder / "draft", "--as-trained", "--trace", folder / "forecast-int8.trace"),
        "diagnose": ("diagnose", EXAMPLE, "--trace", folder / "forecast-generated.trace"),
    }


def show_forecast(name: str, words: tuple[object, ...], trace: Path) -> None:
    command = ("record", *words, "--out", trace, "--overwrite", "--device", "cpu", "--format", "json")
    trace.unlink(missing_ok=True)
    forecast = json.loads(eaglekit(*command, "--dry-run").output)["forecast"]
    peak = eaglekit(*command, allowed=ANY_VERDICT).megabytes * 1024e3
    least = 1 if forecast["is_upper_bound"] else 0.98
    show(f"{name}: trace, forecast over real", forecast["trace_bytes"] / trace.stat().st_size, at_least=least)
    show(
        f"{name}: memory, forecast over peak",
        forecast["memory_bytes"] / peak,
        at_least=1,
        detail=f"{peak / 1e9:.2f} GB",
    )


def show_limit(name: str, words: tuple[object, ...]) -> None:
    command = (*words, "--device", "cpu", "--no-cache", "--format", "json", "--max-memory")
    (refusal,) = json.loads(eaglekit(*command, "cpu=100MB", allowed=(2,)).output)["findings"]
    least = re.findall(r"cpu=([\d.]+[MG]B)", refusal["fix"])[0]
    run = eaglekit(*command, f"cpu={least}", allowed=ANY_VERDICT)
    assert "acceptance" in json.loads(run.output), run.output
    show(f"{name}: peak, of the least limit", run.megabytes * 1024e3 / parse_size(least), at_most=1, detail=least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--folder", type=Path, help="keeps the generated models and the traces for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "plain").exists():
            write_models(folder)
        for name, words in forecasts(folder).items():
            if name in (arguments.cases or [name]):
                show_forecast(name, words, folder / f"{name}.trace")
        for name, words in limited(folder).items():
            if name in (arguments.cases or [name]):
                show_limit(name, words)


if __name__ == "__main__":
    main()
