"""Run in SGLang's own environment. See forks.py."""

import multiprocessing
import os
import tempfile
from itertools import zip_longest

import forks
import sglang.srt.models.registry
import sglang.srt.speculative.eagle_worker_v2  # noqa: F401
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import prepare_server_args


def start(words):
    assert words[:3] == ["python", "-m", "sglang.launch_server"]
    # A file, because torch's TCP store would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"
    return Engine(server_args=prepare_server_args(words[3:]))


def decode(engine, prompts, new_tokens):
    answers = engine.generate(input_ids=prompts, sampling_params={"temperature": 0, "max_new_tokens": new_tokens})
    histograms = [answer["meta_info"].get("spec_correct_drafts_histogram", []) for answer in answers]
    rounds = [sum(counts) for counts in zip_longest(*histograms, fillvalue=0)]  # by the number of drafts accepted
    return {
        "drafts": sum(rounds),
        "accepted": [sum(rounds[depth:]) for depth in range(1, len(rounds))],
        "answers": [answer["output_ids"] for answer in answers],
    }


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None  # spawning would import everything twice more
    forks.serve(start, decode)
