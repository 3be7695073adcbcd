"""Replay a generated MTP head with GLM-4.5's width, vocabulary and experts, in 4 GiB. It needs no network.

usage: python -m benchmarks.head [--experts 160] [--requests 8]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.generated import llama_config, noise, target_tensors, write_target
from benchmarks.streaming import ANSWER_TOKENS, LIMIT, PROMPT_TOKENS, write_log
from benchmarks.timing import eaglekit, show
from eaglekit.io.tensors import Tensor, filled

WIDTH, EXPERT_WIDTH, VOCABULARY = 5120, 1536, 151552
HEAD = "model.layers.1."


def glm_config(experts: int) -> dict:
    """The model has only its one dense layer."""
    return llama_config(WIDTH, EXPERT_WIDTH, 1, VOCABULARY) | {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "head_dim": 128,
        "n_routed_experts": experts,
        "moe_intermediate_size": EXPERT_WIDTH,
        "num_experts_per_tok": 8,
        "num_nextn_predict_layers": 1,
    }


def with_head(body: dict[str, Tensor], experts: int) -> dict[str, Tensor]:
    layer = {name.removeprefix("model.layers.0."): each for name, each in body.items() if ".layers.0." in name}
    head = {name: tensor for name, tensor in layer.items() if not name.startswith("mlp.")}
    for home in ("shared_experts", *(f"experts.{index}" for index in range(experts))):
        head |= {name.replace("mlp.", f"mlp.{home}."): each for name, each in layer.items() if name.startswith("mlp.")}
    head |= {f"{name}.weight": filled((WIDTH,), "BF16", 1) for name in ("enorm", "hnorm", "shared_head.norm")}
    head |= {"eh_proj.weight": noise(WIDTH, 2 * WIDTH), "mlp.gate.weight": noise(experts, WIDTH)}
    head["mlp.gate.e_score_correction_bias"] = filled((experts,), "F32")
    return body | {HEAD + name: tensor for name, tensor in head.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=160)
    parser.add_argument("--requests", type=int, default=8)
    arguments = parser.parse_args()
    config = glm_config(arguments.experts)
    with tempfile.TemporaryDirectory() as scratch:
        model, log, trace = (Path(scratch, name) for name in ("model", "log.jsonl", "trace"))
        write_target(model, config, with_head(target_tensors(config), arguments.experts))
        write_log(log, arguments.requests, VOCABULARY)
        limited = ("--device", "cpu", "--dtype", "float32", "--max-memory", "cpu=4GiB")
        # Random tokens are not the target's answers, and no draft of them is accepted.
        eaglekit("record", model, "--prompts", log, "--answers", "logged", "--out", trace, *limited, allowed=(2,))
        run = eaglekit("validate", model, "--trace", trace, *limited, allowed=(2,))
    assert f"{arguments.requests} request" in run.output, run.output
    tokens, experts = (
        arguments.requests * (PROMPT_TOKENS + ANSWER_TOKENS),
        12 * arguments.experts * WIDTH * EXPERT_WIDTH,
    )
    detail = f"{tokens} tokens in {run.seconds:.0f} s; the experts are {experts / 1e9:.1f} GB in float32"
    show("Peak memory, of the limit", run.megabytes * 1024e3 / LIMIT, at_most=1, detail=detail)


if __name__ == "__main__":
    main()
