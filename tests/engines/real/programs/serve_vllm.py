"""Run in vLLM's own environment. See forks.py."""

import os
import sys
from functools import partial
from unittest.mock import MagicMock

import forks

if os.environ.get("TRITON_INTERPRET"):
    import vllm_gpu_runner  # noqa: F401

import torch
import used_memory  # noqa: F401
import vllm
import vllm.compilation.backends
import vllm.model_executor.layers.quantization.compressed_tensors.utils
import vllm.model_executor.layers.utils
import vllm.model_executor.models.llama_eagle3
import vllm.model_executor.models.registry
import vllm.v1.attention.backends.cpu_attn
import vllm.v1.core.sched.scheduler
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.tool_parsers.utils import get_json_schema_from_tools
from vllm.transformers_utils.configs.step3p5 import Step3p5Config
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.spec_decode.gemma4 import Gemma4Proposer

if vllm.__version__.startswith("0.27"):  # it runs no MTP heads here
    from vllm.entrypoints.openai.cli_args import make_arg_parser
else:
    import vllm_experts  # noqa: F401
    from vllm.entrypoints.launchers.cli_args import make_arg_parser

assert vllm.triton_utils.HAS_TRITON or not os.environ.get("TRITON_INTERPRET"), "it would take the older runner"
# --enforce-eager makes only the CPU's worker skip the trial run, which on a GPU is part of every start.
vllm.v1.worker.cpu_worker.CPUWorker._should_warm_up_model = lambda _: True
_rotate = RotaryEmbedding.forward_cpu
_pack = vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm
_configure_step = Step3p5Config.__init__


def _rotate_any_query(self, positions, query, key=None):
    """The CPU kernel turns only some rows of latent attention's query, which has three dimensions."""
    return (self.forward_native if query.dim() == 3 else partial(_rotate, self))(positions, query, key)


def _pack_unless_empty(layer, remove_weight):
    """The CPU's library crashes as it packs a Markov head of rank 0."""
    layer.cpu_linear = torch.nn.functional.linear
    if layer.weight.numel():
        _pack(layer, remove_weight)


def _keep_every_layer_type(self, **fields):
    """On any device, it cuts the list to the target's depth, and then stops as it looks up the MTP modules' types."""
    _configure_step(self, **fields)
    self.layer_types = fields.get("layer_types")


Step3p5Config.__init__ = _keep_every_layer_type
RotaryEmbedding.forward_cpu = _rotate_any_query
vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm = _pack_unless_empty
# It would import itself again for each model class, without these stand-ins.
vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()
Gemma4Proposer._setup_centroids_cuda_graphs = lambda _: None  # it captures them even on a CPU
PARSER = make_arg_parser(FlexibleArgumentParser())


def _schedule_ahead():
    """As on a GPU. The CPU's platform turns that off."""
    platform = type(vllm.platforms.current_platform)
    update = platform.check_and_update_config

    def keeping_it(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    platform.check_and_update_config = staticmethod(keeping_it)


def _pretend_torchvision():
    """Classes with a vision tower import it, and it does not load beside the CPU torch."""
    for name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
        sys.modules[f"torchvision{name}"] = MagicMock(__path__=[], __spec__=None)


def start(words):
    assert words[:2] == ["vllm", "serve"]
    arguments = PARSER.parse_args(words[2:])
    arguments.model = arguments.model_tag
    if arguments.async_scheduling:
        _schedule_ahead()
    if arguments.language_model_only:
        _pretend_torchvision()
    return LLMEngine.from_engine_args(vllm.EngineArgs.from_cli_args(arguments))


def _as_its_server_would(engine, request, new_tokens):
    """By vLLM's own reading of a chat request. A forced call gets the schema of a tool parser with no format."""
    chat = ChatCompletionRequest(**{"messages": [], "model": "m"} | request)
    if schema := get_json_schema_from_tools(chat.tool_choice, chat.tools):
        chat.structured_outputs = StructuredOutputsParams(json=schema)
    length = min(new_tokens, chat.max_tokens or new_tokens)
    sampling = chat.to_sampling_params(length, engine.model_config.get_diff_sampling_param())
    sampling.output_kind = RequestOutputKind.CUMULATIVE
    return sampling


def decode(engine, prompts, new_tokens, requests):
    for index, prompt in enumerate(prompts):
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens)
        if requests:
            sampling = _as_its_server_would(engine, requests[index], new_tokens)
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    answers = {}
    while engine.has_unfinished_requests():
        answers |= {int(each.request_id): list(each.outputs[0].token_ids) for each in engine.step()}
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in engine.get_metrics()}
    return {
        "drafts": metrics["drafts"].value,
        "draft_tokens": metrics["draft_tokens"].value,
        "accepted": metrics["accepted_tokens_per_pos"].values,
        "answers": [answers[index] for index in range(len(prompts))],
    }


if __name__ == "__main__":
    forks.serve(start, decode)
