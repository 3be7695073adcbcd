"""Run in vLLM's own environment: decode greedily with a drafter, and write vLLM's counters and answers.

usage: python vllm_counts.py TARGET DRAFT METHOD K PROMPTS LIMIT NEW_TOKENS DTYPE OUTPUT
"""

import json
import os
import sys
import time
from pathlib import Path

# One process, on loopback, reporting to nobody.
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{(os.cpu_count() or 1) - 1}",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


def main(target, draft, method, k, prompts, limit, new_tokens, dtype, output):
    os.environ.update(ENVIRONMENT | dict(os.environ))
    import vllm

    speculation = {"method": method, "model": draft, "num_speculative_tokens": int(k)}
    options = {"max_model_len": 2048, "enforce_eager": True, "disable_log_stats": False}
    engine = vllm.LLM(target, dtype=dtype, speculative_config=speculation, **options)
    Path(output).touch()  # it started
    records = map(json.loads, Path(prompts).read_text().splitlines()[: int(limit)])
    chats = [[{"role": "user", "content": record.get("prompt") or record["turns"][0]}] for record in records]
    began = time.perf_counter()
    answers = engine.chat(chats, vllm.SamplingParams(temperature=0, max_tokens=int(new_tokens)), use_tqdm=False)
    result = {"version": vllm.__version__, "seconds": time.perf_counter() - began}
    result["log"] = [
        {"prompt_token_ids": a.prompt_token_ids, "token_ids": list(a.outputs[0].token_ids)} for a in answers
    ]
    for metric in engine.get_metrics():
        if (name := metric.name.removeprefix("vllm:spec_decode_num_")) != metric.name:
            result[name] = getattr(metric, "values", None) or metric.value
    Path(output).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
