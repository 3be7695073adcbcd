"""Real llama.cpp runs our GGUF, and we read what its converter writes."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request

import pytest

import eaglekit
from eaglekit.trace.format import read_trace
from tests.engines.real.running import LIMIT, NEW_TOKENS, ours, serving
from tests.support.paths import EXAMPLE

pytestmark = pytest.mark.engine


def their_convert(source, out, *options):
    script = os.environ.get("EAGLEKIT_LLAMACPP_CONVERTER") or shutil.which("convert_hf_to_gguf.py")
    if not script or not shutil.which("llama-server"):
        pytest.skip("needs llama-server on PATH, and convert_hf_to_gguf.py there or in EAGLEKIT_LLAMACPP_CONVERTER")
    subprocess.run([sys.executable, script, source, "--outfile", out, "--outtype", "f32", *options], check=True)
    return out


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_it_runs_our_gguf(smollm2, tmp_path, with_tokenizer):
    target, draft = their_convert(smollm2, tmp_path / "target.gguf"), tmp_path / "draft.gguf"
    described = smollm2 if with_tokenizer else shutil.copy(f"{smollm2}/config.json", tmp_path)
    assert eaglekit.convert(
        EXAMPLE, draft, described, options=eaglekit.Conversion(engines=("llamacpp",), dtype="float32")
    ).passed
    prompts, decoding = eaglekit.Prompts(limit=LIMIT), eaglekit.Decoding(max_new_tokens=NEW_TOKENS)
    eaglekit.record(smollm2, tmp_path / "trace", prompts=prompts, decoding=decoding)
    command = ["llama-server", "-m", target, "-md", draft, "--spec-type", "draft-eagle3", "--spec-draft-n-max", 3]
    accepted = produced = 0
    with serving([*command, "-c", 2048, "-np", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]) as url:
        for recording in read_trace(tmp_path / "trace").recordings:
            tokens = recording.tokens.array().tolist()[: recording.answer.prompt_tokens]
            body = {"prompt": tokens, "n_predict": NEW_TOKENS, "temperature": 0, "cache_prompt": False}
            request = urllib.request.Request(
                f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(request, timeout=300) as response:
                timings = json.load(response)["timings"]
            accepted, produced = accepted + timings["draft_n_accepted"], produced + timings["predicted_n"] - 1
    theirs, expected = produced / (produced - accepted), ours(smollm2, draft).acceptance_length
    print("llama.cpp", theirs, "eaglekit", expected)
    # It shortens its drafts near the limit, where vLLM counts tokens that it then cuts off.
    assert theirs == pytest.approx(expected, rel=0.02)


def test_we_read_its_gguf(smollm2, tmp_path):
    draft = their_convert(EXAMPLE, tmp_path / "draft.gguf", "--target-model-dir", smollm2)
    assert ours(smollm2, draft) == ours(smollm2, EXAMPLE)
