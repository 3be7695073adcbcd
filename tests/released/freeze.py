"""Have a release write the files that every later release must open.

usage: python -m tests.released.freeze FOLDER, with that release installed. Then copy FOLDER, with its
links, to tests/released/. Reports name their target by its full path, so choose a FOLDER whose path may be published.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import eaglekit
from tests.released.interface import describe
from tests.support import blocks, drafters, mtp, oracle, targets
from tests.support.zoo import TEXTS, prompt_tokens, write_prompts

RECIPE = """\
version: 1
target: ./target
draft: ./eagle3
output: published
trace: greedy.trace
overrides: {taps: [2, 4, 5]}
convert: {engines: [vllm, sglang]}
decoding: {k: 3}
runtime: {device: cpu}
gates: {min_acceptance_length: 1.1, baseline: baseline.json, tolerance: 0.03}
"""
_ASKED = "--prompts prompts.jsonl --max-new-tokens 16 --device cpu"
_READ = "--from vllm --draft-config eagle3/config.json --rope-theta 500 --set norm_output=false"
_SCALED = """--rope-scaling '{"rope_type": "linear", "factor": 1.0}'"""
_SERVED = _SCALED + """ --hf-overrides '{"rms_norm_eps": 1e-6}' --pipeline-parallel"""
_PROMPTED = "--prompts prompts.jsonl --system brief --template-option enable_thinking=false --all-turns"
_SAMPLED = "-k 2 --max-k 4 --draft-cost 0.2 --temperature 0.7 --top-p 0.9 --top-k 20 --seed 3 --max-new-tokens 20"
_RUNTIME = "--device cpu --dtype float32 --batch-size 4 --max-memory cpu=1GB --no-cache --trust-remote-code"
_EVERYTHING = f"{_READ} {_SERVED} {_PROMPTED} --limit 6 {_SAMPLED} --sample-drafts {_RUNTIME}"
_SHAPED = "--system brief --template-option enable_thinking=false --chat-template template.jinja"
_LOGGED = "--prompts log.jsonl --answers logged --skip-long-prompts --device cpu"
_FLOORS = "--min-acceptance-length 1.1 --min-position-rates 0.1,0.01 --min-category-length a=1.05"

# These write what users store.
STORING = {
    "record": f"record --target target --out greedy.trace --draft eagle3 --draft eagle1 {_ASKED}",
    "record-sampled": f"record --target target --out sampled.trace --limit 3 --temperature 0.7 --seed 1 {_ASKED}",
    "baseline": "validate --trace greedy.trace --draft eagle3 --device cpu --report baseline.json",
    "record-logged": f"record eagle3 --target target --out logged.trace {_LOGGED}",
    "record-shaped": f"record eagle3 --target target --out shaped.trace {_ASKED} {_SHAPED}",
    "baseline-logged": "validate eagle3 --trace logged.trace --device cpu --report baseline-logged.json",
    "baseline-shaped": "validate eagle3 --trace shaped.trace --device cpu --report baseline-shaped.json",
    "convert-dflash": "convert --draft dflash --out converted-dflash --target target",
    "convert-with-overlay": "convert eagle1 converted-wide --target target --kv-heads target --target-out overlay",
    "convert-mtp": "convert mtp --target mtp-fp8 --target-out mtp-overlay",
    "convert": "convert eagle3 converted --target target --engine vllm --engine sglang",
    "convert-gguf": "convert eagle3 converted.gguf --target target --engine llamacpp",
    "convert-eagle1": "convert eagle1 converted-eagle1 --target target --max-shard-size 30KB",
    "repair": "diagnose --target target --draft swapped --limit 40 --max-new-tokens 24 --device cpu "
    "--write-recipe repair.yaml",
    "run": "run recipe.yaml --trust-remote-code "
    + " ".join(f"--report run.{s}" for s in ("txt", "md", "xml", "sarif", "html")),
}
# These read it. With the ones above, they use every flag.
USING = {
    "inspect": f"inspect eagle3 {_READ} --taps 2,4,5",
    "inspect-gguf": "inspect converted.gguf",
    "check": "check converted --target target",
    "check-failing": f"check eagle3 --target target --engine vllm@0.32 {_READ} --taps 2,4,5 {_SERVED}",
    "convert-lossy": "convert eagle3 scratch/lossy --target target --kv-heads 1 --average-kv-heads --dtype bfloat16 "
    f"--embeddings copy --ignore-list --overwrite {_READ} --taps 2,4,5 {_SERVED} {_PROMPTED} --limit 2",
    "convert-overlay": "convert eagle1 scratch/wide --target target --kv-heads target --target-out scratch/overlay",
    "convert-repair": "convert swapped scratch/repaired --target target --recipe repair.yaml "
    "--layout original --dry-run",
    "validate": f"validate --trace greedy.trace --target target --draft converted {_ASKED} {_FLOORS} "
    "--baseline baseline.json --tolerance 0.05",
    "validate-target": f"validate --target target --draft eagle3 {_ASKED} --baseline baseline.json",
    "validate-gguf": "validate --trace greedy.trace --draft converted.gguf --engine llamacpp --device cpu",
    "validate-ranked": "validate --trace greedy.trace --draft converted-eagle1 --draft published --device cpu",
    "validate-tree": "validate --trace greedy.trace --draft eagle3 --tree 3,2,6 --device cpu",
    "validate-sampled": "validate --trace sampled.trace --draft eagle3 --sample-drafts --device cpu",
    "validate-live": f"validate --target target --draft eagle3 --live --taps 2,4,5 {_EVERYTHING}",
    "validate-failing": "validate --trace greedy.trace --draft eagle3 --min-acceptance-length 3.9 --device cpu",
    "validate-refused": "validate --trace greedy.trace --draft eagle3 --server ftp://nowhere --device cpu",
    "validate-logged": f"validate eagle3 --trace logged.trace {_LOGGED} --baseline baseline-logged.json",
    "validate-shaped": f"validate eagle3 --target target {_ASKED} {_SHAPED} --baseline baseline-shaped.json",
    "validate-published": "validate converted --trace greedy.trace --baseline published/eaglekit-report.json "
    "--require-engine --device cpu",
    "validate-dflash": f"validate converted-dflash --target target {_ASKED}",
    "validate-overlay": f"validate converted-wide --target overlay {_ASKED}",
    "check-source": "check --draft converted --target target --source eagle3 -k 2",
    "check-mtp": "check mtp-overlay --engine vllm",
    "record-again": f"record --target target --out greedy.trace --draft eagle3 --draft eagle1 {_ASKED}",
    "record-everything": f"record --target target --out scratch/all.trace --taps all {_EVERYTHING}",
    "record-tree": f"record --target target --out scratch/tree.trace --tree 6,2,8 --limit 1 {_ASKED}",
    "diagnose": f"diagnose --target target --draft eagle3 --taps 2,4,5 {_EVERYTHING}",
    "diagnose-tree": "diagnose --trace greedy.trace --draft eagle3 --tree 3,1,4 --device cpu",
    "explain": "explain EK404",
    "cache-list": "cache list",
    "cache-clear": "cache clear",
}


def make_inputs():
    model = targets.make_target("llama", Path("target"))
    config, weights = drafters.train(model, *drafters.random_drafter("eagle3"))
    drafters.save(Path("eagle3"), config, weights)
    Path("eagle3/README.md").write_text("# A tiny drafter\n")
    swapped = weights["fc.weight"].unflatten(1, (3, -1)).flip(1).flatten(1)
    drafters.save(Path("swapped"), config, weights | {"fc.weight": swapped})
    drafters.save(Path("eagle1"), *drafters.train(model, *drafters.random_drafter("eagle1-qwen2")))
    write_prompts(Path("prompts.jsonl"), ({"prompt": text, "category": "ab"[i % 2]} for i, text in enumerate(TEXTS)))
    Path("recipe.yaml").write_text(RECIPE)
    Path("template.jinja").write_text(targets.TEMPLATE)
    drafters.save(Path("dflash"), *blocks.train(model, *blocks.random_drafter()))
    mtp.save_model(Path("mtp"))
    mtp.save_model(Path("mtp-fp8"), method="fp8", head="dropped")
    prompts = [prompt_tokens(text) for text in TEXTS]
    answers = [oracle.continuation(model, tuple(prompt), 16)[len(prompt) :] for prompt in prompts]
    logged = ({"prompt_token_ids": p, "token_ids": list(a)} for p, a in zip(prompts, answers, strict=True))
    write_prompts(Path("log.jsonl"), logged)


def make_links_relative():
    """An overlay's links would otherwise lead out of a copy of the folder."""
    for link in filter(Path.is_symlink, list(Path().rglob("*"))):
        original = os.path.relpath(link.readlink(), link.parent)
        link.unlink()
        link.symlink_to(original)


def run(command):
    words = [sys.executable, "-m", "eaglekit", *shlex.split(command), "--format", "json"]
    done = subprocess.run(words, env=os.environ | {"EAGLEKIT_CACHE": "scratch/cache"}, capture_output=True, check=False)
    return {"command": command, "exit_code": done.returncode, "json": json.loads(done.stdout)}


def main(folder):
    interface = describe(Path(eaglekit.__file__).parents[1] / "action.yml")
    folder.mkdir(parents=True)
    os.chdir(folder)
    make_inputs()
    Path("interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    Path("commands").mkdir()
    for name, command in (STORING | USING).items():
        Path("commands", f"{name}.json").write_text(json.dumps(run(command)) + "\n")
    shutil.rmtree("scratch")
    make_links_relative()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
