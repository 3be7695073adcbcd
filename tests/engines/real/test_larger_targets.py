"""Recordings of the larger trained targets hold real vLLM's tokens. The 1.7B takes 9 GB, in one process at a time."""

import json
import os
import subprocess

import pytest

import eaglekit
from eaglekit import Code, Decoding, Prompts
from eaglekit.prompts.read import BUILT_IN
from eaglekit.trace.format import read_trace
from tests.engines.real.engines import VLLM_CPU
from tests.engines.real.running import LIMIT, NEW_TOKENS, interpreter
from tests.support.hub import download_or_skip
from tests.support.zoo import codes, runtime

pytestmark = pytest.mark.engine

# Without a drafter, and through vLLM's own chat template and tokenizer.
PLAIN_DECODING = """
import json, pathlib, sys, vllm

target, chats, new_tokens, output = sys.argv[1:]
options = {"max_model_len": 1024, "enforce_eager": True, "kv_cache_memory_bytes": 1_500_000_000}
engine = vllm.LLM(target, dtype="float32", max_num_batched_tokens=1024, **options)
answers = engine.chat(json.loads(chats), vllm.SamplingParams(temperature=0, max_tokens=int(new_tokens)), use_tqdm=False)
pathlib.Path(output).write_text(json.dumps([[each.prompt_token_ids, each.outputs[0].token_ids] for each in answers]))
"""


@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_a_recording_holds_vllms_tokens(size, tmp_path):
    python, target = interpreter(VLLM_CPU.variable), download_or_skip(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    records = map(json.loads, BUILT_IN.read_text().splitlines()[:LIMIT])
    chats = json.dumps([[{"role": "user", "content": record["prompt"]}] for record in records])
    arguments = [python, "-c", PLAIN_DECODING, target, chats, str(NEW_TOKENS), tmp_path / "vllm.json"]
    subprocess.run(arguments, env=os.environ | VLLM_CPU.environment, check=True)
    theirs = json.loads((tmp_path / "vllm.json").read_text())

    options = {"prompts": Prompts(limit=LIMIT), "decoding": Decoding(max_new_tokens=NEW_TOKENS)}
    report = eaglekit.record(target, tmp_path / "trace", runtime=runtime(dtype="float32"), **options)
    ours = [[each.prompt_ids(), each.output_ids()] for each in read_trace(tmp_path / "trace").recordings]
    print(f"SmolLM2-{size}: {len(theirs)} answers, {sum(len(answer) for _, answer in theirs)} tokens")
    assert ours == theirs
    assert Code.SELF_CHECK not in codes(report, "warning")
